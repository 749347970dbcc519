"""Selection and validation of the face in a photo, and cropping of the photo to the frame."""

import logging
import math
from pathlib import Path

import numpy as np
from PIL import Image

from lipgate_edge.avatar.base import Pixels
from lipgate_edge.avatar.image_files import convert_to_rgba, read_image
from lipgate_edge.boxes import Size
from lipgate_errors import InputError
from lipgate_models.tracker import FaceTracker, TrackedFace
from lipgate_models.tracker.opencv import cv2

log = logging.getLogger(__name__)

MAX_YAW_DEGREES = 35
MAX_PITCH_DEGREES = 35
MIN_EYE_DISTANCE_PX = 20  # between the outer corners of the eyes

_DETECTION_LONG_SIDE_PX = 1500
_BACKGROUND_COLOUR = (200, 204, 210)  # behind a transparent image
_LIP_LANDMARKS = slice(48, None)
_FACE_POSITION = (0.5, 0.48)  # the centre of the face, as fractions of the frame's width and height
_RESAMPLING_MARGIN_PX = 8

# The eye distance in the frame, as a fraction of the frame's shorter side.
_MIN_EYE_FRACTION = 0.12
_PREFERRED_EYE_FRACTION = 0.21
_MAX_EYE_FRACTION = 0.3
_MAX_OVERSCALE = 1.15  # the factor by which the maximum scale may be exceeded to avoid a thin border


def read_photo(path: Path, size: Size) -> tuple[Pixels, TrackedFace]:
    """Return the photo framed at `size`, and its largest face. Raises InputError if that face cannot be animated."""
    tracker = FaceTracker()
    image = _convert_to_rgb_array(read_image(path, _DETECTION_LONG_SIDE_PX))
    face = select_face(tracker.find(image), path, image)
    preferred_scale = _PREFERRED_EYE_FRACTION * min(size) / face.eye_distance
    may_be_downsampled = max(image.shape) >= _DETECTION_LONG_SIDE_PX
    if preferred_scale > 1 and may_be_downsampled:
        detailed_image = read_image(path, math.ceil(max(image.shape) * preferred_scale))
        face = _scale_face(face, detailed_image.height / len(image))
        # One frame size on each side of the face covers every crop that `frame_face` can choose.
        margin = np.array(size) / _choose_scale(face, size, detailed_image.size)
        left, top = np.clip(face.centre - margin, 0, detailed_image.size).astype(int).tolist()
        right, bottom = np.clip(face.centre + margin, 0, detailed_image.size).astype(int).tolist()
        image = _convert_to_rgb_array(detailed_image.crop((left, top, right, bottom)))
        face = TrackedFace(face.mesh - np.array([left, top, 0], np.float32))
    if face.eye_distance < MIN_EYE_DISTANCE_PX:
        raise InputError(
            f"the face in {path} is too small: its eyes span {face.eye_distance:.1f} pixels, "
            f"and the minimum is {MIN_EYE_DISTANCE_PX}"
        )
    return frame_face(image, tracker.refine_face(image, face), size)


def select_face(faces: list[TrackedFace], path: Path, image: Pixels) -> TrackedFace:
    """Return the first of `faces`, which is the largest. Raises InputError unless it is frontal and has a mouth."""
    if not faces:
        raise InputError(f"found no face in {path}: use a well-lit photo taken from the front, not a profile")
    face = faces[0]
    image_size = image.shape[1::-1]
    if len(faces) > 1:
        x_percent, y_percent = face.centre / image_size * 100
        log.warning(
            "%s shows several faces; using the largest, %.0f%% from the left and %.0f%% from the top",
            path,
            x_percent,
            y_percent,
        )
    yaw, pitch, _ = np.degrees(np.abs(face.pose))
    if yaw > MAX_YAW_DEGREES:
        raise InputError(f"the face in {path} is in profile (yaw {yaw:.0f}°): use a photo taken from the front")
    if pitch > MAX_PITCH_DEGREES:
        raise InputError(
            f"the face in {path} looks too far up or down (pitch {pitch:.0f}°): use a photo taken from the front"
        )
    lip_points = face.points[_LIP_LANDMARKS]
    if (lip_points < 0).any() or (lip_points >= image_size).any():
        raise InputError(f"the mouth in {path} is cut off: use a photo of the whole face")
    return face


