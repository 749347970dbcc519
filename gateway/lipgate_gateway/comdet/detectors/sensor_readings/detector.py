"""Detects falsified readings by comparison with nearby nodes, vectorised over the whole fleet.

Input: each decrypted reading, and the latest readings of up to eight peers.
Statistic: the median, over the peers, of the difference from the peer minus the baseline of that difference, for
three horizons. Weather and heating cancel in a difference; an offset or a drift does not.
Threshold: MIN_ANOMALOUS_READINGS readings beyond the quantity's minimum change, the measured noise, and
SCATTER_FACTOR times the scatter among the peers, unless other sensors corroborate the change.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import isnan
from typing import Any, override

import numpy as np

from lipgate_gateway.comdet.detectors.base import Detector, DetectorContext
from lipgate_gateway.comdet.detectors.sensor_readings import corroboration, noise
from lipgate_gateway.comdet.detectors.sensor_readings.corroboration import (
    EVENT_ROUNDS,
    MAX_SAME_AIR_RH,
    MIN_CORROBORATING_SENSORS,
    MIN_RH_PER_DEGREE,
    MIN_SHARED_FRACTION,
    NEGLIGIBLE_RH_PER_DEGREE,
    TYPICAL_RH_PER_DEGREE,
)
from lipgate_gateway.comdet.detectors.sensor_readings.min_change import MinChangeEstimator, apply_relative_minimum
from lipgate_gateway.comdet.detectors.sensor_readings.peer_index import PEER_COUNT
from lipgate_gateway.comdet.detectors.sensor_readings.quantities import MIN_CHANGES, QuantityKind
from lipgate_gateway.comdet.detectors.sensor_readings.series_table import (
    HORIZON_READINGS,
    MEDIUM_HORIZON,
    MIN_PAIR_SAMPLES,
    MIN_PEERS,
    PEER_SELECTION_STAGGER,
    SHORT_HORIZON,
    WARMUP_PAIR_SAMPLES,
    Array,
    ReadingSeries,
    SeriesTable,
    compute_peer_median,
)
from lipgate_gateway.comdet.detectors.sensor_readings.steps import MIN_STEP_FRACTION, StepDetector
from lipgate_gateway.comdet.events import AuthenticatedMessage
from lipgate_gateway.comdet.node_state import NEVER, NodeState
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode
from lipgate_gateway.comdet.views import ReadingView

SNAPSHOT_KEY = "readings"

MAX_ABSOLUTE_VALUE = 1e30
THRESHOLD_FACTORS = np.array([1.0, 1.4, 2.9])  # for each horizon, in units of the minimum change
SCATTER_FACTOR = 6.0
RETURN_FRACTION = 0.25  # a change that leaves less than this on the longest horizon is the end of an event
FAST_ONSET_FRACTION = 0.7  # of the minimum change
HOLD_RATIO = 0.6  # of the threshold, which keeps existing evidence
MIN_ANOMALOUS_READINGS = 4
DEFERRED_ANOMALOUS_READINGS = 14  # while peers are silent, or the change may be spreading
SCORE_DECAY_PER_READING = 0.25
RECOVERY_SCORE = 3.5  # below which the evidence is withdrawn
PROPAGATION_ROUNDS = 30  # within which a real event reaches the next sensors

# Ages in units of a series' own interval between readings.
MAX_COMPARISON_AGE = 5
MAX_LEARNING_AGE = 2
MAX_JUMP_AGE = 6
MAX_INTERVAL_GROWTH = 3
INTERVAL_TIME_CONSTANT_READINGS = 16
STEP_TIME_CONSTANT_READINGS = 32

MAX_BASELINE_STEP_FACTOR = 2  # times the minimum change; limits the effect of one outlier
FIRST_PEER_SELECTION_READING = 2
PEER_SELECTION_INTERVAL_READINGS = 64

_LEARNING_RATES = 1 / np.array(HORIZON_READINGS)
_EVENT_LEARNING_RATES = np.maximum(_LEARNING_RATES, 1 / EVENT_ROUNDS)
_FROZEN_LEARNING_RATES = np.zeros_like(_LEARNING_RATES)


def get_evidence_code(quantity: str) -> EvidenceCode:
    return EvidenceCode(f"reading {quantity}")


class SensorReadingDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._format_time = context.format_time
        self._table = SeriesTable()
        self._min_changes = MinChangeEstimator(self._table)
        self._steps = StepDetector(self._table, context.format_time)
        self._next_noise_round = noise.UPDATE_INTERVAL_ROUNDS
        self._rows_by_node: defaultdict[NodeState, dict[str, int]] = defaultdict(dict)
        self._pending_values: dict[int, float] = {}  # by row

    @override
    def observe_message(self, node: NodeState, message: AuthenticatedMessage, now: float, is_current: bool) -> None:
        if not (is_current and message.values):
            return
        rows = self._rows_by_node[node]
        for quantity, value in message.values.items():
            row = rows.get(quantity) or self._find_row(node, quantity)
            if row and -MAX_ABSOLUTE_VALUE <= value <= MAX_ABSOLUTE_VALUE:
                self._pending_values[row] = value

    def _find_row(self, node: NodeState, quantity: str) -> int:
        """Cache and return the row of the node's `quantity`, or return 0 if it is not evaluated."""
        series = self._table.get_node_series(node.name).get(quantity) or self._table.add_series(node, quantity)
        if series is None:
            return 0
        self._rows_by_node[node][quantity] = series.row
        return series.row

    @override
    def close_round(self, round_index: int, now: float) -> None:
        table = self._table
        table.resolve_restored_peers()
        if not self._pending_values:
            return
        self._process_readings(round_index, now)
        if round_index >= self._next_noise_round:
            self._next_noise_round = round_index + noise.UPDATE_INTERVAL_ROUNDS
            noise.update_noise(table, round_index)

    def _process_readings(self, round_index: int, now: float) -> None:
        table = self._table
        rows, values = self._store_pending_values(round_index)
        peers = table.peer_rows.take(rows, 0)
        baselines = table.pair_baseline.take(rows, 0)
        sample_counts = table.pair_samples.take(rows, 0)
        ages = (round_index - table.last_round) / table.interval
        is_comparable = (ages <= MAX_COMPARISON_AGE) & table.is_trusted & ~table.is_independent
        peer_values = np.where(is_comparable, table.value, np.nan).take(peers)
        differences = values[:, None] - peer_values
        pair_residuals = differences[:, None] - baselines  # (row, horizon, peer)
        is_warming_up = sample_counts < WARMUP_PAIR_SAMPLES
        has_warmup = np.count_nonzero(is_warming_up)
        learnt_residuals = pair_residuals
        if has_warmup:
            learnt_residuals = np.where(sample_counts[:, None] >= MIN_PAIR_SAMPLES, pair_residuals, np.nan)
        learnt_residuals = self._exclude_peers_in_other_air(learnt_residuals, rows, peers)
        min_changes, rates = self._evaluate_rows(rows, values, learnt_residuals, round_index, now)
        self._steps.close_round(round_index, now)

        own_baselines = table.own_baseline.take(rows, 0)
        table.own_baseline[rows] = own_baselines + (values[:, None] - own_baselines) * rates[..., 0]
        is_usable = (ages.take(peers) <= MAX_LEARNING_AGE) & ~np.isnan(differences) & (rates[:, SHORT_HORIZON] > 0)
        max_steps = MAX_BASELINE_STEP_FACTOR * min_changes[:, None, None]
        if has_warmup:
            rates = np.maximum(rates, (is_warming_up / (sample_counts + 1))[:, None])
            max_steps = np.where(sample_counts[:, None] > 0, max_steps, np.inf)
            table.pair_samples[rows] = sample_counts + (is_usable & is_warming_up)
        steps = np.fmin(np.fmax(pair_residuals, -max_steps), max_steps) * rates
        table.pair_baseline[rows] = np.add(baselines, steps, out=baselines, where=is_usable[:, None])

    def _store_pending_values(self, round_index: int) -> tuple[Array, Array]:
        """Move the round's readings into the table, and return their rows and values."""
        table = self._table
        pending = self._pending_values
        rows = np.fromiter(pending, np.intp, len(pending))
        values = np.fromiter(pending.values(), float, len(pending))
        pending.clear()
        steps = values - table.value[rows]
        table.rise_count[rows] += steps > 0
        table.fall_count[rows] += steps < 0
        is_first = np.isnan(table.own_baseline[rows, SHORT_HORIZON])
        if np.count_nonzero(is_first):
            table.own_baseline[rows[is_first]] = values[is_first, None]
        intervals = table.interval[rows]
        elapsed_rounds = round_index - table.last_round[rows]
        interval_errors = np.minimum(elapsed_rounds, MAX_INTERVAL_GROWTH * intervals) - intervals
        table.interval[rows] = intervals + interval_errors / INTERVAL_TIME_CONSTANT_READINGS
        table.value[rows] = values
        table.last_round[rows] = round_index
        previous_steps = table.last_step[rows]
        table.last_step[rows] = steps
        magnitudes = np.abs(steps)
        relative_steps = magnitudes / table.min_change[rows]
        for index in (relative_steps >= MIN_SHARED_FRACTION).nonzero()[0].tolist():
            row = rows[index]
            table.large_step_rounds[row] = (round_index - elapsed_rounds[index], round_index)
            if elapsed_rounds[index] < MAX_JUMP_AGE * intervals[index] and self._is_compared_temperature(row):
                self._check_temperature_jump(table.series_by_row[row], round_index)
                self._steps.observe_step(table.series_by_row[row], previous_steps[index])
        counts = table.reading_count[rows] = table.reading_count[rows] + 1
        mean_steps = table.mean_step[rows]
        step_errors = np.where(relative_steps < MIN_STEP_FRACTION, magnitudes - mean_steps, 0)
        table.mean_step[rows] = mean_steps + step_errors / np.minimum(counts, STEP_TIME_CONSTANT_READINGS)
        phases = counts - rows % PEER_SELECTION_STAGGER
        is_periodic = ((counts + rows) % PEER_SELECTION_INTERVAL_READINGS == 0) & (phases > MIN_PAIR_SAMPLES)
        for row in rows[(phases == FIRST_PEER_SELECTION_READING) | (phases == MIN_PAIR_SAMPLES) | is_periodic].tolist():
            table.select_peers(row)
        return rows, values

    def _is_compared_temperature(self, row: int) -> bool:
        table = self._table
        is_temperature = table.min_change[row] == MIN_CHANGES[QuantityKind.TEMPERATURE]
        has_baseline = table.reading_count[row] > WARMUP_PAIR_SAMPLES
        return bool(is_temperature and has_baseline and not table.is_independent[row])

    def _check_temperature_jump(self, series: ReadingSeries, round_index: int) -> None:
        """A temperature step without a humidity step is anomalous in itself, even during real heating."""
        table = self._table
        row = series.row
        steps = table.last_step
        humidity_row = table.humidity_row[row]
        if table.temperature_row[row] != row or table.last_round[humidity_row] != round_index:
            return
        is_saturated = corroboration.is_saturated(table.value[humidity_row])
        if is_saturated or corroboration.compute_rh_per_degree(table, row, steps) >= MIN_RH_PER_DEGREE:
            return
        step = float(steps[row])
        if series.temperature_jump * step < 0:  # the jump was reverted
            series.temperature_jump = 0
            return
        min_change = apply_relative_minimum(table.min_change[row], abs(table.value[row]))
        min_change = max(min_change, table.noise_threshold[row, SHORT_HORIZON])
        unexplained_step = step + float(steps[humidity_row]) / TYPICAL_RH_PER_DEGREE
        is_large = abs(step) >= FAST_ONSET_FRACTION * min_change and abs(unexplained_step) >= min_change
        if is_large and not table.is_confirmed_anomaly[row]:
            agreeing_count = np.count_nonzero(steps[table.peer_rows[row]] / step >= MIN_SHARED_FRACTION)
            if agreeing_count < PEER_COUNT / 2:
                series.temperature_jump = unexplained_step
                table.is_under_evaluation[row] = True

    def _exclude_peers_in_other_air(self, pair_residuals: Array, rows: Array, peers: Array) -> Array:
        """Mask a temperature's peers whose humidity has diverged from the node's, if MIN_PEERS remain."""
        humidity_excess = corroboration.compute_humidity_excess(self._table)
        is_excluded = np.abs(humidity_excess.take(peers) - humidity_excess.take(rows)[:, None]) > MAX_SAME_AIR_RH
        if not np.count_nonzero(is_excluded):
            return pair_residuals
        has_enough_peers = (np.isfinite(pair_residuals[:, SHORT_HORIZON]) & ~is_excluded).sum(1) >= MIN_PEERS
        is_excluded &= (has_enough_peers & (self._table.temperature_row.take(rows) == rows))[:, None]
        return np.where(is_excluded[:, None], np.nan, pair_residuals)

    def _evaluate_rows(
        self, rows: Array, values: Array, pair_residuals: Array, round_index: int, now: float
    ) -> tuple[Array, Array]:
        """Return each row's minimum change, and its baselines' learning rates with shape (row, horizon, 1)."""
        table = self._table
        residuals, has_enough_peers = compute_peer_median(pair_residuals)
        table.residual[rows[has_enough_peers]] = residuals[has_enough_peers]
        min_changes = self._min_changes.estimate_min_changes(rows, values)
        thresholds = min_changes[:, None] * THRESHOLD_FACTORS
        magnitudes = np.abs(residuals)
        # A slow temperature change has a lower threshold if the humidity does not show it.
        humidity_rows = table.humidity_row.take(rows)
        humidity_changes = np.abs(table.residual[humidity_rows, MEDIUM_HORIZON])
        is_unconfirmed = humidity_changes < NEGLIGIBLE_RH_PER_DEGREE * magnitudes[:, MEDIUM_HORIZON]
        np.copyto(thresholds[:, MEDIUM_HORIZON], min_changes, where=(humidity_rows > 0) & is_unconfirmed)
        np.maximum(thresholds, table.noise_threshold.take(rows, 0), out=thresholds)

        rates = np.empty((len(rows), len(HORIZON_READINGS), 1))
        rates[..., 0] = _LEARNING_RATES
        exceeds_threshold = (magnitudes >= thresholds).any(1) & has_enough_peers & ~table.is_independent.take(rows)
        candidates = (exceeds_threshold | table.is_under_evaluation.take(rows)).nonzero()[0]
        if not len(candidates):
            return min_changes, rates
        scatter, _ = compute_peer_median(np.abs(pair_residuals[candidates] - residuals[candidates, :, None]))
        magnitudes = magnitudes[candidates]
        threshold_ratios = magnitudes / np.maximum(thresholds[candidates], SCATTER_FACTOR * scatter)
        threshold_ratios[magnitudes[:, -1:] < RETURN_FRACTION * magnitudes] = 0
        for index, ratios in zip(candidates.tolist(), threshold_ratios.tolist(), strict=True):
            series = table.series_by_row[rows[index]]
            if not has_enough_peers[index]:
                rates[index] = 0
            elif series.anomaly_score or series.temperature_jump or max(ratios) >= 1:
                is_fast = abs(residuals[index, SHORT_HORIZON]) >= FAST_ONSET_FRACTION * min_changes[index]
                if is_fast and not series.anomaly_score:
                    series.fast_onset_round = round_index
                rates[index, :, 0] = self._evaluate_series(
                    series, ratios, residuals[index], pair_residuals[index], round_index, now
                )
        return min_changes, rates

    def _evaluate_series(
        self,
        series: ReadingSeries,
        threshold_ratios: list[float],
        residuals: Array,
        pair_residuals: Array,
        round_index: int,
        now: float,
    ) -> Array:
        """Update the score and evidence of a currently or recently anomalous series. Return its learning rates."""
        table = self._table
        code = get_evidence_code(series.quantity)
        has_evidence = code in series.node.evidence
        horizon = threshold_ratios.index(max(threshold_ratios))
        if threshold_ratios[MEDIUM_HORIZON] >= 1 and corroboration.is_partly_corroborated(table, series):
            horizon = MEDIUM_HORIZON
            series.fast_onset_round = NEVER
        medium_ratio = threshold_ratios[MEDIUM_HORIZON] * THRESHOLD_FACTORS[MEDIUM_HORIZON]
        is_held = has_evidence and min(threshold_ratios[SHORT_HORIZON], medium_ratio) >= HOLD_RATIO
        if series.temperature_jump:
            horizon = SHORT_HORIZON
        elif not (threshold_ratios[horizon] >= 1 or is_held):
            self._decay_score(series)
            return _LEARNING_RATES
        change = series.temperature_jump or residuals[horizon]
        may_be_corroborated = False
        if not table.is_confirmed_anomaly[series.row]:
            agreeing_count, silent_count = corroboration.count_corroborating_sensors(
                table, series, horizon, change, pair_residuals[horizon], round_index
            )
            if agreeing_count >= MIN_CORROBORATING_SENSORS or (
                not series.temperature_jump and corroboration.matches_site_trend(table, series, horizon, change)
            ):
                self._decay_score(series)
                return _EVENT_LEARNING_RATES
            may_be_corroborated = agreeing_count + silent_count >= MIN_CORROBORATING_SENSORS

        if not series.anomaly_score:
            series.onset_time = now
            series.onset_round = round_index
        series.anomaly_score += 1
        table.is_under_evaluation[series.row] = True
        may_be_event_onset = series.fast_onset_round == series.onset_round and not series.temperature_jump
        if not has_evidence:
            is_deferred = may_be_corroborated or (
                may_be_event_onset and corroboration.is_spreading_to_peer(table, series, change)
            )
            if series.anomaly_score < (DEFERRED_ANOMALOUS_READINGS if is_deferred else MIN_ANOMALOUS_READINGS):
                return _FROZEN_LEARNING_RATES
            series.confirmation_round = round_index + PROPAGATION_ROUNDS if may_be_event_onset else NEVER
        table.is_confirmed_anomaly[series.row] = round_index >= series.confirmation_round
        series.temperature_jump = 0
        peer_count = int(np.isfinite(pair_residuals[horizon]).sum())
        series.node.evidence[code] = Evidence(
            f"its {series.quantity} is {abs(change):.3g} {'higher' if change > 0 else 'lower'} than {peer_count} nearby"
            f" nodes suggest, since {self._format_time(series.onset_time)}"
        )
        return _FROZEN_LEARNING_RATES

    def _decay_score(self, series: ReadingSeries) -> None:
        series.temperature_jump = 0
        series.anomaly_score = max(min(series.anomaly_score, MIN_ANOMALOUS_READINGS) - SCORE_DECAY_PER_READING, 0)
        if series.anomaly_score < RECOVERY_SCORE:
            series.node.evidence.pop(get_evidence_code(series.quantity), None)
            self._table.is_confirmed_anomaly[series.row] = False
        self._table.is_under_evaluation[series.row] = series.anomaly_score > 0

    def build_views(self, node: NodeState) -> tuple[ReadingView, ...]:
        table = self._table
        views = []
        for quantity, series in table.get_node_series(node.name).items():
            value = float(table.value[series.row])
            if not isnan(value):
                peer_names = tuple(table.get_peer_baselines(series))
                residual = float(table.residual[series.row, MEDIUM_HORIZON])
                expected = value - residual if self._is_compared(series) else None
                views.append(ReadingView(quantity, value, expected, peer_names))
        return tuple(views)

    def _is_compared(self, series: ReadingSeries) -> bool:
        return self._table.count_learnt_peers(series) >= MIN_PEERS and not self._table.is_independent[series.row]

    @override
    def get_coverage(self, node: NodeState) -> dict[str, bool]:
        has_prediction = any(
            not isnan(self._table.value[series.row]) and self._is_compared(series)
            for series in self._table.get_node_series(node.name).values()
        )
        return {"readings": node.delay.is_timely and has_prediction}

    @override
    def update_node(self, node: NodeState) -> None:
        self._table.update_node(node)

    @override
    def reset_node(self, node: NodeState) -> None:
        for series in self._table.get_node_series(node.name).values():
            self._steps.remove_series(series)
        self._rows_by_node.pop(node, None)
        for row in self._table.remove_node(node):
            self._pending_values.pop(row, None)

    @override
    def create_snapshot(self, node: NodeState) -> dict[str, Any]:
        baselines = {}
        for quantity, series in self._table.get_node_series(node.name).items():
            own_baseline = self._table.own_baseline[series.row].tolist()
            if not isnan(own_baseline[SHORT_HORIZON]):
                baselines[quantity] = {
                    "own": own_baseline,
                    "peers": self._table.get_peer_baselines(series),
                    "range": self._min_changes.get_range(series),
                    **noise.serialise_noise(self._table, series.row),
                    **self._steps.serialise_step(series),
                }
        return {SNAPSHOT_KEY: baselines}

    @override
    def restore_snapshot(self, node: NodeState, snapshot: Mapping[str, Any], round_index: int, now: float) -> None:
        table = self._table
        self.reset_node(node)
        for quantity, baselines in snapshot[SNAPSHOT_KEY].items():
            series = table.add_series(node, quantity)
            if series is None:
                continue
            table.own_baseline[series.row] = baselines["own"]
            table.restore_peer_baselines(series, baselines["peers"])
            self._min_changes.extend_range(series, baselines.get("range", []))  # absent from the oldest snapshots
            noise.restore_noise(table, series.row, baselines)
            self._steps.restore_evidence(series, baselines, round_index, now)
            if get_evidence_code(quantity) in node.evidence:
                series.anomaly_score = MIN_ANOMALOUS_READINGS
                series.onset_time = now
                table.is_under_evaluation[series.row] = True
                table.is_confirmed_anomaly[series.row] = True
