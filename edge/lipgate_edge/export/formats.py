"""The table of export formats. Writers are imported on use, because `lipgate animate --help` imports this module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from lipgate_edge.export.options import ExportOptions

if TYPE_CHECKING:
    from lipgate_edge.export.motion_source import MotionSource

type FormatWriter = Callable[[MotionSource, IO[bytes], ExportOptions], None]


@dataclass(frozen=True)
class ExportFormat:
    name: str
    suffix: str
    import_writer: Callable[[], FormatWriter]
    default_fps: float
    max_fps: float = 240
    is_video: bool = False


def _import_mp4_writer() -> FormatWriter:
    from lipgate_edge.export.video import write_mp4

    return write_mp4


def _import_gif_writer() -> FormatWriter:
    from lipgate_edge.export.video import write_gif

    return write_gif


def _import_landmarks_writer() -> FormatWriter:
    from lipgate_edge.export.curves import write_landmarks

    return write_landmarks


def _import_visemes_writer() -> FormatWriter:
    from lipgate_edge.export.curves import write_visemes

    return write_visemes


def _import_arkit_writer() -> FormatWriter:
    from lipgate_edge.export.curves import write_arkit

    return write_arkit


def _import_fap_writer() -> FormatWriter:
    from lipgate_edge.export.curves import write_fap

    return write_fap


def _import_tsv_writer() -> FormatWriter:
    from lipgate_edge.export.cues import write_tsv

    return write_tsv


def _import_json_writer() -> FormatWriter:
    from lipgate_edge.export.cues import write_json

    return write_json


def _import_xml_writer() -> FormatWriter:
    from lipgate_edge.export.cues import write_xml

    return write_xml


def _import_dat_writer() -> FormatWriter:
    from lipgate_edge.export.cues import write_dat

    return write_dat


# If several formats share a suffix, that suffix selects the first.
EXPORT_FORMATS = {
    export_format.name: export_format
    for export_format in (
        ExportFormat("mp4", ".mp4", _import_mp4_writer, default_fps=30, is_video=True),
        # Browsers slow down a GIF that exceeds 50 fps.
        ExportFormat("gif", ".gif", _import_gif_writer, default_fps=25, max_fps=50, is_video=True),
        ExportFormat("landmarks", ".csv", _import_landmarks_writer, default_fps=50),
        ExportFormat("visemes", ".csv", _import_visemes_writer, default_fps=50),
        ExportFormat("arkit", ".csv", _import_arkit_writer, default_fps=60),
        ExportFormat("fap", ".fap", _import_fap_writer, default_fps=25),
        ExportFormat("rhubarb-tsv", ".tsv", _import_tsv_writer, default_fps=50),
        ExportFormat("rhubarb-json", ".json", _import_json_writer, default_fps=50),
        ExportFormat("rhubarb-xml", ".xml", _import_xml_writer, default_fps=50),
        ExportFormat("rhubarb-dat", ".dat", _import_dat_writer, default_fps=24),
    )
}
