"""Thread-safe access to the playback schedule."""

import threading
import time
from collections.abc import Callable, Hashable
from math import inf

import numpy as np

from lipgate_edge.playback.audio_buffer import SampleArray
from lipgate_edge.playback.schedule import PlaybackSchedule
from lipgate_edge.playback.streams import PlaybackEvent, PlaybackPosition, SpeechStream
from lipgate_models.array_types import FloatArray


class Player:
    """A `PlaybackSchedule` with a lock, a clock and a volume. Connect it with `speaker.start(player.pull_samples)`."""

    def __init__(self, volume: float = 1.0, clock: Callable[[], float] = time.monotonic) -> None:
        self.volume = volume
        self.clock = clock
        self.output_delay_s = 0.0  # from the latest pull until its last sample is output
        self.extra_latency_s = 0.0  # latency that the speaker does not report, such as Bluetooth's
        self.mute_deadline = inf  # enforces the lease even if the thread that should cut the stream is blocked
        self._schedule = PlaybackSchedule()
        self._lock = threading.Lock()

    @property
    def pending_streams(self) -> list[SpeechStream]:
        with self._lock:
            return self._schedule.pending_streams

    def open_stream(self, speech: SpeechStream) -> None:
        with self._lock:
            self._schedule.open_stream(speech, self.clock())

    def add_samples(self, stream_id: Hashable, samples: SampleArray, offset: int | None = None) -> None:
        with self._lock:
            self._schedule.add_samples(stream_id, samples, self.clock(), offset)

    def end_stream(self, stream_id: Hashable, sample_count: int = 0) -> None:
        with self._lock:
            self._schedule.end_stream(stream_id, sample_count)

    def play_recording(self, speech: SpeechStream, samples: SampleArray) -> None:
        with self._lock:
            self._schedule.play_recording(speech, samples, self.clock())

    def cut_stream(self, stream_id: Hashable, reason: str, reason_code: str) -> None:
        with self._lock:
            self._schedule.cut_stream(stream_id, reason, reason_code)

    def get_buffered_seconds(self, stream_id: Hashable) -> float:
        with self._lock:
            return self._schedule.get_buffered_seconds(stream_id)

    def get_consumed_samples(self, stream_id: Hashable) -> int:
        with self._lock:
            return self._schedule.get_consumed_samples(stream_id)

    def pull_samples(
        self, sample_count: int, sample_rate: int, latency_s: float = 0.0, is_audible: bool = True
    ) -> FloatArray:
        """Return the speaker's next block, scaled by `volume` and clipped to [-1, 1]."""
        now = self.clock()
        latency_s += self.extra_latency_s
        self.output_delay_s = latency_s + sample_count / sample_rate
        with self._lock:
            if not self._schedule.pending_streams:
                return np.zeros(sample_count, np.float32)
            samples = self._schedule.pull_samples(sample_count, sample_rate, now, latency_s, is_audible)
        samples *= self.volume if now < self.mute_deadline else 0.0
        np.maximum(samples, -1, out=samples)  # faster than np.clip on a short block
        np.minimum(samples, 1, out=samples)
        return samples

    def get_position(self, ahead_s: float = 0.0) -> PlaybackPosition | None:
        """Return the position that the speaker will output `ahead_s` seconds from now, or None during silence."""
        with self._lock:
            return self._schedule.get_position(self.clock() + ahead_s)

    def poll_events(self) -> list[PlaybackEvent]:
        with self._lock:
            return self._schedule.poll_events(self.clock())
