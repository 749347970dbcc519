"""The device side of a session: handshake, keepalive and reconnection. No I/O."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from math import inf

from lipgate_link.keys import Bundle
from lipgate_link.protocol.clock import PeerClock, to_tick
from lipgate_link.protocol.codec import decode_message, encode_message
from lipgate_link.protocol.errors import AuthenticationError, UnknownSessionError
from lipgate_link.protocol.header import PacketKind, get_reset_token, get_session_address, parse_header
from lipgate_link.protocol.messages import Bye, Join, Message, Ping, Pong
from lipgate_link.protocol.session import (
    DEVICE_NONCE_BYTES,
    EPOCH_BYTES,
    NONCE_PAIR_BYTES,
    REKEY_COUNTER,
    HandshakeSigner,
    SessionCipher,
)

MIN_RETRY_INTERVAL_S = 1.0
MAX_RETRY_JITTER_FRACTION = 0.25
PING_RETRIES_PER_HEARTBEAT = 10
MIN_PONG_TIMEOUT_S = 2.0
CONFIRMATION_INTERVAL_S = 5.0  # between pings while sent messages await confirmation
MAX_RESET_TOKENS = 64


class DeviceChannel:
    """Pass received packets to `receive`, call `poll` regularly, and transmit what `outgoing` returns.

    Times and intervals are in seconds on a monotonic clock. With `build_query`, the channel requests receipts, and
    each ping asks for the windows that it returns.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        heartbeat_interval: float = 1.0,
        max_retry_interval: float = MIN_RETRY_INTERVAL_S,
        boot_time: float = 0.0,
        build_query: Callable[[], Sequence[int]] | None = None,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self.device_name = bundle.name
        self.is_listening = False  # whether pings request microphone audio
        self.requests_commit = False  # whether pings ask the gateway to store readings at once
        self.join_count = 0
        self.pong_count = 0
        self.last_pong = Pong(0)
        self.epoch = b""  # changes when the gateway restarts
        self.sent_count = 0  # messages sent, over all sessions
        self.confirmed_count = 0  # messages sent before a ping that the gateway answered

        self._key = bundle.key
        self._signer = HandshakeSigner(bundle.key, bundle.name)
        self._boot_time = boot_time
        self._build_query = build_query
        self._random_bytes = random_bytes
        self._heartbeat_interval = heartbeat_interval
        self._session_timeout = heartbeat_interval + max(MIN_PONG_TIMEOUT_S, heartbeat_interval / 2)
        self._max_retry_interval = max_retry_interval
        self._retry_interval = MIN_RETRY_INTERVAL_S

        self._cipher: SessionCipher | None = None
        self._gateway_clock: PeerClock | None = None  # set by the first pong of a session
        self._pending_nonce: bytes | None = None  # set while a hello awaits its welcome
        self._sent_count_at_ping: int | None = None  # for the oldest unanswered ping
        self._last_pong_at = -inf
        self._last_ping_at = -inf
        self._next_ping_at = -inf
        self._next_hello_at = -inf
        self._reset_tokens: deque[bytes] = deque(maxlen=MAX_RESET_TOKENS)
        self._outbox: list[bytes] = []

    def is_joined(self, now: float) -> bool:
        return self._gateway_clock is not None and now - self._last_pong_at < self._session_timeout

    def get_echo(self, now: float) -> int:
        """Return the estimated gateway tick, or 0 without a session."""
        return self._gateway_clock.estimate_tick(now) if self._gateway_clock else 0

    def outgoing(self) -> list[bytes]:
        """Remove and return the packets to transmit."""
        packets = self._outbox
        self._outbox = []
        return packets

    def send_message(self, message: Message) -> bool:
        """Queue `message`. Without a session, drop it and return False."""
        if self._cipher is None or self._gateway_clock is None:
            return False
        packet = self._cipher.encrypt_packet(message.kind, encode_message(message))
        self._outbox.append(packet)
        self._reset_tokens.append(get_reset_token(packet))
        self.sent_count += 1
        return True

    def send_ping(self, now: float) -> None:
        self._last_ping_at = now
        self._next_ping_at = now + max(MIN_RETRY_INTERVAL_S, self._heartbeat_interval / PING_RETRIES_PER_HEARTBEAT)
        if self._sent_count_at_ping is None:
            self._sent_count_at_ping = self.sent_count
        first_ids = tuple(self._build_query()) if self._build_query else ()
        tick = to_tick(now - self._boot_time)
        self.send_message(Ping(tick, self.is_listening, self.get_echo(now), first_ids, self.requests_commit))

    def request_confirmation(self, max_interval: float) -> None:
        """Schedule the next ping at most `max_interval` after the previous one."""
        self._next_ping_at = min(self._next_ping_at, self._last_ping_at + max_interval)

    def handle_connect(self, now: float) -> None:
        """Call when the transport connects, to resend at once any hello that it could not deliver."""
        self._reset_backoff(now)
        self.poll(now)

    def handle_disconnect(self, now: float) -> None:
        """Call while the transport is disconnected. `is_joined` becomes False, and the next poll sends a hello."""
        self._last_pong_at = -inf
        self._reset_backoff(now)

    def close_session(self) -> None:
        """Notify the gateway, and stop reconnecting."""
        self.send_message(Bye())
        self._discard_session()
        self._pending_nonce = None
        self._next_hello_at = inf

    def poll(self, now: float) -> None:
        if self._cipher and self._cipher.send_counter > REKEY_COUNTER:
            self._discard_session()
        if self.is_joined(now):
            if now >= self._next_ping_at:
                self.send_ping(now)
        elif now >= self._next_hello_at:
            self._pending_nonce = self._pending_nonce or self._random_bytes(DEVICE_NONCE_BYTES)
            self._outbox.append(self._signer.sign_packet(PacketKind.HELLO, self._pending_nonce))
            self._schedule_retry(now)

    def receive(self, packet: bytes, now: float) -> Message | None:
        """Return the application message in `packet`, or None for a control packet. Raises `PacketError`."""
        header = parse_header(packet)
        if header.device_name != self.device_name:
            raise AuthenticationError("forged: addressed to another device")
        if header.kind == PacketKind.WELCOME:
            self._handle_welcome(self._signer.verify_packet(header, packet), now)
            return None
        if header.kind == PacketKind.RESET:
            self._handle_reset(self._signer.verify_packet(header, packet), now)
            return None
        if self._cipher is None or self._cipher.address != get_session_address(packet):
            raise UnknownSessionError("replayed or forged: not of this session")
        message: Message = decode_message(header.kind, self._cipher.decrypt_packet(packet))
        if isinstance(message, Pong):
            self._handle_pong(message, now)
            return None
        return message if self._gateway_clock else None

    def _handle_welcome(self, nonces: bytes, now: float) -> None:
        if len(nonces) != NONCE_PAIR_BYTES or nonces[:DEVICE_NONCE_BYTES] != self._pending_nonce:
            return
        self.epoch = nonces[DEVICE_NONCE_BYTES : DEVICE_NONCE_BYTES + EPOCH_BYTES]
        self._cipher = SessionCipher(self._key, self.device_name, nonces, is_gateway=False)
        self._gateway_clock = None
        self._pending_nonce = None
        self._sent_count_at_ping = None
        self._reset_tokens.clear()
        payload = encode_message(Join(to_tick(now - self._boot_time), self._build_query is not None))
        self._outbox.append(self._cipher.encrypt_packet(PacketKind.JOIN, payload, cleartext=nonces))
        self._schedule_retry(now)

    def _handle_reset(self, token: bytes, now: float) -> None:
        # Anyone can provoke a reset, so it counts only if it refers to a packet of this session.
        if self._gateway_clock and token in self._reset_tokens:
            self._discard_session()
            self.poll(now)

    def _handle_pong(self, pong: Pong, now: float) -> None:
        self.pong_count += 1
        self.last_pong = pong
        self.confirmed_count = self._sent_count_at_ping or self.confirmed_count
        self._sent_count_at_ping = None
        self._pending_nonce = None
        self._last_pong_at = now
        self._next_ping_at = now + self._heartbeat_interval
        self._reset_backoff(now)
        if self._gateway_clock:
            self._gateway_clock.observe_tick(pong.tick, now)
            return
        self._gateway_clock = PeerClock(pong.tick, now)
        self.join_count += 1
        if self.is_listening:
            self.send_ping(now)

    def _discard_session(self) -> None:
        self._cipher = None
        self._gateway_clock = None

    def _reset_backoff(self, now: float) -> None:
        self._next_hello_at = now
        self._retry_interval = MIN_RETRY_INTERVAL_S

    def _schedule_retry(self, now: float) -> None:
        jitter = MAX_RETRY_JITTER_FRACTION * self._random_bytes(1)[0] / 256
        self._next_hello_at = now + self._retry_interval * (1 - jitter)
        self._retry_interval = min(2 * self._retry_interval, self._max_retry_interval)
