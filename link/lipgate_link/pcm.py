"""Converts a caller's audio to the wire format: mono, 16-bit, little-endian PCM."""

from collections.abc import Iterable, Iterator
from numbers import Real
from os import PathLike
from typing import Any

from lipgate_errors import InputError

MAX_BLOCK_BYTES = 1 << 17
MAX_FLOAT_AMPLITUDE = 8.0  # a synthesiser may overshoot 1; a larger value indicates another scale
INT16_SCALE = 32768

type AudioInput = Any  # PCM bytes, or an array of int16 or of floats from -1 to 1


def encode_pcm(audio: AudioInput) -> bytes:
    """Raises `InputError` for a WAV header, several channels, another sample type or floats on another scale."""
    if isinstance(audio, bytes | bytearray):
        if audio.startswith(b"RIFF") and audio[8:12] == b"WAVE":
            raise InputError("these bytes are a WAV file; give its samples, without the header")
        return bytes(audio)
    import numpy as np

    samples = np.asarray(audio)
    is_float = samples.dtype.kind == "f"
    if not is_float and samples.dtype.type is not np.int16:
        raise InputError(f"samples must be bytes, int16 or floats from -1 to 1, not {samples.dtype}")
    if samples.ndim == 2 and 1 in samples.shape:
        samples = samples.ravel()
    if samples.ndim != 1:
        raise InputError(f"samples must be one channel, not of shape {samples.shape}")
    if is_float:
        peak = np.abs(samples).max(initial=0)
        if not peak <= MAX_FLOAT_AMPLITUDE:  # also rejects NaN
            raise InputError(f"float samples must be numbers from -1 to 1, but the peak is {peak:g}")
        samples = (samples.astype(np.float32) * INT16_SCALE).round().clip(-INT16_SCALE, INT16_SCALE - 1)
    return samples.astype("<i2").tobytes()


def iter_pcm_chunks(audio: AudioInput | Iterable[AudioInput]) -> Iterator[bytes]:
    """Yield non-empty PCM blocks of up to `MAX_BLOCK_BYTES` from one buffer or from an iterable of buffers."""
    if isinstance(audio, str | PathLike):
        raise InputError("audio must be samples, not text or a path; `lipgate say` speaks a file")
    for buffer in [audio] if _is_single_buffer(audio) else audio:
        pcm = encode_pcm(buffer)
        for offset in range(0, len(pcm), MAX_BLOCK_BYTES):
            yield pcm[offset : offset + MAX_BLOCK_BYTES]


def _is_single_buffer(audio: object) -> bool:
    if isinstance(audio, list | tuple):
        return bool(audio) and isinstance(audio[0], Real)
    return isinstance(audio, bytes | bytearray) or hasattr(audio, "__array__") or hasattr(audio, "typecode")
