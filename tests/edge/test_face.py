"""The render loop, on a fake clock."""

import threading
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from lipgate_edge import face as face_module
from lipgate_edge.face import Face
from lipgate_edge.runtime.display_state import DisplayState
from lipgate_models.rig import make_pose

FPS = 32  # the frame period is exact in floating point
STALL_S = 0.25


class RenderLoopRun:
    """Runs a `Face` for `duration_s`, acting as its clock, its screen and its source of display states.

    Speech lasts from time 0 to `speech_end_s`. The screen copies only the region that it is told has changed.
    """

    size = (240, 240)
    problem = None

    def __init__(
        self, monkeypatch, duration_s, speech_end_s, can_render_ahead=False, stall_time=None, show_latency_s=0.0
    ):
        self.shown_frames = []  # time and pixels
        self.wake_times = set()
        self.requested_speech_times = []
        self._now = 0.0
        self._duration_s = duration_s
        self._speech_end_s = speech_end_s
        self._can_render_ahead = can_render_ahead
        self._stall_time = stall_time
        self._show_latency_s = show_latency_s
        self._framebuffer = np.zeros((240, 240, 3), np.uint8)
        self._stop_event = threading.Event()
        monkeypatch.setattr(face_module, "time", SimpleNamespace(monotonic=lambda: self._now, sleep=self.advance_clock))
        self.face = Face(self, fps=FPS)
        self.face.get_display_state = self.get_display_state
        self.face.speech_pending = SimpleNamespace(is_set=lambda: False, wait=self.advance_clock)
        self.face.run(self._stop_event)

    def advance_clock(self, duration_s):
        self._now += duration_s
        if self._now >= self._duration_s:
            self._stop_event.set()

    def get_display_state(self, ahead_s):
        self.wake_times.add(self._now)
        t = self._now + ahead_s
        if t > self._speech_end_s:
            return DisplayState(state="idle", disconnected=False)
        self.requested_speech_times.append(t)
        motion = make_pose(gap=abs(np.sin(9 * t)))
        return DisplayState(
            motion, "speaking", caption="Hello", disconnected=False, can_render_ahead=self._can_render_ahead
        )

    def show(self, image, changed):
        if changed:
            left, top, right, bottom = changed
            self._framebuffer[top:bottom, left:right] = image[top:bottom, left:right]
        assert (self._framebuffer == image).all()
        self._now += self._show_latency_s
        self.shown_frames.append((self._now, image.tobytes()))
        if self._now == self._stall_time:
            self._now += STALL_S

    def close(self):
        pass


def test_prerendering_gives_identical_frames_with_fewer_wakeups(monkeypatch):
    on_demand = RenderLoopRun(monkeypatch, duration_s=2, speech_end_s=1.5)
    prerendered = RenderLoopRun(monkeypatch, duration_s=2, speech_end_s=1.5, can_render_ahead=True)
    assert prerendered.shown_frames == on_demand.shown_frames
    assert len({pixels for _, pixels in on_demand.shown_frames}) > 30
    assert len(prerendered.wake_times) < 0.5 * len(on_demand.wake_times)


@pytest.mark.parametrize("can_render_ahead", [False, True])
def test_frame_depicts_the_middle_of_its_period_on_a_slow_screen(monkeypatch, can_render_ahead):
    run = RenderLoopRun(
        monkeypatch, duration_s=6, speech_end_s=9, can_render_ahead=can_render_ahead, show_latency_s=0.02
    )
    leads_s = [t - show_time for t, (show_time, _) in zip(run.requested_speech_times, run.shown_frames, strict=False)]
    assert leads_s[-10:] == pytest.approx([0.5 / FPS] * 10, abs=0.002)


def test_frames_missed_during_a_stall_are_dropped(monkeypatch):
    run = RenderLoopRun(monkeypatch, duration_s=1, speech_end_s=2, can_render_ahead=True, stall_time=6 / FPS)
    assert run.face.late_frame_count == 8
    assert [show_time * FPS for show_time, _ in run.shown_frames[5:9]] == pytest.approx([5, 6, 15, 16])
    assert run.shown_frames[7][1] != run.shown_frames[6][1]


def test_idle_face_sleeps_between_movements_and_animates_at_full_rate(monkeypatch):
    frames = RenderLoopRun(monkeypatch, duration_s=30, speech_end_s=-1).shown_frames
    assert len(frames) < 30 * 10
    change_times = [show_time for (_, previous), (show_time, pixels) in pairwise(frames) if pixels != previous]
    assert np.count_nonzero(np.diff(change_times) < 0.04) > 30
