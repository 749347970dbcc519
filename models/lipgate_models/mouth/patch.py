"""The mouth generator's input and output, which training and inference share.

The output is a small patch, straightened along the midline of the lips. It holds the intensities of two materials,
tooth and flesh, instead of colours. Each photo supplies the colours, so the training speaker's never appear.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.portrait.geometry import PointArray, sample_image, to_complex
from lipgate_models.tracker.face import LOWER_LIDS, LOWER_LIP, LOWER_LIP_OUTER, UPPER_LIDS, TrackedFace

ROW_COUNT = 24
COLUMN_COUNT = 48
PATCH_HEIGHT = 0.32  # in eye distances, like `PATCH_Y`
PATCH_WIDTH = 1.2  # in widths of the mouth at rest, like `PATCH_X`
PATCH_X = ((np.arange(COLUMN_COUNT) + 0.5) / COLUMN_COUNT - 0.5).astype(np.float32) * np.float32(PATCH_WIDTH)
PATCH_Y = ((np.arange(ROW_COUNT) + 0.5) / ROW_COUNT - 0.5).astype(np.float32)[:, None] * np.float32(PATCH_HEIGHT)
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

_SKIN_MESH_INDICES = [50, 101, 118, 205, 280, 330, 347, 425, 4, 195]
_INPUT_X = PATCH_X.reshape(-1, 2).mean(1)  # the input has half the output's resolution
_INPUT_Y = PATCH_Y.reshape(-1, 2).mean(1)[:, None]
_POSITIONAL_ENCODING = [
    2 * _INPUT_X,
    4 * np.abs(_INPUT_X) - 1,
    *(wave(frequency * _INPUT_X) for frequency in (14, 31, 50) for wave in (np.sin, np.cos)),
]
INPUT_CHANNEL_COUNT = 8 + len(_POSITIONAL_ENCODING)


class MouthGeometry(NamedTuple):
    gap: float  # between the lips, in eye distances
    jaw: float  # the chin's drop from rest, in eye distances
    width: float  # of the opening, in widths of the mouth at rest

    @classmethod
    def from_landmarks(cls, points: PointArray, rest_points: PointArray) -> Self:
        """`points` are 68 landmarks, and `rest_points` those of the same face with its mouth closed."""
        current = normalise_landmarks(points)
        rest = normalise_landmarks(rest_points)
        gap = (current[66] - current[62]).imag
        jaw = (current[8] - rest[8]).imag
        width = abs(current[64] - current[60]) / abs(rest[54] - rest[48])
        return cls(max(float(gap), 0.0), float(jaw), float(width))

    def compute_gaps(self, x: FloatArray) -> FloatArray:
        """Return the gap at each `x`, which is in the units of `PATCH_X`."""
        return np.asarray(self.gap * np.maximum(1 - np.square(2 * x / self.width), 0) ** 0.8, np.float32)


class TeethPose(NamedTuple):
    """Both are about 0 to 1. Training measures them in the image; inference derives them from the rig."""

    separation: float  # the darkness between the rows
    upper_visibility: float


def normalise_landmarks(points: PointArray) -> PointArray:
    """Return the 68 landmarks upright, in eye distances from the base of the nose."""
    normalised: PointArray = (points - points[33]) / (points[45] - points[36])
    return normalised


def build_generator_input(geometry: MouthGeometry, teeth: TeethPose) -> FloatArray:
    """Return (channels, rows / 2, columns / 2): the distance to each lip, the pose, and a positional encoding."""
    half_gaps = geometry.compute_gaps(_INPUT_X) / 2
    channel_values: list[ArrayLike] = [
        np.tanh(20 * (_INPUT_Y + half_gaps)),
        np.tanh(20 * (half_gaps - _INPUT_Y)),
        10 * _INPUT_Y,
        15 * geometry.gap - 1.5,
        15 * geometry.jaw - 1,
        8 * (geometry.width - 0.85),
        3 * teeth.separation - 1,
        3 * teeth.upper_visibility - 1,
        *_POSITIONAL_ENCODING,
    ]
    channels = np.empty((INPUT_CHANNEL_COUNT, ROW_COUNT // 2, COLUMN_COUNT // 2), np.float32)
    for channel, values in zip(channels, channel_values, strict=True):
        channel[:] = values
    return channels


def estimate_material_colours(rgb: RgbImage, face: TrackedFace) -> FloatArray:
    """Return (2, 3): the colours of tooth and flesh under this photo's lighting, from its eyes, skin and lower lip."""
    mesh = to_complex(face.mesh)

    def sample_between(upper: list[int], lower: list[int]) -> FloatArray:
        fractions = np.linspace(0.25, 0.75, 5, dtype=np.float32)[:, None]
        return sample_image(rgb, mesh[upper] + (mesh[lower] - mesh[upper]) * fractions).reshape(-1, 3)

    eye_colours = np.concatenate(
        [sample_between(upper[1:-1], lower[1:-1]) for upper, lower in zip(UPPER_LIDS, LOWER_LIDS, strict=True)]
    )
    sclera = eye_colours[np.argsort(eye_colours @ LUMA_WEIGHTS)[-len(eye_colours) // 5 :]].mean(0) + 1
    skin = np.median(sample_image(rgb, mesh[None, _SKIN_MESH_INDICES])[0], axis=0) + 1
    flesh = np.median(sample_between(LOWER_LIP[2:-2], LOWER_LIP_OUTER[2:-2]), axis=0)
    tint = 0.75 * sclera / (sclera @ LUMA_WEIGHTS) + 0.25 * skin / (skin @ LUMA_WEIGHTS)
    return np.array([tint * max(sclera @ LUMA_WEIGHTS, skin @ LUMA_WEIGHTS), flesh], np.float32)
