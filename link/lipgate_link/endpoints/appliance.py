"""The appliance's endpoint. It passes on only verified speech, and enforces the playback lease. No I/O."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf

from lipgate_link.endpoints.channel import DeviceChannel
from lipgate_link.keys import Bundle
from lipgate_link.protocol.clock import LEASE_S, MIN_LEASE_S, TICKS_PER_SECOND, is_fresh
from lipgate_link.protocol.codec import validate_message
from lipgate_link.protocol.errors import PacketError
from lipgate_link.protocol.header import KIND_OFFSET, PacketKind
from lipgate_link.protocol.messages import (
    BYTES_PER_SAMPLE,
    MAX_CHUNK_BYTES,
    MAX_REASON_CHARS,
    RENEWAL_INTERVAL_S,
    ApplianceHealth,
    ApplianceNotice,
    AttributeValue,
    AudioChunk,
    LeaseRenewal,
    MicrophoneChunk,
    SetFaceState,
    SpeechResult,
    StreamCut,
    StreamOutcome,
    StreamProgress,
    StreamStart,
)
from lipgate_link.protocol.reasons import ReasonCode

MAX_CACHED_OUTCOMES = 64
MAX_REFUSALS_PER_SECOND = 10
MIN_LOST_FRACTION_FOR_CUT = 0.5
SILENCE_DEADLINE_S = 0.95  # after the last echo; the remaining 50 ms of the one-second bound are for the next poll


@dataclass(frozen=True)
class StreamComplete:
    """All audio has been sent. The stream can still be cut."""

    stream_id: int
    sample_count: int


@dataclass(frozen=True)
class StreamRefused:
    """A packet that would have started a stream failed verification."""

    reason: str
    reason_code: ReasonCode


@dataclass(frozen=True)
class GatewayConnectionChanged:
    """The initial state is disconnected."""

    is_connected: bool


type ApplianceEvent = (
    StreamStart | AudioChunk | StreamComplete | StreamCut | SetFaceState | StreamRefused | GatewayConnectionChanged
)


@dataclass
class _ApplianceStream:
    renewed_at: float  # when the gateway sent the latest fresh message
    next_progress_at: float
    received_samples: int = 0
    end_offset: int = 0  # the highest sample offset received
    sent_samples: int = 0  # according to the gateway
    played_samples: int = 0
    total_samples: int | None = None
    is_cut: bool = False


class ApplianceEndpoint:
    """Call `receive` for each packet and `poll` at least every 50 ms. After any call, transmit `outgoing()`.

    For each `StreamStart` event, call `update_progress` during playback, which paces the sender, and then
    `report_outcome` once. `now` is in seconds on a monotonic clock.
    """

    def __init__(self, bundle: Bundle, *, random_bytes: Callable[[int], bytes] = os.urandom) -> None:
        self.is_connected = False
        self.speaker_delay = 0.0  # the output latency in seconds, which the caller keeps up to date
        self._channel = DeviceChannel(bundle.require_kind("appliance"), random_bytes=random_bytes)
        self._streams: dict[int, _ApplianceStream] = {}
        self._outcomes: dict[int, StreamOutcome] = {}
        self._utterance_id = 0
        self._utterance_offset = 0
        self._refusal_second = 0
        self._refusal_count = 0  # within `_refusal_second`

    @property
    def lease_deadline(self) -> float:
        """When the earliest lease expires unless it is renewed; infinite with no active stream."""
        renewal_times = (stream.renewed_at for stream in self._streams.values() if not stream.is_cut)
        return min(renewal_times, default=inf) + self._lease_duration

    @property
    def _lease_duration(self) -> float:
        return max(MIN_LEASE_S, min(LEASE_S, SILENCE_DEADLINE_S - self.speaker_delay))

    def outgoing(self) -> list[bytes]:
        """Remove and return the packets to transmit."""
        return self._channel.outgoing()

    def receive(self, packet: bytes, now: float) -> list[ApplianceEvent]:
        """Process one packet, which may be any bytes, and return the resulting events."""
        events = self._expire_leases(now)
        try:
            message = self._channel.receive(packet, now)
        except PacketError as error:
            if len(packet) > KIND_OFFSET and packet[KIND_OFFSET] == PacketKind.START:
                events += self._report_refusal(str(error), error.reason_code, now)
            return events
        events += self._update_connection_state(now)
        match message:
            case AudioChunk() | LeaseRenewal():
                events += self._handle_stream_data(message, now)
            case StreamStart():
                events += self._handle_start(message, now)
            case StreamCut():
                events += self._handle_cut(message)
            case SetFaceState() if is_fresh(message.echo, now):
                events.append(message)
        return events

    def poll(self, now: float) -> list[ApplianceEvent]:
        """Run the timers, and return the resulting events."""
        self._channel.poll(now)
        for stream_id, stream in self._streams.items():
            if now >= stream.next_progress_at:
                stream.next_progress_at = now + RENEWAL_INTERVAL_S
                lost_tail_samples = max(0, stream.sent_samples - stream.end_offset)
                self._channel.send_message(StreamProgress(stream_id, stream.played_samples + lost_tail_samples))
        return self._expire_leases(now) + self._update_connection_state(now)

    def handle_connect(self, now: float) -> None:
        """Call when the transport connects."""
        self._channel.handle_connect(now)

    def update_progress(self, stream_id: int, played_samples: int) -> None:
        """Record how many samples the speaker has consumed. Cheap enough to call for each audio block."""
        if stream := self._streams.get(stream_id):
            stream.played_samples = played_samples

    def report_outcome(self, stream_id: int, result: SpeechResult, reason: str = "", reason_code: str = "") -> None:
        """End a stream. `played` is qualified if audio was lost in transit, and becomes `cut` if half of it was."""
        stream = self._streams.pop(stream_id, None)
        if stream is None:
            return
        if result == "played" and stream.total_samples and stream.received_samples < stream.total_samples:
            lost_fraction = 1 - stream.received_samples / stream.total_samples
            result = "played" if lost_fraction < MIN_LOST_FRACTION_FOR_CUT else "cut"
            reason = f"{lost_fraction:.1%} of the audio was lost on the way"
            reason_code = ReasonCode.AUDIO_LOST
        self._send_outcome(StreamOutcome(stream_id, result, reason[:MAX_REASON_CHARS], reason_code))

    def send_health(self, attributes: Mapping[str, AttributeValue]) -> None:
        """Send up to 32 status values for the operator, such as `{"speaker": True, "late_frames": 3}`."""
        self._channel.send_message(validate_message(ApplianceHealth(_truncate_strings(attributes))))

    def send_notice(self, event: str, attributes: Mapping[str, AttributeValue]) -> None:
        """Send an event for the gateway's log, such as `("spoke", {"phrase": "floor-3"})`."""
        self._channel.send_message(validate_message(ApplianceNotice(event, _truncate_strings(attributes))))

    def send_microphone_audio(
        self, voice_name: str, pcm: bytes, sample_rate: int, now: float, *, is_last: bool
    ) -> None:
        """Send the next part of an utterance to a voice service. `is_last` ends it, even if `pcm` is empty."""
        chunks = [pcm[offset : offset + MAX_CHUNK_BYTES] for offset in range(0, len(pcm), MAX_CHUNK_BYTES)]
        if is_last and not chunks:
            chunks = [b""]
        echo = self._channel.get_echo(now)
        for chunk_number, chunk in enumerate(chunks, 1):
            is_last_chunk = is_last and chunk_number == len(chunks)
            self._channel.send_message(
                MicrophoneChunk(
                    self._utterance_id, echo, voice_name, sample_rate, self._utterance_offset, chunk, is_last_chunk
                )
            )
            self._utterance_offset += len(chunk) // BYTES_PER_SAMPLE
        if is_last:
            self._utterance_id += 1
            self._utterance_offset = 0

    def close_session(self) -> None:
        self._channel.close_session()

    def _handle_start(self, start: StreamStart, now: float) -> list[ApplianceEvent]:
        if not is_fresh(start.echo, now):
            reason = "delayed on the way to the appliance"
            self._send_outcome(StreamOutcome(start.stream_id, "refused", reason, ReasonCode.DELAYED))
            return self._report_refusal("delayed on the way", ReasonCode.DELAYED, now)
        if start.stream_id in self._streams or start.stream_id in self._outcomes:
            return []
        self._streams[start.stream_id] = _ApplianceStream(_get_send_time(start.echo, now), now + RENEWAL_INTERVAL_S)
        self._channel.send_message(StreamProgress(start.stream_id, 0))
        return [start]

    def _handle_cut(self, cut: StreamCut) -> list[ApplianceEvent]:
        stream = self._streams.get(cut.stream_id)
        if stream is None:  # the cut may have overtaken its start, which must then be ignored
            self._cache_outcome(StreamOutcome(cut.stream_id, "cut", cut.reason, cut.reason_code))
            return []
        if stream.is_cut:
            return []
        stream.is_cut = True
        return [cut]

    def _handle_stream_data(self, message: AudioChunk | LeaseRenewal, now: float) -> list[ApplianceEvent]:
        stream = self._streams.get(message.stream_id)
        if stream is None:
            if isinstance(message, LeaseRenewal) and message.stream_id in self._outcomes:  # the outcome was lost
                self._channel.send_message(self._outcomes[message.stream_id])
            return []
        if stream.is_cut or not is_fresh(message.echo, now):
            return []
        stream.renewed_at = max(stream.renewed_at, _get_send_time(message.echo, now))
        if isinstance(message, AudioChunk):
            stream.received_samples += len(message.pcm) // BYTES_PER_SAMPLE
            stream.end_offset = max(stream.end_offset, message.end_offset)
            return [message]
        stream.sent_samples = max(stream.sent_samples, message.sent_samples)
        if not message.is_last or stream.total_samples is not None:
            return []
        stream.total_samples = message.sent_samples
        return [StreamComplete(message.stream_id, message.sent_samples)]

    def _expire_leases(self, now: float) -> list[ApplianceEvent]:
        events: list[ApplianceEvent] = []
        for stream_id, stream in self._streams.items():
            if now >= stream.renewed_at + self._lease_duration and not stream.is_cut:
                stream.is_cut = True
                events.append(StreamCut(stream_id, "the gateway's lease ran out", ReasonCode.LEASE_EXPIRED))
        return events

    def _update_connection_state(self, now: float) -> list[ApplianceEvent]:
        was_connected = self.is_connected
        self.is_connected = self._channel.is_joined(now)
        return [] if self.is_connected == was_connected else [GatewayConnectionChanged(self.is_connected)]

    def _report_refusal(self, reason: str, reason_code: ReasonCode, now: float) -> list[ApplianceEvent]:
        """Return a `StreamRefused` event, unless the rate limit is exceeded."""
        if int(now) != self._refusal_second:
            self._refusal_second = int(now)
            self._refusal_count = 0
        self._refusal_count += 1
        return [StreamRefused(reason, reason_code)] if self._refusal_count <= MAX_REFUSALS_PER_SECOND else []

    def _send_outcome(self, outcome: StreamOutcome) -> None:
        self._cache_outcome(outcome)
        self._channel.send_message(outcome)

    def _cache_outcome(self, outcome: StreamOutcome) -> None:
        self._outcomes[outcome.stream_id] = outcome
        if len(self._outcomes) > MAX_CACHED_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]


def _get_send_time(echo: int, now: float) -> float:
    """A lease starts when the gateway sent the message, so delaying a message cannot extend it."""
    return min(echo / TICKS_PER_SECOND, now)


def _truncate_strings(attributes: Mapping[str, AttributeValue]) -> dict[str, AttributeValue]:
    return {name: value[:MAX_REASON_CHARS] if isinstance(value, str) else value for name, value in attributes.items()}
