from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lipgate_edge.avatar import THEMES, load_avatar
from lipgate_edge.avatar.drawn.character import compute_framing
from lipgate_edge.avatar.drawn.mouth import MOUTH_BOUNDS, MouthRenderer
from lipgate_edge.avatar.theme import FaceTheme
from lipgate_errors import InputError
from lipgate_models.face import landmarks
from lipgate_models.face.visemes import POSES
from lipgate_models.rig import Channel, make_pose

DEFAULT_SIZE = (800, 480)
SMALL_SIZE = (240, 240)
CHANNEL_VALUES = st.sampled_from([-1, 0, 1]) | st.floats(-1, 1)
MOTIONS = st.lists(CHANNEL_VALUES, min_size=len(Channel), max_size=len(Channel)).map(np.float32)


@cache
def get_avatar(theme="iris", size=DEFAULT_SIZE, instance=0):
    """Return a shared avatar. Each value of `instance` is a separate object."""
    return load_avatar(theme, size)


def render_frame(motion, theme="iris", size=DEFAULT_SIZE):
    return get_avatar(theme, size).render(motion).astype(int)


def render_mouth(motion, size=DEFAULT_SIZE):
    left, top, right, bottom = compute_framing(size).map_rectangle(-55, 75, 55, 150)
    return render_frame(motion, size=size)[top:bottom, left:right]


def render_theme(directory, theme_toml):
    (directory / "custom.toml").write_text(theme_toml)
    return load_avatar(directory / "custom.toml", SMALL_SIZE).render(make_pose()).astype(int)


def count_different_pixels(first, second):
    return int((np.abs(first - second).max(-1) > 24).sum())


def count_teeth_pixels(pixels):
    return int((pixels.min(-1) > 225).sum())


@pytest.mark.parametrize("channel", Channel, ids=lambda channel: channel.name)
def test_every_channel_changes_the_frame(channel):
    open_mouth = make_pose(jaw=0.3, gap=0.4)
    modified = open_mouth.copy()
    modified[channel] += 0.6
    assert count_different_pixels(render_frame(open_mouth), render_frame(modified)) > 40


@pytest.mark.parametrize(("size", "min_pixel_count"), [(DEFAULT_SIZE, 60), (SMALL_SIZE, 15)])
def test_all_visemes_are_distinct(size, min_pixel_count):
    mouths = {name: render_mouth(motion, size) for name, motion in POSES.items()}
    for first, second in combinations(mouths, 2):
        assert count_different_pixels(mouths[first], mouths[second]) > min_pixel_count, (first, second)


def test_teeth_are_visible_for_s_and_f_but_not_for_oo():
    assert count_teeth_pixels(render_mouth(POSES["SS"])) > 150
    assert count_teeth_pixels(render_mouth(POSES["FF"])) > 150
    assert count_teeth_pixels(render_mouth(POSES["ou"])) == 0


@given(MOTIONS)
def test_closed_lips_hide_the_teeth_in_every_pose(motion):
    motion[[Channel.GAP, Channel.YAW, Channel.PITCH, Channel.ROLL]] = 0
    assert count_teeth_pixels(render_mouth(motion)) == 0


def test_drawn_lip_gap_and_width_correlate_with_the_landmarks():
    random = np.random.default_rng(0)
    renderer = MouthRenderer(FaceTheme())
    drawn_sizes = []
    landmark_sizes = []
    for _ in range(200):
        motion = (random.dirichlet(np.full(len(POSES), 0.1)) @ list(POSES.values())).astype(np.float32)
        lips = renderer.compute_lips(motion.tolist())
        points = landmarks.compute_landmarks(motion)
        drawn_sizes.append([(lips.lower_inner - lips.upper_inner).imag.max(), np.ptp(lips.upper_outer.real)])
        landmark_sizes.append([points[66, 1] - points[62, 1], points[54, 0] - points[48, 0]])
    for drawn, expected in zip(np.transpose(drawn_sizes), np.transpose(landmark_sizes), strict=True):
        assert np.corrcoef(drawn, expected)[0, 1] > 0.95


@given(MOTIONS)
def test_lip_curves_do_not_cross_and_stay_within_their_bounds(motion):
    unsigned_channels = [channel for channel in range(Channel.BROW) if channel != Channel.WIDTH]
    motion[unsigned_channels] = np.abs(motion[unsigned_channels])
    curves = np.array(MouthRenderer(FaceTheme()).compute_lips(motion.tolist()))
    left, top, right, bottom = MOUTH_BOUNDS
    assert (np.diff(curves.imag, axis=0) >= 0).all()
    assert left < curves.real.min() <= curves.real.max() < right
    assert top < curves.imag.min() <= curves.imag.max() < bottom


