"""Tests whether other sensors corroborate an anomalous reading, which makes it a real event.

Air that warms loses relative humidity, so a node's humidity is a second sensor for its temperature.
"""

from math import nan
from typing import Any, NamedTuple

import numpy as np

from lipgate_gateway.comdet.detectors.sensor_readings.series_table import (
    MEDIUM_HORIZON,
    SHORT_HORIZON,
    Array,
    ReadingSeries,
    SeriesTable,
)

MIN_CORROBORATING_SENSORS = 2
MIN_SHARED_FRACTION = 0.4  # of a change that another sensor must show to corroborate it
MIN_ONSET_FRACTION = 0.15  # of a change that a sensor must show for the change to count as in progress there
MIN_SITE_FRACTION = 0.25
TYPICAL_RH_PER_DEGREE = 3.0
MIN_RH_PER_DEGREE = 1.0  # for the humidity to confirm a temperature change
NEGLIGIBLE_RH_PER_DEGREE = 0.4
MAX_SAME_AIR_RH = 2.5  # the largest difference in humidity excess between nodes in the same air
MAX_HUMIDITY_RH = 100
CLOSE_PEER_COUNT = 5
EVENT_ROUNDS = 240  # the time constant with which a corroborated change enters the baselines
MAX_SILENT_INTERVALS = 32
MAX_SILENT_ROUNDS = 32


class Corroboration(NamedTuple):
    agreeing_count: int
    silent_count: int  # nearby sensors with no reading since the onset


def compute_rh_per_degree(table: SeriesTable, row: int, changes: Array) -> float:
    """Return the fall in the node's humidity per degree of temperature rise, or NaN if unknown."""
    temperature_change = changes[table.temperature_row[row]]
    humidity_change = changes[table.humidity_row[row]]
    return float(-humidity_change / temperature_change) if temperature_change else nan


def is_saturated(humidities: Any) -> Any:
    """Return whether each of `humidities` (an array or a scalar) is at a limit, where it shows no further change."""
    return (humidities == 0) | (humidities == MAX_HUMIDITY_RH)


def compute_humidity_excess(table: SeriesTable) -> Array:
    """Return, for each row, the node's humidity minus its baseline, or NaN if unknown."""
    excess = table.value - table.own_baseline[:, MEDIUM_HORIZON]
    excess[is_saturated(table.value)] = nan
    result: Array = excess.take(table.humidity_row)
    return result


def is_partly_corroborated(table: SeriesTable, series: ReadingSeries) -> bool:
    """Return True if the humidity confirms a temperature's short-horizon residual, but not its medium-horizon one."""
    recent_ratio = compute_rh_per_degree(table, series.row, table.residual[:, SHORT_HORIZON])
    lasting_ratio = compute_rh_per_degree(table, series.row, table.residual[:, MEDIUM_HORIZON])
    is_temperature = bool(table.temperature_row[series.row] == series.row)
    return is_temperature and abs(lasting_ratio) < NEGLIGIBLE_RH_PER_DEGREE <= recent_ratio


