"""Converts engine events to audit records. The keys of `detail` are stored and served, so they must not change."""

import msgspec

from lipgate_gateway.comdet import Details, IntruderAlarm, PresenceChanged, TrustStateChanged
from lipgate_gateway.core.events import MessageDropped, NoticeReceived, StreamEnded
from lipgate_gateway.storage.audit_log import AuditRecord


def build_verdict_record(change: TrustStateChanged, timestamp: float, evidence: Details | None) -> AuditRecord:
    detail: dict[str, object] = {"reasons": list(change.reasons)}
    if evidence:
        detail["witnesses"] = msgspec.to_builtins(list(evidence.witnesses))
        detail["readings"] = msgspec.to_builtins(list(evidence.readings))
    summary = _append_reason(f"{change.node} is {change.state}", "; ".join(change.reasons))
    return AuditRecord(timestamp, "verdict", change.node, change.state, summary, detail)


def build_event_record(
    event: IntruderAlarm | PresenceChanged | StreamEnded | NoticeReceived | MessageDropped, timestamp: float
) -> AuditRecord:
    match event:
        case IntruderAlarm(node=name, reason=reason):
            return AuditRecord(timestamp, "intruder", name, "intruder", f"an intruder uses the name {name}: {reason}")
        case PresenceChanged(node=name):
            presence = "online" if event.online else "offline"
            return AuditRecord(timestamp, "presence", name, presence, f"{name} is {presence}")
        case NoticeReceived(appliance=name):
            return AuditRecord(timestamp, "notice", name, event.event, f"{name}: {event.event}", event.detail)
        case MessageDropped(node=name, reason=reason):
            return AuditRecord(timestamp, "limit", name, "dropped", f"messages of {name} were dropped: {reason}")
        case StreamEnded():
            return _build_stream_record(event, timestamp)


def build_storage_record(error_message: str, timestamp: float) -> AuditRecord:
    """Record a storage failure, or a recovery if `error_message` is empty."""
    if error_message:
        return AuditRecord(timestamp, "storage", "", "full", error_message)
    return AuditRecord(timestamp, "storage", "", "mended", "storage works again")


def _build_stream_record(stream: StreamEnded, timestamp: float) -> AuditRecord:
    if stream.is_authentic:
        kind = "speech"
        source = f"{stream.source} ({stream.source_state})" if stream.source_state else stream.source
        summary = f"speech of {source} on {stream.appliance} was {stream.result}"
    else:
        kind = "forgery"
        summary = f"speech as {stream.source} was {stream.result}"
    detail = {
        "source": stream.source,
        "appliance": stream.appliance,
        "result": stream.result,
        "reason": stream.reason,
        "priority": stream.priority,
        "caption": stream.caption,
        "seconds": stream.duration_s,
        "authentic": stream.is_authentic,
        "reason_code": str(stream.reason_code),
    }
    if stream.source_state:
        detail["state"] = stream.source_state
    return AuditRecord(timestamp, kind, stream.source, stream.result, _append_reason(summary, stream.reason), detail)


def _append_reason(summary: str, reason: str) -> str:
    return f"{summary}: {reason}" if reason else summary
