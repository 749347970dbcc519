"""The demo's recordings in common audio file formats."""

import io
import struct
from functools import cache
from typing import NamedTuple

import av

from tests.support.speech import load_speech


class AudioEncoding(NamedTuple):
    container_format: str
    codec: str
    default_sample_rate: int


ENCODINGS = {
    "wav8": AudioEncoding("wav", "pcm_u8", 16000),
    "wav16": AudioEncoding("wav", "pcm_s16le", 22050),
    "wav24": AudioEncoding("wav", "pcm_s24le", 96000),
    "wav32": AudioEncoding("wav", "pcm_s32le", 44100),
    "float": AudioEncoding("wav", "pcm_f32le", 48000),
    "double": AudioEncoding("wav", "pcm_f64le", 16000),
    "mu-law": AudioEncoding("wav", "pcm_mulaw", 8000),
    "a-law": AudioEncoding("wav", "pcm_alaw", 8000),
    "adpcm": AudioEncoding("wav", "adpcm_ms", 22050),
    "aiff": AudioEncoding("aiff", "pcm_s16be", 16000),
    "flac": AudioEncoding("flac", "flac", 16000),
    "mp3": AudioEncoding("mp3", "libmp3lame", 44100),
    "ogg": AudioEncoding("ogg", "libopus", 48000),
    "m4a": AudioEncoding("ipod", "aac", 44100),
    "webm": AudioEncoding("webm", "libopus", 48000),
}


class ShortReadPipe(io.RawIOBase):
    """A non-seekable stream that returns at most `max_read_bytes` for each read."""

    def __init__(self, data, max_read_bytes=997):
        self._file = io.BytesIO(data)
        self._max_read_bytes = max_read_bytes

    def read(self, size):
        return self._file.read(min(size, self._max_read_bytes))


def build_wav(data, sample_rate=16000, channel_count=1, sample_bits=16, **options):
    """Return a WAV file around the encoded samples `data`.

    `options` may set `format_tag`, `frame_bytes`, the format chunk's `extension`, `byte_order` and `data_bytes`.
    """
    byte_order = options.get("byte_order", "<")
    frame_bytes = options.get("frame_bytes", channel_count * sample_bits // 8)
    data_bytes = options.get("data_bytes", len(data))
    fields = (options.get("format_tag", 1), channel_count, sample_rate, sample_rate * frame_bytes, frame_bytes)
    format_chunk = struct.pack(f"{byte_order}HHIIHH", *fields, sample_bits) + options.get("extension", b"")
    chunks = struct.pack(f"{byte_order}8sI", b"WAVEfmt ", len(format_chunk)) + format_chunk
    chunks += struct.pack(f"{byte_order}4sI", b"data", data_bytes)
    signature = b"RIFF" if byte_order == "<" else b"RIFX"
    return struct.pack(f"{byte_order}4sI", signature, len(chunks) + data_bytes) + chunks + data


def encode_speech(encoding, recording_name, sample_rate=None, container_options=None):
    """Return the bytes of a file in `encoding`, which is a key of `ENCODINGS`."""
    option_items = tuple((container_options or {}).items())
    return _encode_cached(ENCODINGS[encoding], recording_name, sample_rate, option_items)


@cache
def _encode_cached(encoding, recording_name, sample_rate, option_items):
    sample_rate = sample_rate or encoding.default_sample_rate
    file = io.BytesIO()
    with av.open(file, "w", format=encoding.container_format, container_options=dict(option_items)) as container:
        stream = container.add_stream(encoding.codec, sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(load_speech(recording_name, sample_rate)[None], "fltp", "mono")
        frame.sample_rate = sample_rate
        frame.pts = 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
