"""How the photo avatar renders the rig's channels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from lipgate_edge.avatar import load_avatar
from lipgate_edge.boxes import get_slices
from lipgate_models.face import visemes
from lipgate_models.mouth.painter import GENERATOR_PATH
from lipgate_models.portrait.reenactment import align_frame, compute_errors, select_photo_index
from lipgate_models.portrait.renderer import PortraitRenderer
from lipgate_models.portrait.tracked_video import FaceImage
from lipgate_models.rig import Channel, make_pose
from lipgate_models.tracker import FaceTracker
from tests.support.faces import load_astronaut, make_head_image

SIZE = (384, 384)


@pytest.fixture(scope="module")
def tracker():
    return FaceTracker()


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    """The "open" photos show their own teeth; for the "closed" ones, the whole interior must be generated."""
    directory = tmp_path_factory.mktemp("photos")
    head = make_head_image(384)
    head.save(directory / "open.png")
    head.rotate(25).save(directory / "open-tilted.png")
    ImageOps.grayscale(head).save(directory / "open-grey.png")
    closed = Image.fromarray(load_avatar(directory / "open.png", SIZE).render(make_pose(smile=-0.5)))
    closed.save(directory / "closed.png")
    closed.convert("L").save(directory / "closed-grey.png")
    return {path.stem: path for path in directory.iterdir()}


@pytest.fixture(scope="module")
def avatar(photo_paths):
    return load_avatar(photo_paths["open"], SIZE)


def render_and_track(tracker, avatar, motion):
    tracker.reset()
    rgb = avatar.render(motion).copy()
    return FaceImage(rgb, tracker.track(rgb))


@pytest.mark.parametrize("photo_name", ["open", "closed", "open-tilted", "open-grey"])
def test_tracked_lip_gap_correlates_with_gap_channel(tracker, photo_paths, photo_name):
    avatar = load_avatar(photo_paths[photo_name], SIZE)
    motions = list(visemes.POSES.values())
    tracker.reset()
    gaps = [tracker.track(avatar.render(motion)).lip_gap for motion in motions]
    assert np.corrcoef(gaps, [motion[Channel.GAP] for motion in motions])[0, 1] > 0.75
    assert gaps[0] < 0.5 * max(gaps)


@pytest.mark.parametrize(
    ("channel", "measure_face", "min_change"),
    [
        ("jaw", lambda face: face.frontal_mesh[152, 1], 0.04),
        ("width", lambda face: face.frontal_mesh[291, 0] - face.frontal_mesh[61, 0], 0.04),
        ("smile", lambda face: face.frontal_mesh[13, 1] - face.frontal_mesh[[61, 291], 1].mean(), 0.02),
        ("brow", lambda face: -face.frontal_mesh[[105, 334], 1].mean(), 0.02),
        ("yaw", lambda face: face.pose[0], 0.04),
        ("pitch", lambda face: face.pose[1], 0.02),
        ("roll", lambda face: face.pose[2], 0.06),
    ],
)
def test_channel_moves_face_in_expected_direction(tracker, avatar, channel, measure_face, min_change):
    min_face = render_and_track(tracker, avatar, make_pose(**{channel: -1})).face
    max_face = render_and_track(tracker, avatar, make_pose(**{channel: 1})).face
    assert measure_face(max_face) - measure_face(min_face) > min_change


def test_blink_hides_pupil_and_gaze_moves_it(tracker, avatar):
    face = render_and_track(tracker, avatar, make_pose()).face
    x, y = np.rint(face.points[42:48].mean(0)).astype(int)

    def measure_column_darkness(motion):
        return np.maximum(90 - avatar.render(motion)[y - 4 : y + 2, x - 14 : x + 15].mean(2), 0).sum(0)

    def locate_pupil(gaze_x):
        return np.average(np.arange(29), weights=measure_column_darkness(make_pose(gaze_x=gaze_x)))

    assert measure_column_darkness(make_pose(blink=1)).sum() < 0.1 * measure_column_darkness(make_pose()).sum()
    assert locate_pupil(1) - locate_pupil(-1) > 4


def test_open_mouth_has_bright_teeth_and_dark_but_not_black_interior(tracker, photo_paths):
    rgb, face = render_and_track(tracker, load_avatar(photo_paths["closed"], SIZE), visemes.POSES["aa"])
    interior = face.mouth(rgb, (16, 12), width=0.2).mean(2)
    assert 10 < interior.min() < 80
    assert interior[3:-2].max() > 130


@pytest.mark.parametrize("photo_name", ["open-grey", "closed-grey"])
def test_greyscale_photo_stays_greyscale(photo_paths, photo_name):
    avatar = load_avatar(photo_paths[photo_name], SIZE)
    for motion in visemes.POSES.values():
        assert np.ptp(avatar.render(motion), axis=2).max() <= 1


@pytest.mark.parametrize("photo_name", ["open", "closed"])
def test_rendering_is_continuous_in_motion(photo_paths, photo_name):
    avatar = load_avatar(photo_paths[photo_name], SIZE)
    target = visemes.POSES["aa"] + make_pose(blink=1, gaze_x=0.5, tongue_up=0.5)
    fractions = np.linspace(0, 1, 101, dtype=np.float32)
    frames = np.array([avatar.render(target * fraction)[120:270, 120:260].astype(np.int16) for fraction in fractions])
    differences = np.abs(np.diff(frames, axis=0))
    mean_differences = differences.mean((1, 2, 3))
    assert differences.max() < 70
    assert mean_differences.max() < 2 * np.median(mean_differences)


@settings(max_examples=25)
@given(st.lists(st.floats(width=32), min_size=len(Channel), max_size=len(Channel)))
def test_any_motion_changes_only_reported_region_and_leaves_no_state(avatar, channel_values):
    rest_frame = avatar.render(make_pose()).copy()
    frame = avatar.render(np.array(channel_values, np.float32)).copy()
    assert frame.shape == (384, 384, 3)
    assert np.array_equal(frame[:, :40], rest_frame[:, :40])
    if avatar.changed:
        frame[get_slices(avatar.changed)] = rest_frame[get_slices(avatar.changed)]
    assert np.array_equal(frame, rest_frame)
    assert np.array_equal(avatar.render(make_pose()), rest_frame)


def test_repeated_motion_reports_no_change(photo_paths):
    avatar = load_avatar(photo_paths["open"], SIZE)
    avatar.render(make_pose(jaw=0.2))
    assert avatar.changed == (0, 0, *SIZE)
    avatar.render(make_pose(jaw=0.2))
    assert avatar.changed is None


def test_rest_pose_preserves_pixels_outside_mouth(tmp_path):
    load_astronaut().save(tmp_path / "me.png")
    frame = load_avatar(tmp_path / "me.png", (512, 512)).render(make_pose())
    difference = np.abs(frame.astype(int) - load_astronaut())
    assert difference[230:].max() == 0
    assert difference[:115].mean() < 0.1


def test_reenactment_reduces_error_against_target_frame(tracker, photo_paths):
    avatar = load_avatar(photo_paths["closed"], SIZE)
    photo = render_and_track(tracker, avatar, make_pose())
    frame = render_and_track(tracker, avatar, make_pose(jaw=0.7, gap=0.7, roll=1))
    warp_renderer = PortraitRenderer(*photo, generator_path=None)
    target = align_frame(frame, photo.face, warp_renderer)

    photo_face_error, photo_mouth_error = compute_errors(photo.rgb, target)
    _, warped_mouth_error = compute_errors(warp_renderer.render_frame(target.points), target)
    face_error, mouth_error = compute_errors(PortraitRenderer(*photo).render_frame(target.points), target)

    assert face_error < photo_face_error
    assert mouth_error < warped_mouth_error < photo_mouth_error
    assert select_photo_index([frame.face, photo.face, frame.face, photo.face]) == 1


def test_mouth_generator_is_under_one_megabyte():
    assert GENERATOR_PATH.stat().st_size < 1_000_000
