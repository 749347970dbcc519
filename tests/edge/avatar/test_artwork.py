import numpy as np
import pytest
from PIL import Image

from lipgate_edge.avatar import load_avatar
from lipgate_errors import InputError
from lipgate_models.face.visemes import POSES
from lipgate_models.rig import make_pose

BASE_COLOUR = (200, 180, 40)
EYELID_COLOUR = (0, 0, 0)
TRANSPARENT = (0, 0, 0, 0)
SHAPE_COLOURS = {shape: (25 * index, 0, 250) for index, shape in enumerate("ABCDEFGHX")}
SHAPE_VISEMES = {"A": "PP", "B": "SS", "C": "E", "D": "aa", "E": "oh", "F": "ou", "G": "FF", "H": "nn", "X": "sil"}
MOUTH_BOX = (30, 60, 70, 80)
EYES_BOX = (20, 20, 80, 36)


def make_layer(colour, box, background):
    image = Image.new("RGBA", (100, 100), background)
    image.paste(colour, box)
    return image


def write_artwork(directory, name_template="{}.png", shapes=SHAPE_COLOURS, background=TRANSPARENT):
    images = {shape: make_layer(SHAPE_COLOURS[shape], MOUTH_BOX, background) for shape in shapes}
    images["base"] = Image.new("RGB", (100, 100), BASE_COLOUR)
    images["blink"] = make_layer(EYELID_COLOUR, EYES_BOX, background)
    for name, image in images.items():
        if name_template.endswith(".jpg"):
            image = image.convert("RGB")
        image.save(directory / name_template.format(name), quality=95)
    return directory


def assert_mouth_colour(avatar, motion, expected_colour):
    assert tuple(avatar.render(motion)[140, 200].tolist()) == pytest.approx(expected_colour, abs=4)


@pytest.mark.parametrize(
    ("name_template", "background"),
    [("{}.png", TRANSPARENT), ("Robot-{}.PNG", TRANSPARENT), ("{}.png", BASE_COLOUR), ("{}.jpg", BASE_COLOUR)],
)
def test_each_viseme_selects_its_image_and_combines_with_a_blink(tmp_path, name_template, background):
    (tmp_path / "._Robot-A.png").write_text("a macOS resource fork")
    avatar = load_avatar(write_artwork(tmp_path, name_template, background=background), (400, 200))
    for shape, viseme in SHAPE_VISEMES.items():
        assert_mouth_colour(avatar, POSES[viseme], SHAPE_COLOURS[shape])
    blinking_motion = POSES["aa"] + make_pose(blink=1)
    assert_mouth_colour(avatar, blinking_motion, SHAPE_COLOURS["D"])
    assert avatar.render(blinking_motion)[56, 200].max() < 8
    assert np.allclose(avatar.render(make_pose())[[56, 0], [200, 0]], BASE_COLOUR, atol=4)


def test_missing_optional_shapes_use_fallbacks(tmp_path):
    avatar = load_avatar(write_artwork(tmp_path, shapes="ABCDEF"), (400, 200))
    for shape, fallback_shape in {"G": "B", "H": "C", "X": "A"}.items():
        assert_mouth_colour(avatar, POSES[SHAPE_VISEMES[shape]], SHAPE_COLOURS[fallback_shape])


def test_only_the_mouth_is_redrawn(tmp_path):
    avatar = load_avatar(write_artwork(tmp_path), (100, 100))
    avatar.render(make_pose())
    assert avatar.changed == (0, 0, 100, 100)
    avatar.render(make_pose(brow=1, gap=0.01))
    assert avatar.changed is None
    avatar.render(POSES["aa"])
    assert avatar.changed == MOUTH_BOX


def test_mouth_image_smaller_than_the_base_requires_its_centre(tmp_path):
    Image.new("RGB", (20, 10), (9, 99, 9)).save(write_artwork(tmp_path) / "D.png")
    with pytest.raises(InputError, match=r"D\.png is 20x10.*mouth = \[x, y\]"):
        load_avatar(tmp_path)
    (tmp_path / "artwork.toml").write_text('mouth = [50, 70]\nbackground = "#010203"')
    avatar = load_avatar(tmp_path, (400, 200))
    assert_mouth_colour(avatar, POSES["aa"], (9, 99, 9))
    assert avatar.render(make_pose())[0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("corrupt_directory", "expected_error"),
    [
        (lambda path: (path / "C.png").unlink(), r"lacks C\.png"),
        (lambda path: (path / "base.png").unlink(), r"lacks base\.png"),
        (lambda path: (path / "old-A.png").touch(), r"both A\.png and old-A\.png"),
        (lambda path: (path / "B.png").write_bytes((path / "B.png").read_bytes()[:90]), r"B\.png is damaged"),
        (lambda path: Image.new("1", (9000, 9000)).save(path / "base.png"), "million pixels"),
    ],
)
def test_invalid_directory_is_rejected_with_the_cause(tmp_path, corrupt_directory, expected_error):
    corrupt_directory(write_artwork(tmp_path))
    with pytest.raises(InputError, match=expected_error):
        load_avatar(tmp_path)
