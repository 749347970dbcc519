"""The gateway's side of the handshake and of every session.

The handshake is stateless until the join, its first encrypted message, so there are no pending sessions to exhaust.
"""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from lipgate_gateway.core.rate_limits import RateLimits, TokenBucket
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.protocol.clock import LEASE_S, PeerClock, to_tick
from lipgate_link.protocol.codec import decode_message, encode_message
from lipgate_link.protocol.errors import AuthenticationError, ReplayError, UnknownSessionError
from lipgate_link.protocol.header import PacketHeader, PacketKind, encode_session_address, get_reset_token
from lipgate_link.protocol.messages import Message, Ping, Pong, Receipt
from lipgate_link.protocol.session import (
    DEVICE_NONCE_BYTES,
    EPOCH_BYTES,
    NONCE_PAIR_BYTES,
    REKEY_COUNTER,
    HandshakeSigner,
    SessionCipher,
)

MAX_VOICE_SESSIONS = 32
JOIN_TIMEOUT_S = 30.0  # from the welcome to the join
PRESENCE_TIMEOUT_S = 3.0  # voice services and appliances ping once a second
WELCOME_WINDOW_S = 0.5  # a repeated hello is answered once per window
MAX_WELCOMES_PER_WINDOW = 256  # for each key
RESETS_PER_S = 50
RESET_BURST = 100
LOG_EVENTS_PER_S = 1
LOG_EVENT_BURST = 10

_TICKS_PER_S = 1000
_NONCE_RANDOM_BYTES = 8
_GATEWAY_NONCE = struct.Struct(f">{EPOCH_BYTES}sQ{_NONCE_RANDOM_BYTES}s")  # peer epoch, gateway tick, random bytes


class OutboundPacket(NamedTuple):
    device_name: str
    data: bytes
    route: object = None  # that of the packet being answered, or of the session's latest authentic packet


class PeerState:
    """The state that belongs to one key, shared by all of its sessions."""

    __slots__ = (
        "alarm_bucket",
        "device",
        "drop_event_bucket",
        "epoch",
        "forged_start_bucket",
        "joined_at",
        "message_bucket",
        "reset_bucket",
        "sessions",
        "signer",
        "speech_bucket",
        "used_nonces",
    )

    def __init__(self, device: DeviceRecord, limits: RateLimits, epoch: bytes) -> None:
        self.device = device
        self.epoch = epoch  # random, so that a recorded join is invalid once `used_nonces` is lost
        self.signer = HandshakeSigner(device.key, device.name)
        self.sessions: list[PeerSession] = []
        self.joined_at = float("-inf")
        self.used_nonces: dict[bytes, float] = {}  # of recent joins, with the time of each welcome
        # Only authentic messages consume these two, so an unauthenticated sender cannot exhaust a device's limit.
        self.message_bucket = TokenBucket(limits.rate, limits.burst)
        self.speech_bucket = TokenBucket(limits.speech_rate, limits.speech_burst)
        self.reset_bucket = TokenBucket(RESETS_PER_S, RESET_BURST)
        # These three limit how many events reach the audit log.
        self.alarm_bucket = TokenBucket(LOG_EVENTS_PER_S, LOG_EVENT_BURST)
        self.forged_start_bucket = TokenBucket(LOG_EVENTS_PER_S, LOG_EVENT_BURST)
        self.drop_event_bucket = TokenBucket(LOG_EVENTS_PER_S, LOG_EVENT_BURST)


