"""A tracked face, and the measurements that are derived from its mesh."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.tracker.opencv import crop_image, make_crop_matrix

MESH_POINT_COUNT = 468

# All the following are indices into the mesh. Left and right are the viewer's.
_JAW = [127, 234, 93, 132, 58, 172, 150, 176, 152, 400, 379, 397, 288, 361, 323, 454, 356]
_BROWS = [70, 63, 105, 66, 107, 336, 296, 334, 293, 300]
_NOSE = [168, 197, 5, 4, 75, 97, 2, 326, 305]
_EYES = [33, 160, 158, 133, 153, 144, 362, 385, 387, 263, 373, 380]
_LIPS = [61, 39, 37, 0, 267, 269, 291, 405, 314, 17, 84, 181, 78, 82, 13, 312, 308, 317, 14, 87]
IBUG_68 = _JAW + _BROWS + _NOSE + _EYES + _LIPS

# Contours, each from left to right.
UPPER_LIP = [78, 191, 80, 81, 82, 13, 312, 311, 310, 415, 308]
LOWER_LIP = [78, 95, 88, 178, 87, 14, 317, 402, 318, 324, 308]
UPPER_LIP_OUTER = [61, 185, 40, 39, 37, 0, 267, 269, 270, 409, 291]
LOWER_LIP_OUTER = [61, 146, 91, 181, 84, 17, 314, 405, 321, 375, 291]
UPPER_LIDS = [[33, 246, 161, 160, 159, 158, 157, 173, 133], [362, 398, 384, 385, 386, 387, 388, 466, 263]]
LOWER_LIDS = [[33, 7, 163, 144, 145, 153, 154, 155, 133], [362, 382, 381, 380, 374, 373, 390, 249, 263]]

LEFT_EYE_CORNER_INDEX = 33
RIGHT_EYE_CORNER_INDEX = 263
_UPPER_LIP_CENTRE_INDEX = 13
_LOWER_LIP_CENTRE_INDEX = 14
_LEFT_SIDE = [33, 133, 127, 234, 93, 116]
_RIGHT_SIDE = [263, 362, 356, 454, 323, 345]
_FOREHEAD = [10, 109, 338]
_NOSE_BASE = [98, 327]


@dataclass(frozen=True, eq=False)
class TrackedFace:
    mesh: FloatArray  # (468, 3) pixels: x to the right, y down, z away from the camera

    @property
    def points(self) -> FloatArray:
        """(68, 2) pixels, in iBUG order."""
        return self.mesh[IBUG_68, :2]

    @property
    def centre(self) -> FloatArray:
        """The centre of the bounding box, in pixels."""
        centre: FloatArray = (self.mesh[:, :2].min(0) + self.mesh[:, :2].max(0)) / 2
        return centre

    @cached_property
    def eye_distance(self) -> float:
        """The 3D distance between the outer eye corners, in pixels: the unit of all lengths on the face."""
        return float(np.linalg.norm(self.mesh[RIGHT_EYE_CORNER_INDEX] - self.mesh[LEFT_EYE_CORNER_INDEX]))

    @cached_property
    def head_axes(self) -> FloatArray:
        """Rows: the head's right, down and back unit vectors, from mesh points that speech does not move."""
        right = (self.mesh[_RIGHT_SIDE] - self.mesh[_LEFT_SIDE]).sum(0)
        right /= np.linalg.norm(right)
        down = self.mesh[_NOSE_BASE].mean(0) - self.mesh[_FOREHEAD].mean(0)
        down -= right * (down @ right)
        down /= np.linalg.norm(down)
        return np.array([right, down, np.cross(right, down)], np.float32)

    @property
    def pose(self) -> tuple[float, float, float]:
        """Yaw, pitch and roll in radians, signed as on the rig: to the viewer's right, down, clockwise."""
        right, down, back = self.head_axes
        return float(np.arcsin(right[2])), float(np.arctan2(down[2], back[2])), float(np.arctan2(right[1], right[0]))

    @cached_property
    def frontal_mesh(self) -> FloatArray:
        """(468, 3): the mesh in the head's axes, in eye distances from the midpoint of the outer eye corners."""
        origin = self.mesh[[LEFT_EYE_CORNER_INDEX, RIGHT_EYE_CORNER_INDEX]].mean(0)
        frontal_mesh: FloatArray = (self.mesh - origin) @ self.head_axes.T / np.float32(self.eye_distance)
        return frontal_mesh

    @property
    def lip_gap(self) -> float:
        """The distance between the centres of the inner lip edges, in eye distances."""
        gap_vector = self.mesh[_LOWER_LIP_CENTRE_INDEX, :2] - self.mesh[_UPPER_LIP_CENTRE_INDEX, :2]
        return float(np.linalg.norm(gap_vector)) / self.eye_distance

    def mouth(self, rgb: RgbImage, size: tuple[int, int] = (64, 48), width: float = 1.0) -> RgbImage:
        """Return an upright crop of the mouth of `size` (width, height) pixels, covering `width` eye distances."""
        right = self.head_axes[0, :2]
        width_vector = right / np.hypot(*right) * width * self.eye_distance
        return crop_image(rgb, make_crop_matrix(self.points[48:].mean(0), width_vector, size), size)
