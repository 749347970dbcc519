"""The motion for one recording, computed block by block so that memory use is independent of its duration."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lipgate_edge.export.options import ExportOptions
from lipgate_models.array_types import FloatArray
from lipgate_models.face.mouth_shapes import detect_closures
from lipgate_models.lipsync import FPS, LipSync
from lipgate_models.media import AudioReader
from lipgate_models.rig import Channel


class MotionSource:
    """Runs the lip-sync model over a recording. Iterate once, with either `iter_motion` or `iter_frames`.

    During the iteration, each audio chunk is passed to `audio_listeners`, and each motion block to `motion_listeners`.
    """

    def __init__(self, audio: AudioReader, lip_sync: LipSync, audio_path: str = "") -> None:
        self.audio_path = audio_path  # for formats that record it; empty for standard input
        self.sample_rate = audio.rate
        self.sample_count = 0  # read so far
        self.is_silent = True
        self.audio_listeners: list[Callable[[FloatArray], object]] = []
        self.motion_listeners: list[Callable[[FloatArray], object]] = []
        self._audio = audio
        self._lip_sync = lip_sync

    @property
    def duration_s(self) -> float:
        """The duration of the audio read so far."""
        return self.sample_count / self.sample_rate

    def iter_motion(self) -> Iterator[FloatArray]:
        """Yield non-empty (frames, channels) blocks at the model's frame rate."""
        for block in self._run_model():
            if len(block):
                for listener in self.motion_listeners:
                    listener(block)
                yield block

    def iter_frames(self, options: ExportOptions) -> Iterator[tuple[range, FloatArray]]:
        """Yield frame indices and their motion at `options.fps`, with idle animation if `options.expression` is set."""
        blocks = self.iter_motion()
        if options.fps != FPS:
            blocks = resample_motion(blocks, options.fps)
        if options.expression:
            blocks = _add_idle_animation(blocks, options.fps, options.expression)
        start_index = 0
        for block in blocks:
            yield range(start_index, start_index + len(block)), block
            start_index += len(block)

    def _run_model(self) -> Iterator[FloatArray]:
        self._lip_sync.reset()
        for samples in self._audio:
            self.sample_count += len(samples)
            self.is_silent = self.is_silent and not samples.any()
            for listener in self.audio_listeners:
                listener(samples)
            yield self._lip_sync.push_motion(samples)
        yield self._lip_sync.flush_motion()


def resample_motion(blocks: Iterable[FloatArray], fps: float) -> Iterator[FloatArray]:
    """Interpolate model frames to `fps`. A lip closure is copied to the nearest output frame, so that none is lost."""
    step = FPS / fps  # input frames per output frame
    context_frames = math.ceil(step / 2) + 1  # input frames needed on each side of an output frame
    buffer: FloatArray = np.empty((0, len(Channel)), np.float32)
    buffer_start = 0  # the input index of buffer[0]
    output_count = 0
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        ready_count = math.ceil((buffer_start + len(buffer) - context_frames) / step)
        if ready_count > output_count:
            yield _interpolate_frames(buffer, buffer_start, range(output_count, ready_count), step)
            output_count = ready_count
            discard_count = max(math.floor(ready_count * step) - context_frames - buffer_start, 0)
            buffer = buffer[discard_count:]
            buffer_start += discard_count
    total_count = math.ceil(round((buffer_start + len(buffer)) / step, 6))  # `round` removes floating-point error
    if total_count > output_count:
        yield _interpolate_frames(buffer, buffer_start, range(output_count, total_count), step)


def _interpolate_frames(buffer: FloatArray, buffer_start: int, output_indices: range, step: float) -> FloatArray:
    last_index = len(buffer) - 1
    positions = np.minimum(np.arange(output_indices.start, output_indices.stop) * step - buffer_start, last_index)
    indices = positions.astype(int)
    fractions = (positions - indices).astype(np.float32)[:, None]
    frames: FloatArray = buffer[indices] * (1 - fractions) + buffer[np.minimum(indices + 1, last_index)] * fractions

    # Sorted by decreasing gap: if several closures map to one output frame, the tightest is assigned last.
    closure_indices = np.flatnonzero(detect_closures(buffer))
    closure_indices = closure_indices[np.argsort(-buffer[closure_indices, Channel.GAP], kind="stable")]
    nearest_indices = np.floor((closure_indices + buffer_start) / step + 0.5).astype(int) - output_indices.start
    is_in_range = (nearest_indices >= 0) & (nearest_indices < len(output_indices))
    frames[nearest_indices[is_in_range], : Channel.BROW] = buffer[closure_indices[is_in_range], : Channel.BROW]
    return frames


def _add_idle_animation(blocks: Iterable[FloatArray], fps: float, expression: str) -> Iterator[FloatArray]:
    from lipgate_edge.avatar import Life  # imports Pillow, which the text formats do not otherwise need

    life = Life()
    start_index = 0
    for block in blocks:
        yield np.array(
            [life.move(index / fps, motion, "speaking", expression) for index, motion in enumerate(block, start_index)]
        )
        start_index += len(block)
