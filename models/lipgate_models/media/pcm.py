"""Decoders from the sample encodings of WAV to float32."""

from collections.abc import Callable

import numpy as np

from lipgate_models.array_types import FloatArray

type SampleDecoder = Callable[[bytes], FloatArray]

FORMAT_PCM = 1
_FORMAT_FLOAT = 3
_FORMAT_A_LAW = 6
_FORMAT_MU_LAW = 7


def _make_integer_decoder(dtype: str, scale: float) -> SampleDecoder:
    return lambda data: np.multiply(np.frombuffer(data, dtype), scale, dtype=np.float32)


def _make_float_decoder(dtype: str) -> SampleDecoder:
    return lambda data: np.nan_to_num(np.frombuffer(data, dtype), posinf=0, neginf=0).astype(np.float32)


def _make_table_decoder(expand_to_int16: Callable[[int], int]) -> SampleDecoder:
    table = np.array([expand_to_int16(code) / 2**15 for code in range(256)], np.float32)
    return lambda data: table[np.frombuffer(data, np.uint8)]


def _decode_int24(data: bytes) -> FloatArray:
    # Overlapping 32-bit views put each sample in the high three bytes, so the shift extends its sign.
    words = np.ndarray((len(data) // 3,), "<i4", b"\0" + data, strides=(3,))
    return np.asarray((words >> 8) / 2**23, np.float32)


def _expand_mu_law(code: int) -> int:
    """Return the linear 16-bit value of an ITU-T G.711 µ-law code."""
    code ^= 0xFF
    exponent = (code >> 4) & 0x07
    magnitude = ((((code & 0x0F) << 3) + 0x84) << exponent) - 0x84
    return -magnitude if code & 0x80 else magnitude


def _expand_a_law(code: int) -> int:
    """Return the linear 16-bit value of an ITU-T G.711 A-law code."""
    code ^= 0x55
    exponent = (code >> 4) & 0x07
    magnitude = ((code & 0x0F) << 4) + 8
    if exponent:
        magnitude = (magnitude + 0x100) << (exponent - 1)
    return magnitude if code & 0x80 else -magnitude


def make_big_endian_decoder(decode_samples: SampleDecoder, sample_bytes: int) -> SampleDecoder:
    return lambda data: decode_samples(np.frombuffer(data, np.uint8).reshape(-1, sample_bytes)[:, ::-1].tobytes())


DECODERS = {  # by format tag and bytes per sample
    (FORMAT_PCM, 1): _make_table_decoder(lambda code: (code - 128) << 8),
    (FORMAT_PCM, 2): _make_integer_decoder("<i2", 2.0**-15),
    (FORMAT_PCM, 3): _decode_int24,
    (FORMAT_PCM, 4): _make_integer_decoder("<i4", 2.0**-31),
    (_FORMAT_FLOAT, 4): _make_float_decoder("<f4"),
    (_FORMAT_FLOAT, 8): _make_float_decoder("<f8"),
    (_FORMAT_A_LAW, 1): _make_table_decoder(_expand_a_law),
    (_FORMAT_MU_LAW, 1): _make_table_decoder(_expand_mu_law),
}
