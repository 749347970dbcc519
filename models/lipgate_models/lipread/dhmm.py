"""The classical lip reader: PCA, LDA, a k-means codebook, and one discrete left-to-right HMM for each word."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lipgate_models.array_types import FloatArray, IndexArray
from lipgate_models.io.archive import open_archive, save_archive
from lipgate_models.lipread.decoding import GrammarSlot, Hypothesis, decode_sentence
from lipgate_models.lipread.mouth_crops import standardise_images

_PCA_SIZE = 32
_LDA_SIZE = 10
_STATE_COUNT = 4
_INITIAL_PROBABILITIES = np.array([1, 0.1, 0.003, 0.0001], np.float32)
_LIKELIHOOD_SCALE = np.float32(0.5)  # consecutive frames are not independent, as an HMM assumes
_MAX_PCA_FRAMES = 5000
_SUBSPACE_ITERATIONS = 4
_K_MEANS_ITERATIONS = 15
_BAUM_WELCH_ITERATIONS = 5
_ARCHIVE_KIND = "dhmm"
_STORED_KEYS = {  # field: its key in model archives, which must not change
    "mean_image": "usual",
    "pca_basis": "components",
    "lda_basis": "directions",
    "codebook": "codebook",
    "emissions": "emissions",
    "transitions": "moves",
    "filler_emissions": "filler",
}


@dataclass(frozen=True)
class DhmmModel:
    mean_image: FloatArray  # (pixels,)
    pca_basis: FloatArray  # (pixels, _PCA_SIZE)
    lda_basis: FloatArray  # (3 * _PCA_SIZE, _LDA_SIZE), over a frame and its two neighbours
    codebook: FloatArray  # (symbols, _LDA_SIZE)
    emissions: FloatArray  # (words, _STATE_COUNT, symbols)
    transitions: FloatArray  # (words, _STATE_COUNT, _STATE_COUNT)
    filler_emissions: FloatArray  # (symbols,): the distribution outside words

    @classmethod
    def load(cls, path: Path) -> Self:
        with open_archive(_ARCHIVE_KIND, path) as arrays:
            return cls(**{field: arrays[key].astype(np.float32) for field, key in _STORED_KEYS.items()})

    def save(self, path: Path) -> None:
        arrays = {key: getattr(self, field).astype(np.float16) for field, key in _STORED_KEYS.items()}
        save_archive(_ARCHIVE_KIND, arrays, path)

    def compute_reconstruction_error(self, images: FloatArray) -> float:
        """Return the PCA residual's standard deviation: about 0.1 for the training speaker, and 0.4 for another."""
        centred = standardise_images(images).reshape(len(images), -1) - self.mean_image
        return float((centred - centred @ self.pca_basis @ self.pca_basis.T).std())

    def decode_images(self, images: FloatArray, slot_word_indices: Sequence[Sequence[int]]) -> Hypothesis:
        symbols = _quantise_features(_project_images(images, self.pca_basis) @ self.lda_basis, self.codebook)
        emissions = _LIKELIHOOD_SCALE * np.log(self.emissions[:, :, symbols].transpose(2, 0, 1))
        transitions = _LIKELIHOOD_SCALE * np.log(self.transitions + 1e-30)
        initial = np.log(_INITIAL_PROBABILITIES)
        slots = [GrammarSlot(emissions[:, words], transitions[list(words)], initial) for words in slot_word_indices]
        return decode_sentence(slots, _LIKELIHOOD_SCALE * np.log(self.filler_emissions[symbols]))


