"""Eighteen features for each 10 ms: 8 LPC cepstra, 8 RASTA-PLP cepstra, pitch and energy."""

import numpy as np

from lipgate_models.array_types import DoubleArray, FloatArray
from lipgate_models.dsp import prosody
from lipgate_models.dsp.spectra import get_bin_frequencies

LPC_ORDER = 8
FEATURE_COUNT = 2 * LPC_ORDER + 2
_MAX_FORMANT_HZ = 4500  # eight poles fit the four formants below this
_RASTA_NUMERATOR = (-0.2, -0.1, 0, 0.1, 0.2)
_RASTA_POLE = 0.94
_RASTA_HISTORY_FRAMES = len(_RASTA_NUMERATOR) - 1
_PEAK_DECAY_DB_PER_FRAME = 0.12
_MIN_PEAK_DB = -70.0
_MIN_ENERGY_DB = -60  # relative to the peak

_FREQUENCIES_HZ = get_bin_frequencies(prosody.WINDOW_SAMPLES)
_FORMANT_FREQUENCIES_HZ = _FREQUENCIES_HZ[_FREQUENCIES_HZ <= _MAX_FORMANT_HZ]
_PRE_EMPHASIS = 1 + (_FORMANT_FREQUENCIES_HZ / 300) ** 2
_BAND_CENTRES_BARK = np.linspace(1, 19, 19)
_PADDED_BAND_INDICES = np.clip(np.arange(-1, 20), 0, 18)  # repeats the edge bands for 0 Hz and the Nyquist frequency
_ORDERS = np.arange(1, LPC_ORDER + 1)
_LAGS = _ORDERS[:, None] - _ORDERS


def _build_critical_band_filters() -> DoubleArray:
    offsets_bark = 6 * np.arcsinh(_FREQUENCIES_HZ[:, None] / 600) - _BAND_CENTRES_BARK
    filters: DoubleArray = 10 ** np.minimum(0, np.minimum(offsets_bark + 0.5, -2.5 * (offsets_bark - 0.5)))
    return filters


def _build_equal_loudness_curve() -> DoubleArray:
    squared_hz = (600 * np.sinh(_BAND_CENTRES_BARK / 6)) ** 2
    curve: DoubleArray = (squared_hz / (squared_hz + 1.6e5)) ** 2 * (squared_hz + 1.44e6) / (squared_hz + 9.61e6)
    return curve


_CRITICAL_BAND_FILTERS = _build_critical_band_filters()
_EQUAL_LOUDNESS_CURVE = _build_equal_loudness_curve()


def compute_all_pole_cepstra(power: DoubleArray) -> DoubleArray:
    """Return the cepstra of each spectrum's all-pole model, by the Yule-Walker equations and the cepstral recursion."""
    autocorrelation = np.fft.irfft(power)[:, : LPC_ORDER + 1].astype(np.float64)
    autocorrelation[:, 0] *= 1 + 1e-6
    coefficients = np.linalg.solve(autocorrelation[:, np.abs(_LAGS)], autocorrelation[:, 1:, None])
    recursion = np.eye(LPC_ORDER) - coefficients[:, _LAGS - 1, 0] * (_LAGS > 0) * _ORDERS / _ORDERS[:, None]
    return np.asarray(np.linalg.solve(recursion, coefficients)[..., 0], np.float64)


class PatternFeatureExtractor:
    """Keeps the RASTA filter's state and the running peak level between calls."""

    def __init__(self) -> None:
        self._rasta_inputs: DoubleArray | None = None
        self._rasta_output = np.zeros(len(_BAND_CENTRES_BARK))
        self._peak_db = _MIN_PEAK_DB

    def extract_features(self, power: FloatArray) -> FloatArray:
        """Map consecutive (frames, bins) power spectra to (frames, FEATURE_COUNT)."""
        loudness_db = prosody.compute_loudness(power)
        peaks_db = self._track_peak(loudness_db)
        normalised = power * 10 ** (-peaks_db[:, None] / 10)
        lpc = compute_all_pole_cepstra(normalised[:, : len(_PRE_EMPHASIS)] * _PRE_EMPHASIS + 1e-7)
        log_bands = np.log(normalised @ _CRITICAL_BAND_FILTERS + 1e-5) + peaks_db[:, None] * np.log(10) / 10
        auditory_spectra = np.cbrt(np.exp(self._apply_rasta_filter(log_bands)) * _EQUAL_LOUDNESS_CURVE)
        plp = compute_all_pole_cepstra(auditory_spectra[:, _PADDED_BAND_INDICES])
        energy = np.maximum(loudness_db - peaks_db, _MIN_ENERGY_DB) / 20 + 1
        return np.column_stack([lpc, 4 * plp, prosody.estimate_pitch(power), energy]).astype(np.float32)

    def _track_peak(self, loudness_db: FloatArray) -> DoubleArray:
        decay_db = _PEAK_DECAY_DB_PER_FRAME * np.arange(len(loudness_db) + 1)
        running_max = np.maximum.accumulate(np.r_[self._peak_db, loudness_db] + decay_db) - decay_db
        peaks_db: DoubleArray = np.maximum(running_max, _MIN_PEAK_DB)[1:]
        self._peak_db = peaks_db[-1]
        return peaks_db

    def _apply_rasta_filter(self, log_bands: DoubleArray) -> DoubleArray:
        """Band-pass each band at the modulation rates of speech, which removes the microphone's response."""
        if self._rasta_inputs is None:
            self._rasta_inputs = log_bands[[0] * _RASTA_HISTORY_FRAMES]
        inputs = np.concatenate([self._rasta_inputs, log_bands])
        self._rasta_inputs = inputs[-_RASTA_HISTORY_FRAMES:]
        taps = [weight * inputs[offset : offset + len(log_bands)] for offset, weight in enumerate(_RASTA_NUMERATOR)]
        filtered = np.sum(taps, 0)
        for row in filtered:
            row += _RASTA_POLE * self._rasta_output
            self._rasta_output = row
        return np.asarray(filtered)
