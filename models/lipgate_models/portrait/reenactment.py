"""Self-reenactment: one frame of a video is driven by the landmarks of other frames, and compared with them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import RgbImage
from lipgate_models.portrait.geometry import (
    PointArray,
    fit_similarity,
    make_similarity_matrix,
    to_complex,
    to_coordinates,
)
from lipgate_models.portrait.renderer import RIGID_LANDMARKS, PortraitRenderer
from lipgate_models.portrait.tracked_video import FaceImage
from lipgate_models.tracker import TrackedFace
from lipgate_models.tracker.opencv import crop_image, cv2

_UPPER_LID_CENTRES = [159, 386]
_LOWER_LID_CENTRES = [145, 374]


class TargetFrame(NamedTuple):
    """A ground-truth frame, transformed so that its head is aligned with the photo's."""

    rgb: RgbImage
    mesh: PointArray
    points: PointArray  # the 68 landmarks that drive the renderer


def select_photo_index(faces: Sequence[TrackedFace]) -> int:
    """Return the index of the frame that is nearest to closed lips, open eyes and the median head pose."""
    poses = np.array([face.pose for face in faces])
    eye_openings = np.array(
        [(face.frontal_mesh[_LOWER_LID_CENTRES, 1] - face.frontal_mesh[_UPPER_LID_CENTRES, 1]).mean() for face in faces]
    )
    pose_costs = np.abs(poses - np.median(poses, axis=0)).sum(1)
    eye_costs = 10 * np.abs(eye_openings - np.percentile(eye_openings, 70))
    lip_costs = 10 * np.array([face.lip_gap for face in faces])
    return int(np.argmin(pose_costs + eye_costs + lip_costs))


def align_frame(frame: FaceImage, photo_face: TrackedFace, renderer: PortraitRenderer) -> TargetFrame:
    photo_points = to_complex(photo_face.points)
    frame_points = to_complex(frame.face.points)
    factor, offset = fit_similarity(photo_points[RIGID_LANDMARKS], frame_points[RIGID_LANDMARKS])
    height, width = renderer.image.shape[:2]
    return TargetFrame(
        crop_image(frame.rgb, make_similarity_matrix(factor, offset), (width, height)),
        (to_complex(frame.face.mesh) - offset) / factor,
        (frame_points - offset) / factor + renderer.rig.photo_points - photo_points,
    )


def compute_errors(rendered: RgbImage, target: TargetFrame) -> tuple[float, float]:
    """Return the mean squared error, on pixels scaled to ±1, inside the target's face and inside its lips."""
    squared_errors = np.square((rendered.astype(np.float32) - target.rgb) / 127.5)

    def average_inside(points: PointArray) -> float:
        hull = cv2.convexHull(np.rint(to_coordinates(points)).astype(np.int32))
        mask = cv2.fillConvexPoly(np.zeros(rendered.shape[:2], np.uint8), hull, 1)
        return float(np.mean(cv2.mean(squared_errors, mask)[:3]))

    return average_inside(target.mesh), average_inside(target.points[48:60])