def count_corroborating_sensors(
    table: SeriesTable, series: ReadingSeries, horizon: int, change: float, peer_residuals: Array, round_index: int
) -> Corroboration:
    """Count the nearby sensors that show `change` too.

    One more is counted if the humidity confirms the temperature both at this node and at an agreeing one.
    """
    row = series.row
    is_jump = bool(series.temperature_jump)
    peers = table.peer_rows[row]
    nearby_rows = peers[peers > 0] if series.node.position else np.array(table.list_nearby_rows(series), np.intp)
    changes = table.value - table.own_baseline[:, SHORT_HORIZON] if is_jump else table.residual[:, horizon]
    rh_per_degree = 0 if is_jump else compute_rh_per_degree(table, row, changes)
    is_humidity_confirmed = rh_per_degree >= MIN_RH_PER_DEGREE
    is_temperature_only = rh_per_degree < NEGLIGIBLE_RH_PER_DEGREE and table.temperature_row[row] == row

    def select_agreeing_rows(rows: Array) -> set[int]:
        is_active = table.last_round[rows] > round_index - MAX_SILENT_INTERVALS * table.interval[rows]
        agrees = ~table.is_confirmed_anomaly[rows] & (changes[rows] / change >= MIN_SHARED_FRACTION)
        if is_jump:  # a real step reaches all sensors at the same time
            first_round, last_round = table.large_step_rounds[row]
            step_rounds = table.large_step_rounds[rows]
            agrees &= (step_rounds[:, 0] <= last_round) & (step_rounds[:, 1] >= first_round)
        if is_humidity_confirmed:  # a neighbour with a falsified temperature may still report the true humidity
            agrees |= changes[table.humidity_row[rows]] / changes[table.humidity_row[row]] >= MIN_SHARED_FRACTION
        agrees &= ~table.is_independent[rows] | (np.abs(changes[rows] / change) <= 1 / MIN_SHARED_FRACTION)
        return set(rows[is_active & agrees].tolist())

    def has_confirming_humidity(other_row: int) -> bool:
        return compute_rh_per_degree(table, other_row, changes) >= MIN_RH_PER_DEGREE

    agreeing = select_agreeing_rows(nearby_rows)
    if not is_jump:
        agreeing |= set(peers[peer_residuals / change <= 1 - MIN_SHARED_FRACTION].tolist())
    if is_jump or is_humidity_confirmed or round_index < series.fast_onset_round + EVENT_ROUNDS:
        if len(agreeing) == 1:  # the event may extend beyond this series' peers
            agreeing |= select_agreeing_rows(table.peer_rows[min(agreeing)]) - {row}
    else:  # slow changes coincide by chance more often, so they must be simultaneous and close
        recent_change = table.residual[row, SHORT_HORIZON]
        if recent_change / change > MIN_ONSET_FRACTION:
            recent_changes = table.residual[:, SHORT_HORIZON]
            agreeing = {other for other in agreeing if recent_changes[other] / recent_change >= MIN_SHARED_FRACTION / 2}
        if len(agreeing) == MIN_CORROBORATING_SENSORS and series.node.position:
            distances = np.linalg.norm(table.position[nearby_rows] - series.node.position, axis=1)
            close_rows = set(nearby_rows[np.argsort(distances)[:CLOSE_PEER_COUNT]].tolist())
            agreeing = set() if is_temperature_only else agreeing & close_rows
    if is_temperature_only:  # real heating elsewhere does not explain a change without a humidity change
        agreeing = {other for other in agreeing if not has_confirming_humidity(other)}
    last_rounds = table.last_round[nearby_rows]
    onset_round = series.onset_round if series.anomaly_score else round_index
    is_silent = (last_rounds < onset_round) & (last_rounds > round_index - MAX_SILENT_ROUNDS)
    agreeing_count = len(agreeing)
    if is_humidity_confirmed and any(map(has_confirming_humidity, agreeing)):
        agreeing_count += 1
    return Corroboration(agreeing_count, len(set(nearby_rows[is_silent].tolist()) - agreeing))


def is_spreading_to_peer(table: SeriesTable, series: ReadingSeries, change: float) -> bool:
    peers = table.peer_rows[series.row]
    shows_onset = table.residual[peers, SHORT_HORIZON] / change >= MIN_ONSET_FRACTION
    return bool((shows_onset & ~table.is_confirmed_anomaly[peers] & ~table.is_independent[peers]).any())


def matches_site_trend(table: SeriesTable, series: ReadingSeries, horizon: int, change: float) -> bool:
    """Return True if MIN_SITE_FRACTION of the site changed like `series`, so that the event is at its peers."""
    row = series.row
    site_rows = table.sample_site_rows(series)
    site_rows = site_rows[table.is_trusted[site_rows] & (site_rows != row)]
    site_changes = table.value[site_rows] - table.own_baseline[site_rows, horizon]
    own_change = table.value[row] - table.own_baseline[row, horizon]
    matches = np.abs(site_changes - own_change) < MIN_SHARED_FRACTION * abs(change)
    if table.temperature_row[row] == row:  # its humidity may show that it is inside the event too
        humidity_excess = compute_humidity_excess(table)
        matches &= ~(np.abs(humidity_excess[site_rows] - humidity_excess[row]) > MAX_SAME_AIR_RH)
    return bool(matches.sum() >= max(MIN_CORROBORATING_SENSORS, MIN_SITE_FRACTION * len(site_rows)))
