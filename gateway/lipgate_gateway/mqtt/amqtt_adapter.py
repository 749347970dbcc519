"""Subclasses of amqtt's broker and stream adapters that add access control, size limits and back-pressure."""

import asyncio
import logging
import math
from contextlib import suppress
from typing import Protocol, override

from amqtt.adapters import ReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.contexts import Action
from amqtt.session import Session

from lipgate_service.logging_setup import LogThrottle

MAX_MQTT_PACKET_BYTES = 1 << 20
MAX_CONNECT_PACKET_BYTES = 256 << 10  # the limit before a client is authenticated
MAX_BACKLOG_BYTES = 4 << 20  # for each client: unsent output, and separately unreleased QoS 2 messages
MAX_UNRELEASED_MESSAGES = 1024  # QoS 2 messages of one publisher
MAX_BROADCAST_QUEUE_MESSAGES = 64  # above this, publishers wait

_DISCONNECT_DRAIN_ITERATIONS = 20  # of the event loop, for amqtt to handle a client's last packets
_MAX_DELIVERY_WAIT_ITERATIONS = 100
_BACK_PRESSURE_DELAY_S = 0.002

# The MQTT fixed header: one byte of type and flags, then the remaining length in 1 to 4 bytes of 7 bits.
_MIN_HEADER_BYTES = 2
_MAX_HEADER_BYTES = 5
_LENGTH_CONTINUES = 0x80
_LENGTH_BITS = 0x7F
_TYPE_BITS = 0xF0
_QOS_BITS = 0x06
_TYPE_AND_QOS_BITS = _TYPE_BITS | _QOS_BITS
_PUBLISH = 0x30
_QOS_2_PUBLISH = 0x34
_DISCONNECT = 0xE0
_FIELD_BYTES = 2  # a string's length, or a packet ID

_DISCARD_TOPIC = "lipgate-discard"  # nobody may publish to it, so amqtt acknowledges such a message and drops it
_DISCARD_BLOCK_BYTES = 1 << 16

logger = logging.getLogger(__name__)


class AccessControl(Protocol):
    def check_password(self, username: str, password: str) -> bool: ...

    def is_topic_allowed(self, username: str, topic: str, is_publish: bool) -> bool:
        """Return whether the user may publish to `topic`, or, unless `is_publish`, subscribe to that filter."""


