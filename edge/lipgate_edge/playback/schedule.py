"""The playback queue and jitter buffer. No I/O: the speaker pulls samples, and its pulls define the clock."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from lipgate_edge.playback.audio_buffer import AudioBuffer, SampleArray
from lipgate_edge.playback.streams import (
    RENDER_AHEAD_S,
    PlaybackEvent,
    PlaybackFinished,
    PlaybackOutcome,
    PlaybackPosition,
    PlaybackStarted,
    SpeechStream,
)
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_models.array_types import FloatArray

MIN_LEAD_S = 0.1  # audio required beyond the speaker's position, mostly for the lip-sync model's look-ahead
JITTER_MARGIN_S = 0.04  # additional audio required before playback starts
SPEED_ADJUSTMENT_FRACTION = 0.001  # absorbs a sender's clock drift; changes the pitch by under two cents
HISTORY_S = 1.0  # played audio that is retained for the lip-sync model
MAX_BUFFERED_S = 60.0  # for each stream
MAX_STREAMS = 16

SPEAKER_STALL_S = 0.5  # after this long without a pull, buffered streams start to expire
SPEAKER_TIMEOUT_S = 5.0  # after this long without a pull, the current stream is cut
SENDER_TIMEOUT_S = 30.0  # after this long without audio, a stream that has not ended is cut
CONTENDED_SENDER_TIMEOUT_S = 5.0  # the same, while other streams are waiting

_ROUNDING_TOLERANCE_SAMPLES = 1e-6
_REASON_TEXTS = {
    ReasonCode.QUEUE_FULL: "the queue is full",
    ReasonCode.QUEUE_EXPIRED: "expired in the queue",
    ReasonCode.INTERRUPTED: "interrupted by urgent speech",
    ReasonCode.SENDER_STALLED: "the sender stalled",
    ReasonCode.SPEAKER_MISSING: "the speaker is missing",
    ReasonCode.BUFFER_OVERFLOW: f"over {MAX_BUFFERED_S:.0f} s of it were waiting to be played",
}


@dataclass(eq=False)
class _QueuedStream:
    speech: SpeechStream
    audio: AudioBuffer
    last_write_time: float
    read_offset: float = 0.0  # in the stream's samples: how far the speaker has pulled
    is_complete: bool = False
    is_playable: bool = False  # false while the jitter buffer fills, initially and after an underrun
    was_inaudible: bool = False
    is_start_reported: bool = False
    ready_time: float | None = None  # when it began to wait for the speaker
    start_time: float | None = None  # when its first sample is output
    end_time: float | None = None  # when its last sample is output

    @property
    def buffered_s(self) -> float:
        return (self.audio.sample_count - self.read_offset) / self.speech.sample_rate


class _OutputSegment(NamedTuple):
    """Consecutive samples of one stream that the speaker has pulled."""

    start_time: float
    duration_s: float
    stream: _QueuedStream
    offset_s: float


class PlaybackSchedule:
    """Queues streams by priority, buffers them against jitter, and maps clock time to a position in a stream.

    `now` is in seconds on a monotonic clock. Methods that take a `stream_id` ignore a stream that has finished.
    """

    def __init__(self) -> None:
        self._streams: dict[Hashable, _QueuedStream] = {}
        self._current_stream: _QueuedStream | None = None
        self._segments: deque[_OutputSegment] = deque()
        self._events: list[PlaybackEvent] = []
        self._last_pull_time = 0.0

    @property
    def pending_streams(self) -> list[SpeechStream]:
        """The streams that have not finished, in order of arrival."""
        return [stream.speech for stream in self._streams.values()]

    def open_stream(self, speech: SpeechStream, now: float) -> None:
        """Queue a stream. If the queue is full, refuse the newest waiting stream of the lowest priority."""
        if speech.id in self._streams:
            return
        self._streams[speech.id] = _QueuedStream(speech, AudioBuffer(speech.sample_rate), last_write_time=now)
        if len(self._streams) > MAX_STREAMS:
            waiting_streams = [stream for stream in reversed(self._streams.values()) if stream.start_time is None]
            refused_stream = min(waiting_streams, key=lambda stream: stream.speech.priority)
            self._fail_stream(refused_stream, "refused", ReasonCode.QUEUE_FULL)

    def add_samples(self, stream_id: Hashable, samples: SampleArray, now: float, offset: int | None = None) -> None:
        """Store a chunk at the sample `offset`, by default after the last sample received."""
        if stream := self._streams.get(stream_id):
            if offset is None:
                offset = stream.audio.sample_count
            if self._check_buffer_limit(stream, offset + len(samples)):
                stream.audio.write_samples(offset, samples)
                stream.last_write_time = now

    def end_stream(self, stream_id: Hashable, sample_count: int = 0) -> None:
        """Mark a stream as complete. If fewer than `sample_count` samples have arrived, the rest play as silence."""
        if (stream := self._streams.get(stream_id)) and self._check_buffer_limit(stream, sample_count):
            stream.audio.sample_count = max(stream.audio.sample_count, sample_count)
            stream.is_complete = True

    def play_recording(self, speech: SpeechStream, samples: SampleArray, now: float) -> None:
        """Queue a complete recording. MAX_BUFFERED_S does not apply."""
        self.open_stream(speech, now)
        if stream := self._streams.get(speech.id):
            stream.audio.write_samples(0, samples)
            stream.is_complete = True

    def cut_stream(self, stream_id: Hashable, reason: str, reason_code: str) -> None:
        """Stop a stream immediately, and discard its buffered audio."""
        if stream := self._streams.get(stream_id):
            self._finish_stream(stream, "cut", reason, reason_code)

    def get_buffered_seconds(self, stream_id: Hashable) -> float:
        """Return the duration of the audio that the speaker has not yet pulled."""
        stream = self._streams.get(stream_id)
        return stream.buffered_s if stream else 0.0

    def get_consumed_samples(self, stream_id: Hashable) -> int:
        """Return the number of the stream's samples that the speaker has pulled."""
        stream = self._streams.get(stream_id)
        return int(stream.read_offset) if stream else 0

    def pull_samples(
        self, sample_count: int, sample_rate: int, now: float, latency_s: float = 0.0, is_audible: bool = True
    ) -> FloatArray:
        """Return the speaker's next block, whose first sample will be output at `now + latency_s`.

        A stream that is pulled while `is_audible` is false advances as usual, but finishes as `cut`.
        """
        output = np.zeros(sample_count, np.float32)
        self._expire_streams(now)
        self._last_pull_time = now
        min_buffered_s = sample_count / sample_rate + max(MIN_LEAD_S - latency_s, 0.0)
        filled_count = 0
        while filled_count < sample_count and (stream := self._select_stream(min_buffered_s + JITTER_MARGIN_S, now)):
            stream_rate = stream.speech.sample_rate
            step = stream_rate / sample_rate * _get_playback_speed(stream, min_buffered_s)
            available_count = ceil(
                (stream.audio.sample_count - stream.read_offset) / step - _ROUNDING_TOLERANCE_SAMPLES
            )
            read_count = max(min(sample_count - filled_count, available_count), 0)
            start_time = now + latency_s + filled_count / sample_rate
            duration_s = read_count / sample_rate
            if read_count:
                samples = stream.audio.read_resampled(stream.read_offset, step, read_count, sample_rate)
                output[filled_count : filled_count + read_count] = samples
                filled_count += read_count
                self._segments.append(_OutputSegment(start_time, duration_s, stream, stream.read_offset / stream_rate))
                stream.read_offset += read_count * step
                stream.audio.discard_before(int(stream.read_offset - (HISTORY_S + latency_s) * stream_rate))
                stream.was_inaudible |= not is_audible
                if stream.start_time is None:
                    stream.start_time = start_time
            if filled_count < sample_count:
                if not stream.is_complete:  # an underrun: the stream keeps the speaker while its buffer refills
                    stream.is_playable = False
                    break
                stream.end_time = start_time + duration_s
                self._current_stream = None
        while self._segments and self._segments[0].start_time + self._segments[0].duration_s < now - HISTORY_S:
            self._segments.popleft()
        return output

    def get_position(self, now: float) -> PlaybackPosition | None:
        """Return the position that the speaker outputs at `now`, or None during silence."""
        for segment in reversed(self._segments):
            if segment.start_time <= now:
                break
        else:
            return None
        stream = segment.stream
        if segment is not self._segments[-1]:
            max_extrapolation_s = JITTER_MARGIN_S  # bridges gaps that come from jitter in the reported latency
        elif stream.is_playable and stream is self._current_stream:
            max_extrapolation_s = RENDER_AHEAD_S
        else:
            max_extrapolation_s = 0.0
        if now > segment.start_time + segment.duration_s + max_extrapolation_s:
            return None
        offset_s = segment.offset_s + now - segment.start_time
        if offset_s * stream.speech.sample_rate > stream.audio.sample_count:
            return None
        return PlaybackPosition(stream.speech, offset_s, stream.audio, stream.is_complete)

    def poll_events(self, now: float) -> list[PlaybackEvent]:
        """Apply the timeouts, and return the events since the previous call."""
        self._expire_streams(now)
        for stream in sorted(self._streams.values(), key=lambda stream: stream.start_time or 0.0):
            if stream.start_time is not None and stream.start_time <= now:
                self._report_start(stream)
            if stream.end_time is not None and stream.end_time <= now:
                if stream.was_inaudible:
                    self._fail_stream(stream, "cut", ReasonCode.SPEAKER_MISSING)
                else:
                    self._finish_stream(stream, "played")
        events = self._events
        self._events = []
        return events

    def _select_stream(self, start_threshold_s: float, now: float) -> _QueuedStream | None:
        """Return the stream to read from, or None if there is none or the current one is still buffering."""
        for stream in self._streams.values():
            is_sender_paused = stream.buffered_s > 0 and now - stream.last_write_time > MIN_LEAD_S + JITTER_MARGIN_S
            if not stream.is_playable and (
                stream.is_complete or is_sender_paused or stream.buffered_s >= start_threshold_s
            ):
                stream.is_playable = True
                if stream.ready_time is None:
                    stream.ready_time = now
        current = self._current_stream
        waiting_streams = [
            stream
            for stream in self._streams.values()
            if stream.is_playable and stream.end_time is None and stream is not current
        ]
        if waiting_streams:
            candidate = max(waiting_streams, key=lambda stream: stream.speech.priority)
            if current and candidate.speech.is_urgent and candidate.speech.priority > current.speech.priority:
                self._fail_stream(current, "cut", ReasonCode.INTERRUPTED)
            elif current and not current.is_playable and now - current.last_write_time > CONTENDED_SENDER_TIMEOUT_S:
                self._fail_stream(current, "cut", ReasonCode.SENDER_STALLED)
            self._current_stream = self._current_stream or candidate
        return self._current_stream if self._current_stream and self._current_stream.is_playable else None

    def _expire_streams(self, now: float) -> None:
        since_pull_s = now - self._last_pull_time
        for stream in list(self._streams.values()):
            if stream.ready_time is None and stream.buffered_s > 0 and since_pull_s > SPEAKER_STALL_S:
                stream.ready_time = now
            is_waiting = stream is not self._current_stream and stream.end_time is None
            if is_waiting and stream.ready_time is not None and now - stream.ready_time > stream.speech.expiry_s:
                self._fail_stream(stream, "refused", ReasonCode.QUEUE_EXPIRED)
            elif stream is self._current_stream and since_pull_s > SPEAKER_TIMEOUT_S:
                self._fail_stream(stream, "cut", ReasonCode.SPEAKER_MISSING)
            elif not stream.is_complete and not stream.is_playable and now - stream.last_write_time > SENDER_TIMEOUT_S:
                self._fail_stream(stream, "cut", ReasonCode.SENDER_STALLED)

    def _check_buffer_limit(self, stream: _QueuedStream, end_offset: int) -> bool:
        """Return True if audio up to `end_offset` fits in the buffer. Otherwise cut the stream."""
        if end_offset - stream.read_offset > MAX_BUFFERED_S * stream.speech.sample_rate:
            self._fail_stream(stream, "cut", ReasonCode.BUFFER_OVERFLOW)
            return False
        return True

    def _report_start(self, stream: _QueuedStream) -> None:
        if not stream.is_start_reported:
            stream.is_start_reported = True
            self._events.append(PlaybackStarted(stream.speech))

    def _fail_stream(self, stream: _QueuedStream, outcome: PlaybackOutcome, reason_code: ReasonCode) -> None:
        self._finish_stream(stream, outcome, _REASON_TEXTS[reason_code], reason_code)

    def _finish_stream(
        self, stream: _QueuedStream, outcome: PlaybackOutcome, reason: str = "", reason_code: str = ""
    ) -> None:
        if stream.start_time is not None:
            self._report_start(stream)
        del self._streams[stream.speech.id]
        stream.is_playable = False
        if stream is self._current_stream:
            self._current_stream = None
        self._events.append(PlaybackFinished(stream.speech, outcome, reason, reason_code))


def _get_playback_speed(stream: _QueuedStream, min_buffered_s: float) -> float:
    """Return the speed factor that keeps a live stream's buffer between `min_buffered_s` and half of its limit."""
    if stream.is_complete:
        return 1.0
    if stream.buffered_s < min_buffered_s:
        return 1 - SPEED_ADJUSTMENT_FRACTION
    if stream.buffered_s > MAX_BUFFERED_S / 2:
        return 1 + SPEED_ADJUSTMENT_FRACTION
    return 1.0
