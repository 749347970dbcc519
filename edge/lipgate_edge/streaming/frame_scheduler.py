"""Conversion of audio to frames, each released when the speaker outputs its audio. No I/O."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lipgate_edge.playback import PlaybackFinished, Player, SpeechStream
from lipgate_models.array_types import FloatArray
from lipgate_models.face.frame import Frame
from lipgate_models.lipsync import FPS, LipSync
from lipgate_models.rig import make_pose

TARGET_BUFFER_S = 1.5
# An utterance ends when both of these have elapsed.
INPUT_TIMEOUT_S = 0.25  # since the last input
UNDERRUN_TIMEOUT_S = 0.03  # since the player's buffer emptied; a real-time source may be about to deliver a block

_INITIAL_SAMPLE_RATE_HZ = 16000


class TimedFrame(NamedTuple):
    frame: Frame  # `frame.t` counts the audio of all utterances so far
    is_speaking: bool  # false for the rest frame that ends an utterance


class _StreamPosition(NamedTuple):
    """Ordered by utterance, and then by time."""

    utterance_id: float
    offset_s: float


class FrameScheduler:
    """Splits its input into utterances at stalls, such as those of a TTS pipe. Each ends with a rest frame.

    Without a `player`, frames are due as soon as the model produces them. With one, they are due `ahead_s` seconds
    before their audio is output, which compensates for a slow consumer such as a servo.
    """

    def __init__(self, create_lip_sync: Callable[[int], LipSync], player: Player | None, ahead_s: float = 0.0) -> None:
        self.poll_delay_s = 1 / FPS  # the time until `pop_due_frames` should be called again
        self._create_lip_sync = create_lip_sync
        self._player = player
        self._ahead_s = ahead_s
        self._sample_rate = _INITIAL_SAMPLE_RATE_HZ
        self._lip_sync = create_lip_sync(self._sample_rate)
        self._queue: deque[tuple[_StreamPosition, TimedFrame]] = deque()
        self._utterance_id = 0
        self._last_finished_id = 0
        self._is_utterance_open = False
        self._utterance_start_offset = 0
        self._sample_count = 0
        self._last_input_time = -math.inf
        self._last_buffered_time = -math.inf

    @property
    def needs_audio(self) -> bool:
        return self._player is None or self._player.get_buffered_seconds(self._utterance_id) < TARGET_BUFFER_S

    @property
    def is_idle(self) -> bool:
        return not self._queue and not self._is_utterance_open

    def push_samples(self, samples: FloatArray, sample_rate: int, now: float) -> None:
        if sample_rate != self._sample_rate:  # the rate of a pipe is unknown until its first chunk
            self._lip_sync = self._create_lip_sync(sample_rate)
            self._sample_rate = sample_rate
        if not self._is_utterance_open:
            self._start_utterance()
        if self._player:
            self._player.add_samples(self._utterance_id, samples)
        self._sample_count += len(samples)
        self._last_input_time = now
        self._enqueue_frames(self._lip_sync.push(samples))

    def end_utterance(self) -> None:
        """Flush the model and queue a rest frame. Does nothing if no utterance is open."""
        if not self._is_utterance_open:
            return
        self._is_utterance_open = False
        self._enqueue_frames(self._lip_sync.flush())
        rest_frame = TimedFrame(Frame(self._sample_count / self._sample_rate, make_pose()), is_speaking=False)
        self._queue.append((_StreamPosition(self._utterance_id, math.inf), rest_frame))
        if self._player:
            self._player.end_stream(self._utterance_id)

    def pop_due_frames(self, now: float) -> list[TimedFrame]:
        """Remove and return the frames that are due, and update `poll_delay_s`."""
        if self._player and self._player.get_buffered_seconds(self._utterance_id) > 1 / self._sample_rate:
            self._last_buffered_time = now
        if now - self._last_input_time > INPUT_TIMEOUT_S and now - self._last_buffered_time > UNDERRUN_TIMEOUT_S:
            self.end_utterance()
        due_position = self._get_due_position()
        due_frames = []
        self.poll_delay_s = 1 / FPS
        while self._queue:
            position, frame = self._queue[0]
            if position > due_position:
                if position.utterance_id == due_position.utterance_id:
                    self.poll_delay_s = min(position.offset_s - due_position.offset_s, self.poll_delay_s)
                break
            self._queue.popleft()
            due_frames.append(frame)
        return due_frames

    def _start_utterance(self) -> None:
        self._is_utterance_open = True
        self._utterance_id += 1
        self._utterance_start_offset = self._sample_count
        self._lip_sync.reset()
        if self._player:
            self._player.open_stream(SpeechStream(self._utterance_id, self._sample_rate, expiry_s=math.inf))

    def _get_due_position(self) -> _StreamPosition:
        """Return the position up to which frames are due."""
        if self._player is None:
            return _StreamPosition(math.inf, 0.0)
        for event in self._player.poll_events():
            if isinstance(event, PlaybackFinished) and isinstance(event.speech.id, int):
                self._last_finished_id = max(self._last_finished_id, event.speech.id)
        due_position = _StreamPosition(self._last_finished_id + 1, -math.inf)
        playback = self._player.get_position()
        if playback and isinstance(playback.speech.id, int):
            return max(due_position, _StreamPosition(playback.speech.id, playback.offset_s + self._ahead_s))
        return due_position

    def _enqueue_frames(self, frames: list[Frame]) -> None:
        start_s = self._utterance_start_offset / self._sample_rate
        for frame in frames:
            timed_frame = TimedFrame(Frame(start_s + frame.t, frame.motion), is_speaking=True)
            self._queue.append((_StreamPosition(self._utterance_id, frame.t), timed_frame))
