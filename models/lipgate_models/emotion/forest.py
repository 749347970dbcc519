"""A calibrated random forest, stored as arrays. Only fitting requires scikit-learn."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lipgate_errors import ResourceError
from lipgate_models.array_types import BoolArray, FloatArray, IndexArray
from lipgate_models.io.archive import NamedArrays

_MAX_VOTE = 255
_VOTE_SMOOTHING = 0.01  # added to each class's fraction of the votes
_IN_BAG_PROBABILITY = 0.7
_STORED_KEYS = {  # field: its key in model archives, which must not change
    "root_indices": "roots",
    "feature_indices": "features",
    "thresholds": "thresholds",
    "right_offsets": "skips",
    "leaf_votes": "votes",
    "calibration_exponent": "sharpness",
}


@dataclass(frozen=True)
class RandomForest:
    """The nodes of all the trees. Each tree is in depth-first order, so a node's left child directly follows it."""

    root_indices: NDArray[np.int32]
    feature_indices: NDArray[np.int16]
    thresholds: NDArray[np.float16]
    right_offsets: NDArray[np.int32]  # from a node to its right child; 0 at a leaf
    leaf_votes: NDArray[np.uint8]  # (nodes, classes); 0 at inner nodes
    calibration_exponent: FloatArray  # a scalar; converts vote fractions to probabilities

    def compute_vote_fractions(self, features: FloatArray) -> FloatArray:
        """(examples, features) -> (examples, classes)."""
        nodes = np.tile(self.root_indices, (len(features), 1))
        rows = np.arange(len(features))[:, None]
        while (right_offsets := self.right_offsets[nodes]).any():
            goes_left = features[rows, self.feature_indices[nodes]] <= self.thresholds[nodes]
            nodes += np.where(goes_left, right_offsets > 0, right_offsets)
        return np.asarray(self.leaf_votes[nodes].mean(1) / _MAX_VOTE, np.float32)

    def predict_probabilities(self, features: FloatArray) -> FloatArray:
        """Return (examples, classes), under a uniform prior. A class with no training example has probability 0."""
        probabilities = calibrate_votes(self.compute_vote_fractions(features), float(self.calibration_exponent))
        probabilities = probabilities * self._is_trained_class
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True), np.float32)

    @cached_property
    def _is_trained_class(self) -> BoolArray:
        return np.asarray(self.leaf_votes.any(0))

    def to_arrays(self, prefix: str) -> NamedArrays:
        return {f"{prefix}.{key}": getattr(self, field) for field, key in _STORED_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, prefix: str) -> Self | None:
        """Return None if `arrays` has no forest under `prefix`. Raises `KeyError` or `ValueError` for a corrupt one."""
        if f"{prefix}.{_STORED_KEYS['root_indices']}" not in arrays:
            return None
        forest = cls(**{field: arrays[f"{prefix}.{key}"] for field, key in _STORED_KEYS.items()})
        if forest.right_offsets.min() < 0:
            raise ValueError(f"forest {prefix!r} has a negative child offset, so traversal might not terminate")
        return forest


def calibrate_votes(vote_fractions: FloatArray, exponent: float | np.float32) -> FloatArray:
    powers = (vote_fractions + _VOTE_SMOOTHING) ** exponent
    return np.asarray(powers / powers.sum(-1, keepdims=True), np.float32)


def compute_balancing_weights(labels: IndexArray) -> FloatArray:
    """Return example weights, of mean 1, that give each class the same total weight."""
    weights = 1 / np.bincount(labels)[labels]
    return np.asarray(weights / weights.mean(), np.float32)


def fit_calibration_exponent(vote_fractions: FloatArray, labels: IndexArray) -> FloatArray:
    """Return the exponent that maximises the class-balanced likelihood of these held-out examples."""
    exponents = np.geomspace(0.25, 4, 41, dtype=np.float32)
    weights = compute_balancing_weights(labels)
    log_likelihoods = [
        np.log(calibrate_votes(vote_fractions, exponent)[np.arange(len(labels)), labels]) @ weights
        for exponent in exponents
    ]
    return np.asarray(exponents[np.argmax(log_likelihoods)])


def fit_forest(
    features: FloatArray,
    labels: IndexArray,
    class_count: int,
    *,
    tree_count: int = 100,
    min_leaf_size: int = 1,
    group_indices: IndexArray | None = None,
) -> RandomForest:
    """Fit extremely randomised trees, and calibrate them on their out-of-bag votes.

    Examples with the same group index, such as the frames of one clip, are in or out of bag together.
    """
    try:
        from sklearn.tree import ExtraTreeClassifier
    except ImportError:
        raise ResourceError("training needs scikit-learn: install lipgate with its `senses` extra") from None
    rng = np.random.default_rng(0)
    weights = compute_balancing_weights(labels)
    groups = np.arange(len(features)) if group_indices is None else group_indices
    out_of_bag_votes = np.zeros((len(features), class_count), np.float32)
    tree_arrays = []
    node_counts = []
    for seed in range(tree_count):
        # One group is always included, so that the bag is never empty.
        in_bag = (rng.random(groups.max() + 1) < _IN_BAG_PROBABILITY)[groups] | (groups == rng.choice(groups))
        classifier = ExtraTreeClassifier(min_samples_leaf=min_leaf_size, random_state=seed)
        tree = classifier.fit(features[in_bag], labels[in_bag], weights[in_bag]).tree_
        is_leaf = tree.children_left < 0
        votes = np.zeros((tree.node_count, class_count))
        votes[:, classifier.classes_] = tree.value[:, 0] / tree.value[:, 0].sum(1, keepdims=True)
        right_offsets = np.where(is_leaf, 0, tree.children_right - np.arange(tree.node_count))
        leaf_votes = (_MAX_VOTE * votes * is_leaf[:, None]).round()
        tree_arrays.append((tree.feature.clip(0), tree.threshold, right_offsets, leaf_votes))
        node_counts.append(tree.node_count)
        out_of_bag_votes += votes[tree.apply(features.astype(np.float32))] * ~in_bag[:, None]
    feature_indices, thresholds, right_offsets, leaf_votes = map(np.concatenate, zip(*tree_arrays, strict=True))
    return RandomForest(
        np.cumsum([0, *node_counts[:-1]], dtype=np.int32),
        feature_indices.astype(np.int16),
        thresholds.astype(np.float16),
        right_offsets.astype(np.int32),
        leaf_votes.astype(np.uint8),
        fit_calibration_exponent(out_of_bag_votes / (out_of_bag_votes.sum(1, keepdims=True) + 1e-9), labels),
    )
