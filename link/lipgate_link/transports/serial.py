"""Packets on a serial port: SLIP frames (RFC 1055) that end in a CRC-32."""

import errno
import logging
import os
import queue
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from lipgate_errors import InputError
from lipgate_link.protocol.header import MAX_PACKET_BYTES

SLIP_END = b"\xc0"
SLIP_ESCAPE = b"\xdb"
SLIP_ESCAPED_END = b"\xdb\xdc"
SLIP_ESCAPED_ESCAPE = b"\xdb\xdd"
CHECKSUM_BYTES = 4
MAX_FRAME_BYTES = 2 * (MAX_PACKET_BYTES + CHECKSUM_BYTES)  # if every byte is escaped
MAX_QUEUED_FRAMES = 256
REOPEN_INTERVAL_S = 0.5
READ_TIMEOUT_S = 0.1
WRITE_TIMEOUT_S = 5.0
FLUSH_TIMEOUT_S = 1.0

logger = logging.getLogger(__name__)


def encode_frame(packet: bytes) -> bytes:
    """The leading delimiter terminates any preceding noise or partial frame."""
    body = packet + _compute_checksum(packet)
    return SLIP_END + body.replace(SLIP_ESCAPE, SLIP_ESCAPED_ESCAPE).replace(SLIP_END, SLIP_ESCAPED_END) + SLIP_END


def _compute_checksum(packet: bytes) -> bytes:
    # Without the prefix, the CRC-32 of four 0xFF bytes is four 0xFF bytes, which is what a floating line reads.
    return zlib.crc32(b"L" + packet).to_bytes(CHECKSUM_BYTES)


class FrameDecoder(Protocol):
    def feed_bytes(self, data: bytes) -> list[bytes]:
        """Consume the next bytes of the stream, and return the packets that they complete."""


class SlipDecoder:
    """Drops frames that are oversized or have a wrong checksum. Its buffer is bounded."""

    def __init__(self) -> None:
        self._partial_frame = bytearray()

    def feed_bytes(self, data: bytes) -> list[bytes]:
        *frame_tails, remainder = data.split(SLIP_END)
        packets = []
        for frame_tail in frame_tails:
            frame = bytes(self._partial_frame + frame_tail)
            self._partial_frame.clear()
            body = frame.replace(SLIP_ESCAPED_END, SLIP_END).replace(SLIP_ESCAPED_ESCAPE, SLIP_ESCAPE)
            packet = body[:-CHECKSUM_BYTES]
            if 0 < len(packet) <= MAX_PACKET_BYTES and _compute_checksum(packet) == body[-CHECKSUM_BYTES:]:
                packets.append(packet)
        self._partial_frame += remainder
        del self._partial_frame[MAX_FRAME_BYTES + 1 :]  # the extra byte keeps a truncated frame oversized
        return packets


class SerialTransport:
    """Keeps `port` open from `start` to `close`, reopening it on failure. `on_packet` runs on the reader thread."""

    def __init__(
        self,
        port: str,
        on_packet: Callable[[bytes], object],
        baud_rate: int = 115200,
        create_decoder: Callable[[], FrameDecoder] = SlipDecoder,
    ) -> None:
        if baud_rate <= 0:
            raise InputError(f"the baud rate must be above 0, not {baud_rate}")
        self.connected = threading.Event()
        self.error_message = f"{port} is not open yet"
        self._port_path = port
        self._baud_rate = baud_rate
        self._on_packet = on_packet
        self._create_decoder = create_decoder
        self._port: Any = None
        self._closed = threading.Event()
        self._write_queue: queue.Queue[bytes | None] = queue.Queue()  # None stops the writer
        self._reader_thread = threading.Thread(target=self._run_reader, name="serial in", daemon=True)
        self._writer_thread = threading.Thread(target=self._run_writer, name="serial out", daemon=True)

    def start(self) -> None:
        self._reader_thread.start()
        self._writer_thread.start()

    def send(self, packet: bytes) -> bool:
        """Queue `packet` without blocking. If the port is closed or the queue is full, drop it and return False."""
        if not self.connected.is_set() or self._write_queue.qsize() >= MAX_QUEUED_FRAMES:
            return False
        self._write_queue.put(encode_frame(packet))
        return True

    def close(self) -> None:
        self._write_queue.put(None)
        if self._writer_thread.is_alive():
            self._writer_thread.join(FLUSH_TIMEOUT_S)
        self._closed.set()
        if self._reader_thread.is_alive():
            self._reader_thread.join()

    def _run_reader(self) -> None:
        while not self._closed.is_set():
            try:
                self._read_port()
            except Exception as error:  # besides OSError, an unplugged port raises termios.error and ValueError
                self._record_error(error)
            self.connected.clear()
            self._closed.wait(REOPEN_INTERVAL_S)

    def _read_port(self) -> None:
        import serial

        with serial.Serial(
            self._port_path, self._baud_rate, timeout=READ_TIMEOUT_S, write_timeout=WRITE_TIMEOUT_S, exclusive=True
        ) as self._port:
            self.error_message = ""
            self.connected.set()
            decoder = self._create_decoder()
            while not self._closed.is_set():
                for packet in decoder.feed_bytes(self._port.read(self._port.in_waiting or 1)):
                    self._on_packet(packet)

    def _record_error(self, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, OSError) and error.errno:
            cause = "another program has it open" if error.errno == errno.EAGAIN else os.strerror(error.errno)
        message = f"serial port {self._port_path}: {cause}"
        if message != self.error_message:
            self.error_message = message
            logger.warning("%s", message)

    def _run_writer(self) -> None:
        while frame := self._write_queue.get():
            with suppress(OSError, TypeError):  # the reader reports a lost port, and may close it during a write
                self._port.write(frame)