def frame_face(image: Pixels, face: TrackedFace, size: Size) -> tuple[Pixels, TrackedFace]:
    """Scale and crop `image` to `size` around `face`. Return the result, and the face in its coordinates."""
    frame_size = np.array(size)
    image_size = np.array(image.shape[1::-1])
    scale = _choose_scale(face, size, (image.shape[1], image.shape[0]))
    uncovered_size = frame_size - image_size * scale  # negative on an axis where the image is cropped
    face_offset = np.clip(frame_size * _FACE_POSITION - face.centre * scale, uncovered_size, 0)
    offset = np.where(uncovered_size > 0, uncovered_size / 2, face_offset)

    border = np.maximum(offset, 0)
    target_start = np.rint(border).astype(int)
    target_end = np.rint(frame_size - border).astype(int)
    source_box = np.clip([(target_start - offset) / scale, (target_end - offset) / scale], 0, image_size)
    crop_start = np.maximum(source_box[0] - _RESAMPLING_MARGIN_PX / scale, 0).astype(int)
    crop_end = np.ceil(source_box[1] + _RESAMPLING_MARGIN_PX / scale).astype(int)
    cropped = Image.fromarray(image[crop_start[1] : crop_end[1], crop_start[0] : crop_end[0]])
    resized = cropped.resize(
        (target_end - target_start).tolist(),
        Image.Resampling.LANCZOS,
        (source_box - crop_start).ravel().tolist(),
        reducing_gap=3,
    )
    framed = _pad_with_blur(np.asarray(resized), *target_start.tolist(), *(frame_size - target_end).tolist())
    return framed, TrackedFace(_scale_face(face, scale).mesh + np.array([*offset, 0], np.float32))


def _choose_scale(face: TrackedFace, frame_size: Size, image_size: Size) -> float:
    """Return the scale that covers the frame, unless that makes the face too large."""
    min_scale, preferred_scale, max_scale = (
        fraction * min(frame_size) / face.eye_distance
        for fraction in (_MIN_EYE_FRACTION, _PREFERRED_EYE_FRACTION, _MAX_EYE_FRACTION)
    )
    fitting_scale, covering_scale = sorted([frame_size[0] / image_size[0], frame_size[1] / image_size[1]])
    max_scale = max(max_scale, fitting_scale)  # a tightly cropped photo still reaches two edges of the frame
    if covering_scale > max_scale * _MAX_OVERSCALE:
        return max_scale
    return max(covering_scale, min_scale, min(preferred_scale, 1))


def _convert_to_rgb_array(image: Image.Image) -> Pixels:
    image = convert_to_rgba(image)
    is_opaque = image.getchannel("A").getextrema() == (255, 255)
    if not is_opaque:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND_COLOUR), image)
    pixels: Pixels = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGBA2RGB)
    return pixels


def _scale_face(face: TrackedFace, scale: float) -> TrackedFace:
    pixel_centre = np.array([0.5, 0.5, 0], np.float32)
    return TrackedFace((face.mesh + pixel_centre) * np.float32(scale) - pixel_centre)


def _pad_with_blur(image: Pixels, left: int, top: int, right: int, bottom: int) -> Pixels:
    """Add borders of the given widths, filled with a blurred extension of the image's edges."""
    if not (left or top or right or bottom):
        return image
    extended = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_REPLICATE)
    blurred = cv2.GaussianBlur(cv2.resize(extended, (32, 32), interpolation=cv2.INTER_AREA), (0, 0), 4)
    padded: Pixels = cv2.resize(blurred, extended.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    padded[top : top + image.shape[0], left : left + image.shape[1]] = image
    return padded
