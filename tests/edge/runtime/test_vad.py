import numpy as np

from lipgate_edge.runtime.vad import VoiceActivityDetector
from tests.support.speech import load_speech

SAMPLE_RATE_HZ = 16000


def test_clicks_and_steady_noise_start_no_utterance():
    noise = np.random.default_rng(0).normal(0, 0.05, 10 * SAMPLE_RATE_HZ).astype(np.float32)
    noise[::SAMPLE_RATE_HZ] = 1
    assert VoiceActivityDetector(SAMPLE_RATE_HZ).push_samples(noise) == []


def test_utterance_ends_within_15_seconds():
    chunks = VoiceActivityDetector(SAMPLE_RATE_HZ).push_samples(load_speech("notice"))
    last_index = next(index for index, chunk in enumerate(chunks) if chunk.is_last)
    assert sum(len(chunk.samples) for chunk in chunks[: last_index + 1]) <= 15 * SAMPLE_RATE_HZ
