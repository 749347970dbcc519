"""The base station's inputs and output events. Times are in seconds, on the caller's clock."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

from lipgate_gateway.comdet.trust_state import TrustState

Position = tuple[float, float, float]  # metres


# The two inputs are Structs because they are created for every packet, and a Struct is much faster to construct.
class AuthenticatedMessage(Struct, gc=False):
    """A reading or beacon that the gateway has authenticated."""

    digest: int  # by which witnesses cite the packet
    session_start: float  # when the gateway answered this session's handshake
    counter: int  # counts the session's packets
    serial: int  # counts the node's readings and beacons
    uptime: float  # the node's, when it created the message
    values: Mapping[str, float] | None = None
    join_uptime: float = 0.0  # the node's uptime when it joined this session


class ReportEntry(Struct, gc=False):
    """What a witness reports about one neighbour; see `lipgate_link.watcher`."""

    sender: str
    findings: int  # bit mask
    cited: tuple[int, ...]  # digest, RSSI, digest, RSSI, ..., newest first
    origin: str  # the node whose packet `sender` did not forward, or ""


@dataclass(frozen=True, slots=True)
class TrustStateChanged:
    node: str
    state: TrustState
    timestamp: float
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class IntruderAlarm:
    """An unauthenticated sender uses the name `node`. This is no evidence against that node, which may not exist."""

    node: str
    timestamp: float
    reason: str


@dataclass(frozen=True, slots=True)
class PresenceChanged:
    node: str
    online: bool
    timestamp: float


ComDetEvent = TrustStateChanged | IntruderAlarm | PresenceChanged
