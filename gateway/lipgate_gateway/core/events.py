"""Events that the engine returns. Each occurred at the `now` of the call that returned it."""

from typing import Any, NamedTuple

import msgspec

from lipgate_gateway.comdet import IntruderAlarm, PresenceChanged, TrustStateChanged
from lipgate_link.protocol.messages import SpeechResult


class CodedReason(NamedTuple):
    """Why speech is refused or cut: a code for programs and a text for people."""

    code: str  # a `ReasonCode`, or whichever code an appliance sent
    text: str


class ReadingReceived(msgspec.Struct, frozen=True, gc=False):
    """A reading, with the trust state that its node had on receipt."""

    node: str
    state: str
    values: dict[str, float]
    age_s: float = 0.0  # since the measurement, if it was queued, delayed or resent
    reading_id: int = 0  # 0 if the node takes no receipts


class StreamEnded(msgspec.Struct, frozen=True):
    """The result of a stream on one appliance. Unless `is_authentic`, `source` is only the name in the header."""

    source: str
    appliance: str
    result: SpeechResult
    reason: str
    priority: str = ""
    caption: str = ""
    duration_s: float = 0.0  # of the audio that reached the gateway
    is_authentic: bool = True
    reason_code: str = ""
    source_state: str = ""  # for a rule's announcement, the state of its node when it started


class AnnouncementEnded(msgspec.Struct, frozen=True):
    """Follows the `StreamEnded` events of a rule's announcement. `is_played` if any appliance played it to its end."""

    announcement_id: int
    is_played: bool
    reason: str


class HealthReceived(msgspec.Struct, frozen=True):
    appliance: str
    metrics: dict[str, Any]


class NoticeReceived(msgspec.Struct, frozen=True):
    """An appliance's report of a local event, such as playing an installed phrase."""

    appliance: str
    event: str
    detail: dict[str, Any]


class MessageDropped(msgspec.Struct, frozen=True):
    """An authentic message exceeded the rate limit or violated the protocol. Limited to one a second per device."""

    node: str
    reason: str


type GatewayEvent = (
    TrustStateChanged
    | IntruderAlarm
    | PresenceChanged
    | ReadingReceived
    | StreamEnded
    | AnnouncementEnded
    | HealthReceived
    | NoticeReceived
    | MessageDropped
)
