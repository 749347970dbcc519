"""Augmented batches: semi-random key frames of whole sentences, and single words that are cut from them."""

from abc import ABC, abstractmethod
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lipgate_models.array_types import DoubleArray, FloatArray, IndexArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipread.audio_features import (
    AUDIO_FEATURE_SIZE,
    BAND_COUNT,
    compute_mel_power,
    normalise_mel_power,
)
from lipgate_models.lipread.mouth_crops import CROP_SIDE_PX, FPS, interpolate_frames, standardise_images
from lipgate_models.lipread.training.corpus import GridSentence
from lipgate_models.lipread.vocabulary import DIGITS, SILENCE_CLASS, STATES_PER_WORD, WORDS

_BATCH_SIZE = 12
_KEY_FRAME_COUNT = 50
_MAX_UNPADDED_WORD_FRAMES = 12  # a longer word clip may repeat its first and last frames
_BABBLE_PROBABILITY = 0.15
_BABBLE_OR_WHITE_NOISE_PROBABILITY = 0.4
_BABBLE_SENTENCE_COUNT = 6
_DIGIT_INDICES = [WORDS.index(digit) for digit in DIGITS]


class SentenceBatch(NamedTuple):
    frames: Tensor  # (sentences, key frames, ...)
    labels: Tensor  # (sentences, key frames)
    word_frame_indices: Tensor  # (words, frames per word): indices into the flattened frames
    snr_bels: Tensor | None  # (sentences, key frames); only for audio


class SentenceSampler(ABC):
    def __init__(self, sentences: list[GridSentence], seed: int = 0) -> None:
        self._sentences = sentences
        self._rng = np.random.default_rng(seed)

    def sample_batch(self) -> SentenceBatch:
        indices = self._rng.integers(len(self._sentences), size=_BATCH_SIZE)
        word_length = int(self._rng.integers(6, 18))
        sentences = [self._sentences[index] for index in indices]
        key_frames = [self._sample_key_frames(sentence) for sentence in sentences]
        labels = np.array(list(map(_label_frames, sentences, key_frames, strict=True)))
        word_frame_indices = [
            row * _KEY_FRAME_COUNT + word_frames
            for row in range(_BATCH_SIZE)
            for word_frames in self._sample_word_clips(labels[row], word_length)
        ]
        frames, snr_bels = self._make_inputs(indices, key_frames)
        return SentenceBatch(
            torch.tensor(frames), torch.tensor(labels), torch.tensor(np.array(word_frame_indices)), snr_bels
        )

    @abstractmethod
    def _make_inputs(self, indices: IndexArray, key_frames: list[DoubleArray]) -> tuple[FloatArray, Tensor | None]:
        """Return the augmented frames of the sentences at `indices`, and their SNR if they are audio."""

    def _sample_key_frames(self, sentence: GridSentence) -> DoubleArray:
        """Return one jittered fractional frame index in each of equal intervals, at a random speed."""
        speed = self._rng.uniform(0.85, 1.15)
        start_aligned = sentence.words[0].start * FPS - 2
        end_aligned = sentence.words[-1].end * FPS + 2 - _KEY_FRAME_COUNT * speed
        start = end_aligned + (start_aligned - end_aligned) * self._rng.random()
        offsets = (np.arange(_KEY_FRAME_COUNT) + self._rng.uniform(-0.3, 0.3, _KEY_FRAME_COUNT)) * speed
        return np.clip(start + offsets, 0, len(sentence.clip) - 1)

    def _sample_word_clips(self, labels: IndexArray, length: int) -> list[IndexArray]:
        """Return `length` key frame indices for the digit and for one random word, with random margins."""
        word_indices = labels // STATES_PER_WORD
        clips = []
        for word_index in (*np.intersect1d(word_indices, _DIGIT_INDICES), self._rng.choice(word_indices)):
            word_frames = np.flatnonzero(word_indices == word_index)
            first, last = word_frames[[0, -1]] + self._rng.choice([-1, 0, 0, 0, 1, 1, 2, 3], 2) * [-1, 1]
            padding = self._rng.integers(4, size=2)
            if length <= _MAX_UNPADDED_WORD_FRAMES:
                padding[:] = 0
            positions = np.linspace(first - padding[0], last + padding[1], length).clip(first, last)
            clips.append(positions.round().astype(int).clip(0, _KEY_FRAME_COUNT - 1))
        return clips


