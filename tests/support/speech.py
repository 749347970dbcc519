"""Recorded speech for tests: the demo's announcements."""

import io
import wave
from functools import cache
from pathlib import Path

import numpy as np

import lipgate
from lipgate_models.media import read_audio

RECORDINGS_DIRECTORY = Path(lipgate.__file__).parent / "demo" / "lines"


@cache
def _decode_recording(name, sample_rate):
    samples, _ = read_audio(RECORDINGS_DIRECTORY / f"{name}.opus", resample=sample_rate)
    return samples


def load_speech(name="welcome", sample_rate=16000):
    """Return a writable copy of the recording `name` as float32 samples."""
    return _decode_recording(name, sample_rate).copy()


def encode_pcm(samples):
    """Return float samples in [-1, 1] as little-endian 16-bit PCM."""
    return np.rint(np.asarray(samples) * 32768).clip(-32768, 32767).astype("<i2").tobytes()


def encode_wav(samples, sample_rate=16000):
    """Return a 16-bit WAV file; `samples` has shape (n,) or (n, channels)."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setnchannels(samples.shape[1] if samples.ndim > 1 else 1)
        writer.setsampwidth(2)
        writer.setframerate(sample_rate)
        writer.writeframes(encode_pcm(samples))
    return buffer.getvalue()
