"""The endpoint that sends speech, for a voice service or a node. No I/O."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from lipgate_link.endpoints.channel import DeviceChannel
from lipgate_link.keys import Bundle, validate_name
from lipgate_link.protocol.clock import is_fresh
from lipgate_link.protocol.codec import validate_message
from lipgate_link.protocol.errors import PacketError
from lipgate_link.protocol.messages import (
    BYTES_PER_SAMPLE,
    DEFAULT_EXPIRY_S,
    MAX_CHUNK_BYTES,
    RENEWAL_INTERVAL_S,
    SEND_WINDOW_S,
    AudioChunk,
    FaceState,
    LeaseRenewal,
    MicrophoneChunk,
    SetFaceState,
    StreamCut,
    StreamOutcome,
    StreamProgress,
    StreamStart,
    get_priority_level,
)
from lipgate_link.protocol.reasons import ReasonCode

STREAM_TIMEOUT_S = 4.0  # without a progress report
MIN_CHUNK_DURATION_S = 0.01  # a shorter write is buffered until the next write or poll

type SenderEvent = StreamOutcome | MicrophoneChunk


@dataclass
class _SenderStream:
    stream_id: int
    sample_rate: int
    join_count: int  # identifies the session in which the stream started
    last_progress_at: float
    next_renewal_at: float
    unsent_pcm: bytearray = field(default_factory=bytearray)
    sent_samples: int = 0
    played_samples: int = 0
    is_fully_written: bool = False
    is_fully_sent: bool = False
    is_cancelled: bool = False


class SenderEndpoint:
    """Call `receive` for each packet and `poll` at least every 50 ms. After any call, transmit `outgoing()`.

    Each started stream ends in exactly one `StreamOutcome` event. `now` is in seconds on a monotonic clock.
    """

    def __init__(
        self,
        bundle: Bundle,
        *,
        random_bytes: Callable[[int], bytes] = os.urandom,
        channel: DeviceChannel | None = None,
    ) -> None:
        self.channel = channel or DeviceChannel(bundle.require_kind("voice"), random_bytes=random_bytes)
        self._streams: dict[int, _SenderStream] = {}
        self._next_stream_id = 0

    def is_joined(self, now: float) -> bool:
        return self.channel.is_joined(now)

    def outgoing(self) -> list[bytes]:
        """Remove and return the packets to transmit."""
        return self.channel.outgoing()

    def start_stream(
        self,
        target: str,
        sample_rate: int,
        now: float,
        *,
        priority: str = "normal",
        caption: str = "",
        expression: str = "",
        expiry: float = DEFAULT_EXPIRY_S,
    ) -> int:
        """Open a stream to the appliance or group `target`, and return its ID. Raises `InputError`."""
        validate_name(target, "the appliance or group")
        stream_id = self._next_stream_id
        echo = self.channel.get_echo(now)
        start = StreamStart(
            stream_id, echo, target, sample_rate, get_priority_level(priority), caption, expression, expiry
        )
        self.channel.send_message(validate_message(start))
        self._streams[stream_id] = _SenderStream(
            stream_id,
            sample_rate,
            self.channel.join_count,
            last_progress_at=now,
            next_renewal_at=now + RENEWAL_INTERVAL_S,
        )
        self._next_stream_id += 1
        return stream_id

    def write_audio(self, stream_id: int, pcm: bytes, now: float, *, is_last: bool = False) -> None:
        """Append mono 16-bit PCM of any length. It is sent as the send window allows."""
        stream = self._streams.get(stream_id)
        if stream and not stream.is_fully_written and not stream.is_cancelled:
            stream.unsent_pcm += pcm
            stream.is_fully_written = is_last
            self._send_chunks(stream, now, MIN_CHUNK_DURATION_S)

    def get_backlog_seconds(self, stream_id: int) -> float:
        """Return the duration of the audio that has been written but not sent."""
        stream = self._streams.get(stream_id)
        return len(stream.unsent_pcm) / BYTES_PER_SAMPLE / stream.sample_rate if stream else 0.0

    def cancel_stream(self, stream_id: int) -> None:
        if stream := self._streams.get(stream_id):
            stream.is_cancelled = True
            stream.unsent_pcm.clear()
            self._send_cut(stream)

    def set_face_state(self, target: str, state: FaceState, now: float, expression: str = "") -> None:
        validate_name(target, "the appliance or group")
        self.channel.send_message(validate_message(SetFaceState(self.channel.get_echo(now), target, state, expression)))

    def start_listening(self, now: float) -> None:
        """Request microphone audio from the appliances that are configured for this voice service."""
        self.channel.is_listening = True
        self.channel.send_ping(now)

    def receive(self, packet: bytes, now: float) -> list[SenderEvent]:
        """Process one packet, and return the resulting events. An invalid packet is ignored."""
        try:
            message = self.channel.receive(packet, now)
        except PacketError:  # expected, since all sessions of one key share a topic
            return []
        match message:
            case StreamProgress() if stream := self._streams.get(message.stream_id):
                stream.played_samples = max(stream.played_samples, message.played_samples)
                stream.last_progress_at = now
                self._send_chunks(stream, now)
            case StreamOutcome() if message.stream_id in self._streams:
                del self._streams[message.stream_id]
                return [message]
            case MicrophoneChunk() if is_fresh(message.echo, now):
                return [message]
        return []

    def poll(self, now: float) -> list[SenderEvent]:
        """Run the timers, and return the outcomes of the streams whose connection was lost."""
        self.channel.poll(now)
        events: list[SenderEvent] = []
        for stream in list(self._streams.values()):
            if self._is_disconnected(stream, now):
                del self._streams[stream.stream_id]
                self._send_cut(stream)
                reason = "lost the connection to the gateway"
                events.append(StreamOutcome(stream.stream_id, "cut", reason, ReasonCode.CONNECTION_LOST))
                continue
            self._send_chunks(stream, now)
            if now >= stream.next_renewal_at:
                self._renew_lease(stream, now)
        return events

    def _is_disconnected(self, stream: _SenderStream, now: float) -> bool:
        return (
            now - stream.last_progress_at > STREAM_TIMEOUT_S
            or stream.join_count != self.channel.join_count
            or not self.is_joined(now)
        )

    def _send_chunks(self, stream: _SenderStream, now: float, min_duration: float = 0.0) -> None:
        """Send buffered audio up to the end of the send window, in chunks of at least `min_duration` seconds."""
        window_end = stream.played_samples + int(SEND_WINDOW_S * stream.sample_rate)
        min_samples = 1 if stream.is_fully_written else max(1, min_duration * stream.sample_rate)
        while True:
            sample_count = min(len(stream.unsent_pcm), MAX_CHUNK_BYTES) // BYTES_PER_SAMPLE
            if not min_samples <= sample_count <= window_end - stream.sent_samples:
                break
            pcm = bytes(stream.unsent_pcm[: sample_count * BYTES_PER_SAMPLE])
            self.channel.send_message(
                AudioChunk(stream.stream_id, self.channel.get_echo(now), stream.sent_samples, pcm)
            )
            del stream.unsent_pcm[: len(pcm)]
            stream.sent_samples += sample_count
        if stream.is_fully_written and len(stream.unsent_pcm) < BYTES_PER_SAMPLE and not stream.is_fully_sent:
            stream.is_fully_sent = True
            self._renew_lease(stream, now)

    def _renew_lease(self, stream: _SenderStream, now: float) -> None:
        stream.next_renewal_at = now + RENEWAL_INTERVAL_S
        if stream.is_cancelled:  # repeated until the outcome arrives, in case it was lost
            self._send_cut(stream)
        else:
            echo = self.channel.get_echo(now)
            self.channel.send_message(LeaseRenewal(stream.stream_id, echo, stream.sent_samples, stream.is_fully_sent))

    def _send_cut(self, stream: _SenderStream) -> None:
        self.channel.send_message(StreamCut(stream.stream_id, reason=""))  # the gateway supplies the reason
