"""Detects floods, rate changes after a reboot, cloned keys and clock rollback.

Input: the authenticated serial number and uptime of each message, which loss and delay cannot alter.
Statistic: messages per round, over windows of WINDOW_ROUNDS on the node's own clock.
The windows' excess over the learnt rates accumulates in a CUSUM.
Threshold: a sum of MIN_ANOMALOUS_WINDOWS, above the highest learnt rate or, after a reboot, below the lowest. The
tolerance grows with the spread of the learnt rates. Messages that report an event may come at any rate.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, override

from lipgate_gateway.comdet.detectors.base import Detector, DetectorContext
from lipgate_gateway.comdet.detectors.event_readings import Readings, reports_event, update_levels
from lipgate_gateway.comdet.events import AuthenticatedMessage
from lipgate_gateway.comdet.node_state import NodeState
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode

RATE_EVIDENCE = EvidenceCode("rate")
SNAPSHOT_KEY = "pace"

WINDOW_ROUNDS = 4
WINDOW_TOLERANCE_ROUNDS = 0.25
MIN_WINDOW_MESSAGES = 3
LEARNING_WINDOWS = 5
MIN_ANOMALOUS_WINDOWS = 3
MAX_ANOMALOUS_WINDOWS = 3.5
RECOVERY_PER_WINDOW = 0.5
MIN_RATE_TOLERANCE = 1.04  # factor
MAX_RATE_TOLERANCE = 1.6
SPREAD_EXPONENT = 2  # applied to the ratio of the highest learnt rate to the lowest
FULL_SCORE_EXCESS = 0.2  # beyond the tolerance, at which a window counts fully
REBOOT_WINDOWS = 16  # after a reboot, in which a lower rate is anomalous
LEVEL_UPDATE_WINDOWS = 8
JUST_BOOTED_ROUNDS = 2
SLOW_SENDER_PERIOD_ROUNDS = 3  # a faster node may always send once per round

MAX_BACKLOG_PERIODS = 70  # the age of the oldest reading that a node buffers during an outage
MAX_CLOCK_ERROR = 0.02  # fraction of elapsed time
ROLLBACK_TOLERANCE_ROUNDS = 1
MIN_CLONE_SCORE = 2
CONCLUSIVE_CLONE_SCORE = 3.5
MAX_CLONE_SCORE = 4
CLONE_DECAY_PER_WINDOW = 1 / 16


@dataclass(slots=True)
class MessageRateState:
    """The state for one node. Times are in rounds, and rates in messages per round."""

    session_start: float | None = None
    session_count: int = 0
    has_new_session: bool = False  # until the detector has processed it
    earliest_boot_time: float = 0.0
    clock_offset: float = 0.0  # send time minus uptime
    uptime: float = 0.0
    counter: int = -1
    serial: int = 0
    send_time: float = 0.0
    reboot_windows_left: int = 0
    clone_score: float = 0.0
    rollback_rounds: float = 0.0

    window_start: float = 0.0
    window_message_count: int = 0
    is_single_session_window: bool = False
    window_values: Readings | None = None  # the window's latest reading
    levels: Readings = field(default_factory=dict)
    normal_window_count: int = 0

    learnt_window_count: int = 0
    min_rate: float = 0.0
    max_rate: float = 0.0
    period: float = 1.0
    anomalous_rate: float = 0.0
    anomalous_windows: float = 0.0

    def count_message(self, message: AuthenticatedMessage, now: float, round_seconds: float) -> bool:
        """Return True if the result of `build_evidence` may have changed. `now` is in seconds."""
        arrival = now / round_seconds
        session_start = message.session_start / round_seconds
        uptime = message.uptime / round_seconds
        is_same_session = session_start == self.session_start
        if is_same_session:
            if message.counter <= self.counter:
                return False
            serial_step = message.serial - self.serial
            self.window_message_count += serial_step if serial_step > 0 else 1
            if serial_step > 0 and uptime < self.uptime - ROLLBACK_TOLERANCE_ROUNDS:
                self.rollback_rounds = self.uptime - uptime
        elif self.session_start is not None and session_start < self.session_start:
            return False
        else:  # a buffered reading may be much older than the join
            self._start_session(arrival, session_start, max(uptime, message.join_uptime / round_seconds))
        self.counter = message.counter
        self.serial = message.serial
        self.uptime = uptime
        self.window_values = message.values or self.window_values
        # The arrival time bounds the send time, so an accelerated uptime cannot hide a flood for long.
        send_time = self.clock_offset + uptime
        if send_time > (max_send_time := arrival + MAX_BACKLOG_PERIODS * self.period):
            send_time = max_send_time
        if send_time > self.send_time:
            self.send_time = send_time
        duration = self.send_time - self.window_start
        if duration < WINDOW_ROUNDS - WINDOW_TOLERANCE_ROUNDS or self._needs_more_messages(duration):
            return not is_same_session or self.clone_score >= MIN_CLONE_SCORE or self.rollback_rounds > 0
        self._close_window(self.window_message_count / duration)
        return True

    def _needs_more_messages(self, duration: float) -> bool:
        if self.window_message_count >= MIN_WINDOW_MESSAGES:
            return False
        return self.learnt_window_count < LEARNING_WINDOWS or duration < MIN_WINDOW_MESSAGES * self.period

    def _start_session(self, arrival: float, session_start: float, uptime: float) -> None:
        if self.session_start is None:
            self.send_time = session_start
            self.window_start = session_start
        else:
            tolerance = MAX_BACKLOG_PERIODS * self.period + MAX_CLOCK_ERROR * (arrival - self.session_start)
            if arrival - uptime < self.earliest_boot_time - tolerance:  # booted before the previous session's device
                self.clone_score = min(self.clone_score + 1, MAX_CLONE_SCORE)
            if uptime < self.uptime:
                self.reboot_windows_left = REBOOT_WINDOWS
            self.window_message_count += 1
        self.is_single_session_window = self.session_start is None
        self.rollback_rounds = 0.0
        self.session_count += 1
        self.has_new_session = True
        self.session_start = session_start
        self.earliest_boot_time = session_start - uptime
        self.clock_offset = max(session_start, self.send_time) - uptime

    def _close_window(self, rate: float) -> None:
        was_single_session = self.is_single_session_window
        self.is_single_session_window = True
        self.window_message_count = 0
        self.window_start = self.send_time
        self.clone_score = max(self.clone_score - CLONE_DECAY_PER_WINDOW, 0)
        values = self.window_values
        self.window_values = None
        if self.learnt_window_count < LEARNING_WINDOWS:
            self._learn_rate(rate)
            return
        is_routine = rate == self.max_rate and not self.anomalous_windows  # the common case
        excess = 0.0 if is_routine else self._compute_excess(rate, was_single_session)
        if excess > 0 and not (values and reports_event(values, self.levels)):
            self.anomalous_rate = rate
            increment = min(excess / FULL_SCORE_EXCESS, 1)
            self.anomalous_windows = min(self.anomalous_windows + increment, MAX_ANOMALOUS_WINDOWS)
        elif was_single_session and self.anomalous_windows:
            decrement = RECOVERY_PER_WINDOW if excess > 0 else min(-excess / FULL_SCORE_EXCESS, RECOVERY_PER_WINDOW)
            self.anomalous_windows = max(self.anomalous_windows - decrement, 0)
        elif was_single_session and excess <= 0:
            if self.reboot_windows_left:
                self.reboot_windows_left -= 1
            if values and self.normal_window_count % LEVEL_UPDATE_WINDOWS == 0:
                self.levels = update_levels(self.levels, values)
            self.normal_window_count += 1

    def _compute_excess(self, rate: float, was_single_session: bool) -> float:
        """Return the fraction by which `rate` is outside the tolerated rates; it is negative inside them."""
        min_rate = min(self.min_rate, 1.0)  # an idle node sends one beacon per round
        tolerance = min(MIN_RATE_TOLERANCE * (self.max_rate / self.min_rate) ** SPREAD_EXPONENT, MAX_RATE_TOLERANCE)
        excess = rate / (tolerance * self.max_rate) - 1
        if self.reboot_windows_left and was_single_session:
            return max(excess, min_rate / (tolerance * rate) - 1)
        return excess

    def _learn_rate(self, rate: float) -> None:
        self.min_rate = min(self.min_rate, rate) if self.learnt_window_count else rate
        self.max_rate = max(self.max_rate, rate)
        self.period = max(1 / self.max_rate, 1.0)
        self.learnt_window_count += 1
        if self.learnt_window_count == LEARNING_WINDOWS and self.period < SLOW_SENDER_PERIOD_ROUNDS:
            self.max_rate = max(self.max_rate, 1.0)

    def build_evidence(self, round_seconds: float) -> Evidence | None:
        if self.clone_score >= MIN_CLONE_SCORE:
            is_conclusive = self.clone_score >= CONCLUSIVE_CLONE_SCORE
            return Evidence("two devices use its key: their authenticated uptimes alternate", is_conclusive)
        if self.rollback_rounds:
            rollback_seconds = self.rollback_rounds * round_seconds
            return Evidence(f"its authenticated clock went back by {rollback_seconds:.0f} s without a restart")
        if self.anomalous_windows < MIN_ANOMALOUS_WINDOWS:
            return None
        period_seconds = round_seconds / self.anomalous_rate
        comparison = f"every {period_seconds:.3g} s, against every {round_seconds / self.max_rate:.3g} s before"
        if self.anomalous_rate < self.min_rate:
            return Evidence(f"since it restarted it sends {comparison}")
        return Evidence(f"it sends {comparison}")


class MessageRateDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._round_seconds = context.round_seconds
        self._states: defaultdict[NodeState, MessageRateState] = defaultdict(MessageRateState)

    @override
    def observe_message(self, node: NodeState, message: AuthenticatedMessage, now: float, is_current: bool) -> None:
        state = self._states[node]
        if not state.count_message(message, now, self._round_seconds):
            return
        node.message_period = state.period
        node.has_just_booted = state.uptime < JUST_BOOTED_ROUNDS
        if node.delay.stopped_rounds:
            state.clock_offset = node.delay.boot_time
        if state.has_new_session and (state.session_count > 1 or node.trust.state != "learning"):
            uptime = max(message.uptime, message.join_uptime)
            node.restart_round = node.last_active_round - uptime / self._round_seconds
        state.has_new_session = False
        if evidence := state.build_evidence(self._round_seconds):
            node.evidence[RATE_EVIDENCE] = evidence
        else:
            node.evidence.pop(RATE_EVIDENCE, None)

    def has_anomalous_windows(self, node: NodeState) -> bool:
        return self._states[node].anomalous_windows > 0

    @override
    def reset_node(self, node: NodeState) -> None:
        self._states.pop(node, None)
        node.message_period = 1.0

    @override
    def get_coverage(self, node: NodeState) -> dict[str, bool]:
        return {"rate": self._states[node].learnt_window_count >= LEARNING_WINDOWS}

    @override
    def create_snapshot(self, node: NodeState) -> dict[str, Any]:
        state = self._states[node]
        return {
            SNAPSHOT_KEY: [
                state.learnt_window_count,
                state.min_rate,
                state.max_rate,
                state.period,
                state.anomalous_rate,
                state.reboot_windows_left > 0,
            ]
        }

    @override
    def restore_snapshot(self, node: NodeState, snapshot: Mapping[str, Any], round_index: int, now: float) -> None:
        state = self._states[node]
        (
            state.learnt_window_count,
            state.min_rate,
            state.max_rate,
            state.period,
            state.anomalous_rate,
            has_rebooted,
        ) = snapshot[SNAPSHOT_KEY]
        state.reboot_windows_left = REBOOT_WINDOWS if has_rebooted else 0
        node.message_period = state.period
        node.has_just_booted = state.period > JUST_BOOTED_ROUNDS  # assumed until its next message
        if RATE_EVIDENCE in node.evidence and state.anomalous_rate:
            state.anomalous_windows = MIN_ANOMALOUS_WINDOWS
