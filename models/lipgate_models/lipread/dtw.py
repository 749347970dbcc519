"""Recognition of enrolled words, by dynamic time warping (DTW) of an encoder's output against each template."""

from collections.abc import Sequence
from itertools import chain, permutations

import numpy as np

from lipgate_models.array_types import FloatArray, IndexArray
from lipgate_models.lipread.decoding import Hypothesis, log_softmax
from lipgate_models.lipread.encoders import EncoderOutput, SequenceEncoder

_NEIGHBOUR_COUNT = 2  # a word's distance is the mean over this many of its nearest templates
_WORD_SCORE_SCALE = 35.0  # log odds between words, per unit of distance
_ACCEPTANCE_SCALE = 40.0  # log odds of the best word against none, per unit of distance
_ACCEPTANCE_MARGIN = 0.03  # the distance below the reference at which those odds are even
_MAX_STATISTICS_TEMPLATES = 20  # per word, for estimating the within-word variation
_DEFAULT_WITHIN_WORD_DISTANCE = 0.4


class TemplateMatcher:
    """`templates_by_word` holds, for each word, examples of the encoder's input."""

    def __init__(self, encoder: SequenceEncoder, templates_by_word: Sequence[Sequence[FloatArray]]) -> None:
        templates = list(chain.from_iterable(templates_by_word))
        encoded = [encoder.encode_frames(frames) for frames in templates]
        encoded_reversed = [encoder.encode_frames(frames[::-1]) for frames in templates]
        self._indices_by_word = np.split(np.arange(len(templates)), np.cumsum(list(map(len, templates_by_word)))[:-1])
        self._mean_hidden_state = np.concatenate([output.hidden_states for output in encoded]).mean(0)
        self._mean_static_features = np.hsplit(np.concatenate([output.features for output in encoded]), 2)[0].mean(0)
        self._whitening = _fit_within_word_whitening(
            [
                [self._normalise_output(encoded[index]) for index in indices[:_MAX_STATISTICS_TEMPLATES]]
                for indices in self._indices_by_word
            ]
        )

        embeddings = [self._embed_output(output) for output in encoded + encoded_reversed]
        self._lengths = np.array([len(frames) for frames in embeddings])
        max_length = max(map(len, embeddings))
        self._embeddings = np.array([np.pad(frames, ((0, max_length - len(frames)), (0, 0))) for frames in embeddings])
        within_word_distances = [
            _average_nearest(
                self._compute_distances(embeddings[index], indices[indices != index][:_MAX_STATISTICS_TEMPLATES])
            )
            for indices in self._indices_by_word
            for index in indices[:_MAX_STATISTICS_TEMPLATES]
            if len(indices) > 1
        ]
        self._within_word_distance = float(np.median(within_word_distances or _DEFAULT_WITHIN_WORD_DISTANCE))

    def match_word(self, encoded: EncoderOutput) -> Hypothesis:
        """Score each word by its distance, and the best word against a reference distance.

        A poor image is far from every template, so a fixed threshold would fail. The reference combines the distances
        to the time-reversed best word and to the other words with the typical within-word distance.
        """
        distances = self._compute_distances(self._embed_output(encoded), np.arange(len(self._embeddings)))
        forward_distances, reversed_distances = distances.reshape(2, -1)
        word_distances = np.array(
            [_average_nearest(forward_distances[indices]) for indices in self._indices_by_word], np.float32
        )
        best_word = word_distances.argmin()
        other_words_distance = np.delete(word_distances, best_word).mean() if len(word_distances) > 1 else 1
        reversed_distance = _average_nearest(reversed_distances[self._indices_by_word[best_word]])
        reference = (2 * reversed_distance + other_words_distance + self._within_word_distance) / 4
        log_odds = _ACCEPTANCE_SCALE * float(reference - word_distances[best_word] - _ACCEPTANCE_MARGIN)
        return Hypothesis([log_softmax(-_WORD_SCORE_SCALE * word_distances)], log_odds)

    def _normalise_output(self, encoded: EncoderOutput) -> FloatArray:
        """Return unit rows without the clip's mean and the templates' mean, which encode the speaker's appearance."""
        static_features, deltas = np.hsplit(encoded.features, 2)
        blocks = [
            0.5 * _normalise_rows(static_features - static_features.mean(0)),
            0.7 * _normalise_rows(static_features - self._mean_static_features),
            _normalise_rows(deltas),
            _normalise_rows(encoded.hidden_states - self._mean_hidden_state),
        ]
        return _normalise_rows(np.hstack(blocks))

    def _embed_output(self, encoded: EncoderOutput) -> FloatArray:
        return _normalise_rows(self._normalise_output(encoded) @ self._whitening)

    def _compute_distances(self, query: FloatArray, template_indices: IndexArray) -> FloatArray:
        """Return the mean cosine distance along the best warping path from `query` to each template."""
        costs = (1 - self._embeddings[template_indices] @ query.T).transpose(2, 0, 1)
        totals = np.full((costs.shape[1], costs.shape[2] + 1), np.inf)
        totals[:, 0] = 0
        for frame_costs in costs:
            # A running minimum vectorises the steps that advance only the template.
            cumulative_costs = np.cumsum(frame_costs, 1)
            entry_totals = np.minimum(totals[:, 1:] + frame_costs, totals[:, :-1] + 2 * frame_costs)
            totals[:, 1:] = cumulative_costs + np.minimum.accumulate(entry_totals - cumulative_costs, 1)
            totals[:, 0] = np.inf
        lengths = self._lengths[template_indices]
        return np.asarray(totals[np.arange(len(totals)), lengths] / (lengths + len(query)), np.float32)


def _fit_within_word_whitening(sequences_by_word: Sequence[Sequence[FloatArray]]) -> FloatArray:
    """Return a matrix that attenuates the directions in which examples of one word differ."""
    scatter = 1e-3 * np.eye(sequences_by_word[0][0].shape[1], dtype=np.float32)
    for sequences in sequences_by_word:
        for first, second in permutations(sequences, 2):
            lags = np.abs(np.linspace(0, 1, len(first))[:, None] - np.linspace(0, 1, len(second)))
            differences = first - second[(first @ second.T - 3 * lags).argmax(1)]
            scatter += differences.T @ differences
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    return np.asarray(eigenvectors / np.sqrt(eigenvalues / eigenvalues.mean() + 2), np.float32)


def _normalise_rows(rows: FloatArray) -> FloatArray:
    unit_rows: FloatArray = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)
    return unit_rows


def _average_nearest(distances: FloatArray) -> float:
    return float(np.sort(distances)[:_NEIGHBOUR_COUNT].mean())
