"""The lip readers' input: small, upright greyscale crops of the mouth, at 25 frames per second."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import ByteArray, DoubleArray, FloatArray

if TYPE_CHECKING:
    from lipgate_models.tracker import FaceTracker, TrackedFace

FPS = 25
CROP_SIDE_PX = 32
_CROP_WIDTH = 0.9  # eye distances
_MAX_VIDEO_DURATION_S = 60.0
_MIN_FRAME_INTERVAL_S = 0.6 / FPS  # closer frames are skipped
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class MouthFrame(NamedTuple):
    time: float  # seconds
    image: FloatArray  # (CROP_SIDE_PX, CROP_SIDE_PX), 0 to 255

    @classmethod
    def from_face(cls, time: float, face: TrackedFace, rgb: ByteArray) -> Self:
        supersampled = face.mouth(rgb, (2 * CROP_SIDE_PX, 2 * CROP_SIDE_PX), _CROP_WIDTH) @ _LUMA_WEIGHTS
        return cls(time, supersampled.reshape(CROP_SIDE_PX, 2, CROP_SIDE_PX, 2).mean((1, 3)))


@dataclass(frozen=True)
class MouthClip:
    images: FloatArray  # (frames, CROP_SIDE_PX, CROP_SIDE_PX), at FPS
    start_time: float = 0.0  # seconds
    face_fraction: float = 1.0  # of the source video's frames, those that contained a face

    @classmethod
    def from_frames(cls, frames: Sequence[MouthFrame]) -> Self:
        """Resample `frames` to `FPS`, interpolating over any gaps."""
        if not frames:
            return cls(np.zeros((0, CROP_SIDE_PX, CROP_SIDE_PX), np.float32))
        times, images = map(np.array, zip(*frames, strict=True))
        output_times = times[0] + np.arange(round((times[-1] - times[0]) * FPS) + 1) / FPS
        return cls(interpolate_frames(images, np.interp(output_times, times, np.arange(len(times)))), float(times[0]))

    def __len__(self) -> int:
        return len(self.images)

    def slice_time(self, start_time: float, end_time: float) -> MouthClip:
        start, end = (max(0, round((time - self.start_time) * FPS)) for time in (start_time, end_time))
        return MouthClip(self.images[start:end], self.start_time + start / FPS)


def interpolate_frames(frames: FloatArray, fractional_indices: DoubleArray) -> FloatArray:
    previous_indices = fractional_indices.astype(int)
    next_indices = np.minimum(previous_indices + 1, len(frames) - 1)
    weights = (fractional_indices - previous_indices).reshape(-1, *[1] * (frames.ndim - 1))
    return np.asarray(frames[previous_indices] * (1 - weights) + frames[next_indices] * weights, np.float32)


def standardise_images(images: FloatArray) -> FloatArray:
    """Scale each image to zero mean and about unit variance, which removes most of the effect of lighting."""
    standardised: FloatArray = images - images.mean((-2, -1), keepdims=True)
    standardised /= standardised.std((-2, -1), keepdims=True) + 1
    return standardised


def extract_mouth_clip(
    frames: Iterable[tuple[float, ByteArray]], tracker: FaceTracker, source_name: str = "the video"
) -> MouthClip:
    """Track the face through (time, RGB) `frames`. Raises `InputError`, naming `source_name`, for too long a video."""
    tracker.reset()
    mouth_frames = []
    tracked_count = 0
    first_time = None
    last_tracked_time = -np.inf
    for time, rgb in frames:
        if first_time is None:
            first_time = time
        if time - first_time > _MAX_VIDEO_DURATION_S:
            raise InputError(
                f"{source_name} is longer than {_MAX_VIDEO_DURATION_S:g} s; trim it to the word or sentence"
            )
        if time - last_tracked_time > _MIN_FRAME_INTERVAL_S:
            tracked_count += 1
            last_tracked_time = time
            if face := tracker.track(rgb):
                mouth_frames.append(MouthFrame.from_face(time, face, rgb))
    return replace(MouthClip.from_frames(mouth_frames), face_fraction=len(mouth_frames) / max(tracked_count, 1))
