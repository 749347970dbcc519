"""The hardware screen: full screen, with or without a desktop (KMS/DRM), or a window."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from lipgate_edge.boxes import Box
from lipgate_edge.devices import FULL_FRAME, Screen
from lipgate_errors import ResourceError
from lipgate_models.array_types import RgbImage

logger = logging.getLogger(__name__)

DEFAULT_SCREEN_SIZE = (800, 480)
MAX_NATIVE_PIXELS = 1920 * 1200  # a larger display gets an image of half its size, scaled up
RETRY_INTERVAL_S = 2.0
EVENT_POLL_INTERVAL_S = 0.15
HEADLESS_DRIVERS = ("offscreen", "dummy", "evdev")  # SDL's fallbacks when it finds no display
KMS_DRIVER = "KMSDRM"
TEST_COLOUR = (0, 0, 255)


def import_pygame() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    os.environ.setdefault("SDL_RENDER_SCALE_QUALITY", "linear")
    os.environ.setdefault("SDL_VIDEO_MINIMIZE_ON_FOCUS_LOSS", "0")
    try:
        import pygame
    except ImportError:
        raise ResourceError("a screen or USB camera needs pygame-ce: install lipgate's `devices` extra") from None
    return pygame


def has_desktop() -> bool:
    return sys.platform != "linux" or bool(os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"})


def _initialise_video(pygame: Any) -> None:
    """Without a desktop, keep SDL from probing for one, since the Wayland library logs an error at each attempt."""
    should_select_driver = not has_desktop() and "SDL_VIDEODRIVER" not in os.environ
    if should_select_driver:
        os.environ["SDL_VIDEODRIVER"] = "kmsdrm,offscreen"
    try:
        pygame.display.init()
    finally:
        if should_select_driver:
            del os.environ["SDL_VIDEODRIVER"]


class _SurfaceCanvas:
    """A window surface of the image's own size, of which only the changed area is copied."""

    def __init__(self, pygame: Any, size: tuple[int, int], fullscreen: bool) -> None:
        self._display = pygame.display
        self._display.set_caption("lipgate")
        self._surface = self._display.set_mode(size, pygame.FULLSCREEN if fullscreen else 0)

    def present_frame(self, source: Any, area: Any) -> None:
        self._display.update(self._surface.blit(source, area, area))

    def close(self) -> None:
        pass


class _TextureCanvas:
    """A texture that the GPU scales to the display. `pygame.SCALED` needs a window manager, and does not filter."""

    def __init__(self, pygame: Any, size: tuple[int, int], native_size: tuple[int, int]) -> None:
        from pygame._sdl2.video import Renderer, Texture

        self._window = pygame.Window("lipgate", native_size, fullscreen_desktop=True)
        self._renderer: Any = Renderer(self._window)
        self._renderer.logical_size = size
        self._texture: Any = Texture(self._renderer, size, streaming=True)

    def present_frame(self, source: Any, area: Any) -> None:
        self._texture.update(source)  # pygame-ce 2.5 applies a partial update at the wrong offset
        self._renderer.clear()
        self._texture.draw()
        self._renderer.present()

    def can_render(self) -> bool:
        """Clear the back buffer to a colour, without presenting it, and return True if that colour reads back."""
        self._renderer.draw_color = TEST_COLOUR
        self._renderer.clear()
        return tuple(self._renderer.to_surface().get_at((0, 0))[:3]) == TEST_COLOUR

    def close(self) -> None:
        del self._texture, self._renderer
        self._window.destroy()


def _select_kms_renderer(pygame: Any) -> None:
    """Select OpenGL ES, and raise ResourceError unless it draws.

    SDL prefers desktop OpenGL, and where a library is missing it leaves the screen black without any error.
    """
    renderer_name = os.environ.setdefault("SDL_RENDER_DRIVER", "opengles2")
    native_size = pygame.display.get_desktop_sizes()[0]
    with closing(_TextureCanvas(pygame, native_size, native_size)) as canvas:
        if not canvas.can_render():
            raise ResourceError(f"the {renderer_name} renderer draws nothing: apt install libgles2 libgl1-mesa-dri")


