"""Sounds that must leave the mouth shut: made-up music and chimes."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mido
import numpy as np

from lipgate_errors import ResourceError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.lipsync.training.clips import LabelledClip, label_clip
from lipgate_models.media import read_audio

CLIP_DURATION_S = 5
_TICKS_PER_SECOND = 960  # in a second, at MIDI's default tempo
_INSTRUMENTS = [program for program in range(120) if program not in (52, 53, 54, 85, 91)]  # all but the choirs
_DRUM_CHANNEL = 9


def synthesise_music(count: int, seed: int = 0) -> Iterator[LabelledClip]:
    """Random tunes on General MIDI instruments, played by FluidSynth with its default sound font."""
    if not shutil.which("fluidsynth"):
        raise ResourceError("training needs FluidSynth: install the fluidsynth and fluid-soundfont-gm packages")
    rng = np.random.default_rng(seed)
    events = [(piece * CLIP_DURATION_S + t, message) for piece in range(count) for t, message in _compose_piece(rng)]
    track, now = mido.MidiTrack(), 0
    for t, message in sorted(events, key=lambda event: event[0]):
        track.append(message.copy(time=round(t * _TICKS_PER_SECOND) - now))
        now = round(t * _TICKS_PER_SECOND)
    with tempfile.TemporaryDirectory() as directory:
        score, recording = Path(directory, "music.mid"), Path(directory, "music.wav")
        mido.MidiFile(tracks=[track]).save(score)
        subprocess.run(["fluidsynth", "-niq", "-r", str(SAMPLE_RATE), "-F", recording, score], check=True)
        audio, _ = read_audio(recording)
    for index, piece in enumerate(np.array_split(audio, count)):
        yield label_clip(f"music/{index}", piece, [])


def _compose_piece(rng: np.random.Generator) -> Iterator[tuple[float, mido.Message]]:
    beat, key = rng.uniform(0.1, 0.35), rng.integers(12)
    scale = [note for note in range(28, 100) if (note - key) % 12 in (0, 2, 4, 5, 7, 9, 11)]
    for channel in [0, *(channel for channel in (1, 2, 3, _DRUM_CHANNEL) if rng.random() < 0.4)]:
        program = 0 if channel == _DRUM_CHANNEL else rng.choice(_INSTRUMENTS)
        yield 0, mido.Message("program_change", channel=channel, program=program)
        yield 0, mido.Message("control_change", channel=channel, control=1, value=rng.choice([0, 0, 40, 110]))
        t, step, chord = 0.01, rng.integers(4, 32), rng.choice([1, 1, 2, 3])
        while t < CLIP_DURATION_S - 0.1:
            length = min(beat * rng.choice([1, 1, 2, 2, 4, 6]), CLIP_DURATION_S - t)
            step = np.clip(step + rng.integers(-3, 4), 0, len(scale) - 6)
            for note in [rng.integers(35, 60)] if channel == _DRUM_CHANNEL else scale[step::2][:chord]:
                yield t, mido.Message("note_on", channel=channel, note=note, velocity=rng.integers(60, 120))
                yield t + length * rng.uniform(0.6, 0.99), mido.Message("note_off", channel=channel, note=note)
            t += length


def synthesise_chimes(count: int, seed: int = 0) -> Iterator[LabelledClip]:
    """Bells, beeps, sirens and hum."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        audio = np.zeros(CLIP_DURATION_S * SAMPLE_RATE, np.float32)
        offset = 0
        while offset < len(audio):
            tone = _synthesise_tone(rng)[: len(audio) - offset]
            audio[offset : offset + len(tone)] += tone
            offset += round(rng.uniform(0.1, 1.5) * SAMPLE_RATE)
        yield label_clip(f"chime/{index}", audio, [])


def _synthesise_tone(rng: np.random.Generator) -> FloatArray:
    t = np.arange(0, np.exp(rng.uniform(-3, 1.2)), 1 / SAMPLE_RATE)
    glide = rng.choice([0, 0, 0, 0.02, 0.3]) * np.sin(rng.uniform(1, 35) * t)
    frequency_hz = np.exp(rng.uniform(np.log(50), np.log(3000)))
    ratios = [np.ones(1), np.arange(1, 16), np.arange(1, 24, 2), np.r_[1, rng.uniform(1, 6, 3)]][rng.integers(4)]
    ratios = ratios[ratios * frequency_hz < SAMPLE_RATE / 2]
    phase = 2 * np.pi * frequency_hz * np.cumsum(1 + glide) / SAMPLE_RATE
    partials = np.sin(np.outer(phase, ratios)) @ ratios ** -rng.uniform(0.5, 2)
    tone: FloatArray = (partials * np.exp(-t * rng.choice([0, 2, 5, 12]))).astype(np.float32)
    return tone
