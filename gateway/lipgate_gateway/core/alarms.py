"""When an announcement rule's alarm is raised, retried and reported. No I/O.

Times are in seconds, on the caller's monotonic clock.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from lipgate_gateway.core.receipts import ReadingOrder
from lipgate_gateway.settings import AnnouncementRule
from lipgate_link.protocol.messages import DEFAULT_EXPIRY_S

LATE_READING_DELAY_S = 1.0  # lets the rest of a burst arrive, which may show that the condition has ended
MIN_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 10.0
MAX_ATTEMPTS_PER_RULE = 4  # at one time; each holds a copy of the recording
BACKLOG_REPORT_INTERVAL_S = 60.0  # the minimum between reports of superseded readings, for one rule and node

type AlarmOutcome = Literal["played", "blocked", "undelivered", "missed"]


class AlarmFailure(NamedTuple):
    """A `blocked` alarm's node is not trusted enough, and an `undelivered` one was played by no appliance."""

    outcome: Literal["blocked", "undelivered"]
    reason: str


@dataclass(slots=True, eq=False)
class Alarm:
    """One period in which a node's reading meets a rule's condition."""

    rule_index: int
    rule: AnnouncementRule
    node: str
    value: float  # the latest that met the condition
    first_reading: ReadingOrder
    next_attempt_at: float
    ended_at: float = inf
    is_repeat: bool = False  # it has been played before
    is_playing: bool = False
    failure: AlarmFailure | None = None  # why it is still pending
    reported_outcome: AlarmOutcome | None = None  # the failure that the operator has been notified of
    retry_delay_s: float = MIN_RETRY_DELAY_S


class AlarmReport(NamedTuple):
    """A `missed` alarm is one whose condition ended before it was played."""

    outcome: AlarmOutcome
    alarm: Alarm
    reason: str = ""


@dataclass(slots=True)
class _Trigger:
    """The state of one rule for one node."""

    latest_reading: ReadingOrder
    alarm: Alarm | None = None  # the latest, which may have ended
    last_played_at: float = -inf  # the start of a playback that has not failed
    last_reported_at: float = -inf


