from typing import get_args

import numpy as np
import pytest

from lipgate_edge.avatar import EXPRESSIONS, AvatarState, Life
from lipgate_errors import InputError
from lipgate_models.face.visemes import POSES
from lipgate_models.rig import Channel, make_pose

FPS = 30
STATES = get_args(AvatarState.__value__)


def generate_motion(state="idle", duration_s=120, seed=0, start_time=0.0, **options):
    life = Life(seed)
    return np.array([life.move(start_time + index / FPS, state=state, **options) for index in range(duration_s * FPS)])


@pytest.mark.parametrize("state", STATES)
def test_each_state_blinks_glances_and_sways_without_moving_the_mouth(state):
    motion = generate_motion(state)
    blink_count = np.diff((motion[:, Channel.BLINK] == 1).astype(int)).clip(0).sum()
    assert 24 <= blink_count <= 50
    assert np.ptp(motion[:, Channel.GAZE_X]) > 0.05
    assert np.ptp(motion[:, Channel.YAW :], axis=0).max() > 0.1
    assert not motion[:, : Channel.BROW].any()


def test_most_idle_frames_equal_the_previous_frame():
    assert np.diff(generate_motion(), axis=0).any(1).mean() < 0.2


def test_mouth_channels_of_speech_are_unchanged():
    for expression in EXPRESSIONS:
        motion = generate_motion("speaking", 2, speech_motion=POSES["oh"], expression=expression)
        assert (motion[:, : Channel.BROW] == POSES["oh"][: Channel.BROW]).all()


def test_brows_follow_speech_within_their_range():
    def generate_brow_motion(speech_brow, **options):
        return generate_motion("speaking", 1, speech_motion=make_pose(brow=speech_brow), **options)[:, Channel.BROW]

    assert generate_brow_motion(0.5) - generate_brow_motion(0) == pytest.approx(0.5)
    assert generate_brow_motion(1, expression="surprise").max() == 1


def test_transitions_between_states_and_expressions_are_smooth():
    life = Life()
    modes = [(state, expression) for state in STATES for expression in EXPRESSIONS]
    motion = np.array([life.move(index / FPS, None, *modes[index // 20]) for index in range(20 * len(modes))])
    expression_channels = [Channel.BROW, Channel.SMILE, Channel.WORRY]
    head_channels = [Channel.YAW, Channel.PITCH, Channel.ROLL]
    assert np.abs(np.diff(motion[:, expression_channels + head_channels], axis=0)).max() < 0.3
    assert len({tuple(frame) for frame in motion[19::20, expression_channels].round(2)}) > 2 * len(EXPRESSIONS)


def test_motion_depends_on_the_seed_and_not_on_the_start_time():
    motion = generate_motion(duration_s=20)
    assert np.allclose(motion, generate_motion(duration_s=20, start_time=1e7), atol=1e-3)
    assert not np.allclose(motion, generate_motion(duration_s=20, seed=1))


def test_animation_restarts_when_time_steps_backwards():
    life = Life()
    life.move(1000)
    assert max(life.move(index / FPS)[Channel.BLINK] for index in range(200)) == 1


def test_unknown_expression_or_state_is_rejected_with_the_choices():
    with pytest.raises(InputError, match=r"smug.*happy"):
        Life().move(0, expression="smug")
    with pytest.raises(InputError, match=r"asleep.*idle"):
        Life().move(0, state="asleep")
