"""MPEG-4's low-level facial animation parameters (FAPs 3 to 68) as a linear view of the rig.

Every FAP that the 68 landmarks show is measured from them. Left and right are the face's own.
"""

from functools import cache

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.face import landmarks
from lipgate_models.rig import GAZE_RANGE_RAD, HEAD_RANGE_RAD, Channel, make_pose

FIRST_FAP_NUMBER = 3
# A "?" stands for "l" and then "r".
_NAME_TEMPLATES = """
open_jaw lower_t_midlip raise_b_midlip stretch_?_cornerlip lower_t_lip_?m raise_b_lip_?m raise_?_cornerlip thrust_jaw
shift_jaw push_b_lip push_t_lip depress_chin close_t_?_eyelid close_b_?_eyelid yaw_?_eyeball pitch_?_eyeball
thrust_?_eyeball dilate_?_pupil raise_?_i_eyebrow raise_?_m_eyebrow raise_?_o_eyebrow squeeze_?_eyebrow puff_?_cheek
lift_?_cheek shift_tongue_tip raise_tongue_tip thrust_tongue_tip raise_tongue tongue_roll head_pitch head_yaw head_roll
lower_t_midlip_o raise_b_midlip_o stretch_?_cornerlip_o lower_t_lip_?m_o raise_b_lip_?m_o raise_?_cornerlip_o
stretch_?_nose raise_nose bend_nose raise_?_ear pull_?_ear
"""
NAMES = tuple(
    name for template in _NAME_TEMPLATES.split() for name in dict.fromkeys(template.replace("?", side) for side in "lr")
)

# The units of the standard (FAPUs). Each length unit is a distance on the neutral face, divided by 1024.
_NEUTRAL_X, _NEUTRAL_Y = landmarks.NEUTRAL_LANDMARKS.T
MW = float(_NEUTRAL_X[54] - _NEUTRAL_X[48]) / 1024  # mouth width
MNS = float(_NEUTRAL_Y[62] - _NEUTRAL_Y[33]) / 1024  # mouth to nose
ENS = float(_NEUTRAL_Y[33] - _NEUTRAL_Y[36:48].mean()) / 1024  # eye line to nose
ES = float(_NEUTRAL_X[42:48].mean() - _NEUTRAL_X[36:42].mean()) / 1024  # eye separation
IRISD = float(_NEUTRAL_Y[41] - _NEUTRAL_Y[37]) / 1024  # iris diameter, which the neutral lids just touch
AU = 1e-5  # radians

_DOWN = (0, 1)
_UP = (0, -1)
_OUTWARDS = (1, 0)  # on the left side of the face
_INWARDS = (-1, 0)
_LANDMARK_FAPS = {  # unit, positive direction, and the landmark (on the face's left, then on its right)
    "open_jaw": (MNS, _DOWN, [8]),
    "lower_t_midlip": (MNS, _DOWN, [62]),
    "raise_b_midlip": (MNS, _UP, [66]),
    "stretch_?_cornerlip": (MW, _OUTWARDS, [64, 60]),
    "lower_t_lip_?m": (MNS, _DOWN, [63, 61]),
    "raise_b_lip_?m": (MNS, _UP, [65, 67]),
    "raise_?_cornerlip": (MNS, _UP, [64, 60]),
    "close_t_?_eyelid": (IRISD, _DOWN, [44, 37]),
    "close_b_?_eyelid": (IRISD, _UP, [46, 41]),
    "raise_?_i_eyebrow": (ENS, _UP, [22, 21]),
    "raise_?_m_eyebrow": (ENS, _UP, [24, 19]),
    "raise_?_o_eyebrow": (ENS, _UP, [26, 17]),
    "squeeze_?_eyebrow": (ES, _INWARDS, [22, 21]),
    "lower_t_midlip_o": (MNS, _DOWN, [51]),
    "raise_b_midlip_o": (MNS, _UP, [57]),
    "stretch_?_cornerlip_o": (MW, _OUTWARDS, [54, 48]),
    "lower_t_lip_?m_o": (MNS, _DOWN, [53, 49]),
    "raise_b_lip_?m_o": (MNS, _UP, [55, 59]),
    "raise_?_cornerlip_o": (MNS, _UP, [54, 48]),
    "stretch_?_nose": (ENS, _OUTWARDS, [35, 31]),
}
_CHANNEL_FAPS = {  # depth, the tongue and rotations: the value when a channel is 1
    "push_b_lip": make_pose(round=300, bite=-250, press=-40),
    "push_t_lip": make_pose(round=300, press=-40, teeth=40),
    "lift_?_cheek": make_pose(smile=60),
    "raise_tongue_tip": make_pose(tongue_up=500),
    "thrust_tongue_tip": make_pose(tongue_out=250),
    "raise_tongue": make_pose(tongue_back=400),
    "yaw_?_eyeball": make_pose(gaze_x=GAZE_RANGE_RAD / AU),
    "pitch_?_eyeball": make_pose(gaze_y=GAZE_RANGE_RAD / AU),
    "head_pitch": make_pose(pitch=HEAD_RANGE_RAD / AU),
    "head_yaw": make_pose(yaw=HEAD_RANGE_RAD / AU),
    "head_roll": make_pose(roll=-HEAD_RANGE_RAD / AU),
}


def _build_basis() -> FloatArray:
    basis = np.zeros((len(Channel), len(NAMES)), np.float32)
    for template, (unit, (x, y), landmark_indices) in _LANDMARK_FAPS.items():
        for side, x_sign, index in zip("lr", (1, -1), landmark_indices, strict=False):
            displacements = landmarks.BASIS[: Channel.YAW, index]  # FAPs are independent of head rotation
            basis[: Channel.YAW, NAMES.index(template.replace("?", side))] = displacements @ (x_sign * x, y) / unit
    for template, column in _CHANNEL_FAPS.items():
        for side in "lr":
            basis[:, NAMES.index(template.replace("?", side))] = column
    return basis


BASIS = _build_basis()  # (channels, FAPs)
IS_DRIVEN = np.abs(BASIS).sum(0) > 0  # the other FAPs are always 0
_MIN_VALUES = np.array([0 if name.startswith(("open_jaw", "lift_")) else -np.inf for name in NAMES], np.float32)


def compute_faps(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 66) FAPs, each in its own unit."""
    values: FloatArray = np.maximum(motion @ BASIS, _MIN_VALUES)
    return values


@cache
def _get_inverse_basis() -> FloatArray:
    is_linear = [not name.startswith("lift_") for name in NAMES]  # the cheek FAPs are clamped at 0
    return np.linalg.pinv(BASIS.astype(np.float64) * is_linear).astype(np.float32)


def convert_to_motion(faps: FloatArray) -> FloatArray:
    """Map (..., 66) FAPs to (..., channels): the least-squares inverse of `compute_faps`."""
    motion: FloatArray = faps @ _get_inverse_basis()
    return motion
