"""The screen contract, on a file and on a real X server."""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from lipgate_edge.devices import display
from lipgate_edge.devices.display import Display, RotatedScreen
from lipgate_edge.devices.files import FileScreen
from tests.support.hardware import Xvfb
from tests.support.waiting import wait_until

NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)


@pytest.fixture(scope="module")
def xvfb():
    with Xvfb((640, 480)) as server:
        yield server


@pytest.fixture
def desktop(xvfb, monkeypatch):
    monkeypatch.setenv("DISPLAY", xvfb.display)
    monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
    monkeypatch.setenv("SDL_FRAMEBUFFER_ACCELERATION", "0")
    return xvfb


def show_until(screen, image, condition, description):
    wait_until(lambda: screen.show(image, None) or condition(), description)


def wait_until_displayed(screen, image, capture_image):
    show_until(screen, image, lambda: np.array_equal(capture_image(), image), "the image on the screen")


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("kind", ["file", "fullscreen"])
def test_screen_shows_exact_pixels_at_any_rotation(kind, degrees, request, tmp_path):
    def capture_image():
        if kind == "file":
            return np.asarray(Image.open(tmp_path / "face.bmp"))
        return request.getfixturevalue("desktop").capture_image()

    if kind == "file":
        screen = FileScreen(tmp_path / "face.bmp", (640, 480))
    else:
        request.getfixturevalue("desktop")
        screen = Display()
    with closing(RotatedScreen(screen, degrees)) as screen:
        width, height = screen.size
        assert (width, height) == ((480, 640) if degrees % 180 else (640, 480))
        image = NOISE_IMAGE[:height, :width].copy()
        screen.show(image)
        image[30:70, 100:300] = 255
        screen.show(image, (100, 30, 300, 70))
        wait_until_displayed(screen, image, lambda: np.rot90(capture_image(), degrees // 90))
        assert screen.problem is None


def test_smaller_image_is_scaled_to_full_screen(desktop, monkeypatch):
    monkeypatch.setenv("SDL_RENDER_DRIVER", "software")
    expected = {(5, 40): (0, 0, 0), (5, 90): (200, 100, 50), (210, 330): (10, 20, 250), (470, 550): (10, 20, 250)}
    rows, columns = np.transpose(list(expected))

    def is_scaled():
        return np.allclose(desktop.capture_image()[rows, columns], list(expected.values()), atol=2)

    with closing(Display((240, 240))) as screen:
        image = np.full((240, 240, 3), (200, 100, 50), np.uint8)
        screen.show(image)
        image[100:, 120:] = (10, 20, 250)
        screen.show(image, (120, 100, 240, 240))
        show_until(screen, image, is_scaled, "the scaled image")


def test_window_has_requested_size_and_reports_quit(desktop, monkeypatch):
    monkeypatch.setenv("SDL_VIDEO_WINDOW_POS", "200,120")
    quit_events = []
    with closing(Display((240, 240), fullscreen=False, on_quit=lambda: quit_events.append(True))) as screen:
        image = NOISE_IMAGE[:240, :240]
        wait_until_displayed(screen, image, lambda: desktop.capture_image()[120:360, 200:440])
        pygame = display.import_pygame()
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        show_until(screen, image, lambda: quit_events, "the call of on_quit")


def test_display_attached_late_is_opened(desktop, monkeypatch):
    monkeypatch.setattr(display, "RETRY_INTERVAL_S", 0.05)
    monkeypatch.delenv("DISPLAY")
    with closing(Display()) as screen:
        screen.show(NOISE_IMAGE[:480, :800])
        assert screen.problem.startswith("no display")
        monkeypatch.setenv("DISPLAY", desktop.display)
        wait_until(lambda: screen.size == (640, 480), "the display's size")
        wait_until_displayed(screen, NOISE_IMAGE[:480, :640], desktop.capture_image)
        assert screen.problem is None
