"""The loop that connects an audio source, the frame scheduler and the outputs."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterable, Sequence

from lipgate_edge.streaming.frame_scheduler import FrameScheduler, TimedFrame
from lipgate_edge.streaming.outputs import FrameOutput
from lipgate_models.array_types import FloatArray
from lipgate_models.face.frame import Frame
from lipgate_models.rig import make_pose

type SampleChunk = tuple[FloatArray, int]  # samples, and their rate in Hz
type _ChunkQueue = queue.Queue[SampleChunk | Exception | None]  # None marks the end of the input

_MAX_CHUNK_SAMPLES = 4096  # inference on a chunk of this size is too short to delay a frame
_MAX_QUEUED_CHUNKS = 8
_READER_JOIN_TIMEOUT_S = 0.3  # enough to release a decoder or microphone; a read from an idle pipe never returns


def stream_frames(chunks: Iterable[SampleChunk], scheduler: FrameScheduler, outputs: Sequence[FrameOutput]) -> None:
    """Send frames until all audio has been output, or until an output's `poll` returns False.

    The last frame sent is always a rest frame. An exception from `chunks` is raised after the preceding audio's frames.
    """
    chunk_queue: _ChunkQueue = queue.Queue(_MAX_QUEUED_CHUNKS)
    stop_event = threading.Event()
    reader = threading.Thread(target=_read_chunks, args=(chunks, chunk_queue, stop_event), name="reader", daemon=True)
    reader.start()
    is_input_open = True
    read_error = None
    last_frame = None
    try:
        while (is_input_open or not scheduler.is_idle) and all(output.poll() for output in outputs):
            if is_input_open and scheduler.needs_audio:
                with contextlib.suppress(queue.Empty):
                    item = chunk_queue.get(timeout=scheduler.poll_delay_s)
                    if item is None or isinstance(item, Exception):
                        is_input_open = False
                        read_error = item
                        scheduler.end_utterance()
                    else:
                        scheduler.push_samples(*item, time.monotonic())
            else:
                time.sleep(scheduler.poll_delay_s)
            for timed_frame in scheduler.pop_due_frames(time.monotonic()):
                last_frame = timed_frame
                for output in outputs:
                    output.send_frame(timed_frame)
    finally:
        if last_frame and last_frame.is_speaking:
            rest_frame = TimedFrame(Frame(last_frame.frame.t, make_pose()), is_speaking=False)
            for output in outputs:
                with contextlib.suppress(OSError):
                    output.send_frame(rest_frame)
        stop_event.set()
        while not chunk_queue.empty():  # unblocks the reader's `put`
            chunk_queue.get()
        reader.join(_READER_JOIN_TIMEOUT_S)
    if read_error:
        raise read_error


def _read_chunks(chunks: Iterable[SampleChunk], chunk_queue: _ChunkQueue, stop_event: threading.Event) -> None:
    try:
        for samples, sample_rate in chunks:
            for offset in range(0, len(samples), _MAX_CHUNK_SAMPLES):
                if stop_event.is_set():
                    return
                chunk_queue.put((samples[offset : offset + _MAX_CHUNK_SAMPLES], sample_rate))
        chunk_queue.put(None)
    except Exception as error:
        chunk_queue.put(error)
