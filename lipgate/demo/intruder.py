"""An attacker who can subscribe and publish on the broker, but has no device key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from lipgate.demo.recordings import SAMPLE_RATE_HZ, Announcement
from lipgate_errors import LipgateError
from lipgate_link.keys import generate_key
from lipgate_link.protocol.codec import encode_message
from lipgate_link.protocol.header import PacketKind, encode_session_address, parse_header
from lipgate_link.protocol.messages import (
    BYTES_PER_SAMPLE,
    MAX_CHUNK_BYTES,
    PRIORITY_URGENT,
    AudioChunk,
    LeaseRenewal,
    Message,
    StreamStart,
)
from lipgate_link.protocol.session import NONCE_PAIR_BYTES, SessionCipher
from lipgate_link.transports.mqtt import MqttClient

FORGED_COUNTER_OFFSET = 1000  # ahead of the real sender, so that a forgery is not rejected as a replay


class NoRecordedStreamError(LipgateError):
    """The intruder has no stream to replay or imitate yet."""


class Intruder:
    """Records, replays and forges streams on one MQTT topic. The caller starts and closes `client`."""

    def __init__(self, broker_url: str, topic: str, password: str) -> None:
        self.client = MqttClient([broker_url], [topic], self._record_packet, username="intruder", password=password)
        self._topic = topic
        self._recorded_packets: list[bytes] = []
        self._is_recording = False

    @contextmanager
    def record_stream(self) -> Iterator[None]:
        """Keep the packets of the last stream that starts within the block."""
        self._recorded_packets = []
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def replay_stream(self) -> None:
        for packet in self._get_recorded_packets():
            self.client.publish(self._topic, packet)

    def forge_stream(self, announcement: Announcement, target: str) -> None:
        """Send a well-formed stream in the recorded sender's name and session. Only the key is wrong."""
        header = parse_header(self._get_recorded_packets()[-1])
        cipher = SessionCipher(generate_key(), header.device_name, os.urandom(NONCE_PAIR_BYTES), is_gateway=False)
        cipher.address = encode_session_address(header.device_name, header.session_id)
        cipher.send_counter = header.counter + FORGED_COUNTER_OFFSET
        for message in _build_stream_messages(announcement, target):
            self.client.publish(self._topic, cipher.encrypt_packet(message.kind, encode_message(message)))

    def _get_recorded_packets(self) -> list[bytes]:
        if not self._recorded_packets:
            raise NoRecordedStreamError(f"the intruder has recorded no stream on {self._topic}")
        return self._recorded_packets.copy()

    def _record_packet(self, _topic: str, packet: bytes) -> None:
        if not self._is_recording:
            return
        kind = parse_header(packet).kind
        if kind == PacketKind.START:
            self._recorded_packets = [packet]
        elif self._recorded_packets and kind in (PacketKind.AUDIO, PacketKind.LEASE_RENEWAL):
            self._recorded_packets.append(packet)


def _build_stream_messages(announcement: Announcement, target: str) -> Iterator[Message]:
    pcm, caption = announcement
    yield StreamStart(
        stream_id=0, echo=0, peer=target, sample_rate=SAMPLE_RATE_HZ, priority=PRIORITY_URGENT, caption=caption
    )
    for offset in range(0, len(pcm), MAX_CHUNK_BYTES):
        chunk = pcm[offset : offset + MAX_CHUNK_BYTES]
        yield AudioChunk(stream_id=0, echo=0, sample_offset=offset // BYTES_PER_SAMPLE, pcm=chunk)
    yield LeaseRenewal(stream_id=0, echo=0, sent_samples=len(pcm) // BYTES_PER_SAMPLE, is_last=True)
