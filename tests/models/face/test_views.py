import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_models.face import blendshapes, faps, landmarks, mouth_shapes, visemes
from lipgate_models.face.visemes import POSES
from lipgate_models.rig import MIN_MOTION, Channel, make_pose

seeds = st.integers(0, 10**6)
SIGNED_CHANNELS = make_pose(width=1, brow=1, blink=1, smile=1, worry=1, gaze_x=1, gaze_y=1, yaw=1, pitch=1, roll=1)


def make_random_motion(seed, *shape):
    return np.random.default_rng(seed).uniform(-SIGNED_CHANNELS, 1, (*shape, len(Channel))).astype(np.float32)


def map_names(view, values):
    return dict(zip(view.NAMES, values.tolist(), strict=True))


def test_rest_pose_is_zero_in_every_view():
    assert not blendshapes.compute_weights(make_pose()).any()
    assert not faps.compute_faps(make_pose()).any()


@given(seeds)
def test_blendshapes_stay_in_range_on_any_leading_axes(seed):
    motion = make_random_motion(seed, 2, 3)
    weights = blendshapes.compute_weights(motion)
    assert weights.shape == (2, 3, 52)
    assert 0 <= weights.min() <= weights.max() <= 1
    np.testing.assert_allclose(weights[1, 2], blendshapes.compute_weights(motion[1, 2]), atol=1e-6)


@given(seeds)
def test_blendshapes_keep_lips_closed_at_zero_gap(seed):
    motion = make_random_motion(seed)
    motion[Channel.GAP] = 0
    weights = map_names(blendshapes, blendshapes.compute_weights(motion))
    assert weights["mouthClose"] == pytest.approx(weights["jawOpen"])
    assert not any(weights[name] for name in ("mouthFunnel", "mouthLowerDownLeft", "mouthUpperUpRight", "tongueOut"))


def test_blendshapes_follow_live_link_order_and_sides():
    assert [blendshapes.NAMES[index] for index in (0, 7, 15, 17, 21, 43, 51)] == [
        *("eyeBlinkLeft", "eyeBlinkRight", "jawRight", "jawOpen", "mouthRight", "browInnerUp", "tongueOut")
    ]
    weights = map_names(
        blendshapes, blendshapes.compute_weights(make_pose(gaze_x=1))
    )  # to the viewer's right, the face's left
    assert {name for name, weight in weights.items() if weight} == {"eyeLookOutLeft", "eyeLookInRight"}


def test_fap_numbers_match_mpeg4():
    numbers = {name: number for number, name in enumerate(faps.NAMES, faps.FIRST_FAP_NUMBER)}
    expected = {"open_jaw": 3, "stretch_r_cornerlip": 7, "depress_chin": 18, "raise_l_i_eyebrow": 31, "head_pitch": 48}
    assert numbers.items() >= {**expected, "lower_t_midlip_o": 51, "raise_r_cornerlip_o": 60, "pull_r_ear": 68}.items()


def test_fap_signs_match_mpeg4():
    opened = map_names(faps, faps.compute_faps(POSES["aa"]))
    spread = map_names(faps, faps.compute_faps(make_pose(width=1)))
    assert opened["open_jaw"] > 0 > max(opened["raise_b_midlip"], opened["raise_b_lip_lm_o"])
    assert spread["stretch_l_cornerlip"] == spread["stretch_r_cornerlip"] > 0
    assert faps.compute_faps(make_pose(smile=-1))[faps.NAMES.index("lift_l_cheek")] == 0


@given(seeds)
def test_faps_match_landmarks_and_round_trip(seed):
    motion = make_random_motion(seed)
    np.testing.assert_allclose(faps.convert_to_motion(faps.compute_faps(motion)), motion, atol=1e-4)
    motion[Channel.YAW :] = 0
    values = map_names(faps, faps.compute_faps(motion))
    points = landmarks.compute_landmarks(motion)
    gap = -(values["lower_t_midlip"] + values["raise_b_midlip"]) * faps.MNS
    assert gap == pytest.approx(points[66, 1] - points[62, 1], abs=1e-5)


@given(st.tuples(*(st.floats(float(low), 1, width=32) for low in MIN_MOTION[: Channel.YAW])))
def test_only_gap_channel_separates_lips(channels):
    motion = np.pad(np.array(channels, np.float32), (0, 3))
    points = landmarks.compute_landmarks(motion)
    assert points[66] - points[62] == pytest.approx([0, landmarks.GAP_RANGE * motion[Channel.GAP]], abs=1e-6)


@pytest.mark.parametrize("name", visemes.NAMES)
def test_viseme_pose_has_highest_weight_for_its_viseme(name):
    assert visemes.NAMES[visemes.compute_weights(visemes.POSES[name]).argmax()] == name


def make_viseme_sequence(*segments):
    return np.concatenate([np.tile(POSES[viseme], (frame_count, 1)) for viseme, frame_count in segments])


def test_visemes_map_to_mouth_shapes():
    motion = make_viseme_sequence(*((viseme, 6) for viseme in ("PP", "SS", "E", "aa", "oh", "ou", "FF", "nn", "sil")))
    assert list(mouth_shapes.generate_cues([motion])) == [
        (6 * index, letter) for index, letter in enumerate("ABCDEFGHX")
    ]
    assert "".join(letter for _, letter in mouth_shapes.generate_cues([motion], extended_shapes="")) == "ABCDEFBCA"
    assert "".join(mouth_shapes.select_shape(frame) for frame in motion[::6]) == "ABCDEFGHX"


def test_cues_keep_one_frame_closure_and_drop_one_frame_vowel():
    (_, first), (start, closed), (end, last) = mouth_shapes.generate_cues(
        [make_viseme_sequence(("aa", 20), ("PP", 1), ("aa", 9), ("E", 1), ("aa", 9))]
    )
    assert (first, closed, last) == ("D", "A", "D")
    assert start <= 20 < end == start + mouth_shapes.MIN_HOLD_FRAMES


@pytest.mark.parametrize("frame_count", [1, 3, 4, 5, 2999, 3000, 3003, 9000])
def test_cues_meet_min_hold_for_any_block_size(frame_count):
    rng = np.random.default_rng(frame_count)
    motion = make_viseme_sequence(
        *zip(rng.choice(list(POSES), frame_count), rng.integers(1, 5, frame_count), strict=True)
    )[:frame_count]
    motion += rng.normal(0, 0.02, motion.shape).astype(np.float32)  # no ties for rounding to break
    cues = list(mouth_shapes.generate_cues([motion]))
    starts = [start for start, _ in cues]
    assert starts[0] == 0
    assert np.diff([*starts, frame_count]).min() >= min(mouth_shapes.MIN_HOLD_FRAMES, frame_count)
    assert list(mouth_shapes.generate_cues(np.array_split(motion, 7))) == cues
