"""Splits a stream of any sample rate and chunking into 20 ms steps of 16 kHz audio.

General-purpose resamplers buffer tens of milliseconds. This polyphase resampler delays the audio by at most 1.5 ms,
returns each step as soon as its last sample has arrived, and gives the same samples for any chunking.
"""

from functools import lru_cache

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE

FPS = 50
STEP_SAMPLES = SAMPLE_RATE // FPS
_SINC_LOBE_COUNT = 12  # on each side of the centre
_CUTOFF_FRACTION = 0.97  # of the lower Nyquist frequency
_GROUP_SAMPLES = 16  # output samples that are computed from one input segment
_SAMPLE_BYTES = 4


class AudioFramer:
    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._overlap = 0 if sample_rate == SAMPLE_RATE else int(2 * _get_filter_radius(sample_rate)) + 1
        self._pending = np.zeros(self._overlap, np.float32)
        self._phase = 0  # the fractional start of the next step, in 1 / FPS of an input sample
        self.input_sample_count = 0

    def push_audio(self, audio: FloatArray) -> list[FloatArray]:
        """Return the steps that the contiguous array `audio` completes. They may be views of it."""
        self.input_sample_count += len(audio)
        if len(self._pending):
            audio = np.concatenate((self._pending, audio))
        steps: list[FloatArray] = []
        start = 0
        while True:
            step_size = (self._phase + self._sample_rate) // FPS
            end = start + self._overlap + step_size
            if end > len(audio):
                break
            if not self._overlap:
                steps.append(audio[start:end])
                start = end
                continue
            # If a step is a whole number of samples, all available steps use the same filters.
            step_count = 1 if self._sample_rate % FPS else 1 + (len(audio) - end) // step_size
            hop, filters = _design_filters(self._sample_rate, self._phase)
            shape = (step_count, len(filters), 1, filters.shape[1])
            strides = (_SAMPLE_BYTES * step_size, _SAMPLE_BYTES * hop, 0, _SAMPLE_BYTES)
            segments = np.ndarray(shape, np.float32, audio, _SAMPLE_BYTES * start, strides)
            steps.extend((segments @ filters).reshape(step_count, STEP_SAMPLES))
            self._phase = (self._phase + self._sample_rate) % FPS
            start += step_count * step_size
        self._pending = audio[start:].copy()
        return steps


def _get_filter_radius(sample_rate: int) -> float:
    """Return the half-width of the windowed sinc, in input samples."""
    return _SINC_LOBE_COUNT * max(sample_rate / SAMPLE_RATE, 1)


@lru_cache(2 * FPS)
def _design_filters(sample_rate: int, phase: int) -> tuple[int, FloatArray]:
    """Return the hop between a step's input segments, and the (groups, segment samples, group samples) weights."""
    radius = _get_filter_radius(sample_rate)
    stride = sample_rate / SAMPLE_RATE
    group_count = STEP_SAMPLES // _GROUP_SAMPLES
    hop = int(_GROUP_SAMPLES * stride)
    segment_size = int(2 * radius) + 1 + (phase + sample_rate) // FPS - (group_count - 1) * hop
    centres = (radius + phase / FPS + np.arange(STEP_SAMPLES) * stride).reshape(group_count, 1, _GROUP_SAMPLES)
    input_positions = hop * np.arange(group_count)[:, None, None] + np.arange(segment_size)[:, None]
    lobes = (input_positions - centres) * _SINC_LOBE_COUNT / radius
    window = np.cos(np.pi / 2 * lobes / _SINC_LOBE_COUNT) ** 2
    weights = np.sinc(_CUTOFF_FRACTION * lobes) * window * (np.abs(lobes) < _SINC_LOBE_COUNT)
    return hop, (weights / weights.sum(1, keepdims=True)).astype(np.float32)
