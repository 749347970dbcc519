"""The render loop. It only reads the playback position, so a slow or blocked screen cannot delay the audio."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lipgate_edge.avatar import DEFAULT_THEME, Life, Overlay, Pixels, Size, load_avatar
from lipgate_edge.avatar.base import PixelPatch
from lipgate_edge.boxes import unite_boxes
from lipgate_edge.devices import Screen
from lipgate_edge.runtime.display_state import DisplayState

MAX_PRERENDERED_FRAMES = 4  # rendering a batch costs a quarter less CPU than waking for each frame
MAX_IDLE_SLEEP_S = 0.2  # how long a motionless face sleeps before it checks its display state again
MAX_LATENCY_SAMPLE_S = 0.05  # limits the effect of one stall on the latency estimates
LATENCY_SMOOTHING_FACTOR = 0.1


class Face:
    """Renders an avatar on a screen. `avatar` is a source for `load_avatar`.

    `screen_delay_s` is the latency that the screen adds after its `show` returns. The owner sets `get_display_state`
    to a function that returns what to show a given number of seconds from now.
    """

    def __init__(
        self,
        screen: Screen,
        avatar: str | Path = DEFAULT_THEME,
        *,
        fps: float = 30.0,
        screen_delay_s: float = 0.0,
        show_captions: bool = True,
        font_path: Path | None = None,
    ) -> None:
        self.screen = screen
        self.fps = fps
        self.get_display_state: Callable[[float], DisplayState] = lambda _ahead_s: DisplayState()
        self.speech_pending = threading.Event()  # setting it ends an idle sleep immediately
        self.frame_count = 0
        self.late_frame_count = 0
        self._avatar_source = avatar
        self._font_path = font_path
        self._show_captions = show_captions
        self._half_frame_s = 0.5 / fps
        self._display_lead_s = screen_delay_s + self._half_frame_s  # a frame depicts the middle of its display period
        self._frame_latency_s = 0.0  # moving average of the time to render and show a frame
        self._show_latency_s = 0.0  # moving average of the time in `screen.show` alone
        self._show_start_time = 0.0
        self._idle_animation = Life()
        self._rendered_patches: deque[tuple[float, PixelPatch | None]] = deque()  # with the time when each is due
        self._load_avatar()

    @property
    def size(self) -> Size:
        return self._overlay.size

    def draw_frame(self, now: float) -> DisplayState | None:
        """Show the frame for the time `now`. Return its display state, or None if the frame was prerendered."""
        if self.screen.size != self.size:
            self._load_avatar()
        display_state = None
        if not self._rendered_patches or self._rendered_patches[-1][0] < now - self._half_frame_s:
            display_state = self.get_display_state(self._display_lead_s + self._frame_latency_s)
            self._render_frame(now, display_state)
        dirty_box = None
        while self._rendered_patches and self._rendered_patches[0][0] <= now + self._half_frame_s:
            _, patch = self._rendered_patches.popleft()
            if patch:
                patch.copy_to(self._frame)
                dirty_box = unite_boxes(dirty_box, patch.box)
        self._show_start_time = time.monotonic()
        self.screen.show(self._frame, dirty_box)
        self.frame_count += 1
        return display_state

    def run(self, stop_event: threading.Event) -> None:
        """Draw frames until `stop_event` is set, dropping those that are late, and then close the screen."""
        due_time = time.monotonic()
        try:
            while not stop_event.is_set():
                start_time = time.monotonic()
                display_state = self.draw_frame(start_time)
                motionless_s = self._idle_animation.next_movement_time - start_time
                is_idle = display_state and display_state.speech_motion is None and not self.speech_pending.is_set()
                if is_idle and motionless_s > 0:
                    self.speech_pending.wait(min(motionless_s + self._half_frame_s, MAX_IDLE_SLEEP_S))
                    due_time = time.monotonic()
                    continue
                end_time = time.monotonic()
                self._show_latency_s = _update_average(self._show_latency_s, end_time - self._show_start_time)
                if display_state:
                    self._frame_latency_s = _update_average(self._frame_latency_s, end_time - start_time)
                missed_count = int((end_time - due_time) * self.fps)
                self.late_frame_count += missed_count
                due_time += (missed_count + 1) / self.fps
                if display_state and display_state.can_render_ahead:
                    self._prerender_frames(due_time)
                time.sleep(max(due_time - time.monotonic(), 0.0))
        finally:
            self.screen.close()

    def _prerender_frames(self, first_due_time: float) -> None:
        """Render frames from `first_due_time` on, while the speech continues and the first is not yet due."""
        for index in range(MAX_PRERENDERED_FRAMES):
            now = time.monotonic()
            if now + self._frame_latency_s - self._show_latency_s > first_due_time:
                return
            due_time = first_due_time + index / self.fps
            display_state = self.get_display_state(self._display_lead_s + self._show_latency_s + due_time - now)
            if display_state.speech_motion is None:
                return
            self._render_frame(due_time, display_state)

    def _render_frame(self, due_time: float, display: DisplayState) -> None:
        self._idle_animation.set_gaze_target(due_time, display.gaze_target)
        motion = self._idle_animation.move(due_time, display.speech_motion, display.state, display.expression)
        caption = display.caption if self._show_captions else ""
        patch = self._overlay.render_patch(
            motion, caption, display.caption_elapsed_s, display.state, display.disconnected
        )
        self._rendered_patches.append((due_time, patch))

    def _load_avatar(self) -> None:
        width, height = self.screen.size
        self._overlay = Overlay(load_avatar(self._avatar_source, (width, height)), self._font_path)
        self._frame: Pixels = np.zeros((height, width, 3), np.uint8)
        self._rendered_patches.clear()


def _update_average(average_s: float, sample_s: float) -> float:
    return average_s + LATENCY_SMOOTHING_FACTOR * (min(sample_s, MAX_LATENCY_SAMPLE_S) - average_s)