class AlarmTracker:
    """Keeps each alarm pending until it is played or its condition ends.

    Pass in every reading, call `start_attempts` regularly, and answer each attempt with `finish_attempt`.
    """

    def __init__(self, rules: Sequence[AnnouncementRule]) -> None:
        self.rules = rules
        self.changed_alarms: dict[tuple[int, str], Alarm] = {}  # by rule index and node; the caller stores and clears
        self.observed_rule_indices: set[int] = set()  # of the rules whose reading a matching node has sent
        self._matchers = [re.compile(fnmatch.translate(rule.node)).match for rule in rules]
        self._triggers: dict[tuple[int, str], _Trigger] = {}
        self._pending: dict[Alarm, _Trigger] = {}  # in the order of their turns
        self._reports: list[AlarmReport] = []

    @property
    def has_updates(self) -> bool:
        """Whether there are `changed_alarms` or reports."""
        return bool(self.changed_alarms or self._reports)

    def matches_node(self, rule_index: int, node: str) -> bool:
        return self._matchers[rule_index](node) is not None

    def is_pending(self, alarm: Alarm) -> bool:
        return alarm in self._pending

    def list_unheard(self) -> list[Alarm]:
        """Return the pending alarms that have a `failure`."""
        return [alarm for alarm in self._pending if alarm.failure]

    def drain_reports(self) -> list[AlarmReport]:
        reports = self._reports
        self._reports = []
        return reports

    def observe_reading(
        self, node: str, values: Mapping[str, float], now: float, age_s: float = 0.0, reading_id: int = 0
    ) -> None:
        """Evaluate a reading that was taken `age_s` ago. Readings may arrive in any order."""
        for rule_index, rule in enumerate(self.rules):
            value = values.get(rule.reading)
            if value is None or not self.matches_node(rule_index, node):
                continue
            order = ReadingOrder(now - age_s, reading_id)
            trigger = self._get_trigger(rule_index, node, order)
            is_superseded = order.precedes(trigger.latest_reading)
            if not is_superseded:
                trigger.latest_reading = order
            active_alarm = trigger.alarm if trigger.alarm and trigger.alarm.ended_at == inf else None
            if not is_condition_met(rule, value):
                if active_alarm and not is_superseded:
                    self._end_alarm(active_alarm, trigger, order.measured_at, now)
                elif active_alarm and active_alarm.first_reading.precedes(order):
                    self._restart_alarm(active_alarm, trigger, now)
            elif active_alarm:
                if not is_superseded:
                    self._continue_alarm(active_alarm, trigger, value, now)
            elif is_superseded:
                self._report_superseded(Alarm(rule_index, rule, node, value, order, inf), trigger, now)
            else:
                delay_s = LATE_READING_DELAY_S if age_s > DEFAULT_EXPIRY_S else 0.0
                trigger.alarm = Alarm(rule_index, rule, node, value, order, now + delay_s)
                self._pending[trigger.alarm] = trigger
                self._mark_changed(trigger.alarm)

    def start_attempts(self, now: float, find_obstacle: Callable[[Alarm], AlarmFailure | None]) -> list[Alarm]:
        """Return the alarms to play now. One that has failed is retried only while `find_obstacle` returns None."""
        attempts = []
        playing_counts = Counter(alarm.rule_index for alarm in self._pending if alarm.is_playing)
        for alarm, trigger in list(self._pending.items()):
            if alarm.is_playing or now < alarm.next_attempt_at or _is_quiet_after_playback(alarm, trigger, now):
                continue
            if alarm.failure and (obstacle := find_obstacle(alarm)):
                alarm.next_attempt_at = now + MIN_RETRY_DELAY_S
                self._record_failure(alarm, trigger, obstacle, now)
            elif playing_counts[alarm.rule_index] < MAX_ATTEMPTS_PER_RULE:
                playing_counts[alarm.rule_index] += 1
                alarm.is_playing = True
                trigger.last_played_at = now
                attempts.append(alarm)
            elif now > alarm.next_attempt_at + DEFAULT_EXPIRY_S:
                failure = AlarmFailure("undelivered", "other alarms of its rule are playing")
                self._record_failure(alarm, trigger, failure, now)
        return attempts

    def finish_attempt(self, alarm: Alarm, now: float, failure: AlarmFailure | None = None) -> None:
        """Record that an appliance played `alarm` to its end, or else the `failure`."""
        trigger = self._pending.pop(alarm)
        alarm.is_playing = False
        if failure:
            self._pending[alarm] = trigger
            trigger.last_played_at = -inf
            alarm.next_attempt_at = now + alarm.retry_delay_s
            alarm.retry_delay_s = min(2 * alarm.retry_delay_s, MAX_RETRY_DELAY_S)
            self._record_failure(alarm, trigger, failure, now)
            return
        if alarm.reported_outcome or not alarm.is_repeat:
            self._reports.append(AlarmReport("played", alarm))
            self._mark_changed(alarm)
        trigger.last_reported_at = -inf  # the operator now assumes that alarms play, so report the next failure
        alarm.is_repeat = True
        alarm.failure = None
        alarm.reported_outcome = None
        alarm.retry_delay_s = MIN_RETRY_DELAY_S

    def remove_node(self, node: str, now: float) -> None:
        """End the alarms of a node that is no longer enrolled."""
        for rule_index in range(len(self.rules)):
            trigger = self._triggers.pop((rule_index, node), None)
            if trigger and trigger.alarm and trigger.alarm.ended_at == inf:
                trigger.alarm.failure = AlarmFailure("blocked", f"{node} was removed")
                self._end_alarm(trigger.alarm, trigger, now, now)

    def restore_alarm(self, alarm: Alarm, is_pending: bool) -> None:
        trigger = self._get_trigger(alarm.rule_index, alarm.node, alarm.first_reading)
        trigger.alarm = alarm
        if is_pending:
            self._pending[alarm] = trigger

    def restore_reading(self, node: str, values: Mapping[str, float], measured_at: float) -> None:
        """Record a reading from before a restart, which raises no alarm but supersedes older ones."""
        for rule_index, rule in enumerate(self.rules):
            value = values.get(rule.reading)
            if value is not None and self.matches_node(rule_index, node):
                order = ReadingOrder(measured_at)
                trigger = self._get_trigger(rule_index, node, order)
                if trigger.latest_reading.precedes(order):
                    trigger.latest_reading = order

    def _get_trigger(self, rule_index: int, node: str, first_reading: ReadingOrder) -> _Trigger:
        trigger = self._triggers.get((rule_index, node))
        if trigger is None:
            trigger = self._triggers[rule_index, node] = _Trigger(first_reading)
            self.observed_rule_indices.add(rule_index)
        return trigger

    def _continue_alarm(self, alarm: Alarm, trigger: _Trigger, value: float, now: float) -> None:
        alarm.value = value
        repeat_seconds = alarm.rule.repeat_seconds
        if repeat_seconds and alarm not in self._pending and now >= trigger.last_played_at + repeat_seconds:
            alarm.next_attempt_at = now
            self._pending[alarm] = trigger

    def _restart_alarm(self, alarm: Alarm, trigger: _Trigger, now: float) -> None:
        """Handle a late reading which shows that the condition ended and began again."""
        alarm.first_reading = trigger.latest_reading
        self._mark_changed(alarm)
        if alarm not in self._pending:
            alarm.is_repeat = False
            alarm.next_attempt_at = now
            self._pending[alarm] = trigger

    def _end_alarm(self, alarm: Alarm, trigger: _Trigger, ended_at: float, now: float) -> None:
        alarm.ended_at = ended_at
        self._mark_changed(alarm)
        if alarm not in self._pending or alarm.is_playing:
            return
        is_quiet = _is_quiet_after_playback(alarm, trigger, now)
        # A brief event, such as a button press, may end before its first attempt, and is still played.
        if alarm.failure or alarm.is_repeat or is_quiet or now < alarm.next_attempt_at:
            self._abandon_alarm(alarm, trigger, now)

    def _abandon_alarm(self, alarm: Alarm, trigger: _Trigger, now: float) -> None:
        del self._pending[alarm]
        is_quiet = now < max(trigger.last_played_at, trigger.last_reported_at) + alarm.rule.quiet_seconds
        if alarm.reported_outcome or not (alarm.is_repeat or is_quiet):
            trigger.last_reported_at = now
            reason = alarm.failure.reason if alarm.failure else "its reading arrived late"
            self._reports.append(AlarmReport("missed", alarm, reason))

    def _record_failure(self, alarm: Alarm, trigger: _Trigger, failure: AlarmFailure, now: float) -> None:
        alarm.failure = failure
        is_quiet = not alarm.reported_outcome and now < trigger.last_reported_at + alarm.rule.quiet_seconds
        if alarm.ended_at != inf:
            self._abandon_alarm(alarm, trigger, now)
        elif failure.outcome != alarm.reported_outcome and not is_quiet:
            alarm.reported_outcome = failure.outcome
            trigger.last_reported_at = now
            self._reports.append(AlarmReport(failure.outcome, alarm, failure.reason))
            self._mark_changed(alarm)

    def _report_superseded(self, alarm: Alarm, trigger: _Trigger, now: float) -> None:
        """Report a reading that met the condition, if it arrives after a newer one and belongs to no known alarm."""
        quiet_seconds = alarm.rule.quiet_seconds
        if known := trigger.alarm:
            earliest_time = known.first_reading.measured_at - quiet_seconds
            if earliest_time <= alarm.first_reading.measured_at <= known.ended_at:
                return
        if now >= trigger.last_reported_at + max(quiet_seconds, BACKLOG_REPORT_INTERVAL_S):
            trigger.last_reported_at = now
            self._reports.append(AlarmReport("missed", alarm, "its reading arrived late"))

    def _mark_changed(self, alarm: Alarm) -> None:
        trigger = self._triggers.get((alarm.rule_index, alarm.node))
        if trigger is None or trigger.alarm is alarm:  # otherwise a later alarm has replaced it
            self.changed_alarms[alarm.rule_index, alarm.node] = alarm


def is_condition_met(rule: AnnouncementRule, value: float) -> bool:
    if rule.equals is not None:
        return value == rule.equals
    return (rule.above is None or value > rule.above) and (rule.below is None or value < rule.below)


def _is_quiet_after_playback(alarm: Alarm, trigger: _Trigger, now: float) -> bool:
    return not alarm.is_repeat and now < trigger.last_played_at + alarm.rule.quiet_seconds
