"""Pitch and loudness, from power spectra of 40 ms windows."""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE, get_bin_frequencies

WINDOW_SAMPLES = 640
MIN_VOICED_PERIODICITY = 0.45
_PITCH_BAND_MIN_HZ = 50
_PITCH_BAND_MAX_HZ = 1500
_LOUDNESS_BAND_MIN_HZ = 300
_LOUDNESS_BAND_MAX_HZ = 4000

_FREQUENCIES_HZ = get_bin_frequencies(WINDOW_SAMPLES)
_IN_PITCH_BAND = (_FREQUENCIES_HZ > _PITCH_BAND_MIN_HZ) & (_FREQUENCIES_HZ < _PITCH_BAND_MAX_HZ)
_IN_LOUDNESS_BAND = (_FREQUENCIES_HZ >= _LOUDNESS_BAND_MIN_HZ) & (_FREQUENCIES_HZ <= _LOUDNESS_BAND_MAX_HZ)
_LAGS_S = np.arange(32, 230) / SAMPLE_RATE  # the periods of 500 Hz down to 70 Hz
_AUTOCORRELATION_BASIS = np.cos(2 * np.pi * np.outer(_FREQUENCIES_HZ[_IN_PITCH_BAND], _LAGS_S))
# Compensates for most of the window's own autocorrelation. The remainder favours shorter periods.
_WINDOW_DECAY = np.exp(-((_LAGS_S * SAMPLE_RATE / WINDOW_SAMPLES / 0.45) ** 2))


def estimate_pitch(power: FloatArray) -> FloatArray:
    """Return each spectrum's pitch in octaves above 70 Hz, or 0 if it is unvoiced."""
    compressed = np.sqrt(power[:, _IN_PITCH_BAND]) ** 1.5
    periodicity = compressed @ _AUTOCORRELATION_BASIS / _WINDOW_DECAY / (compressed.sum(1, keepdims=True) + 1e-12)
    octaves = np.log2(_LAGS_S[-1] / _LAGS_S[periodicity.argmax(1)])
    return np.asarray(np.where(periodicity.max(1) > MIN_VOICED_PERIODICITY, octaves, 0), np.float32)


def compute_loudness(power: FloatArray) -> FloatArray:
    """Return each spectrum's level in dBFS between 300 and 4,000 Hz, the band that mouth opening affects most."""
    level_db: FloatArray = 10 * np.log10(power[:, _IN_LOUDNESS_BAND].sum(1) + 1e-10)
    return level_db
