"""Audio of any format as mono float32 chunks."""

from collections.abc import Iterator
from itertools import groupby
from typing import Self

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.media import ffmpeg, wav
from lipgate_models.media.downmix import downmix_to_mono
from lipgate_models.media.source import AudioTrack, MediaError, MediaLocation, MediaSource

MIN_SAMPLE_RATE_HZ = 8000
MAX_SAMPLE_RATE_HZ = 96000
_MIN_INPUT_RATE_HZ = 1000
_MAX_INPUT_RATE_HZ = 768000


class AudioReader:
    """A single-use iterable of mono float32 chunks at `rate` Hz. Chunks from a pipe are yielded as they arrive.

    `duration_s` is the declared duration, or None. A truncated file may raise `MediaError` only at its end.
    """

    def __init__(self, source: MediaSource, track: AudioTrack) -> None:
        _check_sample_rate(source, track.sample_rate)
        self.name = source.label
        self.rate = min(max(track.sample_rate, MIN_SAMPLE_RATE_HZ), MAX_SAMPLE_RATE_HZ)
        self.duration_s = track.duration_s
        self._source = source
        self._chunks = self._read_chunks(track)

    def __iter__(self) -> Iterator[FloatArray]:
        return self._chunks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    def _read_chunks(self, track: AudioTrack) -> Iterator[FloatArray]:
        is_empty = True
        try:
            for sample_rate, blocks in groupby(track.blocks, key=lambda block: block.sample_rate):
                _check_sample_rate(self._source, sample_rate)
                for chunk in _resample_chunks(downmix_to_mono(blocks, sample_rate), sample_rate, self.rate):
                    if len(chunk):
                        is_empty = False
                        yield chunk
        finally:
            self.close()
        if is_empty:
            raise self._source.make_error("contains no audio: it ends after its header")


def open_audio(location: MediaLocation, rate: int | None = None) -> AudioReader:
    """Open a path, "-" (standard input) or a binary file. The content selects the format.

    With `rate`, input without a known header is raw mono 16-bit PCM at that many Hz. Raises `MediaError` for unusable
    content, and `OSError` if the file cannot be read or needs PyAV and PyAV is missing.
    """
    source = MediaSource(location)
    try:
        return AudioReader(source, _open_track(source, rate))
    except BaseException:
        source.close()
        raise


def read_audio(
    location: MediaLocation,
    rate: int | None = None,
    *,
    resample: int | None = None,
    max_duration_s: float | None = None,
) -> tuple[FloatArray, int]:
    """Return all the samples and their rate in Hz, which is `resample` if that is given.

    Raises the errors of `open_audio`, and `MediaError` for audio longer than `max_duration_s`.
    """
    with open_audio(location, rate) as reader:
        output_rate = resample or reader.rate
        chunks = []
        sample_count = 0
        for chunk in _resample_chunks(iter(reader), reader.rate, output_rate):
            chunks.append(chunk)
            sample_count += len(chunk)
            if max_duration_s is not None and sample_count > max_duration_s * output_rate:
                raise MediaError(f"{reader.name} is longer than {max_duration_s:g} s; use a shorter recording")
        return np.concatenate(chunks), output_rate


def _check_sample_rate(source: MediaSource, sample_rate: int) -> None:
    if not _MIN_INPUT_RATE_HZ <= sample_rate <= _MAX_INPUT_RATE_HZ:
        raise source.make_error(
            f"has a sample rate of {sample_rate} Hz; use {MIN_SAMPLE_RATE_HZ} to {MAX_SAMPLE_RATE_HZ}"
        )


def _open_track(source: MediaSource, raw_sample_rate: int | None) -> AudioTrack:
    header = source.peek(wav.RIFF_HEADER_BYTES)
    if not header:
        raise source.make_error("is empty")
    if wav.is_wav(header):
        return wav.open_wav_track(source) or ffmpeg.open_ffmpeg_track(source)
    if raw_sample_rate is None or ffmpeg.has_container_signature(header):
        return ffmpeg.open_ffmpeg_track(source)
    if raw_sample_rate <= 0:
        raise InputError(f"the sample rate must be {MIN_SAMPLE_RATE_HZ} to {MAX_SAMPLE_RATE_HZ}, not {raw_sample_rate}")
    return wav.open_raw_track(source, raw_sample_rate)


def _resample_chunks(chunks: Iterator[FloatArray], input_rate: int, output_rate: int) -> Iterator[FloatArray]:
    if input_rate == output_rate:
        yield from chunks
        return
    import soxr

    resampler = soxr.ResampleStream(input_rate, output_rate, 1)
    for chunk in chunks:
        yield resampler.resample_chunk(chunk)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
