"""The face rig. A frame of motion is a float32 vector of these channels, and all zeros is the rest pose."""

from enum import IntEnum

import numpy as np

from lipgate_models.array_types import FloatArray


class Channel(IntEnum):
    """Each channel ranges from 0 to 1 unless stated otherwise. Left and right are the viewer's."""

    JAW = 0  # the chin and lower teeth drop
    GAP = 1  # the lips part; at 0 they meet, whatever the other channels say
    WIDTH = 2  # -1 puckered to 1 spread
    ROUND = 3  # the lips funnel forward: oo, oh, w
    PRESS = 4  # the lips press together: p, b, m
    BITE = 5  # the lower lip meets the upper teeth: f, v
    TEETH = 6  # the lips bare nearly closed teeth: s, sh, ee
    TONGUE_UP = 7  # its tip rises behind the upper teeth: l, n, t, d
    TONGUE_OUT = 8  # its tip shows between the teeth: th
    TONGUE_BACK = 9  # its back rises: k, g
    BROW = 10  # -1 lowered to 1 raised
    BLINK = 11  # -1 wide open to 1 shut
    SMILE = 12  # -1 corners down to 1 corners up
    WORRY = 13  # the inner brows: -1 knitted to 1 lifted
    GAZE_X = 14  # -1 left to 1 right
    GAZE_Y = 15  # -1 up to 1 down
    YAW = 16  # -1 left to 1 right
    PITCH = 17  # -1 up to 1 down
    ROLL = 18  # -1 anticlockwise to 1 clockwise


SPEECH_CHANNEL_COUNT = Channel.BROW + 1  # speech drives the channels from JAW to BROW
HEAD_RANGE_RAD = 0.25  # yaw, pitch or roll at a channel value of 1
GAZE_RANGE_RAD = 0.45  # gaze angle at a channel value of 1


def make_pose(**channels: float) -> FloatArray:
    """Return a frame of motion from channel names and values, as in `make_pose(jaw=0.5, gap=0.6)`."""
    motion = np.zeros(len(Channel), np.float32)
    for name, value in channels.items():
        motion[Channel[name.upper()]] = value
    return motion


MIN_MOTION = make_pose(width=-1, brow=-1, blink=-1, smile=-1, worry=-1, gaze_x=-1, gaze_y=-1, yaw=-1, pitch=-1, roll=-1)


def clip_motion(motion: FloatArray) -> FloatArray:
    """Return `motion` with each channel limited to its range."""
    return np.clip(motion, MIN_MOTION, 1)
