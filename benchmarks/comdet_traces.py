"""The real radio traces as arrays, and attacks injected into them. Used by `comdet.py`."""

import csv
import gzip
from dataclasses import dataclass, field, replace

import numpy as np

from lipgate_sim.replay import replay_traces
from lipgate_sim.reporting.scoring import sum_distrusted_seconds
from lipgate_sim.trace_reader import TraceReader

ROUND_SECONDS = 60.0
HOUR_SECONDS = 3600.0
MAX_NODE_ID = 100  # exclusive
BLOCK_ROWS = 4096
FALSE_REPORTER_COUNT = 4
DETECTION_DEADLINES_S = {
    "power": 20 * ROUND_SECONDS,
    "small power": 3 * HOUR_SECONDS,
    "move": 20 * ROUND_SECONDS,
    "offset": 20 * ROUND_SECONDS,
    "rate": 20 * ROUND_SECONDS,
    "drift": 3 * HOUR_SECONDS,
    "slander": HOUR_SECONDS,
}


@dataclass(frozen=True)
class RadioTrace:
    links: np.ndarray  # time, observer, sender, RSSI
    readings: np.ndarray  # time, node, quantities
    quantities: tuple = ()
    positions: dict = field(default_factory=dict)

    @property
    def times(self):
        return (self.links if len(self.links) else self.readings)[:, 0]

    @property
    def nodes(self):
        return np.unique(np.concatenate([self.links[:, 2], self.readings[:, 1]])).astype(int).tolist()

    def slice_time(self, start_fraction, end_fraction):
        start, end = self.times[0] + np.array([start_fraction, end_fraction]) * (self.times[-1] - self.times[0])

        def select_rows(rows):
            return rows[(rows[:, 0] >= start) & (rows[:, 0] <= end)]

        return replace(self, links=select_rows(self.links), readings=select_rows(self.readings))

    def run_comdet(self):
        links = TraceReader(_iter_blocks(self.links, name_column_count=2))
        readings = TraceReader(_iter_blocks(self.readings, name_column_count=1))
        return replay_traces(links, readings, self.quantities, positions=self.positions)


def _iter_blocks(rows, name_column_count):
    names = np.array([str(node) for node in range(MAX_NODE_ID)], object)
    for start in range(0, len(rows), BLOCK_ROWS):
        columns = [
            (names[column.astype(int)] if 1 <= index <= name_column_count else column).tolist()
            for index, column in enumerate(rows[start : start + BLOCK_ROWS].T)
        ]
        yield range(len(columns[0])), columns


