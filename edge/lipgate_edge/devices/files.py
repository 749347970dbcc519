"""Devices backed by files, for tests, benchmarks and machines that have no hardware."""

import threading
import wave
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import override

import numpy as np
from PIL import Image

from lipgate_edge.boxes import Box
from lipgate_edge.devices import AUDIO_BLOCK_S, FULL_FRAME, AudioCallback
from lipgate_edge.devices.pacing import PacedSpeaker, iterate_ticks
from lipgate_errors import InputError
from lipgate_link.pcm import encode_pcm
from lipgate_models.array_types import FloatArray, RgbImage

BYTES_PER_SAMPLE = 2
MAX_WAV_BYTES = 2**31  # the sizes in a WAV header have 32 bits


def is_image_path(path: Path) -> bool:
    """Return True if the suffix of `path` is that of an image format which Pillow can write."""
    return Image.registered_extensions().get(path.suffix.lower()) in Image.SAVE


class FileSpeaker(PacedSpeaker):
    """Records all output, silence included, in a WAV file that is valid at any moment."""

    def __init__(self, path: Path, rate: int = 16000) -> None:
        super().__init__(rate)
        self._path = path
        self._resources = ExitStack()

    @override
    def start(self, pull_samples: AudioCallback) -> None:
        file = self._resources.enter_context(self._path.open("wb", buffering=0))
        self._writer = self._resources.enter_context(wave.open(file, "wb"))  # noqa: SIM115
        self._writer.setparams((1, BYTES_PER_SAMPLE, self.rate, 0, "NONE", ""))
        super().start(pull_samples)

    @override
    def write_block(self, samples: FloatArray, start_time: float) -> None:
        if BYTES_PER_SAMPLE * self._writer.tell() > MAX_WAV_BYTES:
            self.problem = f"{self._path} has reached the limit of {MAX_WAV_BYTES} bytes"
            return
        try:
            self._writer.writeframes(encode_pcm(samples))
        except OSError as error:
            self.problem = str(error)

    @override
    def close(self) -> None:
        super().close()
        self._resources.close()


class FileMicrophone:
    """Yields a WAV file in real time, and then silence. Raises InputError if `path` holds no audio."""

    problem: str | None = None

    def __init__(self, path: Path) -> None:
        from lipgate_models.media import read_audio

        self._samples, self.rate = read_audio(path)
        self._stop = threading.Event()

    def chunks(self) -> Iterator[FloatArray]:
        sample_count = round(self.rate * AUDIO_BLOCK_S)
        for index, _ in enumerate(iterate_ticks(sample_count / self.rate, self._stop)):
            chunk = self._samples[index * sample_count : (index + 1) * sample_count]
            yield np.pad(chunk, (0, sample_count - len(chunk)))

    def close(self) -> None:
        self._stop.set()


class FileScreen:
    """Keeps the newest frame in an image file, which is replaced atomically. With no `path`, it discards frames."""

    def __init__(self, path: Path | None, size: tuple[int, int] = (800, 480)) -> None:
        if path and not is_image_path(path):
            raise InputError(f"the screen's file {path} has no image suffix; end it in .png, .bmp or .jpg")
        self.path = path
        self.size = size
        self.problem: str | None = None

    def show(self, image: RgbImage, changed: Box | None = FULL_FRAME) -> None:
        if self.path and (changed or self.problem):
            temporary_path = self.path.with_name(f".{self.path.name}")
            try:
                Image.fromarray(image).save(temporary_path, compress_level=1)
                temporary_path.replace(self.path)
                self.problem = None
            except OSError as error:
                self.problem = str(error)

    def close(self) -> None:
        pass
