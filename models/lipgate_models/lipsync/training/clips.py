"""Labelled speech, and its cache file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, median_filter

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import prosody, spectra
from lipgate_models.dsp.spectra import HOP_SAMPLES
from lipgate_models.io.atomic import open_atomic
from lipgate_models.lipsync.training.phones import PHONE_INDICES, VOWELS

Alignment = list[tuple[float, float, str]]  # start, end, phone


class Label(IntEnum):
    PHONE = 0
    PROGRESS = 1  # through the phone, from 0 to 1
    STRESS = 2  # loudness against the clip's vowels, in tens of decibels
    BROW = 3
    JAW = 4  # these three are filmed, or NaN
    GAP = 5
    WIDTH = 6


UNLABELLED = np.array([0, 0, 0, 0, np.nan, np.nan, np.nan], np.float32)


@dataclass
class LabelledClip:
    name: str  # speaker/clip
    samples: NDArray[np.int16]
    labels: FloatArray  # (len(samples) / HOP, Label); row i is the moment i / 100 s

    @property
    def speaker(self) -> str:
        return self.name.partition("/")[0]

    @property
    def audio(self) -> FloatArray:
        audio: FloatArray = self.samples * np.float32(1 / 32768)
        return audio


def label_clip(name: str, audio: FloatArray, alignment: Alignment) -> LabelledClip:
    rows = len(audio) // HOP_SAMPLES
    labels = np.tile(UNLABELLED, (rows, 1))
    for start, end, phone in alignment:
        span = labels[round(start * spectra.SPECTRA_PER_SECOND) : round(end * spectra.SPECTRA_PER_SECOND)]
        span[:, Label.PHONE] = PHONE_INDICES.get(phone, 0)
        span[:, Label.PROGRESS] = (np.arange(len(span)) + 0.5) / max(len(span), 1)
    vowels = np.isin(labels[:, Label.PHONE], VOWELS)
    if vowels.any():
        labels[:, Label.STRESS], labels[:, Label.BROW] = _compute_prosody(audio, vowels)
    samples = audio[: rows * HOP_SAMPLES] * (32000 / max(float(np.abs(audio).max()), 1e-6))
    return LabelledClip(name, samples.astype(np.int16), labels)


def _compute_prosody(audio: FloatArray, vowels: NDArray[np.bool_]) -> tuple[FloatArray, FloatArray]:
    """Stress, and brows that rise with vowels that are higher or louder than the speaker's usual."""
    power = spectra.compute_power_spectra(
        np.pad(audio, prosody.WINDOW_SAMPLES // 2), np.arange(len(vowels)) * HOP_SAMPLES, prosody.WINDOW_SAMPLES
    )
    loudness, pitch = prosody.compute_loudness(power), median_filter(prosody.estimate_pitch(power), 7)
    stress = np.clip((loudness - np.median(loudness[vowels])) / 10, -1.5, 1)
    is_voiced = vowels & (pitch > 0)
    rise = np.clip(2.5 * (pitch - np.median(pitch[is_voiced])), -0.5, 1) if is_voiced.any() else 0
    weight = gaussian_filter1d(is_voiced.astype(np.float32), 9)
    return stress, gaussian_filter1d(is_voiced * (0.15 + 0.7 * rise + 0.3 * stress), 9) / (weight + 0.1)


def load_cached_clips(file: Path, make: Callable[[], Iterable[LabelledClip]]) -> list[LabelledClip]:
    """The clips in `file`, which `make` fills the first time."""
    if not file.exists():
        clips = list(make())
        if not clips:
            raise InputError(f"found nothing to train on for {file.stem}: check the data directory's layout")
        with open_atomic(file) as output_file:
            np.savez(
                output_file,
                names=[clip.name for clip in clips],
                rows=[len(clip.labels) for clip in clips],
                samples=np.concatenate([clip.samples for clip in clips]),
                labels=np.concatenate([clip.labels for clip in clips]),
            )
    with np.load(file) as stored:
        ends = stored["rows"].cumsum()[:-1]
        parts = (
            stored["names"].tolist(),
            np.split(stored["samples"], ends * HOP_SAMPLES),
            np.split(stored["labels"], ends),
        )
    return [LabelledClip(*part) for part in zip(*parts, strict=True)]
