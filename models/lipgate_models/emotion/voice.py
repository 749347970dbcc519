"""Acoustic features of a voice, independent of its loudness, and speech detection."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lipgate_models.array_types import BoolArray, FloatArray
from lipgate_models.dsp import prosody, spectra

FRAME_RATE = 50  # frames per second
BAND_COUNT = 64
INPUT_SIZE = BAND_COUNT + 4
MEL_FLOOR = 3e-4  # added to mel power that is normalised to a mean of 1
LOG_MEL_OFFSET = 1.5  # then added to its logarithm, to centre it
MIN_SPEECH_FRAMES = 0.25 * FRAME_RATE

_HOP_SAMPLES = spectra.SAMPLE_RATE // FRAME_RATE
_MFCC_COUNT = 14
_WAVELET_LEVEL_COUNT = 5
_BLOCK_FRAMES = 1000  # bounds the memory use for a long recording
_MIN_SPEECH_POWER = 1e-10  # mel power; speech at -70 dBFS exceeds it
_MAX_VOWEL_CROSSING_RATE = 0.35
_MIN_VOWEL_FRAMES = 4  # of five consecutive frames
_MAX_PAUSE_FRAMES = 15  # a shorter pause counts as speech
_MEL_FILTERBANK = spectra.build_mel_filterbank(BAND_COUNT, prosody.WINDOW_SAMPLES)
_DCT_ANGLES = np.outer(np.arange(BAND_COUNT) + 0.5, np.arange(_MFCC_COUNT)) * np.pi / BAND_COUNT
_DCT_MATRIX = np.cos(_DCT_ANGLES).astype(np.float32) / BAND_COUNT
_HIGH_PASS_GAINS = np.minimum(spectra.get_bin_frequencies(prosody.WINDOW_SAMPLES) / 200, 1) ** 4


@dataclass(frozen=True)
class VoiceFrames:
    """Each array has one row for each frame."""

    samples: FloatArray  # (frames, samples per frame)
    mel_power: FloatArray  # (frames, BAND_COUNT)
    pitch: FloatArray  # octaves above 70 Hz; 0 if unvoiced
    zero_crossing_rate: FloatArray  # sign changes per sample

    @classmethod
    def from_audio(cls, audio: FloatArray) -> Self:
        """`audio` is mono, at 16 kHz."""
        frame_count = max(len(audio) // _HOP_SAMPLES, 1)
        padded = np.pad(audio, (_HOP_SAMPLES // 2, prosody.WINDOW_SAMPLES))
        mel_blocks = []
        pitch_blocks = []
        for first_frame in range(0, frame_count, _BLOCK_FRAMES):
            starts = np.arange(first_frame, min(first_frame + _BLOCK_FRAMES, frame_count)) * _HOP_SAMPLES
            power = spectra.compute_power_spectra(padded, starts, prosody.WINDOW_SAMPLES)
            mel_blocks.append(power @ _MEL_FILTERBANK)
            pitch_blocks.append(prosody.estimate_pitch(power * _HIGH_PASS_GAINS / (power.max() + 1e-30)))
        samples = padded[_HOP_SAMPLES // 2 :][: frame_count * _HOP_SAMPLES].reshape(frame_count, _HOP_SAMPLES)
        zero_crossing_rate = np.diff(samples > samples.mean(1, keepdims=True)).mean(1, dtype=np.float32)
        return cls(samples, np.concatenate(mel_blocks), np.concatenate(pitch_blocks), zero_crossing_rate)

    def __len__(self) -> int:
        return len(self.mel_power)

    def __getitem__(self, index: slice | BoolArray) -> VoiceFrames:
        return VoiceFrames(
            self.samples[index], self.mel_power[index], self.pitch[index], self.zero_crossing_rate[index]
        )

    def detect_speech(self) -> BoolArray:
        """Return a mask of the frames that are above the noise floor and near a vowel, with short pauses filled."""
        power = self.mel_power[:, 3:51].sum(1)
        is_loud = power > max(3 * np.quantile(power, 0.05), _MIN_SPEECH_POWER, 1e-4 * power.max())
        is_vowel_like = is_loud & (self.zero_crossing_rate < _MAX_VOWEL_CROSSING_RATE)
        is_vowel = _count_within(is_vowel_like, 2) >= _MIN_VOWEL_FRAMES
        is_speech = is_loud & (_count_within(is_vowel, _MAX_PAUSE_FRAMES) > 0)
        is_long_pause = _count_within(is_speech, _MAX_PAUSE_FRAMES // 2) == 0
        return np.asarray(_count_within(is_long_pause, _MAX_PAUSE_FRAMES // 2) == 0)

    def remove_silence(self) -> VoiceFrames | None:
        """Return the speech frames, or None if there are too few to classify."""
        speech = self[self.detect_speech()]
        return speech if len(speech) >= MIN_SPEECH_FRAMES else None

    def compute_network_inputs(self) -> FloatArray:
        """Return (frames, INPUT_SIZE): log mel power, voicing, absolute and relative pitch, and zero-crossing rate."""
        is_voiced = self.pitch > 0
        median_pitch = np.median(self.pitch[is_voiced]) if is_voiced.any() else 0
        columns = [
            self._compute_log_mel() + LOG_MEL_OFFSET,
            is_voiced,
            self.pitch - 1.2 * is_voiced,
            np.clip(3 * (self.pitch - median_pitch), -2, 2) * is_voiced,
            5 * self.zero_crossing_rate,
        ]
        return np.column_stack(columns).astype(np.float32)

    def compute_statistics(self) -> FloatArray:
        """Return statistics, over all frames, of the MFCCs, zero-crossing rate, wavelet features and pitch."""
        mfcc = self._compute_log_mel() @ _DCT_MATRIX
        blocks = np.array_split(self.samples, len(self) // _BLOCK_FRAMES + 1)
        rms = np.sqrt(np.mean([block.var() for block in blocks])) + 1e-15
        wavelet_features = np.concatenate([_compute_wavelet_features(block / np.float32(rms)) for block in blocks])
        features = np.column_stack([mfcc, self.zero_crossing_rate, wavelet_features])
        mfcc_deltas = np.abs(np.diff(mfcc, axis=0, prepend=mfcc[:1])).mean(0)
        pitch = self.pitch[self.pitch > 0] if self.pitch.any() else self.pitch
        pitch_statistics = np.array([*np.quantile(pitch, [0.1, 0.5, 0.9]), pitch.std(), len(pitch) / len(self)])
        return np.concatenate([features.mean(0), features.std(0), mfcc_deltas, pitch_statistics]).astype(np.float32)

    def _compute_log_mel(self) -> FloatArray:
        return np.asarray(np.log10(self.mel_power / (self.mel_power.mean() + 1e-30) + MEL_FLOOR), np.float32)


def _compute_wavelet_features(samples: FloatArray) -> FloatArray:
    """For each frame and Haar level: energy, variance of magnitude, mean magnitude, waveform length and entropy."""
    columns = []
    approximation = samples
    for _ in range(_WAVELET_LEVEL_COUNT):
        detail = approximation[:, ::2] - approximation[:, 1::2]
        approximation = (approximation[:, ::2] + approximation[:, 1::2]) / 2
        squares = detail**2 + np.float32(1e-10)
        energy = squares.mean(1)
        magnitude = np.abs(detail).mean(1)
        amplitudes = [energy, (energy - magnitude**2).clip(0), magnitude, np.abs(np.diff(detail)).mean(1)]
        entropy = np.log(energy) - (squares * np.log(squares)).mean(1) / energy
        columns += [*np.log10(np.array(amplitudes) + np.float32(1e-5)), entropy]
    return np.column_stack(columns)


def _count_within(mask: BoolArray, radius: int) -> NDArray[np.int64]:
    """Count the true values within `radius` frames of each frame."""
    return np.asarray(np.convolve(mask, np.ones(2 * radius + 1)), np.int64)[radius:-radius]
