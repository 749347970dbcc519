"""A webhook's undelivered alerts, which are stored so that they outlast a restart."""

import hashlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import field

from lipgate_gateway.runtime import GatewayRuntime
from lipgate_gateway.settings import WebhookSettings
from lipgate_gateway.storage.audit_log import AuditRecord

ALERTS_SECTION = "alerts"  # keyed by webhook and record ID
MAX_QUEUED_ALERTS = 10_000  # of each priority
WEBHOOK_KEY_CHARS = 16

_PRIORITY_GROUPS = (("alarm_failure",), ("quarantine", "suspect"))  # highest first; all other events follow


class Alert(msgspec.Struct):
    """The body of a webhook's request."""

    record_id: int = field(name="id")
    timestamp: float = field(name="at")
    site: str = field(name="site")
    event: str = field(name="event")
    node: str = field(name="node")
    summary: str = field(name="summary")
    detail: dict[str, Any] = field(name="detail")


def decode_alerts(rows: dict[str, bytes]) -> dict[str, Alert]:
    return {key: msgspec.json.decode(value, type=Alert) for key, value in rows.items()}


def get_alert_event(record: AuditRecord) -> str | None:
    """Return the record's name in the `events` setting, or None if it is not an alert."""
    match record.kind, record.event:
        case "alarm", outcome:
            return "alarm" if outcome == "played" else "alarm_failure"
        case "verdict", "quarantined":
            return "quarantine"
        case ("verdict", "suspect") | ("presence", _):
            return record.event
        case "intruder" | "storage", _:
            return record.kind
        case _:
            return None


class AlertQueue:
    """Each priority has a queue of its own, so a burst of other alerts cannot delay or evict an alarm or a verdict.

    Of `stored_alerts`, it takes those of its webhook, and those of a webhook that has since been changed or removed,
    so that correcting a URL loses none.
    """

    def __init__(self, runtime: GatewayRuntime, settings: WebhookSettings, stored_alerts: Mapping[str, Alert]) -> None:
        self._runtime = runtime
        self._events = settings.events
        self._webhook_key = _compute_webhook_key(settings)
        self._queues: list[deque[Alert]] = [deque() for _ in range(len(_PRIORITY_GROUPS) + 1)]
        other_keys = set(map(_compute_webhook_key, runtime.settings.webhooks)) - {self._webhook_key}
        alerts_by_id = {
            alert.record_id: alert for key, alert in stored_alerts.items() if key[:WEBHOOK_KEY_CHARS] not in other_keys
        }
        for record_id in sorted(alerts_by_id):
            self._add_alert(alerts_by_id[record_id])

    def __len__(self) -> int:
        return sum(map(len, self._queues))

    def add_record(self, record: AuditRecord) -> None:
        """Queue an alert for `record`, if the webhook subscribes to its event."""
        if event := get_alert_event(record):
            site = self._runtime.settings.prefix
            self._add_alert(
                Alert(record.id, record.timestamp, site, event, record.subject, record.summary, record.detail)
            )

    def get_next_alert(self) -> Alert | None:
        return next((queue[0] for queue in self._queues if queue), None)

    def remove_alert(self, alert: Alert) -> None:
        """Remove a result of `get_next_alert`, unless a full queue has evicted it in the meantime."""
        queue = self._select_queue(alert)
        if queue and queue[0] is alert:
            self._store_alert(queue.popleft(), None)

    def _add_alert(self, alert: Alert) -> None:
        # A third-party device is never quarantined automatically, so `suspect` is its most severe verdict.
        is_severe = alert.event == "suspect" and alert.node in self._runtime.third_party
        if alert.event in self._events or (is_severe and "quarantine" in self._events):
            queue = self._select_queue(alert)
            if len(queue) == MAX_QUEUED_ALERTS:
                self.remove_alert(queue[0])
            queue.append(alert)
            self._store_alert(alert, msgspec.json.encode(alert))

    def _select_queue(self, alert: Alert) -> deque[Alert]:
        return self._queues[next((index for index, events in enumerate(_PRIORITY_GROUPS) if alert.event in events), -1)]

    def _store_alert(self, alert: Alert, value: bytes | None) -> None:
        self._runtime.store_writer.queue_state(ALERTS_SECTION, f"{self._webhook_key} {alert.record_id}", value)


def _compute_webhook_key(settings: WebhookSettings) -> str:
    """Return a hash, because the URL may hold a secret."""
    return hashlib.sha256(msgspec.json.encode([settings.url, settings.events])).hexdigest()[:WEBHOOK_KEY_CHARS]
