"""The forward algorithm over left-to-right word HMMs that are joined by a grammar. All values are log probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray

_MIN_LOG_PROBABILITY = -1e9


class GrammarSlot(NamedTuple):
    """The HMMs of the words that are allowed at one position of a sentence."""

    emissions: FloatArray  # (frames, words, states)
    transitions: FloatArray  # (words, from state, to state)
    initial: FloatArray  # (states,); reversed, these are also the final probabilities

    def reverse_time(self) -> GrammarSlot:
        return GrammarSlot(self.emissions[::-1, :, ::-1], self.transitions[:, ::-1, ::-1].swapaxes(1, 2), self.initial)


class Hypothesis(NamedTuple):
    word_scores: list[FloatArray]  # for each slot, the log posterior of each of its words
    log_odds: float  # that the clip contains a sentence of the grammar, against only filler


def decode_sentence(slots: Sequence[GrammarSlot], filler: FloatArray) -> Hypothesis:
    """`filler` is each frame's log likelihood under the model of what precedes, separates and follows the words."""
    word_ends, prefixes = _run_forward(slots, filler)
    _, suffixes = _run_forward([slot.reverse_time() for slot in slots[:0:-1]], filler[::-1])
    word_scores = [
        log_softmax(np.asarray(np.logaddexp.reduce(ends + suffix[-2::-1, None])))
        for ends, suffix in zip(word_ends, suffixes[::-1], strict=True)
    ]
    return Hypothesis(word_scores, float(prefixes[-1][-1] - filler.sum()))


def log_softmax(scores: FloatArray) -> FloatArray:
    result: FloatArray = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return result


def _run_forward(slots: Sequence[GrammarSlot], filler: FloatArray) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return `word_ends` and `prefixes`.

    `word_ends[n][t, word]` scores that word ending slot n at frame t. `prefixes[n][t]` scores the first t frames
    containing the first n slots.
    """
    filler_totals = np.concatenate([[0.0], np.cumsum(filler, dtype=float)])
    word_ends = []
    prefixes = [filler_totals]
    for emissions, transitions, initial in slots:
        forward = np.full((len(emissions) + 1, *emissions.shape[1:]), -np.inf)
        for frame, frame_emissions in enumerate(emissions):
            continued = np.logaddexp.reduce(forward[frame, :, :, None] + transitions, axis=1)
            forward[frame + 1] = np.logaddexp(continued, prefixes[-1][frame] + initial) + frame_emissions
        ends = np.maximum(np.logaddexp.reduce(forward + initial[::-1], axis=2), _MIN_LOG_PROBABILITY)
        word_ends.append(ends[1:])
        prefixes.append(filler_totals + np.logaddexp.accumulate(np.logaddexp.reduce(ends, axis=1) - filler_totals))
    return word_ends, prefixes
