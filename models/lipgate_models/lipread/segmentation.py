"""Word segmentation from lip motion, which is the temporal standard deviation of the standardised lip pixels."""

from collections import deque
from math import inf

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.lipread.mouth_crops import FPS, MouthClip, MouthFrame, standardise_images

_MOTION_WINDOW_S = 0.2
_MOTION_WINDOW_FRAMES = round(_MOTION_WINDOW_S * FPS)
_MIN_SPEECH_MOTION = 0.09  # a mouth at rest measures about 0.03, and a speaking mouth 0.2
_MAX_STILL_MOTION = 0.06  # over a whole clip
_MIN_PEAK_FRACTION = 0.4  # of a clip's peak motion; less counts as rest
_MIN_REST_S = 0.3
_MAX_WORD_DURATION_S = 3.0  # longer motion is conversation or chewing
_HISTORY_S = _MAX_WORD_DURATION_S + 1
_FACE_TIMEOUT_S = 0.4


def is_still(clip: MouthClip) -> bool:
    return len(clip) < 2 or _measure_motion(_downsample_lips(clip.images)) < _MAX_STILL_MOTION


def trim_rest(clip: MouthClip) -> MouthClip:
    """Return the part from just before the first motion to just after the last."""
    lips = _downsample_lips(clip.images)
    window_starts = range(len(clip) - _MOTION_WINDOW_FRAMES)
    motions = np.array([_measure_motion(lips[index : index + _MOTION_WINDOW_FRAMES + 1]) for index in window_starts])
    moving = np.flatnonzero(motions > max(_MIN_SPEECH_MOTION, _MIN_PEAK_FRACTION * motions.max(initial=0)))
    if not len(moving):
        return clip
    start = moving[0] + 2 if moving[0] else 0
    end = moving[-1] + _MOTION_WINDOW_FRAMES - 1 if moving[-1] < len(motions) - 1 else len(clip)
    return MouthClip(clip.images[start:end], clip.start_time + int(start) / FPS)


class WordSegmenter:
    """Finds words in a live stream. A word is a short period of motion with observed rest before and after it."""

    def __init__(self) -> None:
        self._history: deque[MouthFrame] = deque()
        self._motion_window: deque[MouthFrame] = deque()  # downsampled
        self._motion_start_time: float | None = None  # -inf if no rest was observed before the motion
        self._last_motion_time = -inf

    def push_frame(self, frame: MouthFrame) -> MouthClip | None:
        """Return the clip of a word if `frame` completes the rest after it."""
        self._store_frame(frame)
        if _measure_motion(np.array([recent.image for recent in self._motion_window])) > _MIN_SPEECH_MOTION:
            if self._motion_start_time is None:
                was_at_rest = frame.time - self._history[0].time > _MIN_REST_S
                self._motion_start_time = frame.time if was_at_rest else -inf
            self._last_motion_time = frame.time
            return None
        if self._motion_start_time is None or frame.time - self._last_motion_time < _MIN_REST_S:
            return None
        motion_start_time = self._motion_start_time
        self._motion_start_time = None
        if self._last_motion_time - motion_start_time > _MAX_WORD_DURATION_S:
            return None
        start_time = motion_start_time - 2 * _MOTION_WINDOW_S
        end_time = self._last_motion_time + _MOTION_WINDOW_S
        return MouthClip.from_frames([stored for stored in self._history if start_time <= stored.time <= end_time])

    def _store_frame(self, frame: MouthFrame) -> None:
        history = self._history
        window = self._motion_window
        if history and frame.time - history[-1].time > _FACE_TIMEOUT_S:
            history.clear()
            window.clear()
            self._motion_start_time = None
        history.append(frame)
        window.append(MouthFrame(frame.time, _downsample_lips(frame.image)))
        while frame.time - history[0].time > _HISTORY_S:
            history.popleft()
        while len(window) > 2 and frame.time - window[0].time > _MOTION_WINDOW_S + 0.01:
            window.popleft()


def _downsample_lips(images: FloatArray) -> FloatArray:
    """Crop to the lips and average 2 x 2 blocks, which suppresses sensor noise."""
    return np.asarray(standardise_images(images)[..., 8:24, 4:28].reshape(-1, 8, 2, 12, 2).mean((2, 4)))


def _measure_motion(lips: FloatArray) -> float:
    return float(np.sqrt(lips.var(0).mean()))
