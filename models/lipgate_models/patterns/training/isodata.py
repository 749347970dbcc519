"""ISODATA (Ball and Hall 1965): k-means that splits wide clusters, merges near ones and drops small ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import vq
from scipy.spatial.distance import pdist, squareform

from lipgate_models.array_types import FloatArray

_FINAL_KMEANS_ITERATIONS = 3  # with no splitting or merging


@dataclass(frozen=True)
class IsodataSettings:
    target_cluster_count: int = 48
    iteration_count: int = 24
    min_cluster_size: int = 20
    split_above: float = 0.1  # a cluster's deviation along its widest axis
    merge_below: float = 0.15  # the distance between two centres


def assign_clusters(points: FloatArray, centres: FloatArray) -> tuple[NDArray[np.int32], float]:
    """Return each point's cluster index, and the mean squared distance from the points to their centres."""
    clusters, distances = vq(points, centres)
    return clusters, float(np.square(distances).mean())


def find_clusters(points: FloatArray, settings: IsodataSettings) -> FloatArray:
    centres: FloatArray = points.mean(0, keepdims=True)
    for iteration in range(settings.iteration_count):
        assignments, _ = assign_clusters(points, centres)
        groups = sorted((points[assignments == index] for index in range(len(centres))), key=len, reverse=True)
        groups = [group for group in groups if len(group) >= settings.min_cluster_size] or groups[:1]
        centres = np.array([group.mean(0) for group in groups])
        if iteration >= settings.iteration_count - _FINAL_KMEANS_ITERATIONS:
            continue
        if iteration % 2 == 0 or len(centres) <= settings.target_cluster_count // 2:
            centres = _split_clusters(groups, settings)
        else:
            centres = _merge_clusters(centres, [len(group) for group in groups], settings)
    return centres


def _split_clusters(groups: list[FloatArray], settings: IsodataSettings) -> FloatArray:
    centres = []
    remaining_splits = settings.target_cluster_count - len(groups)
    for group in sorted(groups, key=lambda group: -group.var(0).sum() * len(group)):
        deviation = group.std(0)
        if (
            remaining_splits > 0
            and deviation.max() > settings.split_above
            and len(group) > 2 * settings.min_cluster_size
        ):
            offset = deviation * (deviation == deviation.max()) / 2
            centres += [group.mean(0) - offset, group.mean(0) + offset]
            remaining_splits -= 1
        else:
            centres.append(group.mean(0))
    return np.array(centres)


def _merge_clusters(centres: FloatArray, sizes: list[int], settings: IsodataSettings) -> FloatArray:
    distances = squareform(pdist(centres)) + np.diag(np.full(len(centres), np.inf))
    unmerged = set(range(len(centres)))
    merged = []
    for pair in sorted(np.argwhere(distances < settings.merge_below).tolist(), key=lambda pair: distances[tuple(pair)]):
        if unmerged.issuperset(pair):
            unmerged.difference_update(pair)
            merged.append(np.average(centres[pair], 0, [sizes[index] for index in pair]))
    return np.array([*centres[sorted(unmerged)], *merged], np.float32)
