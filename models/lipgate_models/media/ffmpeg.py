"""Compressed audio and video, through PyAV. PyAV is imported on first use, because a device may not have it."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lipgate_errors import ResourceError
from lipgate_models.array_types import ByteArray
from lipgate_models.media import truncation
from lipgate_models.media.source import (
    BLOCK_SAMPLES,
    AudioBlock,
    AudioTrack,
    MediaLocation,
    MediaSource,
    NoAudioTrackError,
    NoVideoTrackError,
)
from lipgate_models.media.timeline import MAX_GAP_S, AudioTimeline

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, VideoFrame, VideoStream
    from av.container import InputContainer

_MATROSKA_SIGNATURE = b"\x1aE\xdf\xa3"
_CONTAINER_SIGNATURES = (
    *(b"OggS\0", b"fLaC", _MATROSKA_SIGNATURE, b"ID3", b"RIFF", b"BW64", b"FORM", b"caff", b".snd", b"wvpk", b"#!AMR"),
    *(b"NIST_1A", b"FLV\1", b"riff.\x91\xcf\x11", b"0&\xb2u\x8ef\xcf\x11"),  # the last two: Wave64 and ASF
)
_UNTIMED_FORMATS = ("mp3", "aac", "wav", "w64")  # FFmpeg derives their timestamps from packet sizes or counts
_EXACT_DURATION_FORMATS = ("flac", "mov", "matroska", "wav", "aiff")
_DURATION_TOLERANCE_S = 0.15  # for codec padding
_DEFAULT_FPS = 25
_MAX_FRAME_REORDERING_S = 0.5  # A larger step back in a video's timestamps starts a new time base.
_MAX_PIXEL_ASPECT_RATIO = 8


class _DisplayMatrix(NamedTuple):
    """The contribution of each stored coordinate to each displayed one: a rotation, a reflection, or both."""

    x_to_x: int = 1
    x_to_y: int = 0
    y_to_x: int = 0
    y_to_y: int = 1


def import_av(purpose: str) -> ModuleType:
    """Return the `av` module, or raise `ResourceError` saying that `purpose` needs it."""
    try:
        import av
    except ImportError:
        python = shlex.quote(sys.executable)
        command = f"{python} -m pip install av" if find_spec("pip") else f"uv pip install --python {python} av"
        raise ResourceError(f"{purpose} needs PyAV: run `{command}` (WAV and raw PCM work without it)") from None
    return av


def has_container_signature(header: bytes) -> bool:
    """Return True if `header` has the signature of a container format, and so does not start raw PCM."""
    return header.startswith(_CONTAINER_SIGNATURES) or _is_mp4(header)


def open_ffmpeg_track(source: MediaSource) -> AudioTrack:
    """Open the first audio track of `source`. Its late start in a video, and gaps in its timestamps, are silence."""
    container = _open_container(source, unknown_format_hint="; for raw 16-bit PCM, give its --rate")
    if not container.streams.audio:
        raise source.make_error("has no audio track", NoAudioTrackError)
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise source.make_error("is damaged, or its audio has an unsupported encoding; export it as 16-bit PCM")
    if not stream.codec_context.sample_rate:
        raise source.make_error("is truncated or damaged: its audio track cannot be decoded; export it again")
    origin_s = _get_origin_s(container)
    duration_s = _get_declared_duration_s(container, stream)
    if duration_s and origin_s is not None and stream.start_time is not None:
        duration_s += float(stream.start_time * (stream.time_base or 0)) - origin_s
    blocks = _read_blocks(source, container, origin_s, duration_s)
    return AudioTrack(stream.codec_context.sample_rate, duration_s, blocks)


def video_frames(location: MediaLocation) -> Iterator[tuple[float, ByteArray]]:
    """Yield each frame's time and its (height, width, 3) RGB image, upright and with square pixels.

    Times are seconds from the first sample that `read_audio` returns. Raises `NoVideoTrackError` for an audio file, and
    `MediaError` for a damaged one.
    """
    with closing(MediaSource(location)) as source, _open_container(source) as container:
        import av

        if (stream := _find_video_stream(container)) is None:
            raise source.make_error("has no video track", NoVideoTrackError)
        pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        if not 1 / _MAX_PIXEL_ASPECT_RATIO <= pixel_aspect_ratio <= _MAX_PIXEL_ASPECT_RATIO:
            raise source.make_error(f"is damaged: its pixel aspect ratio is {pixel_aspect_ratio:g}; export it again")
        display_matrix = None
        try:
            for time_s, frame in _decode_video(container, stream):
                display_matrix = display_matrix or _get_display_matrix(frame)
                yield time_s, _convert_to_rgb(frame, pixel_aspect_ratio, display_matrix)
        except av.FFmpegError:
            raise source.make_error("is truncated or damaged; copy it again") from None


def _is_mp4(header: bytes) -> bool:
    return header[4:8] == b"ftyp"


def _open_container(source: MediaSource, unknown_format_hint: str = "") -> InputContainer:
    av = import_av(f"reading {source.label}")
    header = source.peek(8)
    if not header:
        raise source.make_error("is empty")
    if source.seekable():
        if header.startswith(b"OggS") and not truncation.has_complete_ogg_page(source):
            raise source.make_error("is truncated in the middle of an Ogg page; copy it again")
        if header.startswith(_MATROSKA_SIGNATURE) and not truncation.has_complete_matroska_element(source):
            raise source.make_error("is truncated in the middle of a WebM or Matroska block; copy it again")
    elif _is_mp4(header):  # Its index may come last.
        source.spool_to_disk()
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
        container: InputContainer = av.open(source, "r", container_options={"protocol_whitelist": "none"})
    except av.FFmpegError:
        if has_container_signature(header) or header.startswith(b"OggS"):
            cause = "is truncated or damaged: its header or index is incomplete; copy it again"
        else:
            cause = f"is not audio or video in a known format{unknown_format_hint}"
        raise source.make_error(cause) from None
    return container


def _find_video_stream(container: InputContainer) -> VideoStream | None:
    from av.stream import Disposition

    cover_art = Disposition.attached_pic
    return next((stream for stream in container.streams.video if cover_art not in stream.disposition), None)


def _get_origin_s(container: InputContainer) -> float | None:
    """Return the timestamp at which the earlier of the video and the audio starts, or None without both tracks."""
    video_stream = _find_video_stream(container)
    if video_stream is None or not container.streams.audio:
        return None
    video_start_s, audio_start_s = (
        float((stream.start_time or 0) * (stream.time_base or 0))
        for stream in (video_stream, container.streams.audio[0])
    )
    if audio_start_s < 0 <= video_start_s:  # Audio before time 0 only primes the decoder.
        return 0.0
    return min(video_start_s, audio_start_s)


def _get_declared_duration_s(container: InputContainer, stream: AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if container.duration and len(container.streams) == 1:
        duration_us = container.duration - max(container.start_time or 0, 0)
        return duration_us / 1e6
    return None


def _is_duration_exact(source: MediaSource, container: InputContainer) -> bool:
    """Return False where FFmpeg estimates the duration from the bit rate."""
    if container.format.name == "mp3":
        return source.seekable() and truncation.has_xing_header(source)
    return container.format.name.split(",")[0] in _EXACT_DURATION_FORMATS


def _read_blocks(
    source: MediaSource, container: InputContainer, origin_s: float | None, declared_s: float | None
) -> Iterator[AudioBlock]:
    import av

    has_timestamps = container.format.name not in _UNTIMED_FORMATS
    timeline = AudioTimeline(origin_s, bool(container.format.flags & av.format.Flags.ts_discont.value))
    # A pipe needs low latency. A file is converted in large blocks, which is much cheaper.
    converter = _BlockConverter(min_block_samples=BLOCK_SAMPLES if source.seekable() else 1)
    with container:
        try:
            for frame in _decode_audio(container, container.streams.audio[0]):
                correction_s = timeline.add_frame(frame.time if has_timestamps else None, frame.samples / frame.rate)
                if correction_s > MAX_GAP_S:
                    raise source.make_error(
                        f"has a gap of {correction_s:.0f} s in its audio timestamps; the limit is {MAX_GAP_S} s"
                    )
                yield from converter.convert_frame(frame, round(correction_s * frame.rate))
            yield from converter.flush_frames()
        except av.FFmpegError:
            raise source.make_error(
                f"is truncated or damaged after {timeline.position_s:.2f} s; copy it again"
            ) from None
        decoded_s = timeline.position_s
        if declared_s and decoded_s < declared_s - _DURATION_TOLERANCE_S and _is_duration_exact(source, container):
            raise source.make_truncation_error(decoded_s, declared_s)


def _decode_audio(container: InputContainer, stream: AudioStream) -> Iterator[AudioFrame]:
    import av

    decode_packet = stream.codec_context.decode
    for packet in container.demux(stream):
        try:
            yield from decode_packet(packet)
        except av.InvalidDataError:
            if container.format.name != "mp3":  # Tags and padding often lie between MP3 frames.
                raise


class _BlockConverter:
    """Merges decoded frames into float blocks of at least `min_block_samples`."""

    def __init__(self, min_block_samples: int) -> None:
        self._min_block_samples = min_block_samples
        self._reset_state()

    def convert_frame(self, frame: AudioFrame, correction_samples: int) -> Iterator[AudioBlock]:
        """Insert `correction_samples` of silence before `frame` or, if that is negative, drop its first samples."""
        frame.pts = None
        if correction_samples:
            yield from self.flush_frames()
            channel_names = _get_channel_names(frame)
            for remaining_samples in range(correction_samples, 0, -BLOCK_SAMPLES):
                silence = np.zeros((len(channel_names), min(remaining_samples, BLOCK_SAMPLES)), np.float32)
                yield AudioBlock(silence, frame.rate, channel_names)
        try:
            self._fifo.write(frame)
        except ValueError:  # The format changed, as it does in concatenated files.
            yield from self.flush_frames()
            self._fifo.write(frame)
        if correction_samples < 0:
            self._fifo.read(-correction_samples, partial=True)
        if self._fifo.samples >= self._min_block_samples:
            yield from self._read_blocks()

    def flush_frames(self) -> Iterator[AudioBlock]:
        yield from self._read_blocks()
        self._reset_state()

    def _reset_state(self) -> None:
        import av

        self._fifo = av.AudioFifo()
        self._resampler = av.AudioResampler("fltp")  # It changes only the sample format, and so has no delay.

    def _read_blocks(self) -> Iterator[AudioBlock]:
        for frame in self._resampler.resample(self._fifo.read()) if self._fifo.samples else ():
            planes = [np.frombuffer(memoryview(plane), np.float32, frame.samples) for plane in frame.planes]
            yield AudioBlock(np.stack(planes), frame.rate, _get_channel_names(frame))


def _get_channel_names(frame: AudioFrame) -> tuple[str, ...]:
    return tuple(channel.name for channel in frame.layout.channels)


def _decode_video(container: InputContainer, stream: VideoStream) -> Iterator[tuple[float, VideoFrame]]:
    """Yield each frame and its time in seconds from the origin."""
    origin_s = _get_origin_s(container)
    frame_interval_s = 1 / float(stream.guessed_rate or _DEFAULT_FPS)
    previous_timestamp_s = -np.inf
    next_time_s = 0.0
    for index, frame in enumerate(container.decode(stream)):
        timestamp_s = index * frame_interval_s if frame.time is None else frame.time
        if origin_s is None or timestamp_s < previous_timestamp_s - _MAX_FRAME_REORDERING_S:
            origin_s = timestamp_s - next_time_s
        yield timestamp_s - origin_s, frame
        previous_timestamp_s = timestamp_s
        next_time_s = timestamp_s - origin_s + frame_interval_s


def _get_display_matrix(frame: VideoFrame) -> _DisplayMatrix:
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return _DisplayMatrix()
    return _DisplayMatrix(*np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].ravel().tolist())


def _convert_to_rgb(frame: VideoFrame, pixel_aspect_ratio: float, matrix: _DisplayMatrix) -> ByteArray:
    """Stretch `frame` to square pixels, and apply `matrix`, rounded to a multiple of 90 degrees."""
    image = frame.to_ndarray(
        format="rgb24",
        width=round(frame.width * max(pixel_aspect_ratio, 1)),
        height=round(frame.height / min(pixel_aspect_ratio, 1)),
    )
    if abs(matrix.x_to_y) > abs(matrix.x_to_x):
        image = image.swapaxes(0, 1)
        axis_scales = (matrix.x_to_y, matrix.y_to_x)
    else:
        axis_scales = (matrix.y_to_y, matrix.x_to_x)
    flipped_axes = tuple(axis for axis, scale in enumerate(axis_scales) if scale < 0)
    return np.ascontiguousarray(np.flip(image, flipped_axes), np.uint8)
