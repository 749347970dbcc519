"""Cameras: a Raspberry Pi's, a USB one, or a file. Only the newest frame is kept, and only in memory."""

import logging
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from lipgate_edge.devices import picamera2_capture
from lipgate_edge.devices.display import import_pygame
from lipgate_edge.devices.files import is_image_path
from lipgate_errors import ResourceError
from lipgate_models.array_types import RgbImage

logger = logging.getLogger(__name__)

type FrameSource = Generator[RgbImage]

FRAME_SIZE = (640, 480)
FRAME_TIMEOUT_S = 3.0
RETRY_INTERVAL_S = 2.0
STILL_IMAGE_PERIOD_S = 0.04
USB_POLL_INTERVAL_S = 0.01
USB_CAMERA_DIRECTORY = Path("/dev/v4l/by-id")
SYSTEM_PYTHON = "/usr/bin/python3"
PI_START_TIMEOUT_S = 30.0
PI_BACKOFF_FRACTION = 0.1  # each attempt costs seconds of CPU time to import picamera2


class ThreadedCamera:
    """Reads frames on a background thread, so that a hung source blocks no caller, and reopens a failed source.

    The delay before a retry is `retry_interval_s`, or `backoff_fraction` of the time since the last frame if longer.
    """

    def __init__(
        self,
        open_source: Callable[[], FrameSource],
        retry_interval_s: float = RETRY_INTERVAL_S,
        backoff_fraction: float = 0.0,
    ) -> None:
        self._open_source = open_source
        self._retry_interval_s = retry_interval_s
        self._backoff_fraction = backoff_fraction
        self._error_message: str | None = None
        self._frame: RgbImage | None = None
        self._last_frame_time = time.monotonic()
        self._frame_available = threading.Condition()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read_with_retries, name="camera", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        is_stalled = time.monotonic() - self._last_frame_time > FRAME_TIMEOUT_S
        return self._error_message or ("the camera sends no frames" if is_stalled else None)

    def capture(self, timeout: float = 1.0) -> RgbImage | None:
        with self._frame_available:
            self._frame_available.wait_for(lambda: self._frame is not None, timeout)
            frame = self._frame
            self._frame = None
            return frame

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=1)

    def _read_with_retries(self) -> None:
        while not self._stop.is_set():
            try:
                self._read_source()
            except Exception as error:  # camera libraries raise whatever their drivers do
                message = f"no camera: {str(error) or type(error).__name__}"
                if message != self._error_message:
                    logger.warning("%s; trying again", message)
                self._error_message = message
                self._frame = None
            outage_s = time.monotonic() - self._last_frame_time
            self._stop.wait(max(self._retry_interval_s, self._backoff_fraction * outage_s))

    def _read_source(self) -> None:
        with closing(self._open_source()) as frames:
            for frame in frames:
                with self._frame_available:
                    self._frame = frame
                    self._last_frame_time = time.monotonic()
                    self._error_message = None
                    self._frame_available.notify_all()
                if self._stop.is_set():
                    return


def open_pi_camera(name: str | None = None) -> ThreadedCamera:
    """Open the first camera, or the first whose model contains `name`, such as `imx708`."""
    return ThreadedCamera(partial(_read_pi_frames, name or ""), backoff_fraction=PI_BACKOFF_FRACTION)


def open_usb_camera(name: str | None = None) -> ThreadedCamera:
    """Open the first camera, or the first whose entry in /dev/v4l/by-id contains `name`."""
    return ThreadedCamera(partial(_read_usb_frames, name or ""))


def open_file_camera(path: Path) -> ThreadedCamera:
    """Loop an image or a video in real time."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no image or video at {path}")
    return ThreadedCamera(partial(_read_file_frames, path))


def _read_pi_frames(name: str) -> FrameSource:
    """Run the capture process, and kill it on a timeout, on an error, or when the generator is closed."""
    command = [SYSTEM_PYTHON, "-I", picamera2_capture.__file__, name, *map(str, FRAME_SIZE)]
    receiver, sender = socket.socketpair()  # unlike a pipe, a socket has read timeouts
    with receiver, receiver.makefile("rb") as records:
        with sender:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sender.fileno())
        try:
            receiver.settimeout(PI_START_TIMEOUT_S)
            while True:
                yield _read_pi_record(records)
                receiver.settimeout(FRAME_TIMEOUT_S)
        finally:
            process.kill()
            process.wait()


def _read_pi_record(records: BinaryIO) -> RgbImage:
    def read_exactly(byte_count: int) -> bytes:
        if len(data := records.read(byte_count)) < byte_count:
            raise ResourceError("the capture process has exited")
        return data

    payload_size, height = picamera2_capture.HEADER.unpack(read_exactly(picamera2_capture.HEADER.size))
    payload = read_exactly(payload_size)
    if not height:
        raise ResourceError(payload.decode())
    return np.frombuffer(payload, np.uint8).reshape(height, -1, 3)


def _read_usb_frames(name: str) -> FrameSource:
    pygame = import_pygame()
    import pygame.camera as pygame_camera

    paths = [path for path in sorted(USB_CAMERA_DIRECTORY.glob("*-video-index0")) if name.lower() in path.name.lower()]
    if not paths:
        raise ResourceError(f"name={name!r} matches no entry in {USB_CAMERA_DIRECTORY}; plug it in")
    pygame_camera.init(None)
    camera = pygame_camera.Camera(str(paths[0]), FRAME_SIZE, "RGB")
    camera.start()
    try:
        while True:
            deadline = time.monotonic() + FRAME_TIMEOUT_S
            while not camera.query_image():  # `get_image` has no timeout
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{paths[0]} sent no frame within {FRAME_TIMEOUT_S:g} s")
                time.sleep(USB_POLL_INTERVAL_S)
            surface = camera.get_image()
            width, height = surface.get_size()
            yield np.frombuffer(pygame.image.tobytes(surface, "RGB"), np.uint8).reshape(height, width, 3)
    finally:
        camera.stop()


def _read_file_frames(path: Path) -> FrameSource:
    from lipgate_models.media import video_frames

    if is_image_path(path):
        with Image.open(path) as image:
            still_image = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        while True:
            yield still_image
            time.sleep(STILL_IMAGE_PERIOD_S)
    while True:
        start_time = time.monotonic()
        for timestamp, frame in video_frames(path):
            time.sleep(max(start_time + timestamp - time.monotonic(), 0.0))
            yield frame
        time.sleep(STILL_IMAGE_PERIOD_S)
