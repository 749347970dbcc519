"""ARKit's 52 blendshapes as a view of the rig. Left and right are the face's own."""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.rig import GAZE_RANGE_RAD, HEAD_RANGE_RAD, Channel

_EYE_STEMS = ("eyeBlink", "eyeLookDown", "eyeLookIn", "eyeLookOut", "eyeLookUp", "eyeSquint", "eyeWide")


def _expand_sides(*stems: str) -> list[str]:
    return [stem + side for stem in stems for side in ("Left", "Right")]


NAMES = (  # in the order of Live Link Face's CSV
    *(stem + side for side in ("Left", "Right") for stem in _EYE_STEMS),
    *("jawForward", "jawRight", "jawLeft", "jawOpen", "mouthClose", "mouthFunnel", "mouthPucker"),
    *("mouthRight", "mouthLeft", *_expand_sides("mouthSmile", "mouthFrown", "mouthDimple", "mouthStretch")),
    *("mouthRollLower", "mouthRollUpper", "mouthShrugLower", "mouthShrugUpper"),
    *_expand_sides("mouthPress", "mouthLowerDown", "mouthUpperUp", "browDown"),
    *(
        "browInnerUp",
        *_expand_sides("browOuterUp"),
        "cheekPuff",
        *_expand_sides("cheekSquint", "noseSneer"),
        "tongueOut",
    ),
)
ROTATION_NAMES = tuple(part + axis for part in ("Head", "LeftEye", "RightEye") for axis in ("Yaw", "Pitch", "Roll"))

_MAX_JAW_OPEN = 0.6  # ARKit's jawOpen of 1 is a yawn
# The weights that each channel adds when positive ("+") and when negative ("-"). A stem stands for both sides.
_CHANNEL_WEIGHTS: dict[str, dict[str, float]] = {
    "+JAW": {"jawOpen": _MAX_JAW_OPEN},
    "+WIDTH": {"mouthStretch": 0.4, "mouthSmile": 0.25, "mouthDimple": 0.2},
    "-WIDTH": {"mouthPucker": 0.9},
    "+ROUND": {"mouthFunnel": 0.7, "jawForward": 0.1},
    "+PRESS": {"mouthPress": 0.6, "mouthRollLower": 0.25, "mouthRollUpper": 0.25, "mouthShrugLower": 0.15},
    "+BITE": {"mouthRollLower": 0.8, "mouthUpperUp": 0.3, "mouthShrugUpper": 0.2},
    "+TEETH": {"mouthUpperUp": 0.2, "mouthLowerDown": 0.15},
    "+TONGUE_OUT": {"tongueOut": 0.3},
    "+BROW": {"browInnerUp": 0.7, "browOuterUp": 0.8},
    "-BROW": {"browDown": 0.8},
    "+BLINK": {"eyeBlink": 1},
    "-BLINK": {"eyeWide": 1},
    "+SMILE": {"mouthSmile": 0.8, "cheekSquint": 0.4, "eyeSquint": 0.25},
    "-SMILE": {"mouthFrown": 0.8},
    "+WORRY": {"browInnerUp": 0.8},
    "-WORRY": {"browDown": 0.7, "noseSneer": 0.2},
    "+GAZE_X": {"eyeLookOutLeft": 0.8, "eyeLookInRight": 0.8},
    "-GAZE_X": {"eyeLookInLeft": 0.8, "eyeLookOutRight": 0.8},
    "+GAZE_Y": {"eyeLookDown": 0.8},
    "-GAZE_Y": {"eyeLookUp": 0.8},
    # GAP is taken relative to JAW: how much wider or narrower the lips are than the jaw alone would leave them.
    "+GAP": {"mouthLowerDown": 0.9, "mouthUpperUp": 0.45},
    "-GAP": {"mouthClose": _MAX_JAW_OPEN},
}
LIP_PARTING_CHANNELS = [Channel.ROUND, Channel.BITE, Channel.TEETH, Channel.TONGUE_OUT]
FULL_EFFECT_GAP = 0.12  # below this GAP, those channels fade out so that the lips can meet

_ROTATION_CHANNELS = [Channel.YAW, Channel.PITCH, Channel.ROLL, *[Channel.GAZE_X, Channel.GAZE_Y, Channel.ROLL] * 2]
_ROTATION_RANGES_RAD = np.array(
    [HEAD_RANGE_RAD, -HEAD_RANGE_RAD, HEAD_RANGE_RAD, *[GAZE_RANGE_RAD, -GAZE_RANGE_RAD, 0] * 2], np.float32
)


def _build_mixing_matrix() -> FloatArray:
    matrix = np.zeros((2 * len(Channel), len(NAMES)), np.float32)
    for signed_channel, weights in _CHANNEL_WEIGHTS.items():
        row_offset = len(Channel) if signed_channel.startswith("-") else 0
        row = row_offset + Channel[signed_channel[1:]]
        for stem, weight in weights.items():
            for name in [stem] if stem in NAMES else _expand_sides(stem):
                matrix[row, NAMES.index(name)] = weight
    return matrix


MIXING_MATRIX = _build_mixing_matrix()  # rows: the channels' positive parts, then their negative parts


def compute_weights(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 52) weights from 0 to 1. At GAP 0, mouthClose equals jawOpen and the lips meet."""
    inputs = motion.copy()
    inputs[..., LIP_PARTING_CHANNELS] *= np.minimum(motion[..., Channel.GAP, None] / FULL_EFFECT_GAP, 1)
    inputs[..., Channel.GAP] -= motion[..., Channel.JAW]
    rectified = np.maximum(np.concatenate([inputs, -inputs], -1), 0)
    weights: FloatArray = np.minimum(rectified @ MIXING_MATRIX, 1)
    return weights


def compute_rotations(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 9) radians. Positive is to the face's left, up, and clockwise for the viewer."""
    return motion[..., _ROTATION_CHANNELS] * _ROTATION_RANGES_RAD
