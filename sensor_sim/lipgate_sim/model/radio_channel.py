"""The radio channel: path loss, shadowing, drift, fading, noise and burst losses. One step is one round."""

import numpy as np
from numpy.typing import NDArray

RSSI_AT_ONE_METRE_DBM = -51.0
PATH_LOSS_EXPONENT = 3.5
SHADOWING_STD_DB = 4.0
MAX_SHADOWING_DB = 2.5 * SHADOWING_STD_DB
TRACKING_MARGIN_DB = 8  # paths further below the sensitivity are not modelled
MAX_OBSTRUCTION_DISTANCE_M = 40

# Fitted to 19 motes in a library by day; see `benchmarks/comdet.py fit`. A `LOG_STD` is the spread between links.
NOISE_STD_DB = 0.5
NOISE_LOG_STD = 0.6
DRIFT_STD_DB = 1.8
DRIFT_LOG_STD = 0.5
DRIFT_TIME_CONSTANT_ROUNDS = 215
FADE_START_PROBABILITY = 0.003
FADE_END_PROBABILITY = 0.6
MEAN_FADE_DB = 4.0
LOSS_AUTOCORRELATION = 0.35

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]


def sample_losses(was_lost: BoolArray, loss: float, rng: np.random.Generator) -> BoolArray:
    """Advance two-state (Gilbert) chains whose stationary loss probability is `loss`."""
    return rng.random(len(was_lost), np.float32) < loss * (1 - LOSS_AUTOCORRELATION) + LOSS_AUTOCORRELATION * was_lost


