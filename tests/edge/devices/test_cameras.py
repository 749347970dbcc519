"""The camera contract. picamera2 runs only on a Pi, so the real capture process is given a fake with its API."""

import itertools
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lipgate_edge.devices import camera as camera_module
from lipgate_edge.devices.camera import ThreadedCamera, open_file_camera, open_pi_camera, open_usb_camera
from tests.support.waiting import wait_until

NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
HANGING_PICAMERA2 = """
import os, time, numpy

class Picamera2:
    def __init__(self, index):
        print("a library's output")
        with open(os.path.dirname(__file__) + "/process_ids", "a") as file:
            print(os.getpid(), file=file)
        self.index = index
        self.frame_count = 0

    @staticmethod
    def global_camera_info():
        return [{"Model": "ov5647", "Num": 1}, {"Model": "imx708_wide", "Num": 0}]

    def create_video_configuration(self, main):
        assert main["format"] == "BGR888"
        return main

    def configure(self, configuration):
        self.size = configuration["size"]

    def start(self):
        self.image = numpy.full((self.size[1], self.size[0], 3), (self.index, 20, 30), numpy.uint8)

    def capture_array(self):
        self.frame_count += 1
        time.sleep(0.1 if self.frame_count < 5 else 600)
        return self.image
"""


@pytest.fixture
def picamera2_path(tmp_path, monkeypatch):
    """The module that the capture process imports as picamera2."""
    launcher = tmp_path / "python3"
    launcher.write_text(f'#!/bin/sh\nshift\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" -P "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(camera_module, "SYSTEM_PYTHON", str(launcher))
    return tmp_path / "picamera2.py"


def wait_for_error(camera, expected):
    wait_until(lambda: expected in (camera.problem or ""), f"the error {expected!r}")


def test_file_camera_returns_its_image(tmp_path):
    Image.fromarray(NOISE_IMAGE).save(tmp_path / "visitor.png")
    with closing(open_file_camera(tmp_path / "visitor.png")) as camera:
        assert np.array_equal(camera.capture(60), NOISE_IMAGE)
        assert camera.problem is None


def test_hung_source_times_out_and_failed_source_is_reopened(monkeypatch):
    monkeypatch.setattr(camera_module, "FRAME_TIMEOUT_S", 0.05)
    unblocked = threading.Event()
    attempts = itertools.count()

    def open_source():
        if next(attempts) == 0:
            unblocked.wait()
            raise RuntimeError("the cable is loose")
        yield NOISE_IMAGE

    with closing(ThreadedCamera(open_source, retry_interval_s=0.01)) as camera:
        assert camera.capture(0.1) is None
        assert camera.problem == "the camera sends no frames"
        unblocked.set()
        assert camera.capture(60) is not None


def test_missing_usb_camera_error_gives_the_fix(monkeypatch, tmp_path):
    monkeypatch.setattr(camera_module, "USB_CAMERA_DIRECTORY", tmp_path)
    with closing(open_usb_camera("front")) as camera:
        wait_for_error(camera, "plug it in")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ImportError", "apt install python3-picamera2"),
        ("import os; os._exit(1)", "the capture process has exited"),
        (HANGING_PICAMERA2, "name='front' matches none of ['ov5647', 'imx708_wide']"),
    ],
    ids=["not installed", "crashed", "unknown name"],
)
def test_pi_camera_error_names_the_cause(picamera2_path, source, expected):
    picamera2_path.write_text(source)
    with closing(open_pi_camera("front")) as camera:
        wait_for_error(camera, expected)


def test_hung_pi_camera_process_is_killed_and_restarted(picamera2_path, monkeypatch):
    monkeypatch.setattr(camera_module, "FRAME_TIMEOUT_S", 0.5)
    picamera2_path.write_text(HANGING_PICAMERA2)
    with closing(open_pi_camera("IMX708")) as camera:
        assert np.array_equal(camera.capture(60), np.full((480, 640, 3), (1, 20, 30)))
        wait_for_error(camera, "timed out")
        first_process_id = picamera2_path.with_name("process_ids").read_text().split()[0]
        assert not Path("/proc", first_process_id).exists()
        assert camera.capture(60) is not None
