import itertools

import numpy as np
import pytest

from lipgate_models.lipread.decoding import GrammarSlot, decode_sentence, log_softmax

FRAME_COUNT = 5


def score_all_paths(slot, word, start, end):
    """Return the log probability of each state sequence of a two-state word over the frames `start` to `end`."""
    return [
        slot.initial[states[0]]
        + slot.emissions[range(start, end), word, states].sum()
        + sum(slot.transitions[word, source, target] for source, target in itertools.pairwise(states))
        + slot.initial[1 - states[-1]]
        for states in itertools.product(range(2), repeat=end - start)
    ]


def test_forward_algorithm_equals_sum_over_all_paths():
    rng = np.random.default_rng(0)
    filler = rng.normal(size=FRAME_COUNT)
    initial = rng.normal(size=2)
    slots = [GrammarSlot(rng.normal(size=(FRAME_COUNT, 2, 2)), rng.normal(size=(2, 2, 2)), initial) for _ in range(2)]

    probabilities = np.zeros((2, 2))
    for start1, end1, start2, end2 in itertools.product(range(FRAME_COUNT + 1), repeat=4):
        if start1 < end1 <= start2 < end2:
            filler_score = filler[:start1].sum() + filler[end1:start2].sum() + filler[end2:].sum()
            for word1, word2 in itertools.product(range(2), repeat=2):
                path_scores = np.add.outer(
                    score_all_paths(slots[0], word1, start1, end1), score_all_paths(slots[1], word2, start2, end2)
                )
                probabilities[word1, word2] += np.exp(path_scores + filler_score).sum()

    hypothesis = decode_sentence(slots, filler)
    assert np.allclose(hypothesis.word_scores, [log_softmax(np.log(probabilities.sum(axis))) for axis in (1, 0)])
    assert hypothesis.log_odds == pytest.approx(np.log(probabilities.sum()) - filler.sum())
