"""The 15 visemes of MPEG-4 and OpenXR as a view of the rig."""

from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.rig import Channel, make_pose

POSES = {
    "sil": make_pose(),
    "PP": make_pose(jaw=0.1, press=0.8),
    "FF": make_pose(jaw=0.15, gap=0.15, bite=0.8),
    "TH": make_pose(jaw=0.3, gap=0.4, tongue_out=0.7),
    "DD": make_pose(jaw=0.25, gap=0.35, width=0.1, teeth=0.3, tongue_up=0.5),
    "kk": make_pose(jaw=0.35, gap=0.45, width=0.1, tongue_back=0.7),
    "CH": make_pose(jaw=0.15, gap=0.4, width=-0.3, round=0.5, teeth=0.8),
    "SS": make_pose(jaw=0.1, gap=0.3, width=0.2, teeth=0.8),
    "nn": make_pose(jaw=0.3, gap=0.4, width=0.1, tongue_up=0.8),
    "RR": make_pose(jaw=0.25, gap=0.3, width=-0.3, round=0.4),
    "aa": make_pose(jaw=0.75, gap=0.8, width=0.1),
    "E": make_pose(jaw=0.5, gap=0.6, width=0.35, teeth=0.1),
    "ih": make_pose(jaw=0.3, gap=0.45, width=0.4, teeth=0.3),
    "oh": make_pose(jaw=0.5, gap=0.5, width=-0.4, round=0.7),
    "ou": make_pose(jaw=0.2, gap=0.22, width=-0.7, round=0.9),
}
NAMES = tuple(POSES)
# Continuous speech seldom reaches a held pose, so each viseme has a second prototype: the model's typical output
# for it. `benchmarks/visemes.py --fit` writes that table.
SPOKEN_POSES_PATH = Path(__file__).with_name("spoken_visemes.tsv")
INVERSE_TEMPERATURE = 40  # of the softmax over squared distances

_HELD_POSES = np.array(list(POSES.values()))[:, : Channel.BROW]
_SPOKEN_POSES = np.loadtxt(SPOKEN_POSES_PATH, np.float32, skiprows=1, usecols=range(1, 1 + Channel.BROW))
_PROTOTYPES = np.concatenate([_HELD_POSES, _SPOKEN_POSES])
# |x - p|² = |x|² - 2 x·p + |p|², and |x|² cancels when distances are compared.
DISTANCE_WEIGHTS = -2 * _PROTOTYPES.T
DISTANCE_BIASES = np.square(_PROTOTYPES).sum(1)


def compute_distances(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 15) squared distances from the visemes, minus that from the nearest."""
    to_prototypes = motion[..., : Channel.BROW] @ DISTANCE_WEIGHTS + DISTANCE_BIASES
    distances: FloatArray = np.minimum(to_prototypes[..., : len(NAMES)], to_prototypes[..., len(NAMES) :])
    distances -= distances.min(-1, keepdims=True)
    return distances


def compute_weights(motion: FloatArray) -> FloatArray:
    """Map (..., channels) to (..., 15) viseme weights that sum to 1."""
    weights: FloatArray = np.exp(-INVERSE_TEMPERATURE * compute_distances(motion))
    weights /= weights.sum(-1, keepdims=True)
    return weights