def fit_dhmm(clips_by_word: Sequence[Sequence[FloatArray]], filler_clips: Sequence[FloatArray] = ()) -> DhmmModel:
    """Each clip is an array of mouth images. `filler_clips` show anything but the words, such as a mouth at rest."""
    clips = [*chain.from_iterable(clips_by_word), *filler_clips]
    mean_image, pca_basis = _fit_pca(np.concatenate(clips))
    pca_features = np.concatenate([_project_images(clip, pca_basis) for clip in clips])
    state_labels = [
        word_index * _STATE_COUNT + _align_uniformly(len(clip))
        for word_index, word_clips in enumerate(clips_by_word)
        for clip in word_clips
    ]
    state_labels += [np.full(len(clip), len(clips_by_word) * _STATE_COUNT) for clip in filler_clips]
    lda_basis = _fit_lda(pca_features, np.concatenate(state_labels))
    features = pca_features @ lda_basis
    codebook = _fit_k_means(features, min(len(features), int(np.clip(len(features) // 12, 32, 256))))

    symbols = _quantise_features(features, codebook)
    sequences = iter(np.split(symbols, np.cumsum([len(clip) for clip in clips])[:-1]))
    smoothing = _make_smoothing_matrix(codebook)
    word_hmms = [_run_baum_welch([next(sequences) for _ in word_clips], smoothing) for word_clips in clips_by_word]
    emissions, transitions = zip(*word_hmms, strict=True)
    filler_emissions = smoothing[np.concatenate(list(sequences)) if filler_clips else symbols].mean(0)
    arrays = (mean_image, pca_basis, lda_basis, codebook, emissions, transitions, filler_emissions)
    return DhmmModel(*(np.asarray(array, np.float32) for array in arrays))


def _align_uniformly(frame_count: int) -> IndexArray:
    """Return each frame's state when the frames are divided equally among the states."""
    return ((np.arange(frame_count) + 0.5) / frame_count * _STATE_COUNT).astype(np.intp)


def _project_images(images: FloatArray, pca_basis: FloatArray) -> FloatArray:
    """Return each frame's PCA coefficients, between those of the previous and the next frame."""
    coefficients = standardise_images(images).reshape(len(images), -1) @ pca_basis
    padded = np.concatenate([coefficients[:1], coefficients, coefficients[-1:]])
    return np.hstack([padded[:-2], coefficients, padded[2:]])


def _fit_pca(images: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the basis. Subspace iteration is much faster than a full decomposition."""
    vectors = standardise_images(images[:: len(images) // _MAX_PCA_FRAMES + 1]).reshape(-1, images[0].size)
    mean = vectors.mean(0)
    vectors -= mean
    subspace = np.random.default_rng(0).normal(size=(vectors.shape[1], 2 * _PCA_SIZE)).astype(np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        subspace = np.linalg.qr(vectors.T @ (vectors @ subspace)).Q
    projected = vectors @ subspace
    rotation = np.linalg.eigh(projected.T @ projected).eigenvectors[:, -_PCA_SIZE:]
    return mean, np.asarray(subspace @ rotation, np.float32)


def _fit_lda(features: FloatArray, labels: IndexArray) -> FloatArray:
    classes, class_indices = np.unique(labels, return_inverse=True)
    class_means = np.array([features[class_indices == index].mean(0) for index in range(len(classes))])
    within_covariance = np.cov((features - class_means[class_indices]).T)
    shrinkage = np.eye(len(within_covariance)) * (np.trace(within_covariance) / len(features) + 1e-6)
    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance + shrinkage)).T
    between_covariance = np.cov((class_means @ whitening).T)
    return np.asarray(whitening @ np.linalg.eigh(between_covariance).eigenvectors[:, -_LDA_SIZE:], np.float32)


def _quantise_features(features: FloatArray, centroids: FloatArray) -> IndexArray:
    """Return the index of the nearest centroid to each row."""
    return np.asarray(((centroids**2).sum(1) - features @ (2 * centroids.T)).argmin(1))


def _fit_k_means(features: FloatArray, cluster_count: int) -> FloatArray:
    centroids = np.random.default_rng(0).permutation(features)[:cluster_count]
    for _ in range(_K_MEANS_ITERATIONS):
        assignments = _quantise_features(features, centroids)
        sizes = np.bincount(assignments, minlength=cluster_count)[:, None]
        sums = np.transpose([np.bincount(assignments, column, cluster_count) for column in features.T])
        centroids = np.where(sizes, sums / sizes.clip(1), centroids).astype(np.float32)
    return centroids


def _make_smoothing_matrix(codebook: FloatArray) -> FloatArray:
    """Return (symbols, symbols): each row spreads an observation to nearby symbols, so that none has probability 0."""
    squared_distances = ((codebook[:, None] - codebook) ** 2).sum(2)
    kernel = np.exp(-squared_distances / (0.6 * np.median(np.sort(squared_distances)[:, 1]) + 1e-6))
    smoothing: FloatArray = 0.998 * kernel / kernel.sum(1, keepdims=True) + 0.002 / len(kernel)
    return smoothing


def _run_baum_welch(sequences: list[IndexArray], smoothing: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return one word's emission and transition probabilities, starting from a uniform alignment."""
    prior_counts = np.eye(_STATE_COUNT) + np.eye(_STATE_COUNT, k=1) + 0.1 * np.eye(_STATE_COUNT, k=2)
    observations = smoothing[np.concatenate(sequences)]
    occupancy = np.concatenate([np.eye(_STATE_COUNT)[_align_uniformly(len(symbols))] for symbols in sequences])
    emissions = _normalise_rows(occupancy.T @ observations + 1e-6)
    transitions = _normalise_rows(prior_counts)
    for _ in range(_BAUM_WELCH_ITERATIONS):
        expectations = [_run_forward_backward(emissions[:, symbols].T, transitions) for symbols in sequences]
        occupancies, transition_counts = zip(*expectations, strict=True)
        emissions = _normalise_rows(np.concatenate(occupancies).T @ observations + 1e-6)
        transitions = _normalise_rows(prior_counts + np.sum(transition_counts, 0))
    return emissions, transitions


def _run_forward_backward(likelihoods: FloatArray, transitions: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the posterior of each state at each frame, and the expected count of each transition."""
    forward = np.empty_like(likelihoods)
    backward = np.empty_like(likelihoods)
    forward[0] = _INITIAL_PROBABILITIES * likelihoods[0]
    backward[-1] = _INITIAL_PROBABILITIES[::-1]
    for frame in range(1, len(likelihoods)):
        forward[frame] = _normalise_rows(forward[frame - 1] @ transitions * likelihoods[frame])
        backward[-1 - frame] = _normalise_rows(transitions @ (backward[-frame] * likelihoods[-frame]))
    joint = forward[:-1, :, None] * transitions * (backward * likelihoods)[1:, None]
    return _normalise_rows(forward * backward), (joint / (joint.sum((1, 2), keepdims=True) + 1e-300)).sum(0)


def _normalise_rows(counts: NDArray[Any]) -> FloatArray:
    probabilities: FloatArray = counts / (counts.sum(-1, keepdims=True) + 1e-300)
    return probabilities