class AclBroker(Broker):
    """An amqtt broker with topic permissions.

    It overrides private methods because plugins are unsafe: amqtt awaits a topic plugin while it iterates over its
    subscriptions, which may change meanwhile.
    """

    def __init__(self, access_control: AccessControl | None) -> None:
        super().__init__({"listeners": {"default": {"type": "external"}}, "plugins": {}})
        self.log_throttle = LogThrottle()
        self._access_control = access_control

    @override
    async def _authenticate(self, *_args: object, **_kwargs: object) -> bool:
        return True  # `EmbeddedBroker` has already checked the password

    @override
    async def _topic_filtering(self, session: Session, topic: str, action: Action) -> bool:
        if topic == _DISCARD_TOPIC:
            return False
        if self._access_control is None or action is Action.RECEIVE:
            return True
        username = session.username or ""
        is_publish = action is Action.PUBLISH
        is_allowed = self._access_control.is_topic_allowed(username, topic, is_publish)
        if not is_allowed and self.log_throttle.should_log(f"topic {username}"):
            permission = "write" if is_publish else "read"
            logger.warning("%s may not %s %.200s; a guest needs it in `%s`", username, permission, topic, permission)
        return is_allowed

    @override
    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        # amqtt would send a new client the retained messages that match any other client's filter.
        topic_filter, _ = subscription
        if any(subscriber is session for subscriber, _ in self.subscriptions.get(topic_filter, ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)

    @property
    def is_congested(self) -> bool:
        return bool(self._broadcast_queue.qsize() > MAX_BROADCAST_QUEUE_MESSAGES)

    def release_session(self, client_id: str | None) -> None:
        """Mark the session as disconnected. amqtt leaks that of a client that it closed for an invalid topic."""
        session = self._find_session(client_id)
        if session and session.transitions.is_connected():
            session.transitions.disconnect()

    def exceeds_unreleased_limit(self, client_id: str | None) -> bool:
        """Check the client's QoS 2 messages, which amqtt keeps without limit until the client releases them."""
        session = self._find_session(client_id)
        messages = session.inflight_in.values() if session else ()
        return (
            len(messages) > MAX_UNRELEASED_MESSAGES
            or sum(len(message.topic) + len(message.data) for message in messages) > MAX_BACKLOG_BYTES
        )

    def has_undelivered_messages(self, client_id: str | None) -> bool:
        session = self._find_session(client_id)
        return bool(session and session.transitions.is_connected() and session.delivered_message_queue.qsize())

    def _find_session(self, client_id: str | None) -> Session | None:
        session, _ = self.sessions.get(client_id or "", (None, None))
        return session


class ClientConnection(ReaderAdapter, StreamWriterAdapter):
    """One client's stream, passed to amqtt a whole packet at a time and no faster than amqtt delivers messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, broker: AclBroker) -> None:
        StreamWriterAdapter.__init__(self, writer)
        self.credentials: tuple[str, str] | None = None  # username and password, once accepted
        self.client_id: str | None = None
        self.unread_bytes = b""
        self.idle_timeout_s = math.inf
        self._reader = reader
        self._broker = broker

    async def read_packet(self) -> bytes:
        """Return the next MQTT packet.

        An oversized message is discarded, since a disconnected publisher would reconnect and send it again. Any other
        oversized packet aborts the connection and raises `EOFError`.
        """
        header = await self._reader.readexactly(_MIN_HEADER_BYTES)
        while header[-1] & _LENGTH_CONTINUES and len(header) < _MAX_HEADER_BYTES:
            header += await self._reader.readexactly(1)
        body_size = sum((byte & _LENGTH_BITS) << 7 * index for index, byte in enumerate(header[1:]))
        if body_size <= (MAX_MQTT_PACKET_BYTES if self.credentials else MAX_CONNECT_PACKET_BYTES):
            return header + await self._reader.readexactly(body_size)
        if self.credentials and header[0] & _TYPE_BITS == _PUBLISH:
            return await self._discard_message(header[0], body_size, username=self.credentials[0])
        self.abort()
        raise asyncio.IncompleteReadError(b"", body_size)

    @override
    async def read(self, n: int = -1) -> bytes:
        if n and not self.unread_bytes:
            await self._yield_to_broker(min_iterations=1)
            idle_timer = asyncio.get_running_loop().call_later(self.idle_timeout_s, self.abort)
            try:
                packet = await self.read_packet()
            except EOFError, OSError:
                await self._yield_to_broker(_DISCONNECT_DRAIN_ITERATIONS)
                raise asyncio.IncompleteReadError(b"", n) from None
            finally:
                idle_timer.cancel()
            is_qos_2_publish = packet[0] & _TYPE_AND_QOS_BITS == _QOS_2_PUBLISH
            if is_qos_2_publish and self._broker.exceeds_unreleased_limit(self.client_id):
                self.abort()
                raise asyncio.IncompleteReadError(b"", n)
            if packet[0] == _DISCONNECT:  # amqtt discards the messages that it has not yet delivered
                await self._yield_to_broker(_DISCONNECT_DRAIN_ITERATIONS)
            self.unread_bytes = packet
        data = self.unread_bytes[:n]
        self.unread_bytes = self.unread_bytes[n:]
        return data

    @override
    def feed_eof(self) -> None:
        self._reader.feed_eof()

    @override
    def write(self, data: bytes) -> None:
        if self._writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self.abort()
        elif not self._writer.is_closing():
            self._writer.write(data)

    @override
    async def drain(self) -> None:
        """Return at once: `write` disconnects a slow reader, so that it cannot block the broker."""

    @override
    async def close(self) -> None:
        with suppress(OSError):
            self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _discard_message(self, first_byte: int, body_size: int, username: str) -> bytes:
        """Skip the body of a PUBLISH packet, and return an empty one to `_DISCARD_TOPIC` with the same packet ID."""
        topic = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(_FIELD_BYTES)))
        packet_id = await self._reader.readexactly(_FIELD_BYTES if first_byte & _QOS_BITS else 0)
        payload_size = body_size - _FIELD_BYTES - len(topic) - len(packet_id)
        for offset in range(0, payload_size, _DISCARD_BLOCK_BYTES):
            await self._reader.readexactly(min(_DISCARD_BLOCK_BYTES, payload_size - offset))
        if self._broker.log_throttle.should_log(f"size {username}"):
            logger.warning(
                "discarded %d bytes on %.200s, over the embedded broker's limit of %d; Mosquitto takes larger messages",
                body_size,
                topic.decode(errors="replace"),
                MAX_MQTT_PACKET_BYTES,
            )
        body = len(_DISCARD_TOPIC).to_bytes(_FIELD_BYTES) + _DISCARD_TOPIC.encode() + packet_id
        return bytes([first_byte & _TYPE_AND_QOS_BITS, len(body)]) + body

    async def _yield_to_broker(self, min_iterations: int) -> None:
        """Let the event loop run until amqtt has delivered this client's messages and is not congested."""
        for _ in range(min_iterations):
            await asyncio.sleep(0)
        for _ in range(_MAX_DELIVERY_WAIT_ITERATIONS):
            if not self._broker.has_undelivered_messages(self.client_id):
                break
            await asyncio.sleep(0)
        while self._broker.is_congested:
            await asyncio.sleep(_BACK_PRESSURE_DELAY_S)
