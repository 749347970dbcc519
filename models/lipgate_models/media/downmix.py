"""A streaming downmix to mono that keeps the voice, whichever channels carry it and in whichever polarity."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from lipgate_models.array_types import FloatArray
from lipgate_models.media.source import AudioBlock

type _Spectra = NDArray[np.complex64]

# By FFmpeg's channel name. Dialogue is mixed to the centre. No weight is 0, because a label may be wrong.
_CHANNEL_WEIGHTS = {"FC": 1.0, "AMBI0": 1.0, "FL": 0.3, "FR": 0.3, "LFE": 0.03, "LFE2": 0.03}
_SURROUND_WEIGHT = 0.15
_UNLABELLED_SURROUND_CHANNEL_COUNTS = (6, 8)  # probably 5.1 and 7.1, whose third channel is the centre
_CENTRE_CHANNEL_INDEX = 2

_MIN_ACTIVE_AMPLITUDE_RATIO = 0.03  # of the largest weighted peak-to-peak amplitude
_CROSSFADE_S = 0.01

_SPEECH_BINS = slice(5, 128)  # about 150 to 4000 Hz
_ANALYSIS_RATE_HZ = 16000  # approximate; aliasing does not change a polarity, so decimation needs no filter
_ANALYSIS_FRAME_SAMPLES = 512
_ANALYSIS_WINDOW = np.hanning(_ANALYSIS_FRAME_SAMPLES).astype(np.float32)
_ANALYSIS_FRAME_STEP = 3  # A long block is analysed in every third frame.
_ENERGY_TIME_CONSTANT_S = 1.0
_MIN_DIFFERENCE_ENERGY_RATIO = 0.003  # of two signals' difference to their sum; below it they count as identical

# A time-frequency bin is cancelled if its power in the difference exceeds that in the sum by a ratio. The lower ratio
# detects an inversion with unequal gains, and the higher one an inversion under a louder common signal.
_CANCELLED_POWER_RATIOS = (6, 40)
# For each ratio, the fraction of the difference's energy in cancelled bins. Independent noise gives 0.27 and 0.05.
_EXCLUSION_CANCELLED_FRACTIONS = np.array([0.5, 0.14])
_INCLUSION_CANCELLED_FRACTIONS = np.array([0.35, 0.08])


def downmix_to_mono(blocks: Iterable[AudioBlock], sample_rate: int) -> Iterator[FloatArray]:
    """Yield one mono chunk for each block at `sample_rate` Hz, without delay."""
    for channel_names, layout_blocks in groupby(blocks, key=lambda block: block.channel_names):
        if len(channel_names) == 1:
            yield from (block.samples[0] for block in layout_blocks)
        else:
            mixer = _Mixer(_get_layout_weights(channel_names), sample_rate)
            yield from (mixer.mix_block(block.samples) for block in layout_blocks)


def _get_layout_weights(channel_names: tuple[str, ...]) -> FloatArray:
    weights = np.array([_CHANNEL_WEIGHTS.get(name, _SURROUND_WEIGHT) for name in channel_names], np.float32)
    if len(channel_names) in _UNLABELLED_SURROUND_CHANNEL_COUNTS and not _CHANNEL_WEIGHTS.keys() & channel_names:
        weights[_CENTRE_CHANNEL_INDEX] *= _CHANNEL_WEIGHTS["FC"] / _CHANNEL_WEIGHTS["FL"]
    return weights


class _Mixer:
    """A weighted mean in which a silent channel does not lower the level, and an inverted channel is left out.

    Subtracting the inverted channel instead would cancel what the channels share, and that may be the voice.
    """

    def __init__(self, layout_weights: FloatArray, sample_rate: int) -> None:
        channel_count = len(layout_weights)
        self._layout_weights = layout_weights
        self._sample_rate = sample_rate
        self._amplitudes = np.zeros(channel_count, np.float32)  # peak to peak, so far
        self._gains: FloatArray | None = None
        # A channel is compared with the mix before it at equal levels, and at the levels at which they are added.
        self._unweighted_detectors = [_CancellationDetector() for _ in range(channel_count)]
        self._weighted_detectors = [_CancellationDetector() for _ in range(channel_count)]
        self._decimation_factor = max(round(sample_rate / _ANALYSIS_RATE_HZ), 1)
        self._partial_frame: FloatArray = np.zeros((channel_count, 0), np.float32)

    def mix_block(self, samples: FloatArray) -> FloatArray:
        """Return the mono mix of `samples`, of shape (channels, samples)."""
        gains = self._compute_gains(samples)
        mono: FloatArray = gains @ samples
        if self._gains is not None and not np.array_equal(gains, self._gains):
            fade_samples = min(len(mono), round(_CROSSFADE_S * self._sample_rate))
            fade_out = np.linspace(1, 0, fade_samples, dtype=np.float32)
            mono[:fade_samples] += fade_out * ((self._gains - gains) @ samples[:, :fade_samples])
        self._gains = gains
        return mono

    def _compute_gains(self, samples: FloatArray) -> FloatArray:
        weights = self._layout_weights.copy()
        decimated_samples = np.ascontiguousarray(samples[:, :: self._decimation_factor])
        self._amplitudes = np.fmax(self._amplitudes, weights * np.ptp(decimated_samples, axis=1))
        is_active = self._amplitudes >= _MIN_ACTIVE_AMPLITUDE_RATIO * self._amplitudes.max()
        active_indices = [index for index in np.argsort(-weights, kind="stable") if is_active[index]]
        frames = self._select_frames(decimated_samples)
        if len(active_indices) > 1:
            decay = np.exp(-samples.shape[1] / self._sample_rate / _ENERGY_TIME_CONSTANT_S)
            first_index, *other_indices = active_indices
            total_weight = weights[first_index]
            mix_spectra = total_weight * _compute_spectra(frames[first_index])
            for index in other_indices:
                spectra = _compute_spectra(frames[index])
                detector = self._unweighted_detectors[index]
                is_cancelling = detector.detect_cancellation(mix_spectra / total_weight, spectra, decay)
                if total_weight != weights[index]:  # otherwise the two comparisons are the same
                    detector = self._weighted_detectors[index]
                    is_cancelling |= detector.detect_cancellation(mix_spectra, weights[index] * spectra, decay)
                if is_cancelling:
                    weights[index] = 0
                mix_spectra += weights[index] * spectra
                total_weight += weights[index]
        gains: FloatArray = weights / weights[active_indices].sum()
        return gains

    def _select_frames(self, samples: FloatArray) -> FloatArray:
        """Return evenly spaced frames that end in `samples`, as (channels, frames, samples)."""
        if samples.shape[1] < _ANALYSIS_FRAME_SAMPLES:
            samples = np.concatenate([self._partial_frame, samples], axis=1)
        frame_count = samples.shape[1] // _ANALYSIS_FRAME_SAMPLES
        framed_samples = frame_count * _ANALYSIS_FRAME_SAMPLES
        self._partial_frame = samples[:, framed_samples:]
        frames = samples[:, :framed_samples].reshape(len(samples), frame_count, _ANALYSIS_FRAME_SAMPLES)
        return frames[:, ::-_ANALYSIS_FRAME_STEP]


def _compute_spectra(frames: FloatArray) -> _Spectra:
    return np.asarray(np.fft.rfft(frames * _ANALYSIS_WINDOW)[:, _SPEECH_BINS], np.complex64)


class _CancellationDetector:
    """Detects a source that has opposite polarities in two signals, also under louder hum or music that they share."""

    def __init__(self) -> None:
        self._energies = np.zeros(2 + len(_CANCELLED_POWER_RATIOS))  # of the sum, the difference and cancelled bins
        self._is_cancelling = False

    def detect_cancellation(self, first: _Spectra, second: _Spectra, decay: float) -> bool:
        """Add the signals' next spectra to the energies, which are first scaled by `decay`, and return the decision."""
        sum_power = np.abs(first + second) ** 2
        difference_power = np.abs(first - second) ** 2
        cancelled_powers = (difference_power[difference_power > ratio * sum_power] for ratio in _CANCELLED_POWER_RATIOS)
        self._energies *= decay
        self._energies += [power.sum() for power in (sum_power, difference_power, *cancelled_powers)]
        sum_energy, difference_energy, *cancelled_energies = self._energies
        if difference_energy > _MIN_DIFFERENCE_ENERGY_RATIO * sum_energy:
            fractions = _INCLUSION_CANCELLED_FRACTIONS if self._is_cancelling else _EXCLUSION_CANCELLED_FRACTIONS
            self._is_cancelling = bool((fractions * difference_energy < cancelled_energies).any())
        return self._is_cancelling
