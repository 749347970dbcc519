"""A generator for one person's whole face, and the avatar file that stores it with their photo.

From the warped photo and a drawing of the landmarks, it adds what a warp cannot: that person's teeth, skin folds and
shadows. Its output is a residual, so the photo's fine detail is preserved.
"""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.io.atomic import open_atomic
from lipgate_models.io.inference import InferenceModel
from lipgate_models.portrait.geometry import (
    PointArray,
    compute_bounding_region,
    get_image_region,
    make_pixel_grid,
    make_similarity_matrix,
    to_complex,
    to_coordinates,
)
from lipgate_models.tracker import TrackedFace
from lipgate_models.tracker.face import MESH_POINT_COUNT
from lipgate_models.tracker.opencv import crop_image, cv2

FORMAT_VERSION = 1
METADATA_MEMBER = "avatar.json"
_PHOTO_MEMBER = "photo.png"
_GENERATOR_MEMBER = "generator.tflite"
_MAX_UNCOMPRESSED_BYTES = 64_000_000

CROP_WIDTH_PX = 128
CROP_HEIGHT_PX = 144
CROP_SIZE = (CROP_WIDTH_PX, CROP_HEIGHT_PX)
INPUT_CHANNEL_COUNT = 7
_CROP_EYE_DISTANCE_PX = 64
_CROP_EYE_MIDPOINT = 63.5 + 44j
_CROP_CORNERS = np.array([0, CROP_WIDTH_PX, CROP_HEIGHT_PX * 1j, complex(*CROP_SIZE)])
_MIN_CHIN_Y = 0.9  # eye distances below the eyes
_SUBPIXEL_BITS = 4
_CONTOURS = [range(17), range(17, 22), range(22, 27), range(27, 31), range(31, 36), [*range(48, 60), 48]]
_OPENINGS = [range(36, 42), range(42, 48), range(60, 68)]  # both eyes, and the mouth
_PIXEL_COORDINATES = (
    make_pixel_grid((slice(0, CROP_HEIGHT_PX), slice(0, CROP_WIDTH_PX)))
    - np.complex64(_CROP_EYE_MIDPOINT + 0.7j * _CROP_EYE_DISTANCE_PX)
) / _CROP_EYE_DISTANCE_PX


class FaceAlignment:
    """The similarity between a photo and the generator's upright crop. `face` and `mask` are in the crop."""

    def __init__(self, photo_face: TrackedFace) -> None:
        left_eye, right_eye = to_complex(photo_face.points[[36, 45]])
        self._factor = complex((right_eye - left_eye) / _CROP_EYE_DISTANCE_PX)
        self._offset = complex((left_eye + right_eye) / 2 - _CROP_EYE_MIDPOINT * self._factor)
        self.crop_to_photo = make_similarity_matrix(self._factor, self._offset)
        self.photo_corners = _CROP_CORNERS * self._factor + self._offset

        coordinates = to_coordinates(self.to_crop(to_complex(photo_face.mesh)))
        self.face = TrackedFace(np.column_stack([coordinates, photo_face.mesh[:, 2] / np.float32(abs(self._factor))]))
        lowered_chin = coordinates[self.face.frontal_mesh[:, 1] > _MIN_CHIN_Y] + (0, 8)
        hull = cv2.convexHull(np.concatenate([coordinates, lowered_chin]).astype(np.int32))
        mask = cv2.fillConvexPoly(np.zeros((CROP_HEIGHT_PX, CROP_WIDTH_PX), np.float32), hull, 1)
        self.mask: FloatArray = cv2.GaussianBlur(np.pad(mask[4:-4, 4:-4], 4), (7, 7), 2)

    def to_crop(self, points: PointArray) -> PointArray:
        return np.asarray((points - self._offset) / self._factor, np.complex64)


def build_generator_input(warped_crop: RgbImage, crop_points: PointArray) -> FloatArray:
    """Return (channels, height, width): the crop's RGB, the landmark contours and openings, and pixel coordinates."""
    fixed_points = np.rint(to_coordinates(crop_points) * 2**_SUBPIXEL_BITS).astype(np.int32)
    contours, openings = np.zeros((2, CROP_HEIGHT_PX, CROP_WIDTH_PX), np.uint8)
    cv2.polylines(contours, [fixed_points[line] for line in _CONTOURS], False, 255, 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    cv2.fillPoly(openings, [fixed_points[outline] for outline in _OPENINGS], 255, cv2.LINE_AA, _SUBPIXEL_BITS)
    channels = np.array([*warped_crop.transpose(2, 0, 1), contours, openings]) * np.float32(2 / 255) - np.float32(1)
    return np.concatenate([channels, [_PIXEL_COORDINATES.real, _PIXEL_COORDINATES.imag]])


class FaceRetoucher:
    """Applies a personal generator to the frames that are rendered from one photo."""

    def __init__(self, generator_weights: bytes, face: TrackedFace) -> None:
        self._generator = InferenceModel(Path(_GENERATOR_MEMBER), content=generator_weights)
        self._alignment = FaceAlignment(face)

    def retouch_frame(self, image: RgbImage, points: PointArray) -> None:
        """Add the generator's residual to `image`, which was rendered at the 68 `points`, in place."""
        alignment = self._alignment
        crop = crop_image(image, alignment.crop_to_photo, CROP_SIZE)
        (output,) = self._generator(build_generator_input(crop, alignment.to_crop(points))[None])
        residual = cv2.merge(list(output[0] * (alignment.mask * np.float32(127.5))))
        region = compute_bounding_region(alignment.photo_corners, 0, get_image_region(image))
        rows, columns = region
        crop_to_region = alignment.crop_to_photo - [[0, 0, columns.start], [0, 0, rows.start]]
        residual = cv2.warpAffine(residual, crop_to_region, image[region].shape[1::-1])
        image[region] = cv2.add(image[region], residual, dtype=cv2.CV_8U)


@dataclass(frozen=True, eq=False)
class PersonalAvatar:
    """The output of `lipgate train avatar`: a zip file of a photo, its mesh and the generator."""

    rgb: RgbImage
    face: TrackedFace
    generator_weights: bytes

    def save(self, path: Path) -> None:
        png_buffer = io.BytesIO()
        Image.fromarray(self.rgb).save(png_buffer, "PNG")
        with open_atomic(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(METADATA_MEMBER, json.dumps({"format": FORMAT_VERSION, "mesh": self.face.mesh.tolist()}))
            archive.writestr(_PHOTO_MEMBER, png_buffer.getvalue())
            archive.writestr(_GENERATOR_MEMBER, self.generator_weights)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Raises `InputError` if the file is corrupt, too large or of a later format."""
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                    raise ValueError(f"its content exceeds {_MAX_UNCOMPRESSED_BYTES // 10**6} MB")
                metadata = json.loads(archive.read(METADATA_MEMBER))
                if metadata["format"] > FORMAT_VERSION:
                    raise ValueError(f"format {metadata['format']} is from a later release of lipgate")
                rgb = np.asarray(Image.open(archive.open(_PHOTO_MEMBER), formats=["PNG"]).convert("RGB"))
                mesh = np.asarray_chkfinite(metadata["mesh"], np.float32).reshape(MESH_POINT_COUNT, 3)
                if not (generator_weights := archive.read(_GENERATOR_MEMBER)):
                    raise ValueError(f"{_GENERATOR_MEMBER} is empty")
                return cls(rgb, TrackedFace(mesh), generator_weights)
        except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot use {path} ({error}): create it with `lipgate train avatar`") from None
