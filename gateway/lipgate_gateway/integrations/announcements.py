"""Announcement rules on a running gateway: plays the alarm tracker's alarms, and reports what became of them."""

import itertools
import re
import time
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple, override

from lipgate_errors import InputError
from lipgate_gateway.api.queries import get_display_state
from lipgate_gateway.core.alarms import Alarm, AlarmFailure, AlarmReport, AlarmTracker
from lipgate_gateway.core.events import AnnouncementEnded, ReadingReceived
from lipgate_gateway.core.streams import Announcement
from lipgate_gateway.integrations.alarm_store import AlarmStore
from lipgate_gateway.runtime import GatewayRuntime, RuntimeObserver
from lipgate_gateway.settings import AnnouncementRule
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_link.protocol.messages import EXPRESSION_NAMES, MAX_CAPTION_CHARS

type AudioLoader = Callable[[Path], tuple[bytes, int]]  # returns mono 16-bit PCM and its sample rate

CAPTION_FIELDS = ("node", "room", "floor", "value")
CAPTION_FIELD_PATTERN = r"\{([^{}]*)\}"
MAX_LISTED_ALARMS = 20
MAX_LISTED_READING_NAMES = 10

_OUTCOME_PHRASES = {
    "played": "was played",
    "blocked": "is blocked",
    "undelivered": "is undelivered",
    "missed": "ended without being played",
}


class _Attempt(NamedTuple):
    alarm: Alarm
    node_state: str


