"""Loading and framing of photos in the formats, sizes and states that users supply."""

import json
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from lipgate.cli import main
from lipgate_edge.avatar import load_avatar
from lipgate_edge.avatar.photo import framing
from lipgate_errors import InputError
from lipgate_models.media import video_frames
from lipgate_models.rig import make_pose
from lipgate_models.tracker import FaceTracker, TrackedFace
from tests.support.faces import load_astronaut, make_head_image, make_scene
from tests.support.speech import encode_wav, load_speech

BLUE = (0, 0, 255)


def render_open_mouth(path, size=(256, 256)):
    return load_avatar(path, size).render(make_pose(jaw=0.6, gap=0.7)).astype(int)


def measure_mouth_sharpness(face, rgb):
    return np.abs(np.diff(face.mouth(rgb, (100, 50)).astype(int), axis=1)).mean()


@pytest.fixture(scope="module")
def reference_frame(tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "me.png"
    make_head_image().save(path)
    return render_open_mouth(path)


@pytest.mark.parametrize(
    ("filename", "mode"),
    [("me.JPG", "RGB"), ("me.jpg", "CMYK"), ("me.webp", "RGB"), ("me.png", "RGBA"), ("me.png", "P"), ("me", "RGB")],
)
def test_each_image_format_renders_the_same_face(tmp_path, reference_frame, filename, mode):
    image = make_head_image().quantize() if mode == "P" else make_head_image().convert(mode)
    image.save(tmp_path / filename, None if "." in filename else "PNG", quality=95)
    assert np.abs(render_open_mouth(tmp_path / filename) - reference_frame).mean() < 4


@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, 270)])
def test_exif_orientation_is_applied(tmp_path, reference_frame, orientation, degrees):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    make_head_image().rotate(degrees).save(tmp_path / "me.jpg", exif=exif, quality=95)
    assert np.abs(render_open_mouth(tmp_path / "me.jpg") - reference_frame).mean() < 4


def test_colour_of_transparent_pixels_is_hidden(tmp_path):
    rgba = np.array(make_head_image().convert("RGBA"))
    rgba[:, :30] = (255, 0, 0, 0)
    Image.fromarray(rgba).save(tmp_path / "me.png")
    assert np.ptp(render_open_mouth(tmp_path / "me.png")[:, :25]) < 20


def test_small_face_in_48_megapixels_is_zoomed_at_full_resolution(tmp_path):
    head = make_head_image(460)
    image = Image.new("RGB", (8000, 6000), "grey")
    image.paste(head, (5200, 1500))
    image.save(tmp_path / "phone.jpg", quality=95)
    rgb, face = framing.read_photo(tmp_path / "phone.jpg", (512, 512))
    assert face.centre == pytest.approx((256, 246), abs=10)
    assert face.eye_distance == pytest.approx(0.21 * 512, rel=0.05)
    (original_face,) = FaceTracker().find(np.asarray(head))
    assert measure_mouth_sharpness(face, rgb) > 0.9 * measure_mouth_sharpness(original_face, np.asarray(head))


@pytest.mark.parametrize("size", [(64, 64), (800, 480), (480, 1280), (1001, 77)])
def test_whole_face_is_visible_at_any_screen_size(tmp_path, size):
    path = tmp_path / "passport.png"
    load_astronaut().crop((150, 20, 300, 220)).save(path)
    assert render_open_mouth(path, size).shape == (size[1], size[0], 3)
    rgb, face = framing.read_photo(path, size)
    assert (face.points > 0).all()
    assert (face.points < size).all()
    assert FaceTracker().refine_face(rgb, face).points == pytest.approx(face.points, abs=0.08 * face.eye_distance)


@pytest.mark.parametrize("size", [(256, 256), (280, 256)])
def test_tight_crop_fills_screen_of_similar_aspect_ratio(tmp_path, size):
    rgb = np.array(load_astronaut().crop((150, 40, 300, 190)))
    for border in (rgb[:, :6], rgb[:, -6:], rgb[:14], rgb[-14:]):
        border[:] = BLUE
    Image.fromarray(rgb).save(tmp_path / "tight.png")
    framed, _ = framing.read_photo(tmp_path / "tight.png", size)
    assert (np.concatenate([framed[0], framed[-1], framed[:, 0], framed[:, -1]]) == BLUE).all()


def test_largest_of_several_faces_is_used_and_logged(tmp_path, caplog):
    Image.fromarray(make_scene((1000, 500), (20, 100, 220), (550, 50, 400))).save(tmp_path / "two.png")
    _, face = framing.read_photo(tmp_path / "two.png", (1000, 500))
    assert face.centre[0] == pytest.approx(750, abs=20)
    assert "several faces; using the largest, 75% from the left" in caplog.text


def test_photo_without_face_is_rejected(tmp_path):
    load_astronaut().crop((0, 256, 512, 512)).save(tmp_path / "suit.png")
    with pytest.raises(InputError, match=r"found no face in .*suit\.png"):
        render_open_mouth(tmp_path / "suit.png")


def test_profile_is_rejected():
    rgb = np.asarray(make_head_image())
    (face,) = FaceTracker().find(rgb)
    yaw = 0.9
    rotation = np.array([[np.cos(yaw), 0, np.sin(yaw)], [0, 1, 0], [-np.sin(yaw), 0, np.cos(yaw)]], np.float32)
    centroid = face.mesh.mean(0)
    profile = TrackedFace((face.mesh - centroid) @ rotation + centroid)
    with pytest.raises(InputError, match="is in profile"):
        framing.select_face([profile], "side.jpg", rgb)


def test_low_resolution_face_is_rejected(tmp_path):
    make_head_image(56).save(tmp_path / "icon.png")
    with pytest.raises(InputError, match="too small"):
        render_open_mouth(tmp_path / "icon.png")


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9200, 10400, 14200])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    path = tmp_path / "oversized.png"
    make_head_image().save(path)
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(InputError, match="million pixels"):
        render_open_mouth(path)


@pytest.mark.parametrize("size_bytes", [0, 20, 3000])
def test_truncated_file_is_rejected(tmp_path, size_bytes):
    path = tmp_path / "me.jpg"
    make_head_image().save(path)
    path.write_bytes(path.read_bytes()[:size_bytes])
    with pytest.raises(InputError, match=r"me\.jpg is damaged"):
        render_open_mouth(path)


@pytest.mark.parametrize(
    ("metadata", "cause"), [({"format": 99}, "a later release"), ({"format": 1}, "photo.png"), ([], "")]
)
def test_invalid_avatar_archive_is_rejected(tmp_path, metadata, cause):
    with zipfile.ZipFile(tmp_path / "me.avatar", "w") as archive:
        archive.writestr("avatar.json", json.dumps(metadata))
    with pytest.raises(InputError, match=f"cannot use .*{cause}.*lipgate train avatar"):
        render_open_mouth(tmp_path / "me.avatar")


def test_animate_writes_video_with_lip_motion_and_synthetic_tag(tmp_path):
    make_head_image().save(tmp_path / "me.jpg")
    (tmp_path / "speech.wav").write_bytes(encode_wav(load_speech()[:24000]))
    video_path = tmp_path / "me.mp4"
    options = ["--avatar", str(tmp_path / "me.jpg"), "--size", "256x256", "-o", str(video_path)]
    assert main(["animate", str(tmp_path / "speech.wav"), *options]) == 0
    tracker = FaceTracker()
    assert np.ptp([tracker.track(rgb).lip_gap for _, rgb in video_frames(video_path)]) > 0.04
    assert b"Synthetic video" in video_path.read_bytes()
