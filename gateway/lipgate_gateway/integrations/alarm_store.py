"""The stored form of the alarm tracker, so that a restart neither loses a pending alarm nor repeats a played one."""

import time
from collections import Counter
from collections.abc import Sequence
from math import inf

import msgspec
from msgspec import field

from lipgate_gateway.core.alarms import Alarm, AlarmOutcome, AlarmTracker
from lipgate_gateway.core.receipts import ReadingOrder
from lipgate_gateway.runtime import GatewayRuntime
from lipgate_gateway.settings import AnnouncementRule

ALARMS_SECTION = "alarms"  # keyed by node and rule
OBSERVED_RULES_SECTION = "rules"  # keyed by rule; the values are empty
REMOVED_NODES_SECTION = "removed"  # keyed by the nodes that were removed from a stopped gateway; the values are empty


class StoredAlarm(msgspec.Struct):
    node: str = field(name="node")
    rule_key: str = field(name="rule")
    reading: str = field(name="reading")
    value: float = field(name="value")
    timestamp: float = field(name="at")
    reading_id: int = field(name="reading_id")
    is_pending: bool = field(name="pending")
    is_repeat: bool = field(name="repeat")
    reported_outcome: AlarmOutcome | None = field(name="reported")


class AlarmStore:
    """Restores `tracker`. `orphans` are the pending alarms whose rule or node no longer exists."""

    def __init__(self, runtime: GatewayRuntime, tracker: AlarmTracker) -> None:
        self.orphans: list[StoredAlarm] = []
        self._runtime = runtime
        self._tracker = tracker
        self._rule_keys = _build_rule_keys(tracker.rules)
        self._stored_rule_indices: set[int] = set()
        self._restore_tracker()

    def queue_changes(self) -> None:
        """Queue a write of what has changed. It shares a transaction with the readings that caused it."""
        tracker = self._tracker
        queue_state = self._runtime.store_writer.queue_state
        for (rule_index, node), alarm in tracker.changed_alarms.items():
            value = msgspec.json.encode(self._serialise_alarm(alarm)) if alarm.ended_at == inf else None
            queue_state(ALARMS_SECTION, f"{node} {self._rule_keys[rule_index]}", value)
        tracker.changed_alarms.clear()
        for rule_index in tracker.observed_rule_indices - self._stored_rule_indices:
            queue_state(OBSERVED_RULES_SECTION, self._rule_keys[rule_index], b"")
            self._stored_rule_indices.add(rule_index)

    def _serialise_alarm(self, alarm: Alarm) -> StoredAlarm:
        return StoredAlarm(
            node=alarm.node,
            rule_key=self._rule_keys[alarm.rule_index],
            reading=alarm.rule.reading,
            value=alarm.value,
            timestamp=self._runtime.to_wall_time(alarm.first_reading.measured_at),
            reading_id=alarm.first_reading.reading_id,
            is_pending=self._tracker.is_pending(alarm),
            is_repeat=alarm.is_repeat,
            reported_outcome=alarm.reported_outcome,
        )

    def _restore_tracker(self) -> None:
        runtime = self._runtime
        tracker = self._tracker
        now = runtime.clock()
        clock_offset = now - time.time()
        rule_indices = {rule_key: rule_index for rule_index, rule_key in enumerate(self._rule_keys)}
        removed_names = runtime.restore_state(REMOVED_NODES_SECTION, set)
        for name in removed_names:
            runtime.store_writer.queue_state(REMOVED_NODES_SECTION, name, None)
        for key, stored in runtime.restore_state(ALARMS_SECTION, _decode_alarms).items():
            rule_index = rule_indices.get(stored.rule_key)
            if rule_index is None or stored.node not in runtime.registry or stored.node in removed_names:
                runtime.store_writer.queue_state(ALARMS_SECTION, key, None)
                if stored.is_pending:
                    self.orphans.append(stored)
                continue
            order = ReadingOrder(min(now, stored.timestamp + clock_offset), stored.reading_id)
            alarm = Alarm(rule_index, tracker.rules[rule_index], stored.node, stored.value, order, now)
            alarm.is_repeat = stored.is_repeat
            alarm.reported_outcome = stored.reported_outcome
            tracker.restore_alarm(alarm, stored.is_pending)
        for name, (timestamp, _, values) in runtime.devices.latest_samples.items():
            # A future timestamp means that the wall clock is not set yet, so the reading's age is unknown.
            if name in runtime.registry and timestamp + clock_offset <= now:
                tracker.restore_reading(name, values, timestamp + clock_offset)
        for rule_key in runtime.restore_state(OBSERVED_RULES_SECTION, list):
            if rule_key in rule_indices:
                self._stored_rule_indices.add(rule_indices[rule_key])
        tracker.observed_rule_indices |= self._stored_rule_indices


def _decode_alarms(rows: dict[str, bytes]) -> dict[str, StoredAlarm]:
    return {key: msgspec.json.decode(value, type=StoredAlarm) for key, value in rows.items()}


def _build_rule_keys(rules: Sequence[AnnouncementRule]) -> list[str]:
    """Identify each rule by its condition, so that a pending alarm survives a correction of the other settings."""
    occurrence_counts: Counter[tuple[object, ...]] = Counter()
    keys = []
    for rule in rules:
        condition = (rule.node, rule.reading, rule.above, rule.below, rule.equals)
        keys.append(msgspec.json.encode([*condition, occurrence_counts[condition]]).decode())
        occurrence_counts[condition] += 1
    return keys