class RuleAnnouncer(RuntimeObserver):
    """Call `poll` every 50 ms, before the runtime's. Raises `InputError` for an invalid rule or recording."""

    def __init__(self, runtime: GatewayRuntime, read_audio: AudioLoader | None) -> None:
        rules = runtime.settings.announcement_rules
        # Here and not in the settings, so that an invalid rule does not prevent commands on a stopped gateway.
        for rule_index, rule in enumerate(rules):
            if error := find_rule_error(rule):
                raise InputError(f"{runtime.directory.settings_path}: [[announce]] rule {rule_index + 1}: {error}")
        if rules and read_audio is None:
            raise InputError("announcement rules need a function that loads their recordings; pass read_audio")
        self._runtime = runtime
        self._recordings = {path: read_audio(path) for path in {rule.audio for rule in rules}} if read_audio else {}
        self._tracker = AlarmTracker(rules)
        self._store = AlarmStore(runtime, self._tracker)
        self._attempts: dict[int, _Attempt] = {}  # by announcement ID
        self._announcement_ids = itertools.count()
        if rules:
            runtime.reading_listeners.append(self._observe_reading)

    def poll(self) -> None:
        while self._store.orphans:  # not at construction, which precedes that of the webhooks
            orphan = self._store.orphans.pop()
            reason = "its rule or its node was removed"
            detail = self._build_detail(orphan.node, orphan.reading, orphan.value, orphan.timestamp, reason)
            self._add_record(orphan.node, "missed", detail)
        for alarm in self._tracker.start_attempts(self._runtime.clock(), self._find_obstacle):
            self._play_alarm(alarm)
        self._publish_changes()

    def close(self) -> None:
        """Queue the changes since the latest `poll`. Call this before closing the runtime."""
        self._store.queue_changes()

    @override
    def on_announcement_end(self, event: AnnouncementEnded) -> None:
        alarm, node_state = self._attempts.pop(event.announcement_id)
        failure = None if event.is_played else self._find_block(alarm) or AlarmFailure("undelivered", event.reason)
        self._tracker.finish_attempt(alarm, self._runtime.clock(), failure)
        self._publish_changes(node_state if event.is_played else "")

    @override
    def on_device_change(self, name: str) -> None:
        if name not in self._runtime.registry:
            self._tracker.remove_node(name, self._runtime.clock())
            self._publish_changes()

    @override
    def list_problems(self) -> list[str]:
        unheard_alarms = self._tracker.list_unheard()
        problems = [
            _format_summary(alarm.node, alarm.failure.outcome, self._describe_alarm(alarm, alarm.failure.reason))
            for alarm in unheard_alarms[:MAX_LISTED_ALARMS]
            if alarm.failure
        ]
        if len(unheard_alarms) > MAX_LISTED_ALARMS:
            problems.append(f"{len(unheard_alarms) - MAX_LISTED_ALARMS} more alarms have not been played")
        for rule_index, rule in enumerate(self._tracker.rules):
            problems += [f"[[announce]] rule {rule_index + 1}: {error}" for error in self._check_rule(rule_index, rule)]
        return problems

    def _observe_reading(self, reading: ReadingReceived) -> None:
        if reading.node in self._runtime.registry:  # a third-party device is not authenticated
            now = self._runtime.clock()
            self._tracker.observe_reading(reading.node, reading.values, now, reading.age_s, reading.reading_id)
            if self._tracker.has_updates:  # at once, so that the reading is never acknowledged without its alarm
                self._publish_changes()

    def _play_alarm(self, alarm: Alarm) -> None:
        runtime = self._runtime
        rule = alarm.rule
        announcement = Announcement(next(self._announcement_ids), rule.trusted, self._get_node_state(alarm.node))
        self._attempts[announcement.announcement_id] = _Attempt(alarm, announcement.source_state)
        output = runtime.engine.play_announcement(
            rule.to,
            *self._recordings[rule.audio],
            runtime.clock(),
            source=alarm.node,
            priority=rule.priority,
            caption=self._format_caption(alarm),
            expression=rule.expression,
            announcement=announcement,
        )
        runtime.apply_output(output)

    def _find_block(self, alarm: Alarm) -> AlarmFailure | None:
        denial = self._runtime.engine.get_alarm_denial(alarm.node, alarm.rule.trusted)
        return AlarmFailure("blocked", denial.text) if denial else None

    def _find_obstacle(self, alarm: Alarm) -> AlarmFailure | None:
        """Return why an attempt would certainly be refused, so that an outage does not fill the audio log."""
        if failure := self._find_block(alarm):
            return failure
        refusal = self._runtime.engine.get_target_refusal(alarm.rule.to, self._runtime.clock())
        return AlarmFailure("undelivered", refusal.text) if refusal else None

    def _check_rule(self, rule_index: int, rule: AnnouncementRule) -> list[str]:
        """Return an error message for each part of `rule` that matches nothing."""
        registry = self._runtime.registry
        errors = []
        if not registry.find_appliances(rule.to):
            errors.append(f"no appliance or group is named {rule.to!r}")
        nodes = (
            device.name
            for device in registry
            if device.kind == "node" and self._tracker.matches_node(rule_index, device.name)
        )
        if (first_node := next(nodes, None)) is None:
            errors.append(f"no enrolled node matches {rule.node!r}")
        elif rule_index not in self._tracker.observed_rule_indices:
            samples = filter(None, map(self._runtime.devices.latest_samples.get, (first_node, *nodes)))
            if names := sorted({name for _, _, values in samples for name in values}):
                listed_names = ", ".join(map(repr, names[:MAX_LISTED_READING_NAMES]))
                errors.append(f"no node matching {rule.node!r} has sent {rule.reading!r}, only {listed_names}")
        return errors

    def _publish_changes(self, node_state: str = "") -> None:
        self._store.queue_changes()
        for report in self._tracker.drain_reports():
            self._report_alarm(report, node_state)

    def _report_alarm(self, report: AlarmReport, node_state: str) -> None:
        detail = self._describe_alarm(report.alarm, report.reason)
        if node_state:
            detail["state"] = node_state
        self._add_record(report.alarm.node, report.outcome, detail)

    def _add_record(self, node: str, outcome: str, detail: dict[str, Any]) -> None:
        summary = _format_summary(node, outcome, detail)
        record = AuditRecord(time.time(), "alarm", node, outcome, summary, detail | {"outcome": outcome})
        self._runtime.persistence.add_routine_record(record)

    def _describe_alarm(self, alarm: Alarm, reason: str) -> dict[str, Any]:
        timestamp = self._runtime.to_wall_time(alarm.first_reading.measured_at)
        detail = self._build_detail(alarm.node, alarm.rule.reading, alarm.value, timestamp, reason)
        return detail | {"to": alarm.rule.to, "caption": self._format_caption(alarm)}

    def _build_detail(self, node: str, reading: str, value: float, timestamp: float, reason: str) -> dict[str, Any]:
        """The keys are stored and served, so they must not change."""
        state = self._get_node_state(node)
        return {"state": state, "reading": reading, "value": value, "since": round(timestamp, 3), "reason": reason}

    def _get_node_state(self, node: str) -> str:
        return get_display_state(self._runtime, node) if node in self._runtime.registry else "removed"

    def _format_caption(self, alarm: Alarm) -> str:
        device = self._runtime.registry.get(alarm.node)
        fields = {
            "node": alarm.node,
            "room": device.room if device else "",
            "floor": device.floor if device else "",
            "value": f"{alarm.value:g}",
        }
        return re.sub(CAPTION_FIELD_PATTERN, lambda match: fields[match[1]], alarm.rule.caption)[:MAX_CAPTION_CHARS]


def find_rule_error(rule: AnnouncementRule) -> str | None:
    """Return why `rule` could never work as written, or None."""
    if rule.expression and rule.expression not in EXPRESSION_NAMES:
        return f"unknown expression {rule.expression!r}: choose one of {', '.join(EXPRESSION_NAMES)}"
    for name in re.findall(CAPTION_FIELD_PATTERN, rule.caption):
        if name not in CAPTION_FIELDS:
            return f"unknown caption field {name!r}: choose one of {', '.join(CAPTION_FIELDS)}"
    for threshold in (rule.above, rule.below, rule.equals):
        if threshold is not None and not isfinite(threshold):
            return f"above, below and equals must be finite, not {threshold}"
    return None


def _format_summary(node: str, outcome: str, detail: dict[str, Any]) -> str:
    summary = f"alarm of {node} ({detail['state']}) for {detail['reading']} = {detail['value']:g}"
    summary += f" {_OUTCOME_PHRASES[outcome]}"
    return f"{summary}: {detail['reason']}" if detail["reason"] else summary
