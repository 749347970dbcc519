"""Lip motion for the current playback position."""

from collections.abc import Callable

import numpy as np

from lipgate_edge.playback.audio_buffer import AudioBuffer
from lipgate_edge.playback.schedule import HISTORY_S
from lipgate_edge.playback.streams import PlaybackPosition
from lipgate_models.array_types import FloatArray
from lipgate_models.lipsync import FPS, LOOKAHEAD_S, LipSync
from lipgate_models.rig import Channel

BATCH_S = 0.4  # extra audio for each inference call, if available: a call with cold CPU caches is several times slower
WARM_UP_S = HISTORY_S / 2  # audio before the position that the model processes when it starts in mid-stream

_INITIAL_SAMPLE_RATE_HZ = 16000
_RETAINED_FRAME_COUNT = FPS // 5  # allows the position to step back slightly


class LipAnimator:
    """Runs the lip-sync model just ahead of the speaker, so that queued or undisplayed speech costs no inference.

    `create_lip_sync` takes a sample rate. Not thread-safe.
    """

    def __init__(self, create_lip_sync: Callable[[int], LipSync] = LipSync) -> None:
        self._create_lip_sync = create_lip_sync
        self._sample_rate = _INITIAL_SAMPLE_RATE_HZ
        self._lip_sync = create_lip_sync(self._sample_rate)
        self._audio: AudioBuffer | None = None
        self._start_offset = 0  # the sample at which the model started
        self._processed_offset = 0  # the next sample to pass to the model
        self._frames: FloatArray = np.zeros((0, len(Channel)), np.float32)
        self._first_frame_index = 0  # of `_frames[0]`, counted from `_start_offset`

    def get_motion(self, position: PlaybackPosition | None) -> FloatArray:
        """Return the rig motion at `position`, interpolated between model frames, or the rest pose for None."""
        if position is None:
            return np.zeros(len(Channel), np.float32)
        audio = position.audio
        if audio is not self._audio or position.offset_s - self._processed_offset / audio.sample_rate > WARM_UP_S:
            self._restart_model(audio, max(0, int((position.offset_s - WARM_UP_S) * audio.sample_rate)))
        frame_position = max(position.offset_s - self._start_offset / audio.sample_rate, 0.0) * FPS
        self._infer_through_frame(int(frame_position) + 1, position)
        if not len(self._frames):
            return self.get_motion(None)
        last_index = len(self._frames) - 1
        fractional_index = min(max(frame_position - self._first_frame_index, 0.0), last_index)
        earlier_frame = self._frames[int(fractional_index)]
        later_frame = self._frames[min(int(fractional_index) + 1, last_index)]
        motion: FloatArray = earlier_frame + np.float32(fractional_index % 1) * (later_frame - earlier_frame)
        return motion

    def _infer_through_frame(self, frame_index: int, position: PlaybackPosition) -> None:
        audio = position.audio
        required_offset = self._start_offset + int((frame_index / FPS + LOOKAHEAD_S) * audio.sample_rate) + 1
        stop_offset = required_offset + int(BATCH_S * audio.sample_rate)
        if not position.is_complete:  # a complete stream is padded with silence, which flushes the model
            stop_offset = min(stop_offset, audio.sample_count)
        if self._processed_offset < min(required_offset, stop_offset):
            new_frames = self._lip_sync.push_motion(audio.read_samples(self._processed_offset, stop_offset))
            retained_frames = self._frames[-_RETAINED_FRAME_COUNT:]
            self._first_frame_index += len(self._frames) - len(retained_frames)
            self._frames = np.concatenate([retained_frames, new_frames])
            self._processed_offset = stop_offset

    def _restart_model(self, audio: AudioBuffer, start_offset: int) -> None:
        if audio.sample_rate == self._sample_rate:
            self._lip_sync.reset()
        else:
            self._lip_sync = self._create_lip_sync(audio.sample_rate)
            self._sample_rate = audio.sample_rate
        self._audio = audio
        self._start_offset = start_offset
        self._processed_offset = start_offset
        self._frames = self._frames[:0]
        self._first_frame_index = 0
