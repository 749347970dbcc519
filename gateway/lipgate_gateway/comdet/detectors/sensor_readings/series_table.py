"""The fleet's readings as column arrays, with a row for each quantity of each node, and each row's peers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipgate_gateway.comdet.detectors.sensor_readings.peer_index import PEER_COUNT, PeerIndex, list_adjacent_rows
from lipgate_gateway.comdet.detectors.sensor_readings.quantities import MIN_CHANGES, QuantityKind, classify_quantity
from lipgate_gateway.comdet.events import Position
from lipgate_gateway.comdet.node_state import NEVER, NodeState
from lipgate_gateway.comdet.trust_state import DISTRUSTED_STATES

HORIZON_READINGS = (16, 720, 40000)  # the time constants of the three baselines
SHORT_HORIZON = 0
MEDIUM_HORIZON = 1
LONG_HORIZON = 2
MIN_PEERS = 3
MAX_SERIES_PER_NODE = 8  # temperatures and humidities are admitted up to twice this count
MIN_PAIR_SAMPLES = 12  # before a pair of peers has a baseline
WARMUP_PAIR_SAMPLES = 24  # averaged with equal weights
PEER_SELECTION_STAGGER = 6  # readings over which a fleet that starts together selects its peers
SITE_SAMPLE_ROWS = 256
INITIAL_ROW_COUNT = 16

type Array = NDArray[Any]
type PeerBaselines = dict[str, list[float]]  # peer name -> baseline difference for each horizon


@dataclass(slots=True, eq=False)
class ReadingSeries:
    """The scalar state of one quantity of one node."""

    node: NodeState
    quantity: str
    row: int
    location: tuple[Position | None, str] | None = None  # position and room, as last indexed
    peer_version: int = -1  # the table's version when the peers were selected
    anomaly_score: float = 0.0
    onset_time: float = 0.0
    onset_round: int = 0
    fast_onset_round: int = NEVER  # the last onset that showed on the short horizon
    temperature_jump: float = 0.0  # a step that the humidity does not explain, while it is being evaluated
    confirmation_round: int = NEVER  # before this round, the anomaly may still prove to be the start of a real event


def compute_peer_median(values: Array) -> tuple[Array, Array]:
    """Return the median over the last axis, ignoring NaN, and whether each row has MIN_PEERS values.

    `values` has shape (row, horizon, peer).
    """
    sorted_values = values.copy()
    sorted_values.sort()
    counts = (~np.isnan(sorted_values[:, 0])).sum(1)
    offsets = np.arange(0, sorted_values.size, PEER_COUNT).reshape(values.shape[:2])
    lower = sorted_values.take(offsets + (counts[:, None] - 1 >> 1))
    upper = sorted_values.take(offsets + (counts[:, None] >> 1))
    return (lower + upper) / 2, counts >= MIN_PEERS


def _create_column(default: float, *shape: int) -> Array:
    return np.full((INITIAL_ROW_COUNT, *shape), default)


class SeriesTable:
    """Every array attribute is a column. Row 0 keeps the default values, and stands for "no peer"."""

    def __init__(self) -> None:
        horizon_count = len(HORIZON_READINGS)
        self.value = _create_column(np.nan)
        self.last_round = _create_column(NEVER)
        self.interval = _create_column(1.0)  # mean number of rounds between readings
        self.reading_count = _create_column(0)
        self.rise_count = _create_column(0)
        self.fall_count = _create_column(0)
        self.last_step = _create_column(0.0)
        self.mean_step = _create_column(0.0)  # of the magnitudes of the recent small steps
        self.large_step_rounds = _create_column(NEVER, 2)  # of the readings before and after the last large step
        self.quantity_id = _create_column(0)
        self.min_change = _create_column(np.nan)  # NaN unless the quantity is in MIN_CHANGES
        self.temperature_row = _create_column(0)  # set on both rows of a node with a temperature and a humidity
        self.humidity_row = _create_column(0)
        self.position = _create_column(np.nan, 3)
        self.own_baseline = _create_column(np.nan, horizon_count)
        self.residual = _create_column(0.0, horizon_count)  # median over the peers
        self.noise_variance = _create_column(0.0, horizon_count)  # mean square of `residual`
        self.noise_threshold = _create_column(0.0, horizon_count)  # a smaller residual is not anomalous
        self.peer_rows = _create_column(0, PEER_COUNT)
        self.pair_baseline = _create_column(0.0, horizon_count, PEER_COUNT)  # of value minus peer value
        self.pair_samples = _create_column(0.0, PEER_COUNT)
        self.is_trusted = _create_column(False)
        self.is_independent = _create_column(False)  # it does not follow its peers, so it is not compared with them
        self.has_open_step = _create_column(False)
        self.is_under_evaluation = _create_column(False)
        self.is_confirmed_anomaly = _create_column(False)  # such a series corroborates no other

        self.series_by_row: dict[int, ReadingSeries] = {}
        self.series_by_node: dict[str, dict[str, ReadingSeries]] = {}
        self._free_rows = list(range(INITIAL_ROW_COUNT - 1, 0, -1))
        self._quantity_ids: dict[str, int] = {}
        self._unresolved_peers: list[tuple[ReadingSeries, PeerBaselines]] = []
        self._indexes: dict[str, PeerIndex] = {}
        self._version = 0  # incremented when a series is added, removed or relocated
        self._indexed_version = 0

    def _get_columns(self) -> dict[str, Array]:
        return {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}

    def get_node_series(self, name: str) -> Mapping[str, ReadingSeries]:
        return self.series_by_node.get(name, {})

    def add_series(self, node: NodeState, quantity: str) -> ReadingSeries | None:
        """Return None if `quantity` is not evaluated, or if the node has too many series."""
        node_series = self.series_by_node.setdefault(node.name, {})
        kind = classify_quantity(quantity)
        max_series = 2 * MAX_SERIES_PER_NODE if kind in MIN_CHANGES else MAX_SERIES_PER_NODE
        if kind is None or len(node_series) >= max_series:
            return None
        row = self._allocate_row()
        series = self.series_by_row[row] = node_series[quantity] = ReadingSeries(node, quantity, row)
        self.quantity_id[row] = self._quantity_ids.setdefault(quantity, len(self._quantity_ids) + 1)
        self.min_change[row] = MIN_CHANGES.get(kind, np.nan)
        rows_by_kind = {classify_quantity(name): other.row for name, other in node_series.items()}
        if QuantityKind.TEMPERATURE in rows_by_kind and QuantityKind.HUMIDITY in rows_by_kind:
            paired_rows = [rows_by_kind[QuantityKind.TEMPERATURE], rows_by_kind[QuantityKind.HUMIDITY]]
            self.temperature_row[paired_rows] = rows_by_kind[QuantityKind.TEMPERATURE]
            self.humidity_row[paired_rows] = rows_by_kind[QuantityKind.HUMIDITY]
        self.update_node(node)
        return series

    def _allocate_row(self) -> int:
        if not self._free_rows:
            row_count = len(self.value)
            for name, column in self._get_columns().items():
                setattr(self, name, np.concatenate([column, column[[0] * row_count]]))
            self._free_rows = list(range(2 * row_count - 1, row_count - 1, -1))
        return self._free_rows.pop()

    def update_node(self, node: NodeState) -> None:
        """Record the node's location, and whether it may serve as a peer."""
        for series in self.get_node_series(node.name).values():
            self.is_trusted[series.row] = node.trust.state not in DISTRUSTED_STATES
            if series.location != (node.position, node.room):
                series.location = (node.position, node.room)
                self.position[series.row] = node.position or np.nan
                self._version += 1

    def remove_node(self, node: NodeState) -> list[int]:
        """Free the node's rows, and return them."""
        rows = [series.row for series in self.series_by_node.pop(node.name, {}).values()]
        for row in rows:
            is_reference = self.peer_rows == row
            self.peer_rows[is_reference] = 0
            self.pair_samples[is_reference] = 0
            for column in self._get_columns().values():
                column[row] = column[0]
            del self.series_by_row[row]
            self._version += 1
        self._free_rows += rows
        return rows

    def _get_index(self, quantity: str) -> PeerIndex:
        if self._indexed_version != self._version:
            self._indexes = {}
            self._indexed_version = self._version
        if quantity not in self._indexes:
            rows = np.flatnonzero(self.quantity_id == self._quantity_ids[quantity]).tolist()
            rooms = [self.series_by_row[row].node.room for row in rows]
            self._indexes[quantity] = PeerIndex(rows, rooms, self.position[rows])
        return self._indexes[quantity]

    def sample_site_rows(self, series: ReadingSeries) -> Array:
        """Return an evenly spaced sample of all rows with the quantity of `series`."""
        rows = self._get_index(series.quantity).rows
        return np.array(rows[:: len(rows) // SITE_SAMPLE_ROWS + 1])

    def list_nearby_rows(self, series: ReadingSeries) -> list[int]:
        """For a node without a position: its room, its radio neighbours by RSSI, or else the adjacent rows."""
        node = series.node
        index = self._get_index(series.quantity)
        links = sorted([*node.witness_links.values(), *node.observed_links.values()], key=lambda link: -link.baseline)
        names = dict.fromkeys(link.sender.name if link.witness is node else link.witness.name for link in links)
        rows = list_adjacent_rows(index.rows_by_room[node.room], series.row) if node.room else []
        rows += [other.row for name in names if (other := self.get_node_series(name).get(series.quantity))]
        if len(set(rows)) < MIN_PEERS:
            rows += list_adjacent_rows(index.rows, series.row)
        return list(dict.fromkeys(rows))

    def select_peers(self, row: int) -> None:
        """Select the nearest rows by position. Without a position, keep the learnt peers and fill empty slots."""
        series = self.series_by_row[row]
        current_peers = self.peer_rows[row].tolist()
        if series.node.position:
            if series.peer_version == self._version:
                return
            selected = self._get_index(series.quantity).find_nearest_rows(series.node.position, row)
        elif self.reading_count[row] < MIN_PAIR_SAMPLES + PEER_SELECTION_STAGGER:
            selected = self.list_nearby_rows(series)[:PEER_COUNT]
        elif 0 in current_peers:
            candidates = dict.fromkeys(current_peers + self.list_nearby_rows(series))
            selected = [peer for peer in candidates if peer][:PEER_COUNT]
        else:
            return
        series.peer_version = self._version
        new_peers = [peer for peer in selected if peer not in current_peers]
        for slot, peer in enumerate(current_peers):
            if peer not in selected:
                self.peer_rows[row, slot] = new_peers.pop() if new_peers else 0
                self.pair_samples[row, slot] = 0
                self.pair_baseline[row, :, slot] = 0

    def count_learnt_peers(self, series: ReadingSeries) -> int:
        self.resolve_restored_peers()
        return int(np.count_nonzero(self.pair_samples[series.row] >= MIN_PAIR_SAMPLES))

    def get_peer_baselines(self, series: ReadingSeries) -> PeerBaselines:
        """Return the baselines of the pairs that have been learnt."""
        self.resolve_restored_peers()
        peers = self.peer_rows[series.row].tolist()
        sample_counts = self.pair_samples[series.row].tolist()
        baselines = self.pair_baseline[series.row].T.round(3).tolist()
        return {
            self.series_by_row[peer].node.name: baseline
            for peer, sample_count, baseline in zip(peers, sample_counts, baselines, strict=True)
            if sample_count >= MIN_PAIR_SAMPLES
        }

    def restore_peer_baselines(self, series: ReadingSeries, baselines: Mapping[str, list[float]]) -> None:
        """Queue `baselines` for `resolve_restored_peers`, since the peers' rows may not exist yet."""
        self._unresolved_peers.append((series, dict(baselines)))

    def resolve_restored_peers(self) -> None:
        while self._unresolved_peers:
            series, baselines = self._unresolved_peers.pop()
            row = series.row
            if self.series_by_row.get(row) is not series:  # reset since it was restored
                continue
            pairs = [
                (peer, baseline)
                for name, baseline in baselines.items()
                if (peer := self.get_node_series(name).get(series.quantity))
            ]
            for slot, (peer, baseline) in enumerate(pairs[:PEER_COUNT]):
                self.peer_rows[row, slot] = peer.row
                self.pair_samples[row, slot] = WARMUP_PAIR_SAMPLES
                self.pair_baseline[row, :, slot] = baseline
            if pairs:
                self.reading_count[row] = max(self.reading_count[row], MIN_PAIR_SAMPLES + PEER_SELECTION_STAGGER)
                self.rise_count[row] = self.reading_count[row] // 3
                self.fall_count[row] = self.reading_count[row] // 3