class VideoSampler(SentenceSampler):
    """Augments mouth images with an affine transform, a flip, a gamma, a lighting gradient and noise."""

    @override
    def _make_inputs(self, indices: IndexArray, key_frames: list[DoubleArray]) -> tuple[FloatArray, None]:
        clips = [self._sentences[index].clip.images for index in indices]
        images = torch.tensor(np.array(list(map(interpolate_frames, clips, key_frames, strict=True))))
        scales = self._rng.uniform(0.88, 1.08, (_BATCH_SIZE, 1, 1))
        transforms = np.eye(2, 3) * scales + self._rng.normal(0, 0.035, (_BATCH_SIZE, 2, 3))
        transforms[:, 0] *= self._rng.choice([-1, 1], (_BATCH_SIZE, 1))
        output_shape = [_BATCH_SIZE, 1, CROP_SIDE_PX, CROP_SIDE_PX]
        grid = functional.affine_grid(torch.tensor(transforms).float(), output_shape, align_corners=False)
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        gradients = torch.randn(_BATCH_SIZE, 1, 1, 2) * 0.12
        gammas = torch.randn(_BATCH_SIZE, 1, 1, 1).mul(0.3).exp()
        images = (images / 128 + 0.01) ** gammas * 128 * (1 + (grid * gradients).sum(-1))[:, None]
        noise = torch.randn(1, _KEY_FRAME_COUNT, CROP_SIDE_PX, CROP_SIDE_PX) * torch.rand(_BATCH_SIZE, 1, 1, 1) * 3
        return standardise_images((images + noise).numpy()), None


class AudioSampler(SentenceSampler):
    """Mixes speech with babble, white noise or one of the recordings `noises`, at a random SNR."""

    def __init__(self, sentences: list[GridSentence], noises: list[FloatArray], seed: int = 0) -> None:
        super().__init__(sentences, seed)
        self._speech_spectra = [
            compute_mel_power(sentence.audio, sentence.clip.start_time, len(sentence.clip)) for sentence in sentences
        ]
        white_noise = self._rng.normal(size=10 * SAMPLE_RATE).astype(np.float32)
        self._noise_spectra = [
            compute_mel_power(noise, 0, len(noise) * FPS // SAMPLE_RATE) for noise in [white_noise, *noises]
        ]

    @override
    def _make_inputs(self, indices: IndexArray, key_frames: list[DoubleArray]) -> tuple[FloatArray, Tensor]:
        snr_bels = self._rng.uniform(-1.5, 3.5, _BATCH_SIZE).astype(np.float32)
        frames = [
            self._add_noise(self._speech_spectra[index][positions.round().astype(int)], float(snr))
            for index, positions, snr in zip(indices, key_frames, snr_bels, strict=True)
        ]
        return np.array(frames), torch.tensor(snr_bels)[:, None].expand(-1, _KEY_FRAME_COUNT)

    def _add_noise(self, speech: FloatArray, snr_bels: float) -> FloatArray:
        rng = self._rng
        selector = rng.random()
        babble_indices = rng.integers(len(self._speech_spectra), size=_BABBLE_SENTENCE_COUNT)
        if selector <= _BABBLE_PROBABILITY:
            sources = [self._speech_spectra[index] for index in babble_indices]
        elif selector < _BABBLE_OR_WHITE_NOISE_PROBABILITY:
            sources = [self._noise_spectra[0]]
        else:
            sources = [self._noise_spectra[rng.integers(len(self._noise_spectra))]]
        noise = np.sum(
            [np.resize(np.roll(source, rng.integers(len(source)), 0), speech.shape) for source in sources], 0
        )
        band_positions = np.resize(np.linspace(-1, 1, BAND_COUNT), AUDIO_FEATURE_SIZE)
        speech_tilt, noise_tilt = np.exp(np.outer(rng.normal(0, [0.5, 1.2]), band_positions))
        tilted_speech = speech * speech_tilt
        tilted_noise = noise * noise_tilt
        mixture = tilted_speech + tilted_noise * tilted_speech.mean() / (tilted_noise.mean() + 1e-20) / 10**snr_bels
        return normalise_mel_power(mixture) + np.float32(rng.normal(0, 0.3))


def _label_frames(sentence: GridSentence, fractional_indices: DoubleArray) -> IndexArray:
    times = sentence.clip.start_time + (fractional_indices + 0.5) / FPS
    labels = np.full(len(times), SILENCE_CLASS)
    for start, end, word in sentence.words:
        in_word = (times >= start) & (times < end)
        states = ((times[in_word] - start) / (end - start) * STATES_PER_WORD).astype(int)
        labels[in_word] = WORDS.index(word) * STATES_PER_WORD + states
    return labels
