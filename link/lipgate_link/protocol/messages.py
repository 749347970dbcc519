"""The payloads of encrypted packets, and their limits.

A message is a MessagePack array, so the order of its fields is part of the protocol and their names are not. A new
field goes last and has a default. Register a new message in `codec.MESSAGE_TYPES`.
"""

from typing import Annotated, ClassVar, Literal, get_args

import msgspec
from msgspec import Meta

from lipgate_errors import InputError
from lipgate_link.keys import NAME_PATTERN
from lipgate_link.outbox import MAX_WINDOWS, WINDOW_READINGS
from lipgate_link.protocol.header import PacketKind

BYTES_PER_SAMPLE = 2  # audio is mono, 16-bit, little-endian PCM
MIN_SAMPLE_RATE_HZ = 8000
MAX_SAMPLE_RATE_HZ = 96000
MAX_CHUNK_BYTES = 4096
MAX_CAPTION_CHARS = 1000
MAX_REASON_CHARS = 200
MAX_OBSERVATIONS = 128
MAX_READING_AGE_MS = 365 * 86_400_000
MIN_RSSI_DBM = -200
MAX_RSSI_DBM = 50
SEND_WINDOW_S = 2.0  # how much audio may be sent beyond the playback position
DEFAULT_EXPIRY_S = 5.0  # how long speech may wait in an appliance's queue
RENEWAL_INTERVAL_S = 0.2  # between lease renewals, and between progress reports

Priority = Literal["low", "normal", "high", "urgent"]
PRIORITIES: tuple[str, ...] = get_args(Priority)
PRIORITY_LOW, PRIORITY_NORMAL, PRIORITY_HIGH, PRIORITY_URGENT = range(len(PRIORITIES))

FaceState = Literal["idle", "listening", "thinking"]
FACE_STATES: tuple[FaceState, ...] = get_args(FaceState)

EXPRESSION_NAMES = ("neutral", "happy", "sad", "calm", "angry", "fear", "disgust", "surprise", "concerned")

SpeechResult = Literal["played", "refused", "cut"]
type AttributeValue = bool | int | float | str | None

UnsignedInt = Annotated[int, Meta(ge=0, le=1 << 53)]
WindowMask = Annotated[int, Meta(ge=0, lt=1 << WINDOW_READINGS)]
FiniteNumber = Annotated[float, Meta(ge=-1e30, le=1e30)]
UptimeSeconds = Annotated[float, Meta(ge=0, le=1e12)]
Rssi = Annotated[int, Meta(ge=MIN_RSSI_DBM, le=MAX_RSSI_DBM)]
DigestOrRssi = Annotated[int, Meta(ge=MIN_RSSI_DBM, lt=1 << 30)]
Citations = Annotated[tuple[DigestOrRssi, ...], Meta(max_length=8)]
DeviceName = Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
ShortText = Annotated[str, Meta(max_length=64)]
ReasonText = Annotated[str, Meta(max_length=MAX_REASON_CHARS)]
Caption = Annotated[str, Meta(max_length=MAX_CAPTION_CHARS)]
PriorityLevel = Annotated[int, Meta(ge=PRIORITY_LOW, le=PRIORITY_URGENT)]
SampleRate = Annotated[int, Meta(ge=MIN_SAMPLE_RATE_HZ, le=MAX_SAMPLE_RATE_HZ)]
PcmChunk = Annotated[bytes, Meta(max_length=MAX_CHUNK_BYTES)]
ReadingValues = Annotated[dict[ShortText, FiniteNumber], Meta(max_length=32)]
Attributes = Annotated[dict[ShortText, bool | int | FiniteNumber | ReasonText | None], Meta(max_length=32)]


def get_priority_level(priority: str) -> int:
    """Return the wire value of a priority name, or raise `InputError`."""
    if priority not in PRIORITIES:
        raise InputError(f"priority {priority!r} is not one of {', '.join(PRIORITIES)}")
    return PRIORITIES.index(priority)