class PeerSession:
    """An established session with one device."""

    __slots__ = (
        "_max_clock_offset_s",
        "_outbox",
        "cipher",
        "clock",
        "device_name",
        "has_receipts",
        "is_listening",
        "is_open",
        "join_uptime",
        "last_received_at",
        "peer",
        "route",
        "welcomed_at",
    )

    def __init__(
        self,
        peer: PeerState,
        cipher: SessionCipher,
        join_tick: int,
        welcomed_at: float,
        now: float,
        outbox: list[OutboundPacket],
    ) -> None:
        self.peer = peer
        self.cipher = cipher
        self.device_name = peer.device.name
        self.welcomed_at = welcomed_at
        self.last_received_at = now
        self.join_uptime = join_tick / _TICKS_PER_S
        self.clock = PeerClock(join_tick, now)
        self.is_open = True
        self.has_receipts = False  # whether a node requested them in its join
        self.is_listening = False  # whether a voice service accepts microphone audio
        self.route: object = None
        # Device time minus gateway time, at most. Network delay can have set `clock` back from this.
        self._max_clock_offset_s = self.join_uptime - welcomed_at
        self._outbox = outbox

    def send_message(self, message: Message) -> None:
        # Near counter exhaustion the session stops sending, which makes the device join again.
        if self.is_open and self.cipher.send_counter < REKEY_COUNTER:
            data = self.cipher.encrypt_packet(message.kind, encode_message(message))
            self._outbox.append(OutboundPacket(self.device_name, data, self.route))

    def synchronise_clock(self, ping: Ping, now: float) -> bool:
        """Update the estimate of the device's clock.

        Return False if `ping.echo` is in the future, which means that the gateway's clock stopped, as in a suspend.
        """
        earliest_send_time = ping.echo / _TICKS_PER_S
        if earliest_send_time - now >= LEASE_S:
            return False
        previous_time = self.clock.estimate_time(now)
        self.clock.observe_tick(ping.tick, now)
        if ping.echo:
            device_time = ping.tick / _TICKS_PER_S
            if self.clock.estimate_time(earliest_send_time) - device_time > LEASE_S / 2:  # the device's clock stopped
                self.clock = PeerClock(ping.tick, now)
            self._max_clock_offset_s = max(self.clock.estimate_time(now) - now, device_time - earliest_send_time)
        else:
            self._max_clock_offset_s += self.clock.estimate_time(now) - previous_time
        return True

    def estimate_age(self, uptime: float, now: float) -> float:
        """Return an upper bound on the seconds since the device's clock read `uptime`, or 0 if that is at most 1."""
        age_s = now + self._max_clock_offset_s - uptime
        return age_s if age_s > 1 else 0.0

    def is_active(self, now: float) -> bool:
        return self.is_open and now - self.last_received_at < PRESENCE_TIMEOUT_S


