"""Evaluates recorded traces with the real watchers and base station. Rows are streamed, in bounded memory."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lipgate_errors import InputError
from lipgate_gateway.comdet import DISTRUSTED_STATES, AuthenticatedMessage, BaseStation, Position, TrustStateChanged
from lipgate_gateway.comdet.link_baselines import MAX_LINKS_PER_NODE
from lipgate_link.watcher import Watcher
from lipgate_sim.gc_tuning import defer_garbage_collection
from lipgate_sim.trace_reader import SLOTS_PER_ROUND, TraceColumns, TraceReader, check_time_bases, format_trace_time

MAX_TRACE_NODES = 100_000
REORDER_TOLERANCE_ROUNDS = 10
DEFAULT_ROUND_SECONDS = 60.0
MIN_ROUND_SECONDS = 1e-3
MAX_ROUND_SECONDS = 1e8
MAX_ABSOLUTE_RSSI_DBM = 1000
_INTEGER_WITH_DECIMALS_PATTERN = re.compile(r"^(\d+)[.,]0+$")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d\d")


@dataclass
class ReplayResult:
    round_seconds: float
    row_count: int = 0
    round_count: int = 0
    states: dict[str, str] = field(default_factory=dict)
    state_changes: list[TrustStateChanged] = field(default_factory=list)  # except the end of learning

    @property
    def trust_losses(self) -> list[TrustStateChanged]:
        return [change for change in self.state_changes if change.state in DISTRUSTED_STATES]


def _normalise_name(name: str) -> str:
    """Map `7.0` to `7`. Raises InputError for a number in scientific notation, which may merge distinct nodes."""
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(name):
        raise InputError(f"node {name} is a number that a spreadsheet may have rounded; format its column as text")
    return _INTEGER_WITH_DECIMALS_PATTERN.sub(r"\1", name)


def _check_letter_case(names: Iterable[str]) -> None:
    """Raise InputError for names such as `N01` and `n01`, which would split one node's evidence."""
    spellings: dict[str, str] = {}
    for name in names:
        if (other_name := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"nodes {other_name[:40]!r} and {name[:40]!r} differ only in letter case; rename one")


class _ReplayedFleet:
    """Converts trace rows into watcher input and base station messages."""

    def __init__(self, round_seconds: float, positions: Mapping[str, Position]) -> None:
        self.base_station = BaseStation(round_seconds, format_trace_time, authenticated=False)
        self.message_counts: dict[str, int] = {}  # has a key for every enrolled node
        self._positions = {_normalise_name(name): position for name, position in positions.items()}
        self._slot_seconds = round_seconds / SLOTS_PER_ROUND
        self._watchers: dict[str, Watcher] = {}
        self._active_observers: set[str] = set()
        self._pending_readings: list[tuple[str, float, dict[str, float]]] = []
        self._last_readings: dict[str, tuple[float, dict[str, float]]] = {}

    def _enrol_new_nodes(self, name_column: Sequence[str]) -> tuple[Sequence[str], set[str]]:
        """Return the column with normalised names, and the set of those names."""
        names = set(name_column)
        if names <= self.message_counts.keys():
            return name_column, names
        normalised = {name: _normalise_name(name) for name in names}
        for name in sorted(set(normalised.values()).difference(self.message_counts)):
            if len(self.message_counts) >= MAX_TRACE_NODES:
                raise InputError(f"the logs name over {MAX_TRACE_NODES} nodes; are the columns in the right order?")
            self.base_station.enrol_node(name, position=self._positions.get(name))
            self.message_counts[name] = 0
            self._watchers[name] = Watcher(name, capacity=MAX_LINKS_PER_NODE)
        return [normalised[name] for name in name_column], set(normalised.values())

    def add_link_rows(self, columns: TraceColumns, origin_time: float) -> None:
        """A row's slot number since `origin_time` serves as the packet's digest and counter."""
        times = columns[0]
        observers, observer_names = self._enrol_new_nodes(columns[1])
        senders, sender_names = self._enrol_new_nodes(columns[2])
        self._active_observers |= observer_names
        slots = ((np.fromiter(times, float) - origin_time) / self._slot_seconds).astype(np.int64).tolist()
        clipped_rssi = np.fmin(np.fmax(np.fromiter(columns[3], float), -MAX_ABSOLUTE_RSSI_DBM), MAX_ABSOLUTE_RSSI_DBM)
        rssi_column = clipped_rssi.round().astype(int).tolist()
        watchers = self._watchers
        for observer, sender, rssi, slot in zip(observers, senders, rssi_column, slots, strict=True):
            watchers[observer].hear(sender, rssi, slot, slot)
        for name in sender_names:
            self.base_station.record_activity(name, times[-1])

    def add_reading_rows(self, columns: TraceColumns, quantities: Sequence[str]) -> None:
        """Merge a node's rows within one slot into one message; the first value of each quantity wins."""
        names, _ = self._enrol_new_nodes(columns[1])
        for timestamp, name, *cells in zip(columns[0], names, *columns[2:], strict=True):
            values = {quantity: cell for quantity, cell in zip(quantities, cells, strict=True) if cell is not None}
            if last_reading := self._last_readings.get(name):
                last_time, last_values = last_reading
                if timestamp - last_time < self._slot_seconds:
                    last_values.update(values | last_values)
                    continue
            self._last_readings[name] = (timestamp, values)
            self._pending_readings.append((name, timestamp, values))

    def close_round(self, start_time: float, now: float) -> list[TrustStateChanged]:
        """`start_time` is the start of the trace, which serves as every node's boot time."""
        for name, timestamp, values in self._pending_readings:
            count = self.message_counts[name] = self.message_counts[name] + 1
            message = AuthenticatedMessage(count, start_time, count, count, timestamp - start_time, values)
            self.base_station.receive_message(name, timestamp, message)
        self._pending_readings.clear()
        for name in sorted(self._active_observers):
            if report := self._watchers[name].close_round():
                self.base_station.receive_report(name, report)
        self._active_observers.clear()
        return [event for event in self.base_station.poll_events(now) if isinstance(event, TrustStateChanged)]


