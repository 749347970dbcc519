"""Export of a list of audio files. A file that fails leaves no output, and does not stop the others."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from lipgate_edge.export.formats import ExportFormat
from lipgate_edge.export.motion_source import MotionSource
from lipgate_edge.export.options import ExportOptions
from lipgate_errors import LipgateError
from lipgate_models.io.atomic import open_atomic
from lipgate_models.lipsync import LipSync
from lipgate_models.media import MediaError, open_audio

PROGRESS_DELAY_S = 1.0  # a shorter batch shows no progress bar, and does not import tqdm
_MAX_LABEL_CHARACTERS = 30


class ExportJob(NamedTuple):
    input_path: str  # "-" for standard input
    output_path: Path
    plot_path: Path | None = None


class ExportResult(NamedTuple):
    input_path: str
    output_path: str | None = None
    duration_s: float = 0.0
    is_silent: bool = False
    error: str | None = None

    def to_json_object(self) -> dict[str, object]:
        """Return the object that `lipgate animate --json` prints."""
        return {
            "input": self.input_path,
            "output": self.output_path,
            "seconds": self.duration_s,
            "silent": self.is_silent,
            "error": self.error,
        }


def run_export_jobs(
    jobs: Sequence[ExportJob],
    export_format: ExportFormat,
    options: ExportOptions,
    create_lip_sync: Callable[[int], LipSync] = LipSync,
    raw_sample_rate: int | None = None,
    show_progress: bool = False,
) -> Iterator[ExportResult]:
    """Yield a result for each job. `raw_sample_rate` applies to inputs that are raw PCM.

    An unreadable input is reported in its result. Other errors, such as a full disk, affect every job and are raised.
    """
    create_lip_sync = lru_cache(maxsize=4)(create_lip_sync)
    progress_bar = _ProgressBar(len(jobs), show_progress)
    try:
        for job in jobs:
            result = _run_job(job, export_format, options, create_lip_sync, raw_sample_rate, progress_bar)
            progress_bar.completed_count += 1
            if result.error or result.is_silent:  # the caller prints a message for these
                progress_bar.close()
            yield result
    finally:
        progress_bar.close()


def _run_job(
    job: ExportJob,
    export_format: ExportFormat,
    options: ExportOptions,
    create_lip_sync: Callable[[int], LipSync],
    raw_sample_rate: int | None,
    progress_bar: _ProgressBar,
) -> ExportResult:
    try:
        audio = open_audio(job.input_path, raw_sample_rate)
    except (LipgateError, OSError) as error:
        return ExportResult(job.input_path, error=str(error))
    try:
        with audio, ExitStack() as output_files:
            audio_path = "" if job.input_path == "-" else os.path.abspath(job.input_path)
            source = MotionSource(audio, create_lip_sync(audio.rate), audio_path)
            source.audio_listeners.append(
                lambda _: progress_bar.show_progress(audio.name, source.duration_s, audio.duration_s)
            )
            output_file = output_files.enter_context(open_atomic(job.output_path))
            if job.plot_path:
                from lipgate_edge.export.plot import MotionPlot

                plot = MotionPlot(source, options.extended_shapes)
                plot_file = output_files.enter_context(open_atomic(job.plot_path))
            write_output = export_format.import_writer()
            write_output(source, output_file, options)
            if job.plot_path:
                plot.write_png(plot_file)
    except MediaError as error:
        return ExportResult(job.input_path, error=str(error))
    return ExportResult(job.input_path, str(job.output_path), round(source.duration_s, 3), source.is_silent)


class _ProgressBar:
    """One bar for the whole batch. `show_progress` reopens it after `close`."""

    def __init__(self, file_count: int, is_enabled: bool) -> None:
        self.completed_count = 0
        self._file_count = file_count
        self._is_enabled = is_enabled
        self._start_time = time.monotonic()
        self._bar: Any = None

    def show_progress(self, file_name: str, position_s: float, duration_s: float | None) -> None:
        if not self._is_enabled or time.monotonic() - self._start_time < PROGRESS_DELAY_S:
            return
        progress = self.completed_count + (min(position_s / duration_s, 1) if duration_s else 0)
        if self._bar is None:
            from tqdm import tqdm

            is_total_known = duration_s or self._file_count > 1
            column_count, row_count = shutil.get_terminal_size()  # unlike tqdm, it handles a reported size of 0x0
            self._bar = tqdm(
                total=self._file_count,
                initial=progress,
                leave=False,
                bar_format="{percentage:3.0f}% |{bar}| {remaining} left  {desc}" if is_total_known else "{desc}",
                miniters=0,
                ncols=column_count - 1,
                nrows=row_count,
            )
        label = "".join(filter(str.isprintable, os.path.basename(file_name)))[-_MAX_LABEL_CHARACTERS:]
        minutes, seconds = divmod(int(position_s), 60)
        self._bar.set_description_str(f"{label} {minutes}:{seconds:02}", refresh=False)
        self._bar.update(progress - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
