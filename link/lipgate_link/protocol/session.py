"""Handshake signatures and session encryption, after OSCORE (RFC 8613): HKDF-SHA-256 and AES-CCM-16-64-128."""

import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESCCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from lipgate_errors import InputError
from lipgate_link.protocol.errors import AuthenticationError, ReplayError
from lipgate_link.protocol.header import (
    ADDRESS_OFFSET,
    COUNTER_OFFSET,
    HEADER_PREFIX,
    MAX_PACKET_BYTES,
    PROTOCOL_VERSION,
    TAG_BYTES,
    PacketHeader,
    PacketKind,
    encode_session_address,
)

DEVICE_NONCE_BYTES = 16
GATEWAY_NONCE_BYTES = 24
NONCE_PAIR_BYTES = DEVICE_NONCE_BYTES + GATEWAY_NONCE_BYTES
EPOCH_BYTES = 8  # the prefix of the gateway nonce that changes when the gateway restarts
REPLAY_WINDOW_PACKETS = 64
REKEY_COUNTER = (1 << 32) - (1 << 24)  # a device starts a new session before its 32-bit counter can wrap

_REPLAY_WINDOW_MASK = (1 << REPLAY_WINDOW_PACKETS) - 1
_HANDSHAKE_KEY_BYTES = 32
_INVALID_TAG_MESSAGE = "forged: wrong key, or modified in transit"

# Layout of the derived session secret
_SECRET_BYTES = 45
_UPLINK_KEY = slice(0, 16)
_DOWNLINK_KEY = slice(16, 32)
_IV = slice(32, 41)
_SESSION_ID = slice(41, 45)


def derive_key(key: bytes, purpose: str, device_name: str, size: int, salt: bytes = b"") -> bytes:
    """Return `size` bytes derived from a device key. Each `purpose` label is part of the protocol."""
    return HKDF(SHA256(), size, salt, f"lipgate {PROTOCOL_VERSION} {purpose} {device_name}".encode()).derive(key)


class HandshakeSigner:
    """Signs and verifies the packets that are sent outside a session: hello, welcome and reset."""

    __slots__ = ("_address", "_key")

    def __init__(self, key: bytes, device_name: str) -> None:
        self._key = derive_key(key, "handshake", device_name, _HANDSHAKE_KEY_BYTES)
        self._address = encode_session_address(device_name)

    def sign_packet(self, kind: PacketKind, body: bytes) -> bytes:
        content = HEADER_PREFIX.pack(PROTOCOL_VERSION, kind, 0) + self._address + body
        return content + self._compute_tag(content)

    def verify_packet(self, header: PacketHeader, packet: bytes) -> bytes:
        """Return the body of `packet`, or raise `AuthenticationError`."""
        if not hmac.compare_digest(self._compute_tag(packet[:-TAG_BYTES]), packet[-TAG_BYTES:]):
            raise AuthenticationError(_INVALID_TAG_MESSAGE)
        return packet[header.size : -TAG_BYTES]

    def _compute_tag(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")[:TAG_BYTES]


class SessionCipher:
    """The keys, counter and replay window of one side of a session. `nonces` is the device's, then the gateway's."""

    __slots__ = (
        "_decrypt",
        "_encrypt",
        "_header_size",
        "_highest_counter",
        "_iv",
        "_received_mask",
        "address",
        "received_counter",
        "send_counter",
    )

    def __init__(self, key: bytes, device_name: str, nonces: bytes, *, is_gateway: bool) -> None:
        secret = derive_key(key, "session", device_name, _SECRET_BYTES, nonces)
        uplink = AESCCM(secret[_UPLINK_KEY], TAG_BYTES)
        downlink = AESCCM(secret[_DOWNLINK_KEY], TAG_BYTES)
        self.address = encode_session_address(device_name, secret[_SESSION_ID])
        self.send_counter = 0
        self.received_counter = -1  # of the packet that was last decrypted
        self._encrypt = downlink.encrypt if is_gateway else uplink.encrypt
        self._decrypt = uplink.decrypt if is_gateway else downlink.decrypt
        self._iv = secret[_IV]
        self._header_size = ADDRESS_OFFSET + len(self.address)
        self._highest_counter = -1
        self._received_mask = 0  # bit n is set if the counter `_highest_counter - n` has been received

    def encrypt_packet(self, kind: int, payload: bytes, cleartext: bytes = b"") -> bytes:
        """Return the next packet. `cleartext` follows the header, authenticated but not encrypted."""
        header = HEADER_PREFIX.pack(PROTOCOL_VERSION, kind, self.send_counter) + self.address + cleartext
        if len(header) + len(payload) + TAG_BYTES > MAX_PACKET_BYTES:
            raise InputError(f"a payload of {len(payload)} bytes does not fit in a packet of {MAX_PACKET_BYTES} bytes")
        self.send_counter += 1
        return header + self._encrypt(self._iv + header[COUNTER_OFFSET:ADDRESS_OFFSET], payload, header)

    def decrypt_packet(self, packet: bytes, cleartext_size: int = 0) -> bytes:
        """Return the payload. Raises `AuthenticationError` or `ReplayError`, leaving the replay window unchanged."""
        payload_offset = self._header_size + cleartext_size
        if not payload_offset + TAG_BYTES <= len(packet) <= MAX_PACKET_BYTES:
            raise AuthenticationError("forged: truncated or padded in transit")
        counter_bytes = packet[COUNTER_OFFSET:ADDRESS_OFFSET]
        try:
            payload = self._decrypt(self._iv + counter_bytes, packet[payload_offset:], packet[:payload_offset])
        except InvalidTag:
            raise AuthenticationError(_INVALID_TAG_MESSAGE) from None
        counter = int.from_bytes(counter_bytes)
        self.received_counter = counter
        advance = counter - self._highest_counter
        if advance > 0:
            self._highest_counter = counter
            if advance < REPLAY_WINDOW_PACKETS:
                self._received_mask = (self._received_mask << advance | 1) & _REPLAY_WINDOW_MASK
            else:
                self._received_mask = 1
        elif advance <= -REPLAY_WINDOW_PACKETS or self._received_mask >> -advance & 1:
            raise ReplayError("replayed: duplicate or outdated counter")
        else:
            self._received_mask |= 1 << -advance
        return payload
