"""2D geometry and image sampling. A point is the complex number x + iy in pixels, so a similarity is one product."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipgate_models.array_types import FloatArray
from lipgate_models.tracker.opencv import cv2

type PointArray = NDArray[np.complex64]
type ImageRegion = tuple[slice, slice]  # rows, columns


def to_complex(coordinates: FloatArray) -> PointArray:
    """(..., 2 or 3) -> (...)."""
    return np.asarray(coordinates[..., 0] + 1j * coordinates[..., 1], np.complex64)


def to_coordinates(points: PointArray) -> FloatArray:
    """(...) -> (..., 2), the form that OpenCV takes."""
    return np.ascontiguousarray(points, np.complex64)[..., None].view(np.float32)


def clamp_unit(values: NDArray[Any]) -> FloatArray:
    """Clamp to [0, 1], with less call overhead than `np.clip`."""
    clamped: FloatArray = np.minimum(np.maximum(values, np.float32(0)), np.float32(1))
    return clamped


def fit_similarity(source: PointArray, target: PointArray) -> tuple[complex, complex]:
    """Return the least-squares `factor` (rotation and scale) and `offset` of `source * factor + offset = target`."""
    centred = source - source.mean()
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    return complex(factor), complex(target.mean() - factor * source.mean())


def make_similarity_matrix(factor: complex, offset: complex) -> FloatArray:
    """Return the (2, 3) affine matrix of `point * factor + offset`."""
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]], np.float32)


def make_pixel_grid(region: ImageRegion) -> PointArray:
    rows, columns = (np.arange(span.start, span.stop, dtype=np.float32) for span in region)
    return np.asarray(columns + (rows * np.complex64(1j))[:, None], np.complex64)


def get_image_region(image: NDArray[Any]) -> ImageRegion:
    return slice(0, image.shape[0]), slice(0, image.shape[1])


def compute_bounding_region(points: NDArray[np.complexfloating], margin_px: float, limits: ImageRegion) -> ImageRegion:
    """Return the bounding box of `points` plus a margin, clipped to `limits`. It is never empty."""

    def compute_span(values: NDArray[np.floating], limit: slice) -> slice:
        start = min(max(int(values.min() - margin_px), limit.start), limit.stop - 1)
        return slice(start, max(min(int(values.max() + margin_px) + 2, limit.stop), start + 1))

    return compute_span(points.imag, limits[0]), compute_span(points.real, limits[1])


def sample_image(image: NDArray[np.generic], points: PointArray, *, cubic: bool = False) -> FloatArray:
    """Interpolate `image` at a two-dimensional array of points."""
    interpolation = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
    values = cv2.remap(image, to_coordinates(points), None, interpolation, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(values, np.float32)
