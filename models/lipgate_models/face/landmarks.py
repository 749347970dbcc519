"""The 68 iBUG landmarks as a linear view of the rig.

The origin lies between the eyes, y points down, and the unit of length is the distance between the outer eye corners.
"""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.rig import HEAD_RANGE_RAD, Channel

LANDMARK_COUNT = 68
GAP_RANGE = 0.2  # between the lips at GAP 1
JAW_RANGE = 0.2  # the chin's drop at JAW 1
WIDTH_RANGE = 0.14  # added to the mouth's width at WIDTH 1

# fmt: off
# The viewer's left half and the midline at rest: x, y and depth towards the viewer.
_LEFT_REST_POSITIONS = {
    0: (-.78, .02, -.55), 1: (-.77, .24, -.55), 2: (-.74, .45, -.52), 3: (-.69, .66, -.45), 4: (-.61, .85, -.35),
    5: (-.49, 1.01, -.22), 6: (-.35, 1.13, -.1), 7: (-.19, 1.22, 0), 8: (0, 1.25, .05),
    17: (-.62, -.16, -.1), 18: (-.53, -.23, 0), 19: (-.4, -.26, .06), 20: (-.26, -.25, .1), 21: (-.12, -.21, .12),
    27: (0, -.02, .12), 28: (0, .12, .19), 29: (0, .26, .27), 30: (0, .4, .34),
    31: (-.17, .5, .14), 32: (-.09, .52, .19), 33: (0, .54, .21),
    36: (-.5, 0, -.06), 37: (-.4, -.055, .01), 38: (-.29, -.055, .01), 39: (-.19, .005, 0),
    40: (-.29, .04, .01), 41: (-.4, .04, .01),
    48: (-.29, .76, .04), 49: (-.19, .71, .14), 50: (-.07, .68, .2), 51: (0, .69, .21),
    57: (0, .87, .19), 58: (-.08, .865, .18), 59: (-.19, .83, .13),
    60: (-.265, .76, .05), 61: (-.09, .76, .16), 62: (0, .765, .17), 66: (0, .765, .17), 67: (-.09, .76, .16),
}
_MIRROR_INDICES = {
    **{left: 16 - left for left in range(8)}, **{left: 43 - left for left in range(17, 22)}, 31: 35, 32: 34,
    36: 45, 37: 44, 38: 43, 39: 42, 40: 47, 41: 46, 48: 54, 49: 53, 50: 52, 58: 56, 59: 55, 60: 64, 61: 63, 67: 65,
}
# For each channel: its range, and the fraction of it by which each landmark moves outwards and downwards.
# Only GAP moves the inner lips apart, so that they meet exactly when it is 0.
_DISPLACEMENTS: dict[Channel, tuple[float, dict[int, tuple[float, float]]]] = {
    Channel.JAW: (JAW_RANGE, {
        2: (0, .1), 3: (-.03, .3), 4: (-.05, .55), 5: (-.05, .8), 6: (-.03, .95), 7: (0, 1), 8: (0, 1),
        **dict.fromkeys((48, 60, 61, 62, 66, 67), (0, .1)), **dict.fromkeys((57, 58, 59), (0, .13)),
        **dict.fromkeys((49, 50, 51), (0, .08)),
    }),
    Channel.GAP: (GAP_RANGE, {
        48: (0, .28), 60: (0, .28), 49: (0, -.08), 50: (0, -.17), 51: (0, -.17), 61: (0, -.18), 62: (0, -.2),
        66: (0, .8), 67: (0, .76), 57: (0, .75), 58: (0, .73), 59: (0, .58),
    }),
    Channel.WIDTH: (WIDTH_RANGE, {
        48: (.5, 0), 60: (.55, 0), 49: (.3, .04), 50: (.1, .07), 51: (0, .07), 57: (0, -.07), 58: (.1, -.07),
        59: (.3, -.04), 61: (.17, 0), 67: (.17, 0), 3: (.05, 0), 4: (.08, 0),
    }),
    Channel.ROUND: (.06, {
        60: (-.9, 0), 61: (-.3, 0), 67: (-.3, 0), 49: (-.2, -.35), 50: (0, -.3), 51: (0, -.3),
        57: (0, .2), 58: (0, .2), 59: (-.2, .3),
    }),
    Channel.PRESS: (.035, {49: (0, .6), 50: (0, .9), 51: (0, .8), 57: (0, -1), 58: (0, -1), 59: (0, -.7)}),
    Channel.BITE: (.04, {49: (0, -.3), 50: (0, -.3), 51: (0, -.3), 57: (0, -1), 58: (0, -1), 59: (0, -.7)}),
    Channel.TEETH: (.015, {49: (0, -1), 50: (0, -.6), 51: (0, -.5), 59: (0, 1), 31: (.2, -.3)}),
    Channel.BROW: (.07, {17: (0, -.6), 18: (0, -.9), 19: (0, -1), 20: (0, -1), 21: (0, -.9)}),
    Channel.BLINK: (.095, {37: (0, .85), 38: (0, .85), 40: (0, -.15), 41: (0, -.15)}),
    Channel.SMILE: (.07, {
        48: (.55, -1), 60: (.55, -.95), 49: (.3, -.35), 59: (.3, -.35), 61: (.1, -.1), 67: (.1, -.1),
        31: (.15, -.1), 40: (0, -.1), 41: (0, -.12), 3: (.2, 0),
    }),
    Channel.WORRY: (.06, {17: (0, .3), 19: (0, -.2), 20: (0, -.65), 21: (0, -1)}),
}
# fmt: on
_NECK_PIVOT = np.array([0, 0.7, -0.6])


def _mirror_landmarks(left_half: dict[int, tuple[float, ...]], axis_count: int) -> FloatArray:
    """Return (68, axis_count) vectors for the whole face, given those of its left half by landmark index."""
    vectors = np.zeros((LANDMARK_COUNT, axis_count), np.float32)
    for index, (x, *other_axes) in left_half.items():
        vectors[_MIRROR_INDICES.get(index, index)] = -x, *other_axes
        vectors[index] = x, *other_axes
    return vectors


def _build_basis(rest_positions: FloatArray) -> FloatArray:
    basis = np.zeros((len(Channel), LANDMARK_COUNT, 2), np.float32)
    for channel, (channel_range, displacements) in _DISPLACEMENTS.items():
        left_half: dict[int, tuple[float, ...]] = {
            index: (-outwards, downwards) for index, (outwards, downwards) in displacements.items()
        }
        basis[channel] = channel_range * _mirror_landmarks(left_half, 2)
    x, y, depth = HEAD_RANGE_RAD * (rest_positions - _NECK_PIVOT).T
    basis[Channel.YAW, :, 0] = depth
    basis[Channel.PITCH, :, 1] = depth
    basis[Channel.ROLL] = np.column_stack([-y, x])
    return basis


_REST_POSITIONS = _mirror_landmarks(dict(_LEFT_REST_POSITIONS), 3)
NEUTRAL_LANDMARKS: FloatArray = _REST_POSITIONS[:, :2].copy()
BASIS = _build_basis(_REST_POSITIONS)  # (channels, 68, 2): each landmark's displacement at a channel value of 1
_FLAT_BASIS = BASIS.reshape(len(Channel), -1)


def compute_landmarks(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 68, 2)."""
    points: FloatArray = motion.dot(_FLAT_BASIS).reshape(*motion.shape[:-1], LANDMARK_COUNT, 2)
    points += NEUTRAL_LANDMARKS
    return points
