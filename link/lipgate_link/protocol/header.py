"""The cleartext packet header: version, kind, counter, session ID, name length and device name."""

import re
import struct
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from lipgate_link.keys import NAME_PATTERN
from lipgate_link.protocol.errors import MalformedPacketError

PROTOCOL_VERSION = 1
MAX_PACKET_BYTES = 8192
TAG_BYTES = 8
NO_SESSION_ID = bytes(4)

HEADER_PREFIX = struct.Struct(">BBI")  # version, kind, counter
KIND_OFFSET = 1
COUNTER_OFFSET = 2
ADDRESS_OFFSET = 6  # a session address is the session ID, the name length and the name
NAME_LENGTH_OFFSET = 10
NAME_OFFSET = 11

_match_name = re.compile(NAME_PATTERN.encode()).fullmatch


class PacketKind(IntEnum):
    HELLO = 1
    WELCOME = 2
    JOIN = 3
    RESET = 4
    PING = 5
    PONG = 6
    BYE = 7
    RECEIPT = 8
    READING = 16
    BEACON = 17
    REPORT = 18
    OBSERVATIONS = 19
    START = 32
    AUDIO = 33
    LEASE_RENEWAL = 34
    CUT = 35
    PROGRESS = 36
    OUTCOME = 37
    FACE_STATE = 38
    MICROPHONE = 39
    HEALTH = 48
    NOTICE = 49


class PacketHeader(NamedTuple):
    """The fields are unauthenticated until the packet has been verified or decrypted."""

    kind: int
    device_name: str
    session_id: bytes
    counter: int

    @property
    def size(self) -> int:
        return NAME_OFFSET + len(self.device_name)


def parse_header(packet: bytes) -> PacketHeader:
    """Raises `MalformedPacketError` unless `packet` has a valid size, version and device name."""
    if not NAME_OFFSET < len(packet) <= MAX_PACKET_BYTES:
        raise MalformedPacketError(f"invalid packet size of {len(packet)} bytes")
    version, kind, counter = HEADER_PREFIX.unpack_from(packet)
    if version != PROTOCOL_VERSION:
        raise MalformedPacketError(f"unsupported protocol version {version}")
    header_size = NAME_OFFSET + packet[NAME_LENGTH_OFFSET]
    name = packet[NAME_OFFSET:header_size]
    if len(packet) < header_size + TAG_BYTES or not _match_name(name):
        raise MalformedPacketError("truncated packet or invalid device name")
    return PacketHeader(kind, name.decode(), packet[ADDRESS_OFFSET:NAME_LENGTH_OFFSET], counter)


def encode_session_address(device_name: str, session_id: bytes = NO_SESSION_ID) -> bytes:
    return session_id + bytes([len(device_name)]) + device_name.encode()


def get_session_address(packet: bytes) -> bytes:
    """Return the lookup key of the packet's session without validation, or `b""` if `packet` is too short."""
    return packet[ADDRESS_OFFSET : NAME_OFFSET + packet[NAME_LENGTH_OFFSET]] if len(packet) > NAME_OFFSET else b""


def get_counter(packet: bytes) -> int:
    return int.from_bytes(packet[COUNTER_OFFSET:ADDRESS_OFFSET])


def get_reset_token(packet: bytes) -> bytes:
    """Return the session ID and tag of `packet`, by which a reset identifies the packet that caused it."""
    return packet[ADDRESS_OFFSET:NAME_LENGTH_OFFSET] + packet[-TAG_BYTES:]


def compute_packet_digest(packet: bytes) -> int:
    """Return the 30-bit digest by which a witness cites `packet`. It covers the tag, so it cannot be predicted."""
    return int.from_bytes(sha256(packet).digest()[:4]) >> 2
