"""The streaming reader for WAV and raw PCM: the only audio input on a device without PyAV.

The standard library's `wave` cannot replace it: that reads neither floats nor G.711, and trusts the declared length.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lipgate_models.media.ffmpeg import has_container_signature
from lipgate_models.media.pcm import DECODERS, FORMAT_PCM, SampleDecoder, make_big_endian_decoder
from lipgate_models.media.source import BLOCK_SAMPLES, AudioBlock, AudioTrack, MediaSource

RIFF_HEADER_BYTES = 12

_FORMAT_EXTENSIBLE = 0xFFFE

_CHUNK_HEADER_BYTES = 8
_FORMAT_CHUNK_FIELDS = "HHIIHH"  # format tag, channels, sample rate, bytes per second and per frame, bits per sample
_EXTENSION_FIELDS = "4xII12s"  # channel mask, and the subformat GUID: a format tag and a constant suffix
_SUBFORMAT_SUFFIXES = (bytes.fromhex("00001000800000aa00389b71"), bytes.fromhex("00000010800000aa00389b71"))
_DS64_CHUNK = struct.Struct("<QQ")  # RF64's 64-bit sizes of the file and of the audio
_COOL_EDIT_FLOAT_EXTENSION = b"\2\0\1\0"  # marks floats in a file whose format tag says integers
_BITSTREAM_SYNC_WORDS = (b"\x72\xf8\x1f\x4e", b"\xff\x1f\x00\xe8", b"\xfe\x7f\x01\x80")  # S/PDIF and DTS, as PCM
_BITSTREAM_FRAME_BYTES = 4
_CHANNEL_NAMES = ("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR")  # by bit of the channel mask

_WAV_SIGNATURE = re.compile(rb"R(?:IFF|IFX|F64)....WAVE", re.DOTALL)
# These end the audio. GStreamer appends an INFO chunk to audio that declares no length.
_SIGNATURE_TEMPLATES = (b"RIFF....WAVE", b"RIFX....WAVE", b"RF64....WAVE", b"LIST....INFO")
_ANY_SIGNATURE = re.compile(b"|".join(_SIGNATURE_TEMPLATES), re.DOTALL)
_SIGNATURE_WORDS = np.frombuffer(b"WAVEINFO", np.uint32)
_TAG_SIGNATURES = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")

_MIN_PLACEHOLDER_BYTES = 10**9  # A writer that cannot seek declares a length of 0, or a huge one.
_LENGTH_TOLERANCE_BYTES = 64  # Some writers count the header as audio.
_MAX_HEADER_BYTES = 1 << 24
_MAX_CHANNELS = 64


class _PcmLayout(NamedTuple):
    decode_samples: SampleDecoder
    channel_names: tuple[str, ...]
    frame_bytes: int  # one sample of every channel
    sample_rate: int
    data_bytes: int | None = None  # None if the header declares no length
    is_last_chunk: bool = True  # the RIFF size leaves no room for a chunk after the audio

    def get_duration_s(self, byte_count: int) -> float:
        return byte_count // self.frame_bytes / self.sample_rate


class _WavHeader(NamedTuple):
    raw_bytes: bytes  # everything before the first sample
    byte_order: str  # "<" or ">"
    format_chunk: bytes
    riff_bytes: int
    data_bytes: int


def is_wav(header: bytes) -> bool:
    return _WAV_SIGNATURE.match(header) is not None


def open_raw_track(source: MediaSource, sample_rate: int) -> AudioTrack:
    """Open `source` as headerless mono 16-bit little-endian PCM."""
    layout = _PcmLayout(DECODERS[FORMAT_PCM, 2], channel_names=("",), frame_bytes=2, sample_rate=sample_rate)
    return _open_track(source, layout)


def open_wav_track(source: MediaSource) -> AudioTrack | None:
    """Return None, with no bytes consumed, if the encoding needs FFmpeg."""
    layout = _read_layout(source)
    return _open_track(source, layout) if layout else None


def _open_track(source: MediaSource, layout: _PcmLayout) -> AudioTrack:
    data_bytes = layout.data_bytes
    if source.seekable():
        remaining_bytes = source.count_remaining_bytes()
        _check_length(source, layout, remaining_bytes)
        if layout.is_last_chunk:
            data_bytes = remaining_bytes
    duration_s = None if data_bytes is None else layout.get_duration_s(data_bytes)
    return AudioTrack(layout.sample_rate, duration_s, _read_blocks(source, layout))


def _read_header(source: MediaSource) -> _WavHeader:
    """Read up to the first sample."""
    header = bytearray(source.read_fully(RIFF_HEADER_BYTES))
    byte_order = ">" if header.startswith(b"RIFX") else "<"
    (riff_bytes,) = struct.unpack_from(f"{byte_order}4xI", header)

    def read_bytes(byte_count: int) -> bytes:
        if len(header) + byte_count > _MAX_HEADER_BYTES:
            raise source.make_error("is damaged: no audio follows its WAV header; export it again")
        data = source.read_fully(byte_count)
        if len(data) < byte_count:
            raise source.make_error("is truncated inside its WAV header; copy it again")
        header.extend(data)
        return data

    format_chunk = b""
    long_data_bytes = None
    while True:
        chunk_id, chunk_bytes = struct.unpack(f"{byte_order}4sI", read_bytes(_CHUNK_HEADER_BYTES))
        if chunk_id == b"data":
            return _WavHeader(bytes(header), byte_order, format_chunk, riff_bytes, long_data_bytes or chunk_bytes)
        if not any(chunk_id):
            raise source.make_error("is damaged: its WAV header has a chunk ID of zeros; export it again")
        chunk = read_bytes(chunk_bytes + chunk_bytes % 2)
        if chunk_id == b"fmt ":
            format_chunk = chunk
        elif chunk_id == b"ds64" and len(chunk) >= _DS64_CHUNK.size:
            riff_bytes, long_data_bytes = _DS64_CHUNK.unpack_from(chunk)


def _read_layout(source: MediaSource) -> _PcmLayout | None:
    header = _read_header(source)
    layout = _parse_format_chunk(source, header)
    if layout is None or (layout.frame_bytes == _BITSTREAM_FRAME_BYTES and _has_compressed_bitstream(source)):
        if header.byte_order == ">":  # FFmpeg would read its samples as little-endian.
            raise source.make_error("is a big-endian WAV in an unsupported encoding; export it as 16-bit PCM")
        source.unread(header.raw_bytes)
        return None
    if _is_placeholder_length(source, header.data_bytes):
        return layout
    return layout._replace(
        data_bytes=header.data_bytes - header.data_bytes % layout.frame_bytes,
        is_last_chunk=_CHUNK_HEADER_BYTES + header.riff_bytes <= len(header.raw_bytes) + header.data_bytes + 1,
    )


def _parse_format_chunk(source: MediaSource, header: _WavHeader) -> _PcmLayout | None:
    """Return None for an encoding that this module does not implement."""
    fields = struct.Struct(header.byte_order + _FORMAT_CHUNK_FIELDS)
    extension_fields = struct.Struct(header.byte_order + _EXTENSION_FIELDS)
    if len(header.format_chunk) < fields.size:
        raise source.make_error("is damaged: its WAV header has no format chunk; export it again")
    format_tag, channel_count, sample_rate, byte_rate, frame_bytes, sample_bits = fields.unpack_from(
        header.format_chunk
    )
    extension = header.format_chunk[fields.size :]
    channel_mask = 0
    if format_tag == _FORMAT_EXTENSIBLE and len(extension) >= extension_fields.size:
        channel_mask, format_tag, subformat_suffix = extension_fields.unpack_from(extension)
        if subformat_suffix not in _SUBFORMAT_SUFFIXES:
            return None
    sample_bytes = (sample_bits + 7) // 8
    decoder = DECODERS.get((format_tag, sample_bytes))
    if decoder is None or (decoder is DECODERS[FORMAT_PCM, 4] and extension == _COOL_EDIT_FLOAT_EXTENSION):
        return None
    if not sample_rate or not 1 <= channel_count <= _MAX_CHANNELS:
        raise source.make_error(
            f"is damaged: its WAV header declares {channel_count} channels at {sample_rate} Hz; export it again"
        )
    if frame_bytes > sample_bytes * channel_count and byte_rate == frame_bytes * sample_rate:
        # Writers differ in which bytes are padding, and FFmpeg's guess turns ALSA's S24_LE into noise.
        raise source.make_error(
            f"pads {channel_count} x {sample_bits} bits to frames of {frame_bytes} bytes, which is ambiguous; "
            "export it as 16-bit PCM"
        )
    if header.byte_order == ">":
        decoder = make_big_endian_decoder(decoder, sample_bytes)
    labels = [name for bit, name in enumerate(_CHANNEL_NAMES) if channel_mask >> bit & 1]
    channel_names = tuple((labels + [""] * channel_count)[:channel_count])
    return _PcmLayout(decoder, channel_names, sample_bytes * channel_count, sample_rate)


def _has_compressed_bitstream(source: MediaSource) -> bool:
    first_bytes = source.peek(BLOCK_SAMPLES if source.seekable() else _BITSTREAM_FRAME_BYTES)
    return first_bytes.lstrip(b"\0").startswith(_BITSTREAM_SYNC_WORDS)


def _is_placeholder_length(source: MediaSource, data_bytes: int) -> bool:
    if data_bytes == 0:
        return not source.peek(_CHUNK_HEADER_BYTES).startswith(_TAG_SIGNATURES)
    is_in_file = source.seekable() and data_bytes <= source.count_remaining_bytes()
    return data_bytes >= _MIN_PLACEHOLDER_BYTES and not is_in_file


def _check_length(source: MediaSource, layout: _PcmLayout, actual_bytes: int) -> None:
    if layout.data_bytes and actual_bytes < layout.data_bytes - _LENGTH_TOLERANCE_BYTES:
        declared_s = layout.get_duration_s(layout.data_bytes)
        raise source.make_truncation_error(layout.get_duration_s(actual_bytes), declared_s)


def _read_blocks(source: MediaSource, layout: _PcmLayout) -> Iterator[AudioBlock]:
    """Read the audio of this WAV, and of every WAV that is appended to it."""
    while True:
        yield from _read_data_chunk(source, layout)
        if layout.data_bytes is not None and layout.is_last_chunk and _has_undeclared_audio(source, layout.data_bytes):
            yield from _read_data_chunk(source, layout._replace(data_bytes=None))
        if not _skip_to_next_wav(source):
            return
        if (next_layout := _read_layout(source)) is None:
            raise source.make_error("joins a compressed WAV to an uncompressed one; convert them to 16-bit PCM")
        layout = next_layout


def _has_undeclared_audio(source: MediaSource, data_bytes: int) -> bool:
    """Return True if samples follow the declared `data_bytes`, as they do if a writer declares only its first block."""
    lookahead = source.peek(RIFF_HEADER_BYTES + 1)
    following_bytes = lookahead[data_bytes % 2 :]  # A chunk is padded to an even length.
    if not following_bytes or following_bytes.startswith(_TAG_SIGNATURES) or _WAV_SIGNATURE.search(lookahead):
        return False
    if has_container_signature(following_bytes):
        raise source.make_error("joins a file of another format to a WAV; convert them to one format")
    return True


def _skip_to_next_wav(source: MediaSource) -> bool:
    """Discard metadata. Return False at end of file."""
    while not is_wav(source.peek(RIFF_HEADER_BYTES)):
        if not source.read(1):
            return False
        while _read_until_signature(source, BLOCK_SAMPLES):
            pass
    return True


def _read_until_signature(source: MediaSource, max_bytes: int) -> bytes:
    """Return the available bytes before the next WAV header or INFO chunk: none at one of these, or at end of file."""
    data = source.read(max_bytes)
    end_offset = _find_partial_signature(data)
    lookahead = b""
    if data and end_offset == 0:  # Block for the rest of a signature only after the audio before it was returned.
        lookahead = source.peek(RIFF_HEADER_BYTES - 1)
        end_offset = len(data)
    if match := _search_signature(data + lookahead):
        end_offset = min(end_offset, match.start())
    source.unread(data[end_offset:])
    return data[:end_offset]


def _search_signature(data: bytes) -> re.Match[bytes] | None:
    if len(data) < RIFF_HEADER_BYTES:
        return None
    for offset in range(_SIGNATURE_WORDS.itemsize):  # This test is several times faster than the search.
        words = np.frombuffer(data, np.uint32, (len(data) - offset) // _SIGNATURE_WORDS.itemsize, offset)
        if any((words == word).any() for word in _SIGNATURE_WORDS):
            return _ANY_SIGNATURE.search(data)
    return None


def _find_partial_signature(data: bytes) -> int:
    """Return the offset from which the rest of `data` is the start of a signature, or else `len(data)`."""
    for offset in range(max(len(data) - RIFF_HEADER_BYTES + 1, 0), len(data)):
        for template in _SIGNATURE_TEMPLATES:
            if data[offset] == template[0] and re.match(template[: len(data) - offset], data[offset:], re.DOTALL):
                return offset
    return len(data)


def _read_data_chunk(source: MediaSource, layout: _PcmLayout) -> Iterator[AudioBlock]:
    block_bytes = BLOCK_SAMPLES * layout.frame_bytes
    data_bytes = layout.data_bytes
    bytes_read = 0
    partial_frame = b""
    while data := _read_until_signature(
        source, block_bytes if data_bytes is None else min(block_bytes, data_bytes - bytes_read)
    ):
        bytes_read += len(data)
        data = partial_frame + data
        aligned_bytes = len(data) - len(data) % layout.frame_bytes
        partial_frame = data[aligned_bytes:]
        if aligned_bytes:
            samples = layout.decode_samples(data[:aligned_bytes]).reshape(-1, len(layout.channel_names)).T
            yield AudioBlock(samples, layout.sample_rate, layout.channel_names)
    _check_length(source, layout, bytes_read)