class Message(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A `tick` field is the sender's clock, and an `echo` field its estimate of the receiver's, in milliseconds."""

    kind: ClassVar[PacketKind]


class Join(Message, frozen=True):
    kind = PacketKind.JOIN
    tick: UnsignedInt
    requests_receipts: bool = False  # a gateway that supports them answers with a `Receipt`, not with a `Pong`


class Ping(Message, frozen=True):
    kind = PacketKind.PING
    tick: UnsignedInt
    is_listening: bool = False
    echo: UnsignedInt = 0  # bounds the transit time of this ping; 0 means unknown
    first_ids: Annotated[tuple[UnsignedInt, ...], Meta(max_length=MAX_WINDOWS)] = ()  # of the windows of a `Receipt`
    requests_commit: bool = False  # the node is about to stop, so the gateway should store its readings now


class Pong(Message, frozen=True):
    kind = PacketKind.PONG
    tick: UnsignedInt


class Receipt(Pong, frozen=True):
    """A pong that acknowledges readings. See `outbox.Outbox.apply_receipt` for the windows."""

    kind = PacketKind.RECEIPT
    windows: Annotated[tuple[tuple[UnsignedInt, WindowMask, WindowMask], ...], Meta(max_length=MAX_WINDOWS)] = ()


class Bye(Message, frozen=True):
    kind = PacketKind.BYE


class SensorReading(Message, frozen=True):
    """`sequence_number` counts the node's readings and beacons since boot.

    `reading_id` counts its readings from a random start, and is 0 if the node takes no receipts. `age_ms` is set only
    when the reading is resent or out of order; `uptime` is then the time of sending, not that of the measurement.
    """

    kind = PacketKind.READING
    sequence_number: UnsignedInt
    uptime: UptimeSeconds
    values: ReadingValues
    reading_id: UnsignedInt = 0
    age_ms: Annotated[int, Meta(ge=0, le=MAX_READING_AGE_MS)] | None = None


class UnnumberedReading(Message, frozen=True):
    """How the reading of a node that did not request receipts is decoded: any further fields are ignored."""

    kind = PacketKind.READING
    reading_id: ClassVar[int] = 0
    age_ms: ClassVar[None] = None
    sequence_number: UnsignedInt
    uptime: UptimeSeconds
    values: ReadingValues


class Beacon(Message, frozen=True):
    kind = PacketKind.BEACON
    sequence_number: UnsignedInt
    uptime: UptimeSeconds


class WitnessReport(Message, frozen=True):
    """A watcher's round. An entry is a neighbour's name, findings, citations and the origin of a dropped packet."""

    kind = PacketKind.REPORT
    entries: Annotated[list[tuple[DeviceName, UnsignedInt, Citations, ShortText]], Meta(max_length=32)]


class PacketObservations(Message, frozen=True):
    """Input for a watcher that runs on the gateway: the sender, RSSI, digest and counter of each observed packet."""

    kind = PacketKind.OBSERVATIONS
    observations: Annotated[list[tuple[DeviceName, Rssi, UnsignedInt, UnsignedInt]], Meta(max_length=MAX_OBSERVATIONS)]


class StreamStart(Message, frozen=True):
    """`peer` is the target appliance or group on the uplink, and the sender on the downlink."""

    kind = PacketKind.START
    stream_id: UnsignedInt
    echo: UnsignedInt
    peer: DeviceName
    sample_rate: SampleRate
    priority: PriorityLevel = PRIORITY_NORMAL
    caption: Caption = ""
    expression: ShortText = ""
    expiry: Annotated[float, Meta(ge=0, le=600)] = DEFAULT_EXPIRY_S


class AudioChunk(Message, frozen=True):
    """`sample_offset` is the index of the chunk's first sample in the stream."""

    kind = PacketKind.AUDIO
    stream_id: UnsignedInt
    echo: UnsignedInt
    sample_offset: UnsignedInt
    pcm: PcmChunk

    def __post_init__(self) -> None:
        if not self.pcm or len(self.pcm) % BYTES_PER_SAMPLE:
            raise ValueError(f"pcm must hold one or more whole 16-bit samples, not {len(self.pcm)} bytes")

    @property
    def end_offset(self) -> int:
        return self.sample_offset + len(self.pcm) // BYTES_PER_SAMPLE


class LeaseRenewal(Message, frozen=True):
    """Allows the stream to continue. With `is_last`, `sent_samples` is its total length."""

    kind = PacketKind.LEASE_RENEWAL
    stream_id: UnsignedInt
    echo: UnsignedInt
    sent_samples: UnsignedInt
    is_last: bool


class StreamCut(Message, frozen=True):
    """Stops the stream at once, discarding buffered audio."""

    kind = PacketKind.CUT
    stream_id: UnsignedInt
    reason: ReasonText
    reason_code: ShortText = ""  # not typed as `ReasonCode`, so that an unknown code does not invalidate the message


class StreamProgress(Message, frozen=True):
    """`played_samples` includes samples lost from the end of the sent audio, which would otherwise stall the stream."""

    kind = PacketKind.PROGRESS
    stream_id: UnsignedInt
    played_samples: UnsignedInt


class StreamOutcome(Message, frozen=True):
    kind = PacketKind.OUTCOME
    stream_id: UnsignedInt
    result: SpeechResult
    reason: ReasonText = ""
    reason_code: ShortText = ""  # as in `StreamCut`


class SetFaceState(Message, frozen=True):
    """`peer` is as in `StreamStart`."""

    kind = PacketKind.FACE_STATE
    echo: UnsignedInt
    peer: DeviceName
    state: FaceState
    expression: ShortText = ""


class MicrophoneChunk(Message, frozen=True):
    """`peer` is the target voice service on the uplink, and the recording appliance on the downlink."""

    kind = PacketKind.MICROPHONE
    utterance_id: UnsignedInt
    echo: UnsignedInt
    peer: DeviceName
    sample_rate: SampleRate
    sample_offset: UnsignedInt
    pcm: PcmChunk
    is_last: bool

    def __post_init__(self) -> None:
        if len(self.pcm) % BYTES_PER_SAMPLE:
            raise ValueError(f"pcm must hold whole 16-bit samples, not {len(self.pcm)} bytes")


class ApplianceHealth(Message, frozen=True):
    kind = PacketKind.HEALTH
    attributes: Attributes


class ApplianceNotice(Message, frozen=True):
    """A local event for the gateway's log, such as the playback of a phrase."""

    kind = PacketKind.NOTICE
    event: ShortText
    attributes: Attributes
