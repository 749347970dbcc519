"""Writers of mouth cues in the four file formats of Rhubarb Lip Sync."""

import html
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import IO, NamedTuple

from lipgate_edge.export.motion_source import MotionSource
from lipgate_edge.export.options import ExportOptions
from lipgate_models.face import mouth_shapes
from lipgate_models.io.atomic import copy_from_start, open_temporary_file
from lipgate_models.lipsync import FPS

_CLOSED_SHAPE = "A"
_REST_SHAPE = "X"
_INVALID_XML_PATTERN = "[\x00-\x1f\ud800-\udfff\ufffe\uffff]"  # a file name may contain these characters


class _MouthCue(NamedTuple):
    """Times are in centiseconds, which is Rhubarb's resolution."""

    start_cs: int
    end_cs: int
    shape: str


class _DocumentTemplate(NamedTuple):
    header: str  # formatted with the quoted audio path and the duration
    cue: str  # formatted with the start, the end and the shape
    separator: str
    footer: str


_JSON_TEMPLATE = _DocumentTemplate(
    header='{\n  "metadata": {\n    "soundFile": %s,\n    "duration": %.2f\n  },\n  "mouthCues": [\n',
    cue='    { "start": %.2f, "end": %.2f, "value": "%s" }',
    separator=",\n",
    footer="\n  ]\n}\n",
)
_XML_TEMPLATE = _DocumentTemplate(
    header=(
        '<?xml version="1.0" encoding="utf-8"?>\n<rhubarbResult>\n  <metadata>\n    <soundFile>%s</soundFile>\n'
        "    <duration>%.2f</duration>\n  </metadata>\n  <mouthCues>\n"
    ),
    cue='    <mouthCue start="%.2f" end="%.2f">%s</mouthCue>\n',
    separator="",
    footer="  </mouthCues>\n</rhubarbResult>\n",
)


def write_tsv(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    for cue in _iter_cues(source, options):
        file.write(f"{cue.start_cs / 100:.2f}\t{cue.shape}\n".encode())
    file.write(f"{_get_duration_cs(source) / 100:.2f}\t{_get_rest_shape(options)}\n".encode())


def write_json(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    _write_document(source, file, options, _JSON_TEMPLATE, json.dumps(source.audio_path))


def write_xml(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    quoted_path = html.escape(re.sub(_INVALID_XML_PATTERN, "?", source.audio_path))
    _write_document(source, file, options, _XML_TEMPLATE, quoted_path)


def write_dat(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    """Write a switch file for Moho and OpenToonz."""
    shape_names = mouth_shapes.PRESTON_BLAIR_NAMES if options.preston_blair else {}
    file.write(b"MohoSwitch1\n")
    for frame_number, shape in _iter_keyframes(source, options):
        file.write(f"{frame_number} {shape_names.get(shape, shape)}\n".encode())


def _write_document(
    source: MotionSource, file: IO[bytes], options: ExportOptions, template: _DocumentTemplate, quoted_path: str
) -> None:
    # The header contains the duration, which is known only after the last cue.
    with open_temporary_file() as body:
        for cue in _iter_cues(source, options):
            separator = template.separator if cue.start_cs else ""
            body.write((separator + template.cue % (cue.start_cs / 100, cue.end_cs / 100, cue.shape)).encode())
        file.write((template.header % (quoted_path, _get_duration_cs(source) / 100)).encode())
        copy_from_start(body, file)
    file.write(template.footer.encode())


def _iter_cues(source: MotionSource, options: ExportOptions) -> Iterator[_MouthCue]:
    """Yield contiguous cues that cover the recording. There is always at least one."""
    start_cs = 0
    shape = ""
    for frame_index, next_shape in mouth_shapes.generate_cues(source.iter_motion(), options.extended_shapes):
        next_start_cs = frame_index * 100 // FPS
        if shape:
            yield _MouthCue(start_cs, next_start_cs, shape)
        start_cs = next_start_cs
        shape = next_shape
    yield _MouthCue(start_cs, _get_duration_cs(source), shape or _get_rest_shape(options))


def _iter_keyframes(source: MotionSource, options: ExportOptions) -> Iterator[tuple[int, str]]:
    """Yield strictly increasing 1-based frame numbers at `options.fps`, each with its shape.

    If several cues start within one frame, it shows a closure if there is one, and otherwise the first cue. The last
    of them is deferred to the next frame, unless another cue starts there.
    """

    def get_frame_number(time_cs: int) -> int:
        return 1 + int(time_cs * options.fps / 100)

    previous_frame = 0
    deferred_shape = None
    for frame_number, cues in groupby(_iter_cues(source, options), lambda cue: get_frame_number(cue.start_cs)):
        if deferred_shape and frame_number > previous_frame + 1:
            yield previous_frame + 1, deferred_shape
        shapes = [cue.shape for cue in cues]
        shape = _CLOSED_SHAPE if _CLOSED_SHAPE in shapes else shapes[0]
        yield frame_number, shape
        previous_frame = frame_number
        deferred_shape = shapes[-1] if shapes[-1] != shape else None
    end_frame = max(get_frame_number(_get_duration_cs(source)), previous_frame + 1)
    if deferred_shape and end_frame > previous_frame + 1:
        yield previous_frame + 1, deferred_shape
    yield end_frame, _get_rest_shape(options)


def _get_duration_cs(source: MotionSource) -> int:
    return source.sample_count * 100 // source.sample_rate


def _get_rest_shape(options: ExportOptions) -> str:
    return _REST_SHAPE if _REST_SHAPE in options.extended_shapes else _CLOSED_SHAPE
