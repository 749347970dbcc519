"""Reasons to reject a received packet."""

from typing import ClassVar

from lipgate_link.protocol.reasons import ReasonCode


class PacketError(ValueError):
    """A fault of the peer or of the network. Rejecting the packet leaves the session usable."""

    reason_code: ClassVar[ReasonCode]


class AuthenticationError(PacketError):
    """The packet was created with another key, or modified in transit."""

    reason_code = ReasonCode.FORGED


class ReplayError(PacketError):
    """The packet is authentic, but its counter is a duplicate or is older than the replay window."""

    reason_code = ReasonCode.REPLAYED


class UnknownSessionError(PacketError):
    """The packet belongs to no current session, so it cannot be authenticated."""

    reason_code = ReasonCode.UNKNOWN_SESSION


class MalformedPacketError(PacketError):
    """The header is invalid, or the payload of an authentic packet violates the protocol."""

    reason_code = ReasonCode.MALFORMED
