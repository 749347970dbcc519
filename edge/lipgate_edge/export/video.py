"""Writers of the rendered avatar: MP4 with audio, and GIF."""

from collections.abc import Iterator
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

from lipgate_edge.avatar.base import Avatar, Pixels
from lipgate_edge.boxes import get_slices
from lipgate_edge.export.motion_source import MotionSource
from lipgate_edge.export.options import ExportOptions
from lipgate_models.array_types import FloatArray
from lipgate_models.face.visemes import POSES
from lipgate_models.media import import_av
from lipgate_models.rig import make_pose

SYNTHETIC_MEDIA_COMMENT = "Synthetic video: a face animated from audio by lipgate"

_AAC_SAMPLE_RATE_HZ = 48000
_AAC_BIT_RATE = 96000
_MAX_FPS_DENOMINATOR = 1001  # allows NTSC rates such as 30000/1001
_FFMPEG_BT709 = 1  # the value of BT.709 in FFmpeg's enums for primaries, transfer function and matrix

_GIF_PALETTE_SIZE = 256
_GIF_TRANSPARENT_INDEX = _GIF_PALETTE_SIZE - 1
_GIF_DO_NOT_DISPOSE = 1
_GIF_TRAILER = b";"
_MAX_PALETTE_SAMPLES = 200_000


def write_mp4(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    av = import_av("writing an MP4")
    avatar = _require_avatar(options)
    # Opened by path, because `faststart` makes FFmpeg reopen the file to move its index to the front.
    with av.open(f"file:{file.name}", "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = SYNTHETIC_MEDIA_COMMENT
        frame_rate = Fraction(options.fps).limit_denominator(_MAX_FPS_DENOMINATOR)
        video_stream = container.add_stream("h264", frame_rate, {"preset": "veryfast", "crf": "18"}, pix_fmt="yuv420p")
        encoder = video_stream.codec_context
        encoder.width, encoder.height = avatar.size
        encoder.color_primaries = _FFMPEG_BT709
        encoder.color_trc = _FFMPEG_BT709
        encoder.colorspace = _FFMPEG_BT709
        audio_stream = container.add_stream(
            "aac", _AAC_SAMPLE_RATE_HZ, {"aac_coder": "fast"}, layout="mono", bit_rate=_AAC_BIT_RATE
        )

        def encode_audio(samples: FloatArray) -> None:
            audio_frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "fltp", "mono")
            audio_frame.sample_rate = source.sample_rate
            audio_frame.time_base = Fraction(1, source.sample_rate)
            audio_frame.pts = source.sample_count - len(samples)
            container.mux(audio_stream.encode(audio_frame))

        source.audio_listeners.append(encode_audio)
        reformatter = av.video.reformatter.VideoReformatter()
        video_frame = None
        for frame_index, pixels in _render_frames(source, avatar, options):
            if video_frame is None or avatar.changed:
                rgb_frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
                video_frame = reformatter.reformat(rgb_frame, format="yuv420p", dst_colorspace="ITU709")
            video_frame.pts = frame_index
            video_frame.time_base = 1 / frame_rate
            container.mux(video_stream.encode(video_frame))
        container.mux(video_stream.encode(None))
        container.mux(audio_stream.encode(None))


def write_gif(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    """Write each frame as a delta from the previous one. Pillow's own writer would keep all frames in memory."""
    avatar = _require_avatar(options)
    palette = _build_palette(avatar)
    header_image = Image.new("P", avatar.size)
    header_image.putpalette(bytes(palette.getpalette() or ()).ljust(3 * _GIF_PALETTE_SIZE, b"\0"))
    header_info = {"loop": 0, "comment": SYNTHETIC_MEDIA_COMMENT, "optimize": False}
    header_chunks, _ = GifImagePlugin.getheader(header_image, info=header_info)
    file.writelines(header_chunks)

    width, height = avatar.size
    displayed_indices = np.full((height, width), _GIF_TRANSPARENT_INDEX, np.uint8)
    for frame_index, pixels in _render_frames(source, avatar, options):
        box = avatar.changed or (0, 0, 1, 1)  # an unchanged frame is written as one transparent pixel
        if frame_index == 0:
            box = (0, 0, width, height)
        region = get_slices(box)
        indices = np.asarray(Image.fromarray(pixels[region]).quantize(palette=palette, dither=Image.Dither.NONE))
        delta = np.where(indices == displayed_indices[region], np.uint8(_GIF_TRANSPARENT_INDEX), indices)
        displayed_indices[region] = indices
        # GIF durations are whole centiseconds. Rounding both endpoints prevents cumulative drift.
        duration_cs = round(100 * (frame_index + 1) / options.fps) - round(100 * frame_index / options.fps)
        chunks = GifImagePlugin.getdata(
            Image.fromarray(delta),
            box[:2],
            duration=10 * duration_cs,
            transparency=_GIF_TRANSPARENT_INDEX,
            disposal=_GIF_DO_NOT_DISPOSE,
        )
        file.writelines(chunks)
        chunks.clear()  # Pillow stores this list in a class attribute, which only the cyclic collector frees
    file.write(_GIF_TRAILER)


def _require_avatar(options: ExportOptions) -> Avatar:
    if options.avatar is None:
        raise ValueError("options.avatar is None, but a video format requires an avatar")
    return options.avatar


def _render_frames(source: MotionSource, avatar: Avatar, options: ExportOptions) -> Iterator[tuple[int, Pixels]]:
    for frame_indices, block in source.iter_frames(options):
        for frame_index, motion in zip(frame_indices, block, strict=True):
            yield frame_index, avatar.render(motion)


def _build_palette(avatar: Avatar) -> Image.Image:
    """Return one palette for all frames, which prevents flicker. The mouth and eyes are sampled in several poses."""
    samples = [avatar.render(make_pose()).reshape(-1, 3).copy()]
    for motion in (*POSES.values(), make_pose(blink=1)):
        pixels = avatar.render(motion)
        if avatar.changed:
            samples.append(pixels[get_slices(avatar.changed)].reshape(-1, 3).copy())
    colours = np.concatenate(samples)
    stride = len(colours) // _MAX_PALETTE_SAMPLES + 1
    return Image.fromarray(colours[None, ::stride]).quantize(colors=_GIF_PALETTE_SIZE - 1, kmeans=2)