def _load_csv(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def _sort_by_time(rows):
    return rows[np.argsort(rows[:, 0], kind="stable")]


def compute_link_ids(links):
    return (MAX_NODE_ID * links[:, 1] + links[:, 2]).astype(int)


def load_library(directory):
    links = _load_csv(directory / "library/links.csv.gz")
    readings = _load_csv(directory / "library/readings.csv.gz")
    return RadioTrace(links, readings, ("temperature", "humidity"))


def load_library_by_day(directory):
    """Load the power-step trace from minute 80, when its steps are small, minus each minute's common change."""
    links = _load_csv(directory / "library-power-steps/links.csv.gz")
    links = links[links[:, 0] >= links[0, 0] + 80 * ROUND_SECONDS]
    link_ids = compute_link_ids(links)
    minutes = (links[:, 0] - links[0, 0]) // ROUND_SECONDS
    residuals = links[:, 3].copy()
    for link_id in np.unique(link_ids):
        residuals[link_ids == link_id] -= np.median(residuals[link_ids == link_id])
    for minute in np.unique(minutes):
        links[minutes == minute, 3] -= np.round(np.median(residuals[minutes == minute]))
    return RadioTrace(links, np.empty((0, 2)))


def load_intel_lab(directory):
    with gzip.open(directory / "intel-lab/temperature.csv.gz", "rt") as file:
        motes = [int(heading.removeprefix("mote")) for heading in next(file).strip().split(",")[1:]]
        table = np.loadtxt(file, delimiter=",")
    columns = (np.repeat(30 * table[:, 0], len(motes)), np.tile(motes, len(table)), table[:, 1:].ravel())
    position_rows = np.loadtxt(directory / "intel-lab/mote_locs.txt").tolist()
    positions = {str(int(mote)): (x, y, 0.0) for mote, x, y in position_rows}
    return RadioTrace(np.empty((0, 4)), np.stack(columns, axis=1), ("temperature",), positions)


def load_k7(directory, name):
    with gzip.open(directory / f"k7/{name}.k7.gz", "rt") as file:
        next(file)  # JSON metadata
        rows = [
            (np.datetime64(row["datetime"], "s").astype(int), row["dst"], row["src"], row["mean_rssi"])
            for row in csv.DictReader(file)
        ]
    return RadioTrace(_sort_by_time(np.array(rows, float)), np.empty((0, 2)))


def load_clean_traces(directory):
    intel_lab = load_intel_lab(directory)
    return {
        "library": load_library(directory),
        "library by day": load_library_by_day(directory),
        "intel-lab": intel_lab,
        "intel-lab, no positions": replace(intel_lab, positions={}),
        "k7 evalab": load_k7(directory, "evalab_1"),
        "k7 peach": load_k7(directory, "peach_1"),
    }


def _duplicate_rows(rows, mask):
    """Repeat the selected rows half a round later."""
    duplicates = rows[mask]
    duplicates[:, 0] += ROUND_SECONDS / 2
    return _sort_by_time(np.concatenate([rows, duplicates]))


def inject_attack(trace, kind, node, start_time):
    """Return `trace` with an attack by `node`, or against it for `slander`. Odd nodes change up, even nodes down."""
    links = trace.links.copy()
    readings = trace.readings.copy()
    sign = 1 if node % 2 else -1
    link_mask = (links[:, 2] == node) & (links[:, 0] >= start_time)
    reading_mask = (readings[:, 1] == node) & (readings[:, 0] >= start_time)
    match kind:
        case "power":
            links[link_mask, 3] += 4 * sign
        case "small power":
            links[link_mask, 3] += 2 * sign
        case "move":  # next to another node: that node's RSSI, with new multipath
            rng = np.random.default_rng(node)
            destination = rng.choice([other for other in trace.nodes if other != node])
            for witness in set(trace.nodes) - {node}:
                witness_mask = links[:, 1] == witness
                old_rssi = links[witness_mask & (links[:, 2] == node), 3]
                new_rssi = links[witness_mask & (links[:, 2] == destination), 3]
                if len(old_rssi):
                    new_median = np.median(new_rssi) if len(new_rssi) else -40
                    links[link_mask & witness_mask, 3] += round(new_median - np.median(old_rssi) + rng.normal(0, 3))
        case "offset":
            readings[reading_mask, 2] += 2 * sign
        case "drift":
            readings[reading_mask, 2] += sign * (readings[reading_mask, 0] - start_time) / HOUR_SECONDS
        case "rate":
            links = _duplicate_rows(links, link_mask)
            readings = _duplicate_rows(readings, reading_mask)
        case "slander":
            links[link_mask & np.isin(links[:, 1], select_false_reporters(trace, node)), 3] += 10 * sign
    return replace(trace, links=links, readings=readings)


def generate_injections(trace):
    """Yield `(kind, node, start_time, trace)` for each attack and node. Each trace ends at the attack's deadline."""
    for kind, deadline_s in DETECTION_DEADLINES_S.items():
        for node in trace.nodes:
            start_time = trace.times[0] + 1.5 * HOUR_SECONDS + 4 * node * ROUND_SECONDS
            end_fraction = (start_time + deadline_s - trace.times[0]) / (trace.times[-1] - trace.times[0])
            yield kind, node, start_time, inject_attack(trace.slice_time(0, end_fraction), kind, node, start_time)


def select_false_reporters(trace, victim):
    candidates = [node for node in trace.nodes if node != victim]
    return np.random.default_rng(victim).permutation(candidates)[:FALSE_REPORTER_COUNT].tolist()


def compute_distrusted_fraction(result, trace):
    """Return the fraction of all node-time that was spent suspect or quarantined."""
    total_seconds = sum_distrusted_seconds(result.state_changes, trace.times[-1])
    return total_seconds / (len(trace.nodes) * (trace.times[-1] - trace.times[0]))
