"""The audio encoder's input: four mel spectra for each video frame."""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import spectra
from lipgate_models.lipread.mouth_crops import FPS

BAND_COUNT = 32
_SPECTRA_PER_FRAME = spectra.SPECTRA_PER_SECOND // FPS
AUDIO_FEATURE_SIZE = BAND_COUNT * _SPECTRA_PER_FRAME
_WINDOW_SAMPLES = 400
_RELATIVE_POWER_FLOOR = 1e-4


def compute_mel_power(audio: FloatArray, start_time: float, frame_count: int) -> FloatArray:
    """Return (frames, AUDIO_FEATURE_SIZE) for a clip that begins `start_time` seconds into the 16 kHz `audio`."""
    centres = (
        round(start_time * spectra.SAMPLE_RATE) + np.arange(frame_count * _SPECTRA_PER_FRAME) * spectra.HOP_SAMPLES
    )
    padded = np.pad(audio, _WINDOW_SAMPLES)
    starts = np.clip(centres + _WINDOW_SAMPLES // 2, 0, len(padded) - _WINDOW_SAMPLES)
    power = spectra.compute_power_spectra(padded, starts, _WINDOW_SAMPLES)
    mel_power: FloatArray = power @ spectra.build_mel_filterbank(BAND_COUNT, _WINDOW_SAMPLES)
    return mel_power.reshape(frame_count, AUDIO_FEATURE_SIZE)


def normalise_mel_power(mel_power: FloatArray) -> FloatArray:
    """Return the centred logarithm of the power relative to its mean, which is independent of loudness."""
    return np.asarray(np.log10(mel_power / (mel_power.mean() + 1e-20) + _RELATIVE_POWER_FLOOR) + 1.5, np.float32)
