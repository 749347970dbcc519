"""The record type of the audit log."""

from typing import Any, Literal

import msgspec
from msgspec import field

# A forgery is a stream that was not authentic. Retention is per kind, so a flood of them evicts no `speech` record.
AuditKind = Literal[
    "action", "verdict", "alarm", "speech", "forgery", "intruder", "presence", "notice", "limit", "storage"
]

MAX_RECORD_ID = 1 << 62


class AuditRecord(msgspec.Struct):
    """A row of the audit log."""

    timestamp: float = field(name="at")
    kind: str = field(name="kind")
    subject: str = field(name="subject")
    event: str = field(name="event")
    summary: str = field(name="summary")
    detail: dict[str, Any] = field(name="detail", default_factory=dict)
    id: int = field(name="id", default=0)
