"""Measures the noise of each series and of its site, and scales the series' thresholds accordingly."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lipgate_gateway.comdet.detectors.sensor_readings.corroboration import (
    MIN_CORROBORATING_SENSORS,
    MIN_SHARED_FRACTION,
)
from lipgate_gateway.comdet.detectors.sensor_readings.series_table import (
    LONG_HORIZON,
    SHORT_HORIZON,
    Array,
    SeriesTable,
    compute_peer_median,
)

UPDATE_INTERVAL_ROUNDS = 8
WARMUP_READINGS = 26  # up to this count, the noise is the largest residual so far
MIN_WARMUP_PAIR_SAMPLES = 3
NOISE_TIME_CONSTANT_UPDATES = 180
STORED_DECIMALS = 3
RMS_PER_MEAN_STEP = 2.5  # of the short-horizon residual, for a random walk
MIN_SITE_SERIES = 6  # of one quantity, for their median to describe the site

# Thresholds, for each horizon. A slow manipulation raises a node's own noise, so the long horizon ignores that.
OWN_NOISE_FACTORS = np.array([6.0, 4.0, 0.0])  # times the series' RMS residual
SITE_NOISE_FACTORS = np.array([10.0, 6.0, 6.0])  # times the recent peak of the site's median residual

# A series is independent beyond either limit. Both are in units of its minimum change.
MAX_LEVEL_DIFFERENCE = 3.5
MAX_SHORT_NOISE = 0.16
MAX_PEER_NOISE_RATIO = 2  # which the noise must also exceed


def update_noise(table: SeriesTable, round_index: int) -> None:
    """Sample the series with a recent reading. Call this every UPDATE_INTERVAL_ROUNDS."""
    rows = np.flatnonzero(table.last_round > round_index - UPDATE_INTERVAL_ROUNDS)
    is_warming_up = table.reading_count[rows] <= WARMUP_READINGS
    if np.count_nonzero(is_warming_up):
        _sample_warmup_noise(table, rows[is_warming_up])
    sampled_rows = rows[~is_warming_up & ~table.is_under_evaluation[rows] & ~table.has_open_step[rows]]
    variances = table.noise_variance[sampled_rows]
    # An event or an outlier counts as no more than the threshold.
    max_residuals = np.fmax(table.min_change[sampled_rows, None], table.noise_threshold[sampled_rows])
    squares = np.minimum(np.abs(table.residual[sampled_rows]), np.where(max_residuals, max_residuals, np.inf)) ** 2
    table.noise_variance[sampled_rows] = variances + (squares - variances) / NOISE_TIME_CONSTANT_UPDATES
    _update_thresholds(table, rows)
    _update_independence(table, rows)


def _sample_warmup_noise(table: SeriesTable, rows: Array) -> None:
    rows = rows[~table.is_under_evaluation[rows] & ~table.has_open_step[rows]]
    peers = table.peer_rows[rows]
    differences = table.value[rows, None] - table.value[peers] - table.pair_baseline[rows, SHORT_HORIZON]
    is_usable = table.pair_samples[rows] >= MIN_WARMUP_PAIR_SAMPLES
    residuals, has_enough_peers = compute_peer_median(np.where(is_usable, differences, np.nan)[:, None])
    changes = table.residual[:, SHORT_HORIZON].copy()
    changes[rows] = residuals[:, 0]
    is_shared = changes[peers] * residuals >= MIN_SHARED_FRACTION * residuals**2
    is_event = (is_shared.sum(1) >= MIN_CORROBORATING_SENSORS) & (
        np.abs(residuals[:, 0]) > MAX_SHORT_NOISE * table.min_change[rows]
    )
    is_sampled = has_enough_peers & ~is_event
    noise = np.maximum(np.abs(residuals[:, 0]), RMS_PER_MEAN_STEP * table.mean_step[rows])[is_sampled]
    rows = rows[is_sampled]
    table.noise_variance[rows] = np.maximum(table.noise_variance[rows], noise[:, None] ** 2)


def _update_thresholds(table: SeriesTable, rows: Array) -> None:
    decayed = table.noise_threshold[rows] * (1 - 1 / NOISE_TIME_CONSTANT_UPDATES)
    table.noise_threshold[rows] = np.maximum(decayed, OWN_NOISE_FACTORS * np.sqrt(table.noise_variance[rows]))
    quantity_ids = table.quantity_id[rows]
    for quantity_id in np.flatnonzero(np.bincount(quantity_ids) >= MIN_SITE_SERIES):
        site_rows = rows[quantity_ids == quantity_id]
        median_residuals = np.sort(np.abs(table.residual[site_rows]), axis=0)[(len(site_rows) - 1) // 2]
        site_thresholds = SITE_NOISE_FACTORS * median_residuals
        table.noise_threshold[site_rows] = np.maximum(table.noise_threshold[site_rows], site_thresholds)


def _update_independence(table: SeriesTable, rows: Array) -> None:
    """Mark the series whose level or noise is far from that of their peers, such as a freezer's."""
    statistics = np.column_stack([table.own_baseline[:, LONG_HORIZON], np.sqrt(table.noise_variance[:, SHORT_HORIZON])])
    statistics[0] = np.nan
    medians, has_enough_peers = compute_peer_median(statistics[table.peer_rows[rows]].swapaxes(1, 2))
    levels, noise = statistics[rows].T
    peer_levels, peer_noise = medians.T
    min_changes = table.min_change[rows]
    is_independent = np.abs(levels - peer_levels) > MAX_LEVEL_DIFFERENCE * min_changes
    is_independent |= noise > np.maximum(MAX_SHORT_NOISE * min_changes, MAX_PEER_NOISE_RATIO * peer_noise)
    table.is_independent[rows] = is_independent & has_enough_peers & ~table.is_under_evaluation[rows]
    table.is_independent[rows] |= table.is_independent[table.temperature_row[rows]]  # its humidity is in the same air


def serialise_noise(table: SeriesTable, row: int) -> dict[str, Any]:
    """Return the series' measured noise as JSON values, or `{}` during the warm-up."""
    if table.reading_count[row] <= WARMUP_READINGS:
        return {}
    return {
        "independent": bool(table.is_independent[row]),
        "mean_step": round(float(table.mean_step[row]), STORED_DECIMALS),
        "rms": np.sqrt(table.noise_variance[row]).round(STORED_DECIMALS).tolist(),
        "thresholds": table.noise_threshold[row].round(STORED_DECIMALS).tolist(),
    }


def restore_noise(table: SeriesTable, row: int, stored: Mapping[str, Any]) -> None:
    """Apply the result of `serialise_noise`. Without one, the warm-up is repeated."""
    if "rms" in stored:
        table.is_independent[row] = stored["independent"]
        table.mean_step[row] = stored["mean_step"]
        table.noise_variance[row] = np.square(stored["rms"])
        table.noise_threshold[row] = stored["thresholds"]
        table.reading_count[row] = WARMUP_READINGS + 1
