import numpy as np
import pytest

from lipgate_models.dsp import prosody, spectra
from lipgate_models.dsp.framing import AudioFramer
from lipgate_models.patterns.features import LPC_ORDER, compute_all_pole_cepstra


def resample_tone(frequency_hz, sample_rate):
    return np.concatenate(
        AudioFramer(sample_rate).push_audio(
            np.sin(2 * np.pi * frequency_hz * np.arange(sample_rate) / sample_rate).astype(np.float32)
        )
    )[320:]


@pytest.mark.parametrize("sample_rate", [8000, 11025, 22050, 44100, 96000, 12347])
def test_resampling_preserves_a_tone(sample_rate):
    tone = resample_tone(2950, sample_rate)
    phases = 2 * np.pi * 2950 * np.arange(15680) / 16000
    amplitudes, (residual,), *_ = np.linalg.lstsq(np.column_stack([np.sin(phases), np.cos(phases)]), tone, rcond=None)
    assert np.hypot(*amplitudes) == pytest.approx(1, abs=0.02)
    assert residual / len(tone) < 1e-5


def test_resampling_does_not_alias():
    assert resample_tone(11000, 48000).std() < 0.002


@pytest.mark.parametrize("frequency_hz", [95, 140, 220, 380])
def test_pitch_of_harmonic_signal(frequency_hz):
    voice = sum(
        np.sin(2 * np.pi * frequency_hz * harmonic * np.arange(640) / 16000) / harmonic for harmonic in range(1, 12)
    )
    assert 70 * 2 ** prosody.estimate_pitch(spectra.compute_power_spectra(voice, [0], prosody.WINDOW_SAMPLES))[
        0
    ] == pytest.approx(frequency_hz, rel=0.03)


def test_white_noise_is_unvoiced():
    noise = np.random.default_rng(0).normal(size=64000)
    assert (
        np.mean(
            prosody.estimate_pitch(spectra.compute_power_spectra(noise, np.arange(99) * 640, prosody.WINDOW_SAMPLES))
            > 0
        )
        < 0.05
    )


def test_all_pole_cepstra_match_theory():
    pole = 0.8 * np.exp(1j)
    orders = np.arange(1, LPC_ORDER + 1)
    response = np.fft.rfft(np.poly([pole, pole.conjugate()]).real, 1024)
    np.testing.assert_allclose(
        compute_all_pole_cepstra(np.abs(response[None]) ** -2)[0], 2 * (pole**orders).real / orders, atol=1e-4
    )
