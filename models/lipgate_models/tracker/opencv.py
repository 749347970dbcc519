"""The optional OpenCV import, and rotated crops."""

from typing import Any

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage

_MAX_LINEAR_REDUCTION = 1.4  # source pixels per output pixel that bilinear sampling handles without aliasing


class MissingExtraError(ImportError, InputError):
    """An optional dependency is not installed."""


try:
    import cv2 as _cv2
except ImportError as error:
    raise MissingExtraError("photos and face tracking need OpenCV: install lipgate with its `photo` extra") from error

cv2: Any = _cv2  # its type stubs differ between releases


def crop_image(image: RgbImage, crop_to_image: FloatArray, size: tuple[int, int]) -> RgbImage:
    """Return an anti-aliased crop of `size` (width, height) whose pixel (x, y) shows `crop_to_image @ (x, y, 1)`."""
    factor = int(np.hypot(*crop_to_image[:, 0]) / _MAX_LINEAR_REDUCTION)
    if factor > 1:
        image_size = np.array(image.shape[1::-1])
        corners = np.array([[0, 0, 1], [size[0], 0, 1], [0, size[1], 1], [*size, 1]]) @ crop_to_image.T
        start = np.clip(corners.min(0) - factor, 0, image_size - factor).clip(0).astype(int)
        reduced_size = ((np.minimum(corners.max(0) + factor, image_size) - start) // factor).clip(1).astype(int)
        end = start + reduced_size * factor
        region = image[start[1] : end[1], start[0] : end[0]]
        image = cv2.resize(region, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
        crop_to_image = np.c_[crop_to_image[:, :2], crop_to_image[:, 2] - start - (factor - 1) / 2] / factor
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    crop: RgbImage = cv2.warpAffine(image, crop_to_image, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return crop


def make_crop_matrix(centre: FloatArray, width_vector: FloatArray, size: tuple[int, int]) -> FloatArray:
    """Return the matrix for `crop_image` of a crop that is centred on `centre` and whose top edge is `width_vector`."""
    x, y = width_vector[:2] / size[0]
    linear = np.array([[x, -y], [y, x]])
    return np.asarray(np.c_[linear, centre[:2] - linear @ ((np.array(size) - 1) / 2)], np.float32)
