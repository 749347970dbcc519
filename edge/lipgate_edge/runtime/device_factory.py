"""Construction of devices and models from the settings. Imports are lazy, so that the first frame appears early."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lipgate_edge.avatar import DEFAULT_THEME
from lipgate_edge.devices import Camera, Microphone, Screen, Speaker
from lipgate_edge.devices.display import DEFAULT_SCREEN_SIZE, Display, RotatedScreen, has_desktop
from lipgate_edge.face import Face
from lipgate_edge.settings import EdgeSettings

if TYPE_CHECKING:
    from lipgate_edge.devices.browser import Browser
    from lipgate_edge.perception.loop import PerceptionLoop
    from lipgate_edge.playback.lip_animator import LipAnimator


class DeviceFactory:
    """A `create_*` method returns None if the settings disable its component."""

    def __init__(self, settings: EdgeSettings) -> None:
        self.settings = settings
        self.has_kiosk = "browser" in (settings.screen.kind, settings.speaker.kind)
        self._browser: Browser | None = None
        self._browser_lock = threading.Lock()

    @property
    def browser(self) -> Browser:
        """The kiosk page, which the screen and the speaker share. Their threads may request it concurrently."""
        from lipgate_edge.devices.browser import Browser

        with self._browser_lock:
            if self._browser is None:
                self._browser = Browser(self.settings.screen.size or DEFAULT_SCREEN_SIZE, needs_viewer=True)
            return self._browser

    def create_speaker(self) -> Speaker:
        from lipgate_edge.devices import files, pacing, portaudio

        settings = self.settings.speaker
        if settings.file:
            return files.FileSpeaker(settings.file)
        if settings.kind == "device":
            return portaudio.PortAudioSpeaker(settings.name)
        if settings.kind == "browser":
            return self.browser.speaker
        return pacing.PacedSpeaker()

    def create_screen(self, on_quit: Callable[[], object] = lambda: None) -> Screen | None:
        """`on_quit` is called when the user closes the window."""
        settings = self.settings.screen
        if settings.kind == "none":
            return None
        screen: Screen
        if settings.kind == "browser":
            screen = self.browser.screen
        elif settings.kind == "file":
            from lipgate_edge.devices.files import FileScreen

            screen = FileScreen(settings.file, settings.size or DEFAULT_SCREEN_SIZE)
        else:
            is_fullscreen = settings.kind == "fullscreen" or (settings.kind == "auto" and not has_desktop())
            screen = Display(settings.size, fullscreen=is_fullscreen, on_quit=on_quit)
        return RotatedScreen(screen, settings.rotation) if settings.rotation else screen

    def create_face(self, screen: Screen) -> Face:
        settings = self.settings.avatar
        return Face(
            screen,
            settings.path or settings.theme or DEFAULT_THEME,
            fps=self.settings.screen.fps,
            screen_delay_s=max(self.settings.screen.delay_ms / 1000, 0),
            show_captions=settings.captions,
            font_path=settings.font,
        )

    def create_lip_animator(self) -> LipAnimator:
        from lipgate_edge.playback.lip_animator import LipAnimator
        from lipgate_models.lipsync import LipSync

        settings = self.settings.lips
        return LipAnimator(partial(LipSync, engine=settings.engine, runtime=settings.runtime, model=settings.model))

    def create_conversation(self) -> tuple[Microphone, str] | None:
        """Return the microphone, and the name of the voice service that receives its audio."""
        settings = self.settings.conversation
        if not settings:
            return None
        from lipgate_edge.devices import files, portaudio

        if settings.file:
            return files.FileMicrophone(settings.file), settings.voice
        return portaudio.PortAudioMicrophone(settings.microphone), settings.voice

    def create_perception(self) -> PerceptionLoop | None:
        if not self.settings.senses:
            return None
        from lipgate_edge.perception.loop import PerceptionLoop

        return PerceptionLoop(self.settings.senses)

    def create_camera(self) -> Camera | None:
        settings = self.settings.camera
        if not settings:
            return None
        from lipgate_edge.devices import camera

        if settings.file:
            return camera.open_file_camera(settings.file)
        if settings.kind == "usb":
            return camera.open_usb_camera(settings.name)
        return camera.open_pi_camera(settings.name)
