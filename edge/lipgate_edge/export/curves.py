"""Writers of animation curves: landmark and viseme CSV, Live Link Face CSV, and MPEG-4 FAP files."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import PurePath
from typing import IO

import numpy as np
from numpy.typing import NDArray

from lipgate_edge.export.motion_source import MotionSource
from lipgate_edge.export.options import ExportOptions
from lipgate_models.array_types import FloatArray
from lipgate_models.face import blendshapes, faps, landmarks, visemes
from lipgate_models.io.atomic import copy_from_start, open_temporary_file

_FIXED_POINT_SCALE = 10_000  # four decimal places
_MAX_FIXED_POINT_VALUE = 3 * _FIXED_POINT_SCALE
_TIMECODE_FPS = 60
_TIMECODE_RADICES = (10**6, 60, 60, _TIMECODE_FPS, 1000)  # hours, minutes, seconds, frames, thousandths of a frame
_FAP_FILE_VERSION = "2.1"
_MAX_FAP_NAME_CHARACTERS = 200


def write_landmarks(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    file.write(_format_header("t", *(f"{axis}{index}" for index in range(landmarks.LANDMARK_COUNT) for axis in "xy")))
    for frame_indices, motion in source.iter_frames(options):
        file.write(format_csv_rows(_format_times(frame_indices, options.fps), landmarks.compute_landmarks(motion)))


def write_visemes(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    file.write(_format_header("t", *visemes.NAMES))
    for frame_indices, motion in source.iter_frames(options):
        file.write(format_csv_rows(_format_times(frame_indices, options.fps), visemes.compute_weights(motion)))


def write_arkit(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    """Write the CSV file of a Live Link Face recording."""
    column_names = [name[0].upper() + name[1:] for name in (*blendshapes.NAMES, *blendshapes.ROTATION_NAMES)]
    file.write(_format_header("Timecode", "BlendShapeCount", *column_names))
    prefix_template = b"%02d:%02d:%02d:%02d.%03d," + str(len(column_names)).encode()
    for frame_indices, motion in source.iter_frames(options):
        milliframes = np.rint(np.array(frame_indices) * (1000 * _TIMECODE_FPS / options.fps)).astype(np.int64)
        timecode_fields = [field.tolist() for field in np.unravel_index(milliframes, _TIMECODE_RADICES)]
        prefixes = [prefix_template % timecode for timecode in zip(*timecode_fields, strict=True)]
        values = np.hstack([blendshapes.compute_weights(motion), blendshapes.compute_rotations(motion)])
        file.write(format_csv_rows(prefixes, values))


def write_fap(source: MotionSource, file: IO[bytes], options: ExportOptions) -> None:
    """Write the dialect that both Xface and Greta read: 68 mask flags, integer values, and no high-level FAPs."""
    mask = ["0"] * (faps.FIRST_FAP_NUMBER - 1) + [str(int(is_driven)) for is_driven in faps.IS_DRIVEN]
    frame_template = " ".join(mask).encode() + b"\n%d" + b" %d" * int(faps.IS_DRIVEN.sum()) + b"\n"
    frame_count = 0
    # The header contains the frame count, which is known only after the last frame.
    with open_temporary_file() as body:
        for frame_indices, motion in source.iter_frames(options):
            values = np.rint(faps.compute_faps(motion)[:, faps.IS_DRIVEN]).astype(int)
            rows = np.column_stack([frame_indices, values])
            body.write((frame_template * len(rows)) % tuple(rows.ravel().tolist()))
            frame_count = frame_indices.stop
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", PurePath(source.audio_path).stem)[:_MAX_FAP_NAME_CHARACTERS] or "speech"
        file.write(f"{_FAP_FILE_VERSION} {name} {options.fps:g} {frame_count}\n".encode())
        copy_from_start(body, file)


def format_csv_rows(prefixes: Sequence[bytes], values: FloatArray) -> bytes:
    """Return one line for each prefix, followed by its row of `values`, clipped to [-3, 3] with four decimal places.

    The cells come from a lookup table, which is about 50 times faster than formatting each number.
    """
    row_count = len(prefixes)
    indices = (values.reshape(row_count, -1) * _FIXED_POINT_SCALE + (_MAX_FIXED_POINT_VALUE + 0.5)).astype(np.intp)
    cells = _build_cell_table().take(indices, mode="clip")
    fragments = [b"\n"] * (3 * row_count)  # prefix, cells and newline of each row
    fragments[0::3] = prefixes
    fragments[1::3] = cells.view(f"V{cells[0].nbytes}").ravel().tolist()
    return b"".join(fragments)


@cache
def _build_cell_table() -> NDArray[np.uint64]:
    """Return the eight ASCII bytes of each fixed-point value in increasing order, such as ",-1.2345" or ",1.23450"."""
    magnitudes = np.arange(_MAX_FIXED_POINT_VALUE + 1)
    digits = np.column_stack([magnitudes // 10**exponent % 10 for exponent in (4, 3, 2, 1, 0)]).astype(np.uint8)
    positive_cells = np.tile(np.frombuffer(b",0.00000", np.uint8), (len(magnitudes), 1))
    positive_cells[:, [1, 3, 4, 5, 6]] += digits
    negative_cells = np.tile(np.frombuffer(b",-0.0000", np.uint8), (len(magnitudes), 1))
    negative_cells[:, [2, 4, 5, 6, 7]] += digits
    return np.concatenate([negative_cells[:0:-1], positive_cells]).view(np.uint64).ravel()


def _format_header(*column_names: str) -> bytes:
    return ",".join(column_names).encode() + b"\n"


def _format_times(frame_indices: Iterable[int], fps: float) -> list[bytes]:
    return [b"%.4f" % (index / fps) for index in frame_indices]
