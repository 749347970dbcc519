"""Detects temperature offsets that are too small or too brief for the comparison of residuals.

Input: the difference between consecutive readings.
Statistic: rectangular steps: steady before and after, far beyond the series' noise, and not shared by its peers.
Threshold: one step that lasts MIN_LASTING_READINGS readings, or MIN_PULSES equal steps that were each reverted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lipgate_gateway.comdet.detectors.sensor_readings.corroboration import (
    MIN_CORROBORATING_SENSORS,
    MIN_SHARED_FRACTION,
)
from lipgate_gateway.comdet.detectors.sensor_readings.series_table import (
    LONG_HORIZON,
    MEDIUM_HORIZON,
    SHORT_HORIZON,
    ReadingSeries,
    SeriesTable,
)
from lipgate_gateway.comdet.node_state import NEVER
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode

MIN_STEP_FRACTION = 0.5  # of the minimum change
MEAN_STEP_FACTOR = 10
MAX_LASTING_STEP_FACTOR = 2  # times the minimum change; the residuals reveal a larger step
STEADY_TOLERANCE = 0.3  # fraction of the step
MIN_HELD_FRACTION = 0.5  # of the step, in the medium-horizon residual
MIN_DEPARTURE_FRACTION = 0.25  # of the step, in the long-horizon residual; less is a return to the baseline
MIN_LASTING_READINGS = 10
MIN_PULSES = 3
PULSE_WINDOW_ROUNDS = 120
PULSE_EVIDENCE_ROUNDS = 60


def get_step_evidence_code(quantity: str) -> EvidenceCode:
    return EvidenceCode(f"step {quantity}")


@dataclass(slots=True)
class StepState:
    size: float = 0.0  # of the open step, or 0
    level: float = 0.0  # the first reading after it
    ends_ramp: bool = False  # the series was already moving in its direction
    onset_time: float = 0.0
    reading_count: int = 0
    pulse_size: float = 0.0  # of the latest step that was reverted
    pulse_rounds: list[int] = field(default_factory=list)
    evidence_expiry_round: int = NEVER


class StepDetector:
    def __init__(self, table: SeriesTable, format_time: Callable[[float], str]) -> None:
        self._table = table
        self._format_time = format_time
        self._states: dict[ReadingSeries, StepState] = {}
        self._new_steps: dict[ReadingSeries, tuple[float, float]] = {}  # size, and the residual before it

    def observe_step(self, series: ReadingSeries, previous_step: float) -> None:
        """Consider the series' latest step, which followed `previous_step`."""
        table = self._table
        row = series.row
        step = float(table.last_step[row])
        mean_step = table.mean_step[row]  # 0 for a sensor whose resolution is as coarse as the step
        min_step = max(
            MIN_STEP_FRACTION * table.min_change[row],
            MEAN_STEP_FACTOR * mean_step,
            MIN_STEP_FRACTION * table.noise_threshold[row, :LONG_HORIZON].max(),
        )
        if mean_step and abs(step) >= min_step and abs(previous_step) < STEADY_TOLERANCE * abs(step):
            self._new_steps[series] = (step, float(table.residual[row, SHORT_HORIZON]))

    def close_round(self, round_index: int, now: float) -> None:
        """Call this after the round's residuals have been computed."""
        table = self._table
        for series in self._new_steps:
            self._states.setdefault(series, StepState())
        for series, state in list(self._states.items()):
            if table.last_round[series.row] != round_index:
                continue
            if state.size:
                self._follow_step(series, state, round_index)
            elif series in self._new_steps:
                state.size, previous_residual = self._new_steps[series]
                state.ends_ramp = previous_residual / state.size >= STEADY_TOLERANCE
                state.level = float(table.value[series.row])
                state.onset_time = now
                state.reading_count = 0
            if state.size and state.reading_count < MIN_LASTING_READINGS and self._is_shared(series, state.size):
                state.size = 0.0
            state.pulse_rounds = [past for past in state.pulse_rounds if past > round_index - PULSE_WINDOW_ROUNDS]
            has_evidence = round_index <= state.evidence_expiry_round
            if not has_evidence:
                series.node.evidence.pop(get_step_evidence_code(series.quantity), None)
            table.has_open_step[series.row] = bool(state.size)
            if not (state.size or state.pulse_rounds or has_evidence):
                del self._states[series]
        self._new_steps.clear()

    def _follow_step(self, series: ReadingSeries, state: StepState, round_index: int) -> None:
        table = self._table
        row = series.row
        size = state.size
        state.reading_count += 1
        relative_change = (table.value[row] - state.level) / size
        if abs(table.last_step[row] / size + 1) < STEADY_TOLERANCE:
            state.size = 0.0
            if abs(state.pulse_size / size - 1) >= STEADY_TOLERANCE:
                state.pulse_rounds.clear()
            state.pulse_size = size
            state.pulse_rounds.append(round_index)
            if len(state.pulse_rounds) >= MIN_PULSES:
                text = f"jumped by {abs(size):.3g} and back {len(state.pulse_rounds)} times, unlike nearby nodes"
                self._set_evidence(series, text, round_index + PULSE_EVIDENCE_ROUNDS)
        elif state.reading_count < MIN_LASTING_READINGS:
            if abs(relative_change) >= STEADY_TOLERANCE:
                state.size = 0.0
        elif (
            table.residual[row, MEDIUM_HORIZON] / size >= MIN_HELD_FRACTION
            and abs(table.residual[row, LONG_HORIZON] / size) >= MIN_DEPARTURE_FRACTION
        ):
            if not state.ends_ramp and abs(size) < MAX_LASTING_STEP_FACTOR * table.min_change[row]:
                text = f"jumped by {size:+.3g} at {self._format_time(state.onset_time)}, unlike that of nearby nodes"
                self._set_evidence(series, text, max(round_index, state.evidence_expiry_round))
        else:
            state.size = 0.0

    def _set_evidence(self, series: ReadingSeries, text: str, expiry_round: int) -> None:
        series.node.evidence[get_step_evidence_code(series.quantity)] = Evidence(f"its {series.quantity} {text}")
        self._states[series].evidence_expiry_round = expiry_round

    def _is_shared(self, series: ReadingSeries, size: float) -> bool:
        table = self._table
        peers = table.peer_rows[series.row]
        changes = table.value[peers] - table.own_baseline[peers, SHORT_HORIZON]
        is_usable = table.is_trusted[peers] & ~table.is_independent[peers]
        return bool(np.count_nonzero(is_usable & (changes / size >= MIN_SHARED_FRACTION)) >= MIN_CORROBORATING_SENSORS)

    def serialise_step(self, series: ReadingSeries) -> dict[str, float]:
        """Return the size of a lasting step as a JSON object, which is empty if there is none."""
        state = self._states.get(series)
        return {"step": state.size} if state and state.size and state.reading_count >= MIN_LASTING_READINGS else {}

    def restore_evidence(self, series: ReadingSeries, stored: Mapping[str, Any], round_index: int, now: float) -> None:
        if get_step_evidence_code(series.quantity) in series.node.evidence:
            self._states[series] = StepState(
                size=stored.get("step", 0.0),
                onset_time=now,
                reading_count=MIN_LASTING_READINGS,
                evidence_expiry_round=round_index + PULSE_EVIDENCE_ROUNDS,
            )

    def remove_series(self, series: ReadingSeries) -> None:
        self._states.pop(series, None)