class Display:
    """A screen that is opened on first use, and reopened after a failure.

    Without `size`, a full screen uses the display's own size. With one, the image is scaled to fit.
    """

    def __init__(
        self,
        size: tuple[int, int] | None = None,
        *,
        fullscreen: bool = True,
        on_quit: Callable[[], object] = lambda: None,
    ) -> None:
        self.problem: str | None = None
        self._requested_size = size
        self._fullscreen = fullscreen
        self._on_quit = on_quit
        self._size = size or DEFAULT_SCREEN_SIZE
        self._pygame: Any = None
        self._canvas: _SurfaceCanvas | _TextureCanvas | None = None
        self._needs_full_redraw = True
        self._retry_time = 0.0
        self._event_poll_time = 0.0

    @property
    def size(self) -> tuple[int, int]:
        if self._canvas is None and time.monotonic() >= self._retry_time:
            try:
                self._open_canvas()
            except (OSError, RuntimeError) as error:  # pygame.error is a RuntimeError
                self._record_failure(error)
        return self._size

    def show(self, image: RgbImage, changed: Box | None = FULL_FRAME) -> None:
        height, width = image.shape[:2]
        if self.size != (width, height) or self._canvas is None:
            return
        try:
            self._poll_events()
            if box := FULL_FRAME if self._needs_full_redraw else changed:
                left, top, right, bottom = box
                source = self._pygame.image.frombuffer(np.ascontiguousarray(image), self._size, "RGB")
                self._canvas.present_frame(source, source.get_rect().clip(left, top, right - left, bottom - top))
                self._needs_full_redraw = False
        except RuntimeError as error:
            self._record_failure(error)

    def close(self) -> None:
        canvas = self._canvas
        self._canvas = None
        if canvas:
            canvas.close()
        if self._pygame:
            self._pygame.display.quit()

    def _poll_events(self) -> None:
        if (now := time.monotonic()) < self._event_poll_time:
            return
        self._event_poll_time = now + EVENT_POLL_INTERVAL_S
        for event in self._pygame.event.get():
            if event.type == self._pygame.WINDOWEXPOSED:
                self._needs_full_redraw = True
            elif event.type == self._pygame.QUIT:
                self._on_quit()

    def _open_canvas(self) -> None:
        pygame = import_pygame()
        self._pygame = pygame
        _initialise_video(pygame)
        driver = pygame.display.get_driver()
        if driver in HEADLESS_DRIVERS and driver != os.environ.get("SDL_VIDEODRIVER"):
            raise ResourceError("none was found; attach one, and put this user in the groups `video` and `render`")
        if driver == KMS_DRIVER:
            _select_kms_renderer(pygame)
        size = self._size
        native_size = size
        if self._fullscreen:
            native_size = pygame.display.get_desktop_sizes()[0]
            width, height = native_size
            default_size = native_size if width * height <= MAX_NATIVE_PIXELS else (width // 2, height // 2)
            size = self._requested_size or default_size
        if size == native_size:
            self._canvas = _SurfaceCanvas(pygame, size, self._fullscreen)
        else:
            self._canvas = _TextureCanvas(pygame, size, native_size)
        pygame.mouse.set_visible(not self._fullscreen)
        self._size = size
        self._needs_full_redraw = True
        self.problem = None
        logger.info("screen: %dx%d on %s", *size, driver)

    def _record_failure(self, error: Exception) -> None:
        self.close()
        if (message := f"no display: {error}") != self.problem:
            logger.warning("%s; trying again", message)
        self.problem = message
        self._retry_time = time.monotonic() + RETRY_INTERVAL_S


class RotatedScreen:
    """Rotates each frame clockwise by 90, 180 or 270 degrees."""

    def __init__(self, screen: Screen, degrees: int) -> None:
        self._screen = screen
        self._quarter_turns = degrees // 90 % 4
        self._rotated_image: RgbImage = np.zeros((0, 0, 3), np.uint8)

    @property
    def problem(self) -> str | None:
        return self._screen.problem

    @property
    def size(self) -> tuple[int, int]:
        width, height = self._screen.size
        return (height, width) if self._quarter_turns % 2 else (width, height)

    def show(self, image: RgbImage, changed: Box | None = FULL_FRAME) -> None:
        rotated_view = np.rot90(np.ascontiguousarray(image).view("V3"), -self._quarter_turns)  # one item for each pixel
        if rotated_view.shape[:2] != self._rotated_image.shape[:2]:
            self._rotated_image = np.empty((*rotated_view.shape[:2], 3), np.uint8)
            changed = FULL_FRAME
        if changed:
            height, width = image.shape[:2]
            changed = self._rotate_box(changed, width, height)
            left, top, right, bottom = changed
            self._rotated_image.view("V3")[top:bottom, left:right] = rotated_view[top:bottom, left:right]
        self._screen.show(self._rotated_image, changed)

    def close(self) -> None:
        self._screen.close()

    def _rotate_box(self, box: Box, width: int, height: int) -> Box:
        left, top, right, bottom = box
        box = (left, top, min(right, width), min(bottom, height))
        for turn_index in range(self._quarter_turns):
            current_height = width if turn_index % 2 else height
            left, top, right, bottom = box
            box = (current_height - bottom, left, current_height - top, right)
        return box
