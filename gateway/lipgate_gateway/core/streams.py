"""The state of a speech stream in the audio gate: one inbound stream, and an outbound stream for each appliance."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from lipgate_gateway.core.events import CodedReason
from lipgate_gateway.core.sessions import PeerSession
from lipgate_link.protocol.messages import (
    MAX_REASON_CHARS,
    SEND_WINDOW_S,
    AudioChunk,
    LeaseRenewal,
    SpeechResult,
    StreamOutcome,
    StreamStart,
)
from lipgate_link.protocol.reasons import ReasonCode

CHUNK_OVERHEAD_BYTES = 200  # approximate memory of a buffered chunk apart from its samples


class Announcement(NamedTuple):
    """Marks a stream as the operator's own recording, which a reading of the stream's source triggered."""

    announcement_id: int
    requires_trust: bool
    source_state: str


@dataclass(eq=False)
class InboundStream:
    """Speech from one source to an appliance or a group."""

    source: str
    start: StreamStart
    sender: PeerSession | None  # None for the gateway's own announcements
    last_message_at: float
    last_audio_at: float  # also advances while flow control pauses the sender
    announcement: Announcement | None = None
    outbound_streams: list[OutboundStream] = field(default_factory=list)
    results: dict[str, tuple[SpeechResult, CodedReason]] = field(default_factory=dict)  # by appliance name
    received_samples: int = 0
    end_offset: int = 0  # of the furthest chunk received
    declared_samples: int = 0  # how many the sender reports having sent
    total_samples: int | None = None  # known once the sender has finished
    next_renewal_at: float = 0.0

    def build_outcome(self) -> StreamOutcome:
        """Combine the appliances' results. A group's result is `cut` unless all of its members agree."""
        results = {result for result, _ in self.results.values()}
        codes = {reason.code for _, reason in self.results.values() if reason.code}
        is_group = len(self.results) > 1
        texts = [
            f"{appliance_name}: {reason.text}" if is_group else reason.text
            for appliance_name, (_, reason) in self.results.items()
            if reason.text
        ]
        return StreamOutcome(
            self.start.stream_id,
            results.pop() if len(results) == 1 else "cut",
            "; ".join(texts)[:MAX_REASON_CHARS],
            ReasonCode.MIXED if len(codes) > 1 else next(iter(codes), ""),
        )


@dataclass(eq=False)
class OutboundStream:
    """The part of an inbound stream that goes to one appliance, paced by that appliance's progress reports."""

    stream_id: int
    inbound: InboundStream
    session: PeerSession
    last_progress_at: float
    buffered_chunks: deque[AudioChunk] = field(default_factory=deque)
    buffered_bytes: int = 0
    sent_samples: int = 0
    played_samples: int = 0
    is_fully_sent: bool = False

    def enqueue_chunk(self, chunk: AudioChunk, now: float) -> None:
        self.buffered_chunks.append(chunk)
        self.buffered_bytes += len(chunk.pcm) + CHUNK_OVERHEAD_BYTES
        self.send_buffered_chunks(now)

    def send_buffered_chunks(self, now: float) -> None:
        """Send the chunks that fit in the send window, then the final lease if the stream is complete."""
        window_end = self.played_samples + SEND_WINDOW_S * self.inbound.start.sample_rate
        while self.buffered_chunks and self.sent_samples < window_end:
            chunk = self.buffered_chunks.popleft()
            self.buffered_bytes -= len(chunk.pcm) + CHUNK_OVERHEAD_BYTES
            self.sent_samples = max(self.sent_samples, chunk.end_offset)
            echo = self.session.clock.estimate_tick(now)
            self.session.send_message(AudioChunk(self.stream_id, echo, chunk.sample_offset, chunk.pcm))
        if self.inbound.total_samples is not None and not self.buffered_chunks and not self.is_fully_sent:
            self.is_fully_sent = True
            self.sent_samples = self.inbound.total_samples
            self.renew_lease(now)

    def renew_lease(self, now: float) -> None:
        echo = self.session.clock.estimate_tick(now)
        self.session.send_message(LeaseRenewal(self.stream_id, echo, self.sent_samples, self.is_fully_sent))
