"""Short-time power spectra and mel filterbanks for 16 kHz audio."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from lipgate_models.array_types import FloatArray

SAMPLE_RATE = 16000
SPECTRA_PER_SECOND = 100
HOP_SAMPLES = SAMPLE_RATE // SPECTRA_PER_SECOND
_MEL_BREAK_HZ = 700
_MEL_MIN_HZ = 60
_MEL_MAX_HZ = 7400


@cache
def get_hann_window(window_samples: int) -> FloatArray:
    return np.hanning(window_samples + 1)[:-1].astype(np.float32)


def get_bin_frequencies(window_samples: int) -> FloatArray:
    """Return the frequency in Hz of each bin of a real FFT."""
    return np.fft.rfftfreq(window_samples, 1 / SAMPLE_RATE).astype(np.float32)


def compute_power_spectra(audio: FloatArray, start_indices: ArrayLike, window_samples: int) -> FloatArray:
    """Return the (windows, bins) power spectra of the Hann windows that begin at `start_indices`."""
    windows = np.lib.stride_tricks.sliding_window_view(audio, window_samples)[np.asarray(start_indices)]
    spectra = np.fft.rfft(windows * get_hann_window(window_samples), norm="forward")
    return np.asarray(spectra.real**2 + spectra.imag**2, np.float32)


def build_mel_filterbank(band_count: int, window_samples: int, warp_factor: float = 1.0) -> FloatArray:
    """Return (bins, bands) triangular filters, tilted by 3 dB per octave so that rumble does not dominate.

    A `warp_factor` above 1 simulates a shorter vocal tract.
    """
    frequencies = get_bin_frequencies(window_samples) * warp_factor
    edge_ratios = np.geomspace(1 + _MEL_MIN_HZ / _MEL_BREAK_HZ, 1 + _MEL_MAX_HZ / _MEL_BREAK_HZ, band_count + 2)
    edges = _MEL_BREAK_HZ * (edge_ratios - 1)
    filters = np.array([np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(band_count)]).T
    return np.asarray(filters * frequencies[:, None] / 1000, np.float32)
