"""Frame output as an avatar in a window, with idle animation between utterances."""

import logging
import time
from typing import override

from lipgate_edge.avatar import Avatar, Life
from lipgate_edge.devices.display import Display
from lipgate_edge.streaming.frame_scheduler import TimedFrame
from lipgate_edge.streaming.outputs import FrameOutput
from lipgate_errors import ResourceError
from lipgate_models.face.frame import Frame
from lipgate_models.lipsync import FPS
from lipgate_models.rig import make_pose

_IDLE_REDRAW_INTERVAL_S = 1.5 / FPS  # longer than one frame, so that it does not elapse during speech


class WindowOutput(FrameOutput):
    """Draws only the latest frame. Closing the window ends the stream. Raises ResourceError if it cannot open."""

    def __init__(self, avatar: Avatar, expression: str) -> None:
        self._avatar = avatar
        self._expression = expression
        self._idle_animation = Life()
        self._latest_frame = TimedFrame(Frame(0, make_pose()), is_speaking=False)
        self._has_new_frame = True
        self._last_draw_time = 0.0
        self._is_open = True
        # On failure the display logs a warning that it will retry, but this class raises instead.
        logging.getLogger(Display.__module__).setLevel(logging.ERROR)
        self._display = Display(avatar.size, fullscreen=False, on_quit=self._handle_quit)
        if self._display.size != avatar.size or self._display.problem:
            width, height = avatar.size
            raise ResourceError(self._display.problem or f"the display is too small for --size {width}x{height}")

    @override
    def send_frame(self, timed_frame: TimedFrame) -> None:
        self._latest_frame = timed_frame
        self._has_new_frame = True

    @override
    def poll(self) -> bool:
        now = time.monotonic()
        if self._has_new_frame or now - self._last_draw_time > _IDLE_REDRAW_INTERVAL_S:
            frame, is_speaking = self._latest_frame
            motion = self._idle_animation.move(
                now, frame.motion, "speaking" if is_speaking else "idle", self._expression
            )
            pixels = self._avatar.render(motion)
            self._display.show(pixels, self._avatar.changed)
            self._has_new_frame = False
            self._last_draw_time = now
        return self._is_open

    def close(self) -> None:
        self._display.close()

    def _handle_quit(self) -> None:
        self._is_open = False
