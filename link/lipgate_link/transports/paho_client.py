"""paho's client for one connection, with a bound on inbound packet size and its own network loop."""

import io
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, override

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

READ_BLOCK_BYTES = 1 << 16  # larger than a TLS record, so that no decrypted bytes stay hidden from the selector
MAX_PUBLISH_HEADER_BYTES = (1 << 16) + 4  # topic, topic length and packet ID
SELECT_TIMEOUT_S = 1.0

# The first byte of a packet (MQTT 3.1.1, section 2.2)
_PACKET_TYPE_MASK = 0xF0
_PUBLISH_TYPE = 0x30  # with no flags: QoS 0, not retained
_QOS_2_FLAG = 0x04

# The variable-length "remaining length" that follows it
_CONTINUATION_BIT = 0x80
_MAX_LENGTH_BYTES = 4

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # unlike epoll, neither needs a descriptor


class MqttProtocolError(ConnectionError):
    """The broker sent a packet that violates MQTT 3.1.1."""


class BoundedPahoClient(paho.Client):
    """Call `connect`, then `run_loop_iteration` until `socket()` is None, then `close`.

    paho buffers a packet of any size and has no setting to limit it. So this class splits the inbound stream into
    packets, discards oversized messages, and gives paho complete packets through `_sock_recv`. It delivers QoS 0
    messages itself, because paho's dispatch is several times slower and leaves a reference cycle for each message.

    paho's own network thread is not used: it uses `select`, which fails with 1,024 open files, and leaks two sockets.
    """

    def __init__(
        self, deliver_message: Callable[[str, bytes], None], max_payload_bytes: int, truncate_payloads: bool
    ) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, f"lipgate{secrets.token_hex(8)}", reconnect_on_failure=False)
        self._deliver_message = deliver_message
        self._max_payload_bytes = max_payload_bytes
        self._truncate_payloads = truncate_payloads
        self._partial_packet = b""
        self._bytes_to_discard = 0
        self._forwarded_packet = io.BytesIO()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector = _Selector()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        self.suppress_exceptions = True
        self.on_message = self._handle_forwarded_message
        self.on_socket_open = self._register_socket
        self.on_socket_register_write = lambda *_: self.wake_loop()

    def run_loop_iteration(self) -> None:
        """Wait up to `SELECT_TIMEOUT_S` for I/O, and perform it. Raises `MqttProtocolError`."""
        broker_socket: Any = self.socket()
        write_event = selectors.EVENT_WRITE if self.want_write() else 0
        self._selector.modify(broker_socket, selectors.EVENT_READ | write_event)
        for key, events in self._selector.select(SELECT_TIMEOUT_S):
            if key.fileobj is self._wakeup_reader:
                self._wakeup_reader.recv(READ_BLOCK_BYTES)
            elif events & selectors.EVENT_READ:
                self._read_block()  # only one, so that a flood cannot starve writes
        self.loop_write()
        self.loop_misc()

    def wake_loop(self) -> None:
        """Interrupt the wait in `run_loop_iteration`, from any thread."""
        with suppress(OSError):  # closed, or a wake-up is already pending
            self._wakeup_writer.send(b"\0")

    def close(self) -> None:
        for resource in filter(None, (self.socket(), self._wakeup_reader, self._wakeup_writer, self._selector)):
            resource.close()
        # The callbacks form reference cycles, and the gateway seldom runs the garbage collector.
        self.on_connect = None
        self.on_subscribe = None
        self.on_message = None
        self.on_socket_open = None
        self.on_socket_register_write = None

    @override
    def _sock_recv(self, bufsize: int) -> bytes:
        return self._forwarded_packet.read(bufsize)

    def _register_socket(self, _client: object, _userdata: object, broker_socket: Any) -> None:
        self._selector.register(broker_socket, selectors.EVENT_READ)
        broker_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _read_block(self) -> None:
        try:
            block = super()._sock_recv(READ_BLOCK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            block = b""
        if not block:
            self._forward_packet(b"")  # paho reads this as the end of the stream, and closes the socket
            return
        self._last_bytes_received = time.monotonic()  # paho's keepalive must count the bytes that it is not given
        discarded_count = min(self._bytes_to_discard, len(block))
        self._bytes_to_discard -= discarded_count
        data = self._partial_packet + block[discarded_count:]
        self._partial_packet = data[self._dispatch_packets(data) :]

    def _dispatch_packets(self, data: bytes) -> int:
        """Handle each complete packet in `data`, and return the offset of the first unconsumed byte."""
        max_body_bytes = MAX_PUBLISH_HEADER_BYTES + self._max_payload_bytes
        size = len(data)
        offset = 0
        while body_range := _parse_body_range(data, offset):
            body_start, body_end = body_range
            first_byte = data[offset]
            if first_byte & (_PACKET_TYPE_MASK | _QOS_2_FLAG) == _PUBLISH_TYPE | _QOS_2_FLAG:
                raise MqttProtocolError("it sent an unrequested QoS 2 message")  # paho would keep each in memory
            if body_end - body_start > max_body_bytes:
                if first_byte & _PACKET_TYPE_MASK != _PUBLISH_TYPE:
                    raise MqttProtocolError(f"it sent a control packet of {body_end - body_start} bytes")
                if self._truncate_payloads and first_byte == _PUBLISH_TYPE:
                    if size - body_start <= max_body_bytes:
                        break
                    self._handle_qos0_publish(data, body_start, body_end)
                self._bytes_to_discard = max(0, body_end - size)
            elif body_end > size:
                break
            elif first_byte == _PUBLISH_TYPE:
                self._handle_qos0_publish(data, body_start, body_end)
            else:
                self._forward_packet(data[offset:body_end])
            offset = body_end
        return offset

    def _handle_qos0_publish(self, data: bytes, body_start: int, body_end: int) -> None:
        topic_start = body_start + 2
        topic_end = topic_start + int.from_bytes(data[body_start:topic_start])
        if not topic_start < topic_end <= body_end:
            raise MqttProtocolError("it sent a message with an invalid topic length")
        if body_end - topic_end > self._max_payload_bytes:
            if not self._truncate_payloads:
                return
            body_end = topic_end + self._max_payload_bytes + 1
        self._deliver_message(data[topic_start:topic_end].decode(), data[topic_end:body_end])

    def _forward_packet(self, packet: bytes) -> None:
        self._forwarded_packet = io.BytesIO(packet)
        try:
            self.loop_read()
        except Exception as error:  # an invalid packet must end the connection, not the network thread
            raise MqttProtocolError(f"it sent an invalid packet: {error!r}") from error

    def _handle_forwarded_message(self, _client: object, _userdata: object, message: paho.MQTTMessage) -> None:
        if not message.retain and len(message.payload) <= self._max_payload_bytes:
            self._deliver_message(message.topic, bytes(message.payload))


def _parse_body_range(data: bytes, offset: int) -> tuple[int, int] | None:
    """Return the start and end of the body of the packet at `offset`, or None if its fixed header is incomplete."""
    body_length = 0
    shift = 0
    index = offset + 1
    while index < len(data):
        byte = data[index]
        index += 1
        body_length |= (byte & 0x7F) << shift
        if byte < _CONTINUATION_BIT:
            return index, index + body_length
        if index - offset > _MAX_LENGTH_BYTES:
            raise MqttProtocolError("it sent a packet with an invalid length")
        shift += 7
    return None
