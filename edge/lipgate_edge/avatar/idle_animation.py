"""Motion that does not come from speech: blinks, glances, head sway, states and expressions.

Each movement is a tween to a pose that is then held exactly, so that most frames need no redraw.
"""

import math
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lipgate_edge.avatar.base import sanitise_motion
from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.rig import Channel, make_pose

type AvatarState = Literal["idle", "listening", "thinking", "speaking", "away"]

EXPRESSIONS = {
    "neutral": make_pose(smile=0.3),
    "happy": make_pose(smile=0.9, brow=0.3),
    "sad": make_pose(smile=-0.7, worry=0.9, brow=-0.1, blink=0.22, gaze_y=0.25, pitch=0.3),
    "calm": make_pose(smile=0.45, blink=0.12, brow=0.1, roll=-0.1),
    "angry": make_pose(smile=-0.65, worry=-1, brow=-0.6, blink=0.15),
    "fear": make_pose(smile=-0.5, worry=1, brow=0.6, blink=-0.8, pitch=-0.15),
    "disgust": make_pose(smile=-0.8, worry=-0.5, brow=-0.4, blink=0.35, yaw=-0.3, gaze_x=0.2, pitch=-0.2),
    "surprise": make_pose(brow=1, blink=-0.9, worry=0.2, pitch=-0.15),
    "concerned": make_pose(smile=-0.25, worry=0.7, brow=0.1),
}


@dataclass(frozen=True)
class _MotionProfile:
    """The idle motion of one state. Each interval is the (min, max) of a uniform distribution."""

    posture: FloatArray
    sway_amplitude: FloatArray
    glance_amplitude: float
    sway_interval_s: tuple[float, float]
    glance_interval_s: tuple[float, float]


_MOTION_PROFILES: dict[AvatarState, _MotionProfile] = {
    "idle": _MotionProfile(
        posture=make_pose(),
        sway_amplitude=make_pose(yaw=0.4, pitch=0.15, roll=0.15),
        glance_amplitude=0.45,
        sway_interval_s=(8, 16),
        glance_interval_s=(2, 6),
    ),
    "listening": _MotionProfile(
        posture=make_pose(brow=0.45, blink=-0.2, roll=0.35, pitch=0.1),
        sway_amplitude=make_pose(pitch=0.25),
        glance_amplitude=0.08,
        sway_interval_s=(2.5, 5),
        glance_interval_s=(1, 3),
    ),
    "thinking": _MotionProfile(
        posture=make_pose(
            brow=0.2, worry=-0.35, smile=-0.2, gaze_x=0.65, gaze_y=-0.65, yaw=0.3, pitch=-0.25, roll=-0.25
        ),
        sway_amplitude=make_pose(yaw=0.1, roll=0.08),
        glance_amplitude=0.25,
        sway_interval_s=(3, 6),
        glance_interval_s=(0.7, 1.5),
    ),
    "speaking": _MotionProfile(
        posture=make_pose(),
        sway_amplitude=make_pose(yaw=0.3, pitch=0.3, roll=0.16),
        glance_amplitude=0.25,
        sway_interval_s=(3, 5.5),
        glance_interval_s=(2, 5),
    ),
    "away": _MotionProfile(
        posture=make_pose(blink=0.06, smile=-0.1),
        sway_amplitude=make_pose(yaw=0.3, pitch=0.1, roll=0.1),
        glance_amplitude=0.35,
        sway_interval_s=(9, 16),
        glance_interval_s=(3, 7),
    ),
}

_BLINK_CLOSING_S = 0.07
_BLINK_CLOSED_S = 0.04  # longer than one frame at 30 fps, so that every blink shows closed eyes
_BLINK_OPENING_S = 0.13
_BLINK_INTERVAL_S = (2, 5.5)
_DOUBLE_BLINK_PROBABILITY = 0.1
_DOUBLE_BLINK_DELAY_S = 0.1

_SACCADE_S = 0.05
_GLANCE_DURATION_S = (0.6, 1.4)
_SWAY_DURATION_S = (0.36, 0.52)
_SWAY_UPDATE_INTERVAL_S = 0.06  # every second frame: the sway is slow, and redrawing the head is expensive
_SPEAKING_SWAY_DELAY_S = 0.3
_GAZE_COMPENSATION = 0.4  # the fraction of the head's rotation that the eyes reverse, to keep eye contact

