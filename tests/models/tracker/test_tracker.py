import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from lipgate_errors import InputError
from lipgate_models.tracker import FaceTracker
from tests.support.faces import load_astronaut, make_head_image, make_scene


@pytest.fixture(scope="module")
def shared_tracker():
    return FaceTracker()


@pytest.fixture
def tracker(shared_tracker):
    shared_tracker.reset()
    return shared_tracker


def test_landmarks_are_on_eyes_and_mouth(tracker):
    (face,) = tracker.find(np.asarray(load_astronaut()))
    assert face.mesh.shape == (468, 3)
    assert face.points[36:42].mean(0) == pytest.approx((204, 101), abs=4)
    assert face.points[42:48].mean(0) == pytest.approx((247, 104), abs=4)
    assert face.points[48:].mean(0) == pytest.approx((223, 146), abs=4)
    assert face.lip_gap > 0.05


@pytest.mark.parametrize("degrees", [-35, 20, 90, 180])
def test_rotation_changes_roll_but_not_frontal_mesh_or_mouth_crop(tracker, degrees):
    image = np.asarray(make_head_image())
    rotated_image = np.asarray(make_head_image().rotate(-degrees, Image.Resampling.BICUBIC))
    (face,) = tracker.find(image)
    (rotated_face,) = tracker.find(rotated_image)
    roll_error = (np.degrees(rotated_face.pose[2] - face.pose[2]) - degrees + 180) % 360 - 180
    assert abs(roll_error) < 3
    assert np.abs(rotated_face.frontal_mesh - face.frontal_mesh).mean() < 0.02
    assert np.abs(rotated_face.mouth(rotated_image).astype(int) - face.mouth(image)).mean() < 12


def test_mirroring_negates_yaw_and_roll(tracker):
    image = make_head_image().rotate(15)
    (face,) = tracker.find(np.asarray(image))
    (mirrored_face,) = tracker.find(np.asarray(ImageOps.mirror(image)))
    assert mirrored_face.pose == pytest.approx(np.multiply(face.pose, (-1, 1, -1)), abs=0.08)


def test_faces_are_sorted_largest_first(tracker):
    faces = tracker.find(make_scene((900, 500), (0, 100, 200), (220, 50, 400), (630, 100, 260)))
    assert [int(face.centre[0] // 300) for face in faces] == [1, 2, 0]


def test_small_face_is_found_in_large_image(tracker):
    (face,) = tracker.find(make_scene((3000, 2000), (2100, 300, 200)))
    assert face.centre == pytest.approx((2200, 395), abs=15)


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 900, 3), (300, 400, 3)])
def test_noise_contains_no_face(tracker, shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert tracker.find(noise) == []
    assert tracker.track(noise) is None
    assert tracker.track(noise) is None


def test_track_follows_one_face_and_reacquires_it(tracker):
    size = (800, 400)
    larger_head = (400, 0, 400)
    assert tracker.track(make_scene(size, (20, 60, 220))).centre[0] < 300
    for left in range(30, 70, 10):
        face = tracker.track(make_scene(size, (left, 60, 220), larger_head))
        assert face.centre[0] == pytest.approx(left + 110, abs=10)
    assert tracker.track(make_scene(size)) is None
    assert tracker.track(make_scene(size, (120, 120, 220), larger_head)).centre[0] == pytest.approx(230, abs=10)


def test_invalid_landmarker_file_is_rejected(tmp_path):
    (tmp_path / "face.task").write_text("no")
    with pytest.raises(InputError, match=r"face\.task is not MediaPipe's"):
        FaceTracker(landmarker=tmp_path / "face.task")


def test_import_without_opencv_names_the_extra():
    script = """
import sys
from lipgate_errors import InputError
sys.modules["cv2"] = None
try:
    import lipgate_models.tracker
except InputError as error:
    print(error)
"""
    assert "`photo` extra" in subprocess.check_output([sys.executable, "-c", script], text=True)
