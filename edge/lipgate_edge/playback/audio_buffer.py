"""The samples of one stream, with random access and resampling."""

from functools import lru_cache
from math import ceil

import numpy as np

from lipgate_models.array_types import FloatArray, IndexArray, Int16Array

type SampleArray = Int16Array | FloatArray

_INT16_SCALE = np.float32(1 / 32768)
_PHASE_COUNT = 1024  # fractional sample positions for which a filter kernel is precomputed
_SINC_LOBE_COUNT = 12  # on each side of the kernel's centre
_KAISER_BETA = 7


class AudioBuffer:
    """Samples addressed by their offset in the stream.

    Chunks may be written in any order. Missing samples read as silence, so a lost chunk does not shift later audio.
    One thread may read while another writes.
    """

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.sample_count = 0
        self._min_retained_offset = 0
        # The offset of the array's first sample, and the array. One attribute, so that a reader sees a consistent pair.
        self._storage: tuple[int, FloatArray] = (0, np.zeros(0, np.float32))

    def write_samples(self, offset: int, samples: SampleArray) -> None:
        """Store int16 or float samples. Floats are clipped to [-1, 1], and NaN becomes 0."""
        stop = offset + len(samples)
        if stop <= self._min_retained_offset:
            return
        base_offset, stored = self._storage
        if stop > base_offset + len(stored):
            base_offset = self._min_retained_offset
            stored = self.read_samples(base_offset, 2 * stop - base_offset)  # doubling amortises the copies
        skip_count = max(base_offset - offset, 0)
        normalised = samples * _INT16_SCALE if samples.dtype == np.int16 else np.nan_to_num(samples).clip(-1, 1)
        stored[offset + skip_count - base_offset : stop - base_offset] = normalised[skip_count:]
        self._storage = base_offset, stored
        self.sample_count = max(self.sample_count, stop)

    def discard_before(self, offset: int) -> None:
        """Allow the samples before `offset` to be freed at the next reallocation."""
        self._min_retained_offset = max(self._min_retained_offset, offset)

    def read_samples(self, start: int, stop: int) -> FloatArray:
        """Return a copy of the samples in [start, stop), with zeros where none are stored."""
        base_offset, stored = self._storage
        output = np.zeros(stop - start, np.float32)
        copy_start = max(start, base_offset)
        copy_stop = min(stop, base_offset + len(stored))
        if copy_start < copy_stop:
            output[copy_start - start : copy_stop - start] = stored[copy_start - base_offset : copy_stop - base_offset]
        return output

    def read_resampled(self, start: float, step: float, output_count: int, output_rate: int) -> FloatArray:
        """Interpolate `output_count` samples at the offsets `start + n * step`, band-limited for `output_rate`.

        This is stateless: a streaming resampler would add latency, and could not follow a change of device or speed.
        """
        start_offset, start_phase = divmod(round(start * _PHASE_COUNT), _PHASE_COUNT)
        cutoff = min(1.0, output_rate / self.sample_rate)
        window_offsets, kernels = _plan_block(start_phase, step, output_count, cutoff)
        tap_count = kernels.shape[1]
        last_offset = int(window_offsets[-1])
        source = self.read_samples(start_offset - tap_count // 2 + 1, start_offset + last_offset + tap_count // 2 + 1)
        # Equivalent to `sliding_window_view`, without its per-call overhead.
        windows = np.ndarray((last_offset + 1, tap_count), np.float32, source, strides=source.strides * 2)
        output: FloatArray = np.einsum("ij,ij->i", windows.take(window_offsets, 0), kernels)
        return output


@lru_cache(maxsize=2)
def _plan_block(start_phase: int, step: float, output_count: int, cutoff: float) -> tuple[IndexArray, FloatArray]:
    """Return the window offset and the kernel of each output sample. At common rates, all blocks share one result."""
    positions = start_phase + np.rint(step * _PHASE_COUNT * np.arange(output_count)).astype(np.intp)
    window_offsets, phases = np.divmod(positions, _PHASE_COUNT)
    return window_offsets, _build_kernels(cutoff)[phases]


@lru_cache(maxsize=8)
def _build_kernels(cutoff: float) -> FloatArray:
    """Return a Kaiser-windowed sinc for each phase. `cutoff` is a fraction of the source's Nyquist frequency."""
    half_width = ceil(_SINC_LOBE_COUNT / cutoff)
    distances = np.arange(1 - half_width, half_width + 1) - np.arange(_PHASE_COUNT)[:, None] / _PHASE_COUNT
    kernels = np.sinc(cutoff * distances) * np.i0(_KAISER_BETA * np.sqrt(1 - (distances / half_width) ** 2))
    return np.asarray(kernels / kernels.sum(axis=1, keepdims=True), np.float32)
