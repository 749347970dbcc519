"""The requests and replies of the API. Times are Unix time in seconds. No reply contains a key.

Each field states its JSON name, and `json_schemas` states each class's schema name, so that both are safe to rename.
Class docstrings are served as OpenAPI descriptions.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from lipgate_gateway.comdet import Details, Position
from lipgate_gateway.storage.audit_log import MAX_RECORD_ID, AuditKind, AuditRecord
from lipgate_link.keys import DeviceKind

MAX_DEVICES_PER_ENROLMENT = 100_000
MAX_QUERY_ROWS = 100_000
MAX_LABEL_CHARS = 200

DisplayedState = Literal["learning", "trusted", "unwitnessed", "suspect", "quarantined", "unverified"]
RowLimit = Annotated[int, Meta(ge=1, le=MAX_QUERY_ROWS)]
Label = Annotated[str, Meta(max_length=MAX_LABEL_CHARS)]
Metres = Annotated[float, Meta(ge=-1e8, le=1e8)]
BoundedPosition = tuple[Metres, Metres, Metres]


class ApiRequest(msgspec.Struct, forbid_unknown_fields=True):
    pass


class DeviceRequest(ApiRequest):
    name: str = field(name="name")


class DeviceListRequest(ApiRequest):
    state: DisplayedState | None = field(name="state", default=None)
    kind: Literal["node", "voice", "appliance", "stock"] | None = field(name="kind", default=None)


class ReadingsRequest(DeviceRequest):
    """`until` is the latest time of measurement, inclusive. `removed` adds the removed devices that had this name."""

    limit: RowLimit = field(name="limit", default=200)
    max_timestamp: Annotated[float, Meta(ge=0)] | None = field(name="until", default=None)
    include_removed: bool = field(name="removed", default=False)


class AuditLogRequest(ApiRequest):
    """`device` matches the subject of a record, or the appliance that a stream was for."""

    kinds: tuple[AuditKind, ...] = field(name="kinds", default=())
    subject: str | None = field(name="subject", default=None)
    device: str | None = field(name="device", default=None)
    limit: RowLimit = field(name="limit", default=100)
    before_id: Annotated[int, Meta(ge=1, le=MAX_RECORD_ID)] | None = field(name="before", default=None)


class DeviceSpec(DeviceRequest):
    """A device to enrol or update. Omitted fields keep their values. A voice service is unwitnessed by default."""

    kind: DeviceKind | None = field(name="kind", default=None)
    room: Label | None = field(name="room", default=None)
    floor: Label | None = field(name="floor", default=None)
    position: BoundedPosition | None = field(name="place", default=None)
    groups: tuple[str, ...] | None = field(name="groups", default=None)
    grants: dict[str, str] | None = field(name="grants", default=None)
    unwitnessed: bool | None = field(name="unwitnessed", default=None)
    origin: str = field(name="origin", default="")  # such as a file and line, for error messages


class EnrolRequest(ApiRequest):
    devices: Annotated[list[DeviceSpec], Meta(min_length=1, max_length=MAX_DEVICES_PER_ENROLMENT)] = field(
        name="devices"
    )
    update: bool = field(name="update", default=False)


class GrantRequest(DeviceRequest):
    target: str = field(name="to")
    priority: str = field(name="priority", default="normal")


class RevokeRequest(DeviceRequest):
    target: str = field(name="to")


class QuarantineRequest(DeviceRequest):
    reason: Label = field(name="reason", default="")


class MoveRequest(DeviceRequest):
    room: Label | None = field(name="room", default=None)
    floor: Label | None = field(name="floor", default=None)
    position: BoundedPosition | None = field(name="place", default=None)


class KeyFilesRequest(ApiRequest):
    names: tuple[str, ...] = field(name="names", default=())


class CommandResult(msgspec.Struct):
    summary: str = field(name="summary")
    files: list[str] = field(name="files", default_factory=list)
    notes: list[str] = field(name="notes", default_factory=list)


class DeviceRow(msgspec.Struct):
    """One device. `doubt` is the reason why it may not speak, or null."""

    name: str = field(name="name")
    kind: str = field(name="kind")
    state: DisplayedState = field(name="state")
    online: bool = field(name="online")
    reasons: tuple[str, ...] = field(name="reasons")
    denial_reason: str | None = field(name="doubt")
    last_reading: float | None = field(name="last_reading")
    readings: dict[str, float] = field(name="readings")
    label: str = field(name="label", default="")
    room: str = field(name="room", default="")
    floor: str = field(name="floor", default="")
    position: Position | None = field(name="place", default=None)
    groups: tuple[str, ...] = field(name="groups", default=())
    grants: dict[str, str] = field(name="grants", default_factory=dict)
    unwitnessed: bool = field(name="unwitnessed", default=False)
    health: dict[str, Any] | None = field(name="health", default=None)
    health_at: float | None = field(name="health_at", default=None)


class DeviceList(msgspec.Struct):
    nodes: list[DeviceRow] = field(name="nodes")
    accusations: list[tuple[str, str]] = field(name="accusations")  # a witness, and the node that it flags


class DeviceDetails(msgspec.Struct):
    """`evidence` is the verdict that holds the measurements behind a current suspicion or quarantine, or null."""

    node: DeviceRow = field(name="node")
    comdet: Details = field(name="comdet")
    verdicts: list[AuditRecord] = field(name="verdicts")
    evidence: AuditRecord | None = field(name="evidence", default=None)


class StoredReading(msgspec.Struct):
    timestamp: float = field(name="at")
    state: str = field(name="state")
    values: dict[str, float] = field(name="values")


class GatewayStatus(msgspec.Struct):
    """The gateway is healthy while `problems` is empty. `counts` start at 0 when the service starts."""

    running: bool = field(name="running")
    problems: list[str] = field(name="problems")
    prefix: str = field(name="prefix")
    brokers: tuple[str, ...] = field(name="brokers")
    uptime: float = field(name="uptime")
    round_seconds: float = field(name="round_seconds")
    devices: int = field(name="devices")
    online: int = field(name="online")
    states: dict[str, int] = field(name="states")
    stored_bytes: int = field(name="stored_bytes")
    counts: dict[str, int] = field(name="counts")
