"""Speaker, microphone, screen and camera protocols. A missing or failed device gives the cause in `problem`.

Hardware implementations are in `portaudio`, `display` and `camera`, file-backed ones in `files`, and those of a web
page in `browser`.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from lipgate_edge.boxes import Box
from lipgate_models.array_types import FloatArray, RgbImage

type AudioCallback = Callable[[int, int, float, bool], FloatArray]  # sample_count, sample_rate, latency_s, is_audible

FULL_FRAME: Box = (0, 0, 1 << 15, 1 << 15)
AUDIO_BLOCK_S = 0.02


class Device(Protocol):
    @property
    def problem(self) -> str | None:
        """The current error, or None while the device works."""

    def close(self) -> None: ...


class Speaker(Device, Protocol):
    def start(self, pull_samples: AudioCallback, /) -> None:
        """Call `pull_samples` for mono audio from a background thread, at the device's rate, until closed."""


class Microphone(Device, Protocol):
    @property
    def rate(self) -> int:
        """The sample rate in Hz."""

    def chunks(self) -> Iterator[FloatArray]:
        """Yield mono audio in real time until closed."""


class Screen(Device, Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """The expected width and height of an image. It may change when a display is attached."""

    def show(self, image: RgbImage, changed: Box | None = FULL_FRAME, /) -> None:
        """Display one frame, of which only `changed` is new. One thread calls this, and then reuses `image`."""


class Camera(Device, Protocol):
    def capture(self, timeout: float = 1.0) -> RgbImage | None:
        """Return the newest frame not returned before, or None if none arrives within `timeout` seconds."""
