"""The rig fitted to one photo: its rest pose, and how each channel moves its 68 landmarks (in iBUG order)."""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.face import landmarks
from lipgate_models.portrait.geometry import PointArray, to_complex
from lipgate_models.portrait.warp import EDGE_CENTRE_INDEX, EDGE_POSITIONS, Aperture
from lipgate_models.rig import Channel
from lipgate_models.tracker import TrackedFace

_UPPER_LIDS = [37, 38, 43, 44]
_LOWER_LIDS = [41, 40, 47, 46]
_INNER_UPPER_LIP = [61, 62, 63]
_INNER_LOWER_LIP = [67, 66, 65]
_MOUTH = slice(48, 68)
_FULL_LIP_THICKNESS = 0.2  # eye distances
_CHANNEL_GAINS = {
    # Head rotation is reduced, because a photo lacks the sides of the head and its background must not move.
    Channel.YAW: 0.35,
    Channel.PITCH: 0.3,
    Channel.ROLL: 0.25,
    Channel.WIDTH: 0.8,
    Channel.ROUND: 0.55,
    Channel.BROW: 0.8,
    Channel.SMILE: 1.1,
}
# How far each landmark moves down when an open mouth closes, as a fraction of the gap.
_CLOSING_SHIFTS = {
    49: 0.1, 50: 0.14, 51: 0.14, 52: 0.14, 53: 0.1,  # upper lip
    55: -0.45, 56: -0.58, 57: -0.6, 58: -0.58, 59: -0.45,  # lower lip
    48: -0.1, 54: -0.1, 60: -0.1, 64: -0.1,  # corners
    4: -0.1, 5: -0.2, 6: -0.3, 7: -0.35, 8: -0.35, 9: -0.35, 10: -0.3, 11: -0.2, 12: -0.1,  # jaw
}  # fmt: skip


class PhotoRig:
    def __init__(self, face: TrackedFace, lips: Aperture) -> None:
        points = to_complex(face.points)
        positions, _ = lips.to_local(points[_INNER_UPPER_LIP])
        for indices, edge in ((_INNER_UPPER_LIP, lips.upper), (_INNER_LOWER_LIP, lips.lower)):
            points[indices] = lips.to_image(np.interp(positions, EDGE_POSITIONS, edge).astype(np.float32), positions)
        self.photo_points = points
        # Of both lips together, in eye distances.
        self.lip_thickness = float(abs(points[51] - points[62]) + abs(points[57] - points[66])) / face.eye_distance

        right = points[45] - points[36]
        down = 1j * right / abs(right) * face.eye_distance
        basis = (landmarks.BASIS[..., 0] * right + landmarks.BASIS[..., 1] * down).astype(np.complex64)
        for channel, gain in _CHANNEL_GAINS.items():
            basis[channel] *= gain
        basis[[Channel.PRESS, Channel.BITE]] *= min(self.lip_thickness / _FULL_LIP_THICKNESS, 1) ** 2
        eye_openings = points[_LOWER_LIDS] - points[_UPPER_LIDS]
        basis[Channel.BLINK] = 0
        basis[Channel.BLINK, _UPPER_LIDS] = 0.85 * eye_openings
        basis[Channel.BLINK, _LOWER_LIDS] = -0.15 * eye_openings
        self._basis = basis

        # A smile in the photo is partly removed from the rest pose, and reduces the range for smiling further.
        mouth_width = abs(points[54] - points[48]) / abs(right)
        corner_lift = float(lips.midline[EDGE_CENTRE_INDEX]) / face.eye_distance
        smile = float(np.clip((mouth_width - 0.62) / 0.3 + corner_lift / 0.15, 0, 1))
        self.rest_points = _close_mouth(points)
        self.rest_points[_MOUTH] -= smile * (0.45 * basis[Channel.SMILE] + 0.38 * basis[Channel.WIDTH])[_MOUTH]
        self._smile_gain = 1 - 0.55 * smile

    def compute_points(self, motion: FloatArray) -> PointArray:
        """Return the 68 landmarks for one frame of motion, in pixels."""
        motion = motion.astype(np.float32)
        blink = motion[Channel.BLINK] + 0.2 * motion[Channel.GAZE_Y] * (1 - motion[Channel.BLINK])  # lids follow gaze
        motion[Channel.BLINK] = blink if blink > 0 else 0.22 * blink
        for channel in (Channel.SMILE, Channel.WIDTH):
            motion[channel] = min(motion[channel], motion[channel] * self._smile_gain)
        return np.asarray(self.rest_points + motion @ self._basis, np.complex64)


def _close_mouth(points: PointArray) -> PointArray:
    closed = points.copy()
    gaps = points[_INNER_LOWER_LIP] - points[_INNER_UPPER_LIP]
    closed[list(_CLOSING_SHIFTS)] += gaps[1] * np.array(list(_CLOSING_SHIFTS.values()))
    closed[_INNER_UPPER_LIP] = points[_INNER_UPPER_LIP] + 0.28 * gaps
    closed[_INNER_LOWER_LIP] = closed[_INNER_UPPER_LIP]
    return closed
