"""Machine-readable reasons for the outcome of a speech stream."""

from enum import StrEnum, auto


class ReasonCode(StrEnum):
    """Accompanies a reason text, so that no code depends on its wording.

    The values are sent on the wire and stored. A received code is a plain string, which is empty if the peer sent
    none and may be unknown to this version, so compare it with `==`.
    """

    # Packet verification
    FORGED = auto()
    REPLAYED = auto()
    UNKNOWN_SESSION = auto()
    MALFORMED = auto()
    DELAYED = auto()

    # Trust
    NOT_ENROLLED = auto()
    LEARNING = auto()
    SUSPECT = auto()
    QUARANTINED = auto()
    OFFLINE = auto()
    LATE_MESSAGES = auto()
    UNWITNESSED = auto()

    # Authorisation
    NO_GRANT = auto()
    PRIORITY_NOT_GRANTED = auto()
    UNKNOWN_TARGET = auto()
    KEY_ROTATED = auto()
    REMOVED = auto()

    # Streaming
    TOO_MANY_STREAMS = auto()
    OVERLAPPING_CHUNKS = auto()
    BUFFER_OVERFLOW = auto()
    SENDER_STALLED = auto()
    CONNECTION_LOST = auto()
    CANCELLED = auto()
    LEASE_EXPIRED = auto()
    AUDIO_LOST = auto()

    # Playback
    QUEUE_FULL = auto()
    QUEUE_EXPIRED = auto()
    INTERRUPTED = auto()
    SPEAKER_MISSING = auto()
    APPLIANCE_STOPPED = auto()

    # The members of a group ended for different reasons.
    MIXED = auto()
