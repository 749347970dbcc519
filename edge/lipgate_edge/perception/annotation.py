"""Writes a copy of a video or photo with a bounding box around the face, labelled with the emotion."""

from bisect import bisect_right
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageDraw

from lipgate_edge.avatar.captions import CaptionRenderer
from lipgate_edge.perception import media_files
from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.emotion import EmotionRecording, EmotionSpan
from lipgate_models.io.atomic import open_atomic
from lipgate_models.media import import_av

_PHOTO_SUFFIXES = (".png", ".jpg", ".jpeg")
_PHOTO_FRAME_TIMES_S = (0.0, 1.0)  # A photo becomes a video of two frames.
_BOX_COLOUR = (255, 200, 40)
_MIN_LINE_WIDTH_PX = 2
_IMAGE_TO_LINE_WIDTH_RATIO = 160
_LABEL_GAP_PX = 2
_NOMINAL_FPS = 25
_TIME_BASE_S = Fraction(1, 90000)


class EmotionAnnotator:
    def __init__(self, recording: EmotionRecording, spans: list[EmotionSpan], image_size: tuple[int, int]) -> None:
        self._face_times = np.array(recording.face_times)
        self._box_coordinates = np.array(recording.face_boxes).T  # rows: left, top, right, bottom
        self._spans = spans
        self._span_starts = [span.start for span in spans]
        self._caption_renderer = CaptionRenderer(image_size)

    def annotate_frame(self, frame_time: float, pixels: RgbImage) -> Image.Image:
        """Draw the label above the face's box, or in the top left corner if no face is visible."""
        image = Image.fromarray(pixels)
        anchor = (0, 0)
        if box := self._interpolate_box(frame_time):
            line_width = max(_MIN_LINE_WIDTH_PX, min(image.size) // _IMAGE_TO_LINE_WIDTH_RATIO)
            ImageDraw.Draw(image).rectangle(box, outline=_BOX_COLOUR, width=line_width)
            anchor = (box[0], box[1])
        prediction = self._spans[max(bisect_right(self._span_starts, frame_time) - 1, 0)].prediction
        if prediction.emotion:
            text = f"{prediction.emotion} {prediction.scores[prediction.emotion]:.0%}"
            label = self._caption_renderer.draw_page(self._caption_renderer.paginate_text(text)[0])
            left = max(0, min(anchor[0], image.width - label.width))
            top = max(0, anchor[1] - label.height - _LABEL_GAP_PX)
            image.paste(label, (left, top), label)
        return image

    def _interpolate_box(self, frame_time: float) -> list[int] | None:
        if not len(self._face_times):
            return None
        if np.abs(self._face_times - frame_time).min() > media_files.FACE_SAMPLE_INTERVAL_S:
            return None
        return [round(float(np.interp(frame_time, self._face_times, values))) for values in self._box_coordinates]


def write_annotated_copy(
    input_path: Path, recording: EmotionRecording, spans: list[EmotionSpan], output_path: Path
) -> None:
    """Write an MP4, or for a photo a PNG or JPEG. Raises `InputError` for an audio file or another output suffix."""
    photo = media_files.read_photo(input_path)
    if photo is None:
        frames = media_files.read_frames(input_path)
    else:
        frames = ((frame_time, photo) for frame_time in _PHOTO_FRAME_TIMES_S)
    if (first_frame := next(frames, None)) is None:
        raise InputError(f"{input_path} has no video track to draw on; omit -o")
    suffix = output_path.suffix.lower()
    if suffix != ".mp4" and (photo is None or suffix not in _PHOTO_SUFFIXES):
        raise InputError(f"cannot write {output_path}: name an .mp4 file, or for a photo a .png or .jpg")
    height, width = first_frame[1].shape[:2]
    annotator = EmotionAnnotator(recording, spans, (width, height))
    with open_atomic(output_path) as file:
        if suffix == ".mp4":
            annotated_frames = (
                (frame_time, annotator.annotate_frame(frame_time, pixels))
                for frame_time, pixels in chain([first_frame], frames)
            )
            _write_mp4(file, annotated_frames, (width, height), recording.voice.samples if recording.voice else None)
        else:
            annotator.annotate_frame(*first_frame).save(file, Image.registered_extensions()[suffix])


def _write_mp4(
    file: IO[bytes], frames: Iterable[tuple[float, Image.Image]], size: tuple[int, int], samples: FloatArray | None
) -> None:
    av = import_av("writing an MP4")
    width, height = size
    with av.open(file, "w", format="mp4") as container:
        video_stream = container.add_stream(
            "h264", _NOMINAL_FPS, {"preset": "veryfast", "crf": "20"}, pix_fmt="yuv420p"
        )
        video_stream.time_base = _TIME_BASE_S
        encoder = video_stream.codec_context
        encoder.time_base = _TIME_BASE_S
        encoder.width = width + width % 2  # yuv420p needs even dimensions.
        encoder.height = height + height % 2
        if samples is not None:
            audio_stream = container.add_stream("aac", SAMPLE_RATE, layout="mono")
            audio_frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "fltp", "mono")
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.pts = 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode(None)])
        pts = -1
        for frame_time, image in frames:
            pts = max(round(frame_time / _TIME_BASE_S), pts + 1)
            video_frame = av.VideoFrame.from_image(image)
            video_frame.pts = pts
            video_frame.time_base = _TIME_BASE_S
            container.mux(video_stream.encode(video_frame))
        container.mux(video_stream.encode(None))
