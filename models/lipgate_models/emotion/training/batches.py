"""Augmented batches for the voice network, which simulate other speakers, rooms and microphones.

CREMA-D was recorded in one room, whose noise level reveals how loudly each actor spoke. A network that learns this
classifies every clean recording as angry, so augmentation removes that noise and adds other noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lipgate_models.emotion.features import NOISE_CLASS_INDEX, WINDOW_FRAMES
from lipgate_models.emotion.training.corpus import READ_SPEECH_LABEL, EmotionUtterance
from lipgate_models.emotion.voice import BAND_COUNT, LOG_MEL_OFFSET, MEL_FLOOR

_BATCH_SIZE = 64
_CLASS_COUNT = NOISE_CLASS_INDEX + 1
_OTHER_ROOM_PROBABILITY = 0.6
_READ_SPEECH_RATIO = 0.03  # to acted speech
_READ_SPEECH_NEUTRAL_PROBABILITY = 0.4  # read speech is unlabelled, and only likely to be neutral
_VOICED_COLUMN = BAND_COUNT
_PITCH_COLUMN = BAND_COUNT + 1
_ZERO_CROSSING_COLUMN = BAND_COUNT + 3
_FRAME_INDICES = torch.arange(WINDOW_FRAMES)
_BAND_INDICES = torch.arange(BAND_COUNT)
_EQUALISER_BASIS = torch.cos(torch.arange(6)[:, None] * torch.linspace(0, torch.pi, BAND_COUNT))
_EQUALISER_BASIS /= torch.tensor([1, 1, 1, 1, 1.5, 2])[:, None]
_BANDS_PER_LOG_FREQUENCY = 0.425 * BAND_COUNT * (1 - torch.exp(-(_BAND_INDICES + 2) / (0.425 * BAND_COUNT)))


class VoiceBatchSampler:
    def __init__(self, utterances: Sequence[EmotionUtterance]) -> None:
        self._frames = torch.tensor(np.concatenate([utterance.inputs for utterance in utterances]))
        self._lengths = torch.tensor([len(utterance.inputs) for utterance in utterances])
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._noise_floors = torch.tensor(np.array([utterance.noise_floor for utterance in utterances]))
        self._noise_power = (0.45 * torch.randn(4096, BAND_COUNT)).exp()

        labels = torch.tensor([utterance.label for utterance in utterances])
        non_neutral_count = NOISE_CLASS_INDEX - 1
        other_probabilities = [(1 - _READ_SPEECH_NEUTRAL_PROBABILITY) / non_neutral_count] * non_neutral_count
        read_speech_target = torch.tensor([[_READ_SPEECH_NEUTRAL_PROBABILITY, *other_probabilities, 0]])
        self._targets = 0.9 * torch.cat([torch.eye(_CLASS_COUNT), read_speech_target])[labels] + 0.1 / _CLASS_COUNT
        is_read_speech = labels == READ_SPEECH_LABEL
        read_speech_weight = _READ_SPEECH_RATIO * (labels < NOISE_CLASS_INDEX).sum() / is_read_speech.sum()
        self._sampling_weights = torch.where(is_read_speech, read_speech_weight, 1)

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        """Return windows of network inputs, and their target distributions."""
        indices = torch.multinomial(self._sampling_weights, _BATCH_SIZE, replacement=True)
        in_other_room = _sample_bernoulli(_OTHER_ROOM_PROBABILITY)
        windows = self._sample_windows(indices)

        mel = (10 ** (windows[..., :BAND_COUNT] - LOG_MEL_OFFSET) - MEL_FLOOR).clamp(min=1e-8)
        mel = _suppress_noise(mel, self._noise_floors[indices, None], in_other_room * _sample_bernoulli(0.7))
        mel = _add_reverberation(mel, in_other_room)
        log_warp = 0.05 * _sample_normal()
        mel = _warp_frequencies(mel * _sample_equaliser(0.06 + 0.09 * in_other_room), log_warp)
        noise_starts = torch.randint(len(self._noise_power) - WINDOW_FRAMES, (_BATCH_SIZE, 1))
        noise = self._noise_power[noise_starts + _FRAME_INDICES]
        noise *= (
            10 ** (3 * _sample_uniform() - 4) * _sample_equaliser(0.3) * _sample_bernoulli(0.15 + 0.5 * in_other_room)
        )
        mel = (mel / mel.mean((1, 2), keepdim=True) + noise) * (0.15 * _sample_normal()).exp()
        log_mel = (mel + MEL_FLOOR).log10() + LOG_MEL_OFFSET

        is_masked_band = (_BAND_INDICES / BAND_COUNT - _sample_uniform()).abs() < 0.08 * _sample_uniform()
        windows[..., :BAND_COUNT] = torch.where(is_masked_band, log_mel.mean(2, keepdim=True), log_mel)
        pitch_shift = (0.12 * _sample_normal() - log_warp / np.log(2))[:, 0]
        windows[..., _PITCH_COLUMN] += pitch_shift * windows[..., _VOICED_COLUMN]
        windows[..., _ZERO_CROSSING_COLUMN] *= (0.3 * _sample_normal() * in_other_room).exp()[:, 0]
        is_kept_frame = (_FRAME_INDICES[:, None] - WINDOW_FRAMES * _sample_uniform()).abs() > 10 * _sample_uniform()
        windows *= is_kept_frame
        return _apply_cutmix(windows, self._targets[indices])

    def _sample_windows(self, indices: Tensor) -> Tensor:
        """Take one window of each utterance, at a random position and speed."""
        lengths = self._lengths[indices, None]
        speeds = (0.2 * _sample_uniform()[:, 0] - 0.1).exp()
        offsets = _sample_uniform()[:, 0] * torch.where(lengths > WINDOW_FRAMES, lengths - WINDOW_FRAMES, lengths)
        return self._frames[self._starts[indices, None] + (offsets + _FRAME_INDICES * speeds).long() % lengths]


def _suppress_noise(mel: Tensor, noise_floors: Tensor, is_selected: Tensor) -> Tensor:
    smoothed = functional.avg_pool2d(mel, 3, 1, 1, count_include_pad=False)
    gains = smoothed / (smoothed + (2 + 4 * _sample_uniform()) * noise_floors)
    return mel * (gains.log() * 2.6 * _sample_uniform().sqrt() * is_selected).exp()


def _add_reverberation(mel: Tensor, in_other_room: Tensor) -> Tensor:
    lags = _FRAME_INDICES[:, None] - _FRAME_INDICES
    decay = (lags > 0) * (-lags.clamp(0, 30) * (0.35 + _sample_uniform())).exp()
    return mel + 0.25 * _sample_uniform() * in_other_room * _sample_bernoulli(0.3) * (decay @ mel)


def _warp_frequencies(mel: Tensor, log_warp: Tensor) -> Tensor:
    """Vocal tract length perturbation."""
    source_bands = (_BAND_INDICES + log_warp * _BANDS_PER_LOG_FREQUENCY).clamp(0, BAND_COUNT - 1.001)
    return mel @ (1 - (_BAND_INDICES[:, None] - source_bands).abs()).relu()


def _apply_cutmix(windows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Replace the start of half of the windows with that of another window, and mix their targets to match."""
    fractions = 0.5 * _sample_uniform() * _sample_bernoulli(0.5)
    windows = torch.where(_FRAME_INDICES[:, None] < fractions * WINDOW_FRAMES, windows.roll(1, 0), windows)
    return windows, targets.lerp(targets.roll(1, 0), fractions[:, 0])


def _sample_equaliser(deviation: Tensor | float) -> Tensor:
    gains: Tensor = 10 ** ((deviation * torch.randn(_BATCH_SIZE, 1, len(_EQUALISER_BASIS))) @ _EQUALISER_BASIS)
    return gains


def _sample_uniform() -> Tensor:
    return torch.rand(_BATCH_SIZE, 1, 1)


def _sample_normal() -> Tensor:
    return torch.randn(_BATCH_SIZE, 1, 1)


def _sample_bernoulli(probability: Tensor | float) -> Tensor:
    return (_sample_uniform() < probability).float()