class SessionTable:
    """All peers and sessions. Packets to send accumulate in `outbox`."""

    def __init__(self, limits: RateLimits, random_bytes: Callable[[int], bytes] = os.urandom) -> None:
        self.peers: dict[str, PeerState] = {}
        self.sessions_by_address: dict[bytes, PeerSession] = {}
        self.outbox: list[OutboundPacket] = []
        self._limits = limits
        self._random_bytes = random_bytes
        self._answered_hellos: dict[PeerState, set[tuple[bytes, object]]] = {}  # nonce and route
        self._welcome_window_end = float("-inf")

    def put_peer(self, device: DeviceRecord) -> None:
        """Add or update a device. A new key closes its sessions."""
        peer = self.peers.get(device.name)
        if peer and peer.device.key == device.key:
            peer.device = device
        else:
            self.remove_peer(device.name)
            self.peers[device.name] = PeerState(device, self._limits, self._random_bytes(EPOCH_BYTES))

    def remove_peer(self, name: str) -> None:
        if peer := self.peers.pop(name, None):
            for session in list(peer.sessions):
                self.close_session(session)

    def close_session(self, session: PeerSession) -> None:
        session.is_open = False
        session.peer.sessions.remove(session)
        del self.sessions_by_address[session.cipher.address]

    def get_active_sessions(self, name: str, now: float) -> list[PeerSession]:
        peer = self.peers.get(name)
        return [session for session in peer.sessions if session.is_active(now)] if peer else []

    def handle_hello(self, peer: PeerState, header: PacketHeader, packet: bytes, now: float, route: object) -> None:
        """Send a welcome. A replayed hello counts once against the limit, so replays cannot block a new one."""
        device_nonce = peer.signer.verify_packet(header, packet)
        if now >= self._welcome_window_end:
            self._answered_hellos = {}
            self._welcome_window_end = now + WELCOME_WINDOW_S
        answered = self._answered_hellos.setdefault(peer, set())
        is_new = len(device_nonce) == DEVICE_NONCE_BYTES and (device_nonce, route) not in answered
        if is_new and len(answered) < MAX_WELCOMES_PER_WINDOW:
            answered.add((device_nonce, route))
            gateway_nonce = _GATEWAY_NONCE.pack(peer.epoch, to_tick(now), self._random_bytes(_NONCE_RANDOM_BYTES))
            self._send_signed(peer, PacketKind.WELCOME, device_nonce + gateway_nonce, route)

    def send_reset(self, peer: PeerState, packet: bytes, now: float, route: object) -> None:
        """Report that `packet` belongs to no session. A device accepts a reset only for a packet that it sent."""
        if peer.reset_bucket.try_consume(now):
            self._send_signed(peer, PacketKind.RESET, get_reset_token(packet), route)

    def handle_join(
        self, peer: PeerState, header: PacketHeader, packet: bytes, now: float, route: object
    ) -> PeerSession | None:
        """Return the new session, or None if a limit prevents it.

        Raise `PacketError`, with no change of state, if the join is forged or replayed.
        """
        nonces = packet[header.size : header.size + NONCE_PAIR_BYTES]
        if len(nonces) < NONCE_PAIR_BYTES:
            raise AuthenticationError("forged: the join is truncated")
        epoch, welcome_tick, _ = _GATEWAY_NONCE.unpack_from(nonces, DEVICE_NONCE_BYTES)
        welcomed_at = welcome_tick / _TICKS_PER_S
        if epoch != peer.epoch or not 0 <= now - welcomed_at + 1 / _TICKS_PER_S < JOIN_TIMEOUT_S:
            raise UnknownSessionError("replayed or forged: a join that answers no recent welcome")
        cipher = SessionCipher(peer.device.key, header.device_name, nonces, is_gateway=True)
        join = decode_message(PacketKind.JOIN, cipher.decrypt_packet(packet, NONCE_PAIR_BYTES))
        if nonces in peer.used_nonces or cipher.address in self.sessions_by_address:
            raise ReplayError("replayed: seen before")
        if cipher.address != encode_session_address(header.device_name, header.session_id):
            return None
        if not peer.message_bucket.try_consume(now):
            return None
        while peer.used_nonces and now - peer.used_nonces[oldest := next(iter(peer.used_nonces))] > JOIN_TIMEOUT_S:
            del peer.used_nonces[oldest]
        peer.used_nonces[nonces] = welcomed_at
        if not self._free_session_slot(peer, welcomed_at, now):
            return None
        session = PeerSession(peer, cipher, join.tick, welcomed_at, now, self.outbox)
        self.sessions_by_address[cipher.address] = session
        peer.sessions.append(session)
        peer.joined_at = now
        session.route = route
        session.has_receipts = join.requests_receipts
        session.send_message(Receipt(to_tick(now)) if join.requests_receipts else Pong(to_tick(now)))
        return session

    def _free_session_slot(self, peer: PeerState, welcomed_at: float, now: float) -> bool:
        """Return whether `peer` can open a session. A delayed join must not evict a session that is in use."""
        is_voice = peer.device.kind == "voice"
        if len(peer.sessions) < (MAX_VOICE_SESSIONS if is_voice else 1):
            return True
        least_recent = min(peer.sessions, key=lambda session: session.last_received_at)
        is_in_use = least_recent.is_active(now) if is_voice else welcomed_at < least_recent.welcomed_at
        if is_in_use:
            return False
        self.close_session(least_recent)
        return True

    def _send_signed(self, peer: PeerState, kind: PacketKind, body: bytes, route: object) -> None:
        self.outbox.append(OutboundPacket(peer.device.name, peer.signer.sign_packet(kind, body), route))
