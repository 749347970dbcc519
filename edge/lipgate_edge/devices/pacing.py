"""A clock for audio devices that have no hardware clock."""

import threading
import time
from collections.abc import Iterator

from lipgate_edge.devices import AUDIO_BLOCK_S, AudioCallback
from lipgate_models.array_types import FloatArray

MAX_CATCH_UP_S = 0.25


def iterate_ticks(period_s: float, stop: threading.Event) -> Iterator[float]:
    """Yield each tick's monotonic time when it is due. Ticks that are over `MAX_CATCH_UP_S` late are skipped."""
    due_time = time.monotonic()
    while not stop.wait(max(due_time - time.monotonic(), 0.0)):
        if time.monotonic() - due_time > MAX_CATCH_UP_S:
            due_time = time.monotonic()
        yield due_time
        due_time += period_s


class PacedSpeaker:
    """Pulls audio on the system clock and discards it. A subclass overrides `write_block` to use it."""

    problem: str | None = None

    def __init__(self, rate: int = 16000) -> None:
        self.rate = rate
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, pull_samples: AudioCallback) -> None:
        self._thread = threading.Thread(target=self._pull_blocks, args=(pull_samples,), name="speaker", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def write_block(self, samples: FloatArray, start_time: float) -> None:
        """Receive a block whose first sample is due at the monotonic time `start_time`."""

    def _pull_blocks(self, pull_samples: AudioCallback) -> None:
        sample_count = round(self.rate * AUDIO_BLOCK_S)
        for tick_time in iterate_ticks(sample_count / self.rate, self._stop):
            start_time = tick_time + AUDIO_BLOCK_S
            samples = pull_samples(sample_count, self.rate, start_time - time.monotonic(), self.problem is None)
            self.write_block(samples, start_time)
