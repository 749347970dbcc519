"""The shape of a face, invariant to its position, scale and roll."""

import numpy as np

from lipgate_models.array_types import FloatArray

# fmt: off
MESH_INDICES = [  # brows, eyes, nose, lips and outline
    0, 1, 4, 5, 6, 7, 8, 10, 13, 14, 17, 21, 33, 37, 39, 40, 46, 52, 53, 54, 55, 58, 61, 63, 65, 66, 67, 70, 78, 80,
    81, 82, 84, 87, 88, 91, 93, 95, 103, 105, 107, 109, 127, 132, 133, 136, 144, 145, 146, 148, 149, 150, 152, 153,
    154, 155, 157, 158, 159, 160, 161, 162, 163, 168, 172, 173, 176, 178, 181, 185, 191, 195, 197, 234, 246, 249, 251,
    263, 267, 269, 270, 276, 282, 283, 284, 285, 288, 291, 293, 295, 296, 297, 300, 308, 310, 311, 312, 314, 317, 318,
    321, 323, 324, 332, 334, 336, 338, 356, 361, 362, 365, 373, 374, 375, 377, 378, 379, 380, 381, 382, 384, 385, 386,
    387, 388, 389, 390, 397, 398, 400, 402, 405, 409, 415, 454, 466,
]
# fmt: on
_LEFT_EYE_CORNERS = [MESH_INDICES.index(33), MESH_INDICES.index(133)]
_RIGHT_EYE_CORNERS = [MESH_INDICES.index(263), MESH_INDICES.index(362)]


def normalise_shapes(coordinates: FloatArray) -> FloatArray:
    """Transform (..., MESH_INDICES, 2) pixel coordinates so that the eye centres are at (-0.5, 0) and (0.5, 0)."""
    points = coordinates[..., 0] + 1j * coordinates[..., 1]
    left_eye = points[..., _LEFT_EYE_CORNERS].mean(-1, keepdims=True)
    right_eye = points[..., _RIGHT_EYE_CORNERS].mean(-1, keepdims=True)
    normalised = (points - (left_eye + right_eye) / 2) / (right_eye - left_eye)
    return np.stack([normalised.real, normalised.imag], -1).astype(np.float32)


def apply_median_filter(shapes: FloatArray) -> FloatArray:
    """Take the median over three consecutive frames, which removes blinks and tracking glitches."""
    padded = np.concatenate([shapes[:1], shapes, shapes[-1:]])
    return np.asarray(np.median([padded[:-2], shapes, padded[2:]], axis=0), np.float32)