def _resolve_round_seconds(links: TraceReader, readings: TraceReader, round_seconds: float | None) -> float:
    links.inspect_times(2, round_seconds)
    readings.inspect_times(1, round_seconds)
    hint = ""
    if round_seconds is None:
        round_seconds = links.period or readings.period or DEFAULT_ROUND_SECONDS
        hint = " (the median time between rows; is t in seconds, or written as a date?)"
    if not MIN_ROUND_SECONDS <= round_seconds < MAX_ROUND_SECONDS:
        limits = f"{MIN_ROUND_SECONDS:g} to {MAX_ROUND_SECONDS:g} seconds"
        raise InputError(f"a round must last from {limits}, not {round_seconds:g}{hint}")
    return round_seconds


@defer_garbage_collection()
def replay_traces(
    links: TraceReader,
    readings: TraceReader | None = None,
    quantities: Sequence[str] = (),
    round_seconds: float | None = None,
    positions: Mapping[str, Position] | None = None,
) -> ReplayResult:
    """Run ComDet on two traces. Raises InputError for unusable times, names or positions.

    `links` has the columns time, observer, sender and RSSI. `readings` has time, node and `quantities`, with None
    for an empty cell. `round_seconds` defaults to the median interval between the rows of one link or node.
    """
    readings = readings or TraceReader(())
    round_seconds = _resolve_round_seconds(links, readings, round_seconds)
    tolerance_s = REORDER_TOLERANCE_ROUNDS * round_seconds
    fleet = _ReplayedFleet(round_seconds, positions or {})
    result = ReplayResult(round_seconds)
    start_time = None
    while times := [time for trace in (links, readings) if (time := trace.peek_time(tolerance_s)) is not None]:
        next_time = min(times)
        if start_time is None:
            start_time = next_time - round_seconds / 2
            fleet.base_station.poll_events(start_time)
        end_time = start_time + round_seconds * ((next_time - start_time) // round_seconds + 1)
        if end_time <= next_time:  # from rounding error
            end_time += round_seconds
        if not end_time > next_time:
            raise InputError(f"t = {next_time:g} is out of range for rounds of {round_seconds:g} s; is t in seconds?")
        for columns in links.read_until(end_time, tolerance_s):
            fleet.add_link_rows(columns, start_time - tolerance_s)
        for columns in readings.read_until(end_time, tolerance_s):
            fleet.add_reading_rows(columns, quantities)
        result.round_count += 1
        for change in fleet.close_round(start_time, end_time):
            if change.state != "trusted" or change.node in result.states:
                result.state_changes.append(change)
            result.states[change.node] = change.state
    check_time_bases(links, readings, round_seconds)
    names = fleet.message_counts.keys()
    _check_letter_case([*names, *map(_normalise_name, positions or ())])
    if positions and names and names.isdisjoint(map(_normalise_name, positions)):
        raise InputError(f"none of the nodes that have a position, such as {min(positions)[:40]!r}, is in the logs")
    result.row_count = links.row_count + readings.row_count
    result.states = {name: fleet.base_station.get_state(name) for name in names}
    return result