class RadioChannel:
    """Radios are indices into `positions`. Path p joins two radios, and its two directions are links 2p and 2p + 1."""

    def __init__(self, positions: FloatArray, range_m: float, loss: float, rng: np.random.Generator) -> None:
        self.positions = np.empty((0, 2))
        self.sensitivity = RSSI_AT_ONE_METRE_DBM - 10 * PATH_LOSS_EXPONENT * np.log10(range_m)
        self._loss = loss
        self._rng = rng
        # By path.
        self.mean_rssi = np.empty(0)
        self._drift = np.empty(0)
        self._drift_std = np.empty(0)
        self._fade = np.empty(0)
        # By link.
        self.source: IndexArray = np.empty(0, np.intp)
        self.target: IndexArray = np.empty(0, np.intp)
        self.rssi = np.empty(0)
        self.is_lost = np.empty(0, bool)
        self._noise_std = np.empty(0)
        self.add_radios(positions)

    def add_radios(self, positions: FloatArray) -> int:
        """Return the index of the first new radio."""
        rng = self._rng
        first_radio = len(self.positions)
        self.positions = np.concatenate([self.positions, positions])
        endpoints, mean_rssi = self._sample_paths(first_radio)
        path_count = len(mean_rssi)
        drift_std = DRIFT_STD_DB * rng.lognormal(0, DRIFT_LOG_STD, path_count)
        self.source = np.concatenate([self.source, endpoints.ravel()])
        self.target = np.concatenate([self.target, endpoints[:, ::-1].ravel()])
        self.mean_rssi = np.concatenate([self.mean_rssi, mean_rssi])
        self._drift_std = np.concatenate([self._drift_std, drift_std])
        self._drift = np.concatenate([self._drift, drift_std * rng.standard_normal(path_count)])
        self._fade = np.concatenate([self._fade, np.zeros(path_count)])
        noise_std = NOISE_STD_DB * rng.lognormal(0, NOISE_LOG_STD, 2 * path_count)
        self._noise_std = np.concatenate([self._noise_std, noise_std])
        self.is_lost = np.concatenate([self.is_lost, rng.random(2 * path_count) < self._loss])
        self.rssi = np.concatenate([self.rssi, np.repeat(mean_rssi, 2)])
        self._links_by_source = np.argsort(self.source, kind="stable")
        self._source_offsets = np.searchsorted(self.source[self._links_by_source], np.arange(len(self.positions) + 1))
        return first_radio

    def _sample_paths(self, first_radio: int) -> tuple[IndexArray, FloatArray]:
        """Return the endpoints and mean RSSI of the paths from each new radio to the radios with a lower index."""
        min_rssi = self.sensitivity - TRACKING_MARGIN_DB
        max_distance = 10 ** ((RSSI_AT_ONE_METRE_DBM + MAX_SHADOWING_DB - min_rssi) / (10 * PATH_LOSS_EXPONENT))
        radios_by_x = np.argsort(self.positions[:, 0], kind="stable")
        sorted_x = self.positions[radios_by_x, 0]
        endpoints = []
        mean_rssi = []
        for radio in range(first_radio, len(self.positions)):
            start, stop = np.searchsorted(sorted_x, self.positions[radio, 0] + np.array([-max_distance, max_distance]))
            others = radios_by_x[start:stop][radios_by_x[start:stop] < radio]
            distances = np.maximum(np.hypot(*(self.positions[others] - self.positions[radio]).T), 1)
            is_in_range = distances < max_distance
            others = others[is_in_range]
            path_loss = 10 * PATH_LOSS_EXPONENT * np.log10(distances[is_in_range])
            rssi = RSSI_AT_ONE_METRE_DBM - path_loss + self._rng.normal(0, SHADOWING_STD_DB, len(others))
            is_tracked = rssi > min_rssi
            endpoints.append(np.stack([others[is_tracked], np.full(int(is_tracked.sum()), radio)], axis=1))
            mean_rssi.append(rssi[is_tracked])
        return np.concatenate(endpoints), np.concatenate(mean_rssi)

    def advance_round(self) -> None:
        rng = self._rng
        path_count = len(self.mean_rssi)
        decay = np.exp(-1 / DRIFT_TIME_CONSTANT_ROUNDS)
        self._drift = decay * self._drift + np.sqrt(1 - decay**2) * self._drift_std * rng.standard_normal(path_count)
        uniform = rng.random(path_count, np.float32)
        self._fade[uniform < FADE_END_PROBABILITY] = 0
        fading_paths = np.flatnonzero(uniform < FADE_START_PROBABILITY)
        self._fade[fading_paths] = rng.exponential(MEAN_FADE_DB, len(fading_paths))
        noise = self._noise_std * rng.standard_normal(2 * path_count, np.float32)
        self.rssi = np.repeat(self.mean_rssi + self._drift - self._fade, 2) + noise
        self.is_lost = sample_losses(self.is_lost, self._loss, rng)

    def get_outgoing_links(self, radio: int) -> IndexArray:
        return self._links_by_source[self._source_offsets[radio] : self._source_offsets[radio + 1]]

    def find_link(self, source: int, target: int) -> int | None:
        links = self.get_outgoing_links(source)
        matches = links[self.target[links] == target]
        return int(matches[0]) if len(matches) else None

    def compute_receptions(self, radios: IndexArray, gains_db: FloatArray) -> tuple[IndexArray, IndexArray, IndexArray]:
        """For one packet from each of `radios`, return each reception's packet index, receiving radio and RSSI."""
        link_counts = self._source_offsets[radios + 1] - self._source_offsets[radios]
        packets = np.repeat(np.arange(len(radios)), link_counts)
        offsets = np.repeat(self._source_offsets[radios] - (np.cumsum(link_counts) - link_counts), link_counts)
        links = self._links_by_source[np.arange(len(packets)) + offsets]
        rssi = np.rint(self.rssi[links] + gains_db[packets])
        is_received = (rssi >= self.sensitivity) & ~self.is_lost[links]
        return packets[is_received], self.target[links[is_received]], rssi[is_received].astype(np.intp)

    def find_crossing_paths(self, start: FloatArray, end: FloatArray) -> IndexArray:
        """Return the paths whose line of sight intersects the segment from `start` to `end`."""
        nearby_radios = np.flatnonzero(np.abs(self.positions[:, 0] - start[0]) < MAX_OBSTRUCTION_DISTANCE_M)
        paths = np.flatnonzero(np.isin(self.source[::2], nearby_radios, kind="table"))
        sources = self.positions[self.source[2 * paths]]
        targets = self.positions[self.target[2 * paths]]
        straddles_segment: BoolArray = _is_left_of(start, end, sources) != _is_left_of(start, end, targets)
        straddles_path: BoolArray = _is_left_of(sources, targets, start) != _is_left_of(sources, targets, end)
        return paths[straddles_segment & straddles_path]


def _is_left_of(start: FloatArray, end: FloatArray, point: FloatArray) -> BoolArray:
    direction = end - start
    offset = point - start
    return direction[..., 0] * offset[..., 1] > direction[..., 1] * offset[..., 0]