@pytest.mark.parametrize(("theme", "size"), [("iris", (320, 240)), ("poppy", (240, 400)), ("theo", SMALL_SIZE)])
@given(MOTIONS, MOTIONS, st.sets(st.sampled_from(Channel), max_size=3))
def test_incremental_redraw_matches_a_full_redraw(theme, size, first_motion, new_values, channels):
    avatar = get_avatar(theme, size)
    second_motion = first_motion.copy()
    second_motion[list(channels)] = new_values[list(channels)]
    framebuffer = avatar.render(first_motion).copy()
    second_frame = avatar.render(second_motion)
    if avatar.changed:
        left, top, right, bottom = avatar.changed
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]
        framebuffer[top:bottom, left:right] = second_frame[top:bottom, left:right]
    reference_avatar = get_avatar(theme, size, instance=1)
    reference_avatar.render(make_pose(yaw=-1 if second_motion[Channel.YAW] > 0 else 1))  # forces a full redraw next
    assert np.abs(framebuffer.astype(int) - reference_avatar.render(second_motion)).max() <= 2


def test_changed_region_is_empty_for_negligible_motion_and_small_for_speech():
    avatar = load_avatar("iris", DEFAULT_SIZE)
    avatar.render(make_pose())
    assert avatar.changed == (0, 0, 800, 480)
    avatar.render(make_pose(gap=0.001))
    assert avatar.changed is None
    avatar.render(POSES["aa"])
    left, top, right, bottom = avatar.changed
    assert (right - left) * (bottom - top) < 0.08 * 800 * 480


def test_out_of_range_motion_is_clipped():
    invalid_frame = render_frame(make_pose(gap=9, width=-np.inf, yaw=np.nan, bite=-3))
    assert count_different_pixels(invalid_frame, render_frame(make_pose(gap=1, width=-1))) == 0


@pytest.mark.parametrize("size", [SMALL_SIZE, (480, 800), (1920, 1080), (1080, 1920), (1280, 250), (241, 999)])
def test_character_fits_any_frame_size(size):
    width, height = size
    avatar = load_avatar("iris", size)
    rest_frame = avatar.render(make_pose()).copy()
    assert rest_frame.shape == (height, width, 3)
    assert rest_frame.dtype == np.uint8
    assert rest_frame.flags.c_contiguous
    is_hair_or_jacket = rest_frame.max(-1) < 150
    assert not is_hair_or_jacket[0].any()
    assert not is_hair_or_jacket[: height // 2, [0, -1]].any()
    assert is_hair_or_jacket[-1].sum() > 0.3 * min(size), "the body must reach the bottom edge"
    assert count_teeth_pixels(avatar.render(POSES["SS"])) - count_teeth_pixels(rest_frame) > (min(size) / 45) ** 2


def test_built_in_themes_are_distinct():
    frames = [render_frame(make_pose(), theme, SMALL_SIZE) for theme in THEMES]
    for first, second in combinations(frames, 2):
        assert count_different_pixels(first, second) > 0.75 * 240 * 240


def test_empty_theme_equals_the_default_theme(tmp_path):
    assert (render_theme(tmp_path, "") == render_frame(make_pose(), "Iris", SMALL_SIZE)).all()


@pytest.mark.parametrize(
    "setting",
    [
        *(f'face.{name} = "#0000FF"' for name in ("skin", "lips", "eyes", "glasses")),
        *(f'clothes.{name} = "#0000ff"' for name in ("colour", "shirt", "accent")),
        *(f'background.{name} = "#0000ff"' for name in ("top", "bottom")),
        'face.features = "strong"',
        'hair.colour = "#ffffff"',
        'hair.style = "short"',
        'clothes.style = "sweater"',
    ],
)
def test_each_theme_setting_changes_the_frame(tmp_path, setting):
    assert count_different_pixels(render_theme(tmp_path, setting), render_frame(make_pose(), "iris", SMALL_SIZE)) > 40


def test_glasses_are_not_clipped(tmp_path):
    pixels = render_theme(tmp_path, 'face.glasses = "#0000ff"')
    rows, columns = (pixels[..., 2] - pixels[..., 0] > 100).nonzero()
    expected_box = compute_framing(SMALL_SIZE).map_rectangle(-112, -32, 112, 44)
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == pytest.approx(expected_box, abs=3)


def test_background_image_fills_the_frame(tmp_path):
    Image.new("RGB", (30, 10), (10, 200, 30)).save(tmp_path / "lobby.png")
    pixels = render_theme(tmp_path, 'background.picture = "lobby.png"')
    assert pixels[[0, 120], [0, -1]].tolist() == [[10, 200, 30]] * 2


@pytest.mark.parametrize(
    ("theme_toml", "expected_error"),
    [
        ('hair.color = "#102030"', "hair.color.*colour"),
        ('hair.style = "mohawk"', "hair.style.*bob"),
        ('face.skin = "pink"', "face.skin.*#"),
        ('background.picture = "custom.toml"', "not an image"),
        ('background.picture = "missing.png"', "missing.png"),
    ],
)
def test_invalid_theme_setting_is_rejected_by_name(tmp_path, theme_toml, expected_error):
    with pytest.raises((InputError, OSError), match=expected_error):
        render_theme(tmp_path, theme_toml)


@pytest.mark.parametrize("source", ["irsi", "", "missing/custom.toml", "~no-such-user/photo.png"])
def test_unknown_avatar_is_rejected_with_the_choices(source):
    with pytest.raises(InputError, match="iris, theo, poppy"):
        load_avatar(source)


@pytest.mark.parametrize("size", [(0, 480), (800, 100_000)])
def test_out_of_range_size_is_rejected(size):
    with pytest.raises(InputError, match="each side"):
        load_avatar("iris", size)