_POSTURE_TRANSITION_S = 0.35
_GAZE_TARGET_TRANSITION_S = 0.5
_FIRST_MOVEMENT_DELAY_S = (0.6, 2)
_BROW_TIME_CONSTANT_S = 0.1  # low-pass filter: brows that follow every syllable look nervous
_MAX_BACKWARD_STEP_S = 1  # a larger backward step in time restarts the animation


class _Tween:
    """A pose that moves to a target with smoothstep easing, and then holds it."""

    def __init__(self, pose: FloatArray) -> None:
        self.end_time = -math.inf
        self._start_pose = pose
        self._target_pose = pose
        self._duration_s = 1.0

    def set_target(self, target_pose: FloatArray, t: float, duration_s: float) -> None:
        self._start_pose = self.get_pose(t)
        self._target_pose = target_pose
        self._duration_s = duration_s
        self.end_time = t + duration_s

    def get_pose(self, t: float) -> FloatArray:
        if t >= self.end_time:
            return self._target_pose
        remaining = min(1, (self.end_time - t) / self._duration_s)
        start_weight = np.float32(remaining * remaining * (3 - 2 * remaining))
        return self._target_pose + (self._start_pose - self._target_pose) * start_weight


class Life:
    """Idle animation. Call `move` once for each frame. The same `seed` and calls produce the same motion.

    `next_movement_time` is the time until which the result of `move` stays constant, unless its arguments change.
    """

    def __init__(self, seed: int = 0) -> None:
        self.next_movement_time = -math.inf
        self._random = random.Random(seed)
        self._previous_time = math.inf  # makes the first call of `move` a restart
        self._previous_mode: tuple[AvatarState, str] | None = None  # state and expression
        self._posture = _Tween(make_pose())
        self._sway = _Tween(make_pose())
        self._glance = _Tween(make_pose())
        self._orientation = _Tween(make_pose())
        self._gaze_target = (0.0, 0.0)
        self._next_blink_time = 0.0
        self._next_sway_time = 0.0
        self._next_glance_time = 0.0
        self._sway_sample_time = -math.inf
        self._idle_motion = make_pose()
        self._filtered_brow = 0.0

    def set_gaze_target(self, t: float, target: tuple[float, float]) -> None:
        """Turn the head and eyes to `target`: (x, y) from -1 to 1, positive to the viewer's right and downwards."""
        if target != self._gaze_target:
            self._gaze_target = target
            x, y = target
            pose = make_pose(yaw=0.8 * x, gaze_x=0.6 * x, pitch=0.4 * y, gaze_y=0.3 * y)
            self._orientation.set_target(pose, t, _GAZE_TARGET_TRANSITION_S)
            self.next_movement_time = -math.inf

    def move(
        self,
        t: float,
        speech_motion: FloatArray | None = None,
        state: AvatarState = "idle",
        expression: str = "neutral",
    ) -> FloatArray:
        """Return the rig motion at `t` seconds: idle motion combined with `speech_motion`.

        Raises InputError for an unknown `state` or `expression`.
        """
        if expression not in EXPRESSIONS:
            raise InputError(f"unknown expression {expression!r}: choose one of {', '.join(EXPRESSIONS)}")
        if state not in _MOTION_PROFILES:
            raise InputError(f"unknown state {state!r}: choose one of {', '.join(_MOTION_PROFILES)}")
        mode = state, expression
        if t < self._previous_time - _MAX_BACKWARD_STEP_S:
            self._restart_animation(t, state, expression)
        elif mode != self._previous_mode:
            self._start_transition(t, state, expression)
        if t >= self.next_movement_time or mode != self._previous_mode:
            self._start_due_movements(t, _MOTION_PROFILES[state])
            self._update_idle_motion(t)
        elapsed_s = abs(t - self._previous_time)
        self._previous_time = t
        self._previous_mode = mode
        if speech_motion is None:
            self._filtered_brow = 0.0
            return self._idle_motion.copy()
        smoothing = 1 - math.exp(-elapsed_s / _BROW_TIME_CONSTANT_S)
        self._filtered_brow += (float(speech_motion[Channel.BROW]) - self._filtered_brow) * smoothing
        motion = self._idle_motion + speech_motion
        motion[Channel.BROW] = self._idle_motion[Channel.BROW] + self._filtered_brow
        motion[Channel.BLINK] = 1 - (1 - self._idle_motion[Channel.BLINK]) * (1 - speech_motion[Channel.BLINK])
        return sanitise_motion(motion)

    def _restart_animation(self, t: float, state: AvatarState, expression: str) -> None:
        self._posture = _Tween(_MOTION_PROFILES[state].posture + EXPRESSIONS[expression])
        self._sway = _Tween(make_pose())
        self._glance = _Tween(make_pose())
        self._next_blink_time = t + self._random.uniform(*_FIRST_MOVEMENT_DELAY_S)
        self._next_sway_time = t + self._random.uniform(*_FIRST_MOVEMENT_DELAY_S)
        self._next_glance_time = t + self._random.uniform(*_FIRST_MOVEMENT_DELAY_S)
        self.next_movement_time = -math.inf

    def _start_transition(self, t: float, state: AvatarState, expression: str) -> None:
        profile = _MOTION_PROFILES[state]
        self._posture.set_target(profile.posture + EXPRESSIONS[expression], t, _POSTURE_TRANSITION_S)
        self._glance.set_target(make_pose(), t, _SACCADE_S)
        self._next_glance_time = t + self._random.uniform(*profile.glance_interval_s)
        max_sway_delay_s = _SPEAKING_SWAY_DELAY_S if state == "speaking" else profile.sway_interval_s[0]
        self._next_sway_time = min(self._next_sway_time, t + max_sway_delay_s)

    def _start_due_movements(self, t: float, profile: _MotionProfile) -> None:
        uniform = self._random.uniform
        if t >= self._next_sway_time:
            pose = profile.sway_amplitude * np.array([uniform(-1, 1) for _ in Channel], np.float32)
            pose[[Channel.GAZE_X, Channel.GAZE_Y]] = -_GAZE_COMPENSATION * pose[[Channel.YAW, Channel.PITCH]]
            self._sway.set_target(pose, t, uniform(*_SWAY_DURATION_S))
            self._next_sway_time = t + uniform(*profile.sway_interval_s)
        if t >= self._next_glance_time:
            is_centred = not self._glance.get_pose(t).any()  # saccades alternate: away from the centre, and back
            amplitude = profile.glance_amplitude if is_centred else 0.0
            pose = make_pose(gaze_x=amplitude * uniform(-1, 1), gaze_y=amplitude * uniform(-0.4, 0.4))
            self._glance.set_target(pose, t, _SACCADE_S)
            interval_s = _GLANCE_DURATION_S if is_centred else profile.glance_interval_s
            self._next_glance_time = t + uniform(*interval_s)
        if t >= self._next_blink_time + _BLINK_CLOSING_S + _BLINK_CLOSED_S + _BLINK_OPENING_S:
            is_double_blink = self._random.random() < _DOUBLE_BLINK_PROBABILITY
            self._next_blink_time = t + (_DOUBLE_BLINK_DELAY_S if is_double_blink else uniform(*_BLINK_INTERVAL_S))

    def _update_idle_motion(self, t: float) -> None:
        if abs(t - self._sway_sample_time) >= _SWAY_UPDATE_INTERVAL_S:
            self._sway_sample_time = t
        motion = (
            self._posture.get_pose(t)
            + self._sway.get_pose(self._sway_sample_time)
            + self._glance.get_pose(t)
            + self._orientation.get_pose(t)
        )
        motion[Channel.BLINK] += (1 - motion[Channel.BLINK]) * self._get_eyelid_closure(t)
        self._idle_motion = sanitise_motion(motion)
        end_time = max(self._posture.end_time, self._glance.end_time, self._orientation.end_time)
        if t >= end_time and self._sway_sample_time >= self._sway.end_time:
            self.next_movement_time = min(self._next_blink_time, self._next_sway_time, self._next_glance_time)
        else:
            self.next_movement_time = -math.inf

    def _get_eyelid_closure(self, t: float) -> float:
        """Return the contribution of the current blink, from 0 (open) to 1 (closed)."""
        elapsed_s = t - self._next_blink_time
        opening_progress = (elapsed_s - _BLINK_CLOSING_S - _BLINK_CLOSED_S) / _BLINK_OPENING_S
        return math.pow(max(0, min(elapsed_s / _BLINK_CLOSING_S, 1 - opening_progress, 1)), 1.5)
