import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont

from lipgate_edge.avatar import Overlay, captions, load_avatar
from lipgate_edge.avatar.captions import MAX_CAPTION_CHARACTERS, CaptionRenderer
from lipgate_errors import InputError
from lipgate_models.face.visemes import POSES
from lipgate_models.rig import make_pose
from tests.support.programs import skip_or_fail

WIDTH_PX = 320
HEIGHT_PX = 240
SIZE = (WIDTH_PX, HEIGHT_PX)
LONG_CAPTION = (
    "This lift is going down to the car park. Please stand clear of the doors, and hold on to children and dogs."
)
CHINESE_CAPTION = "五楼到了，电梯门即将打开。请注意脚下安全，先下后上，谢谢您的配合。祝您今天愉快！"
RENDER_ARGUMENTS = st.tuples(
    st.sampled_from([make_pose(), make_pose(jaw=1, gap=1), make_pose(blink=1), make_pose(roll=0.5)]),
    st.sampled_from(["", "Going up.", LONG_CAPTION]),
    st.sampled_from([0, 99]),
    st.sampled_from(["idle", "listening"]),
    st.booleans(),
)
ACCENTED_CAPTION_SCRIPT = r"""
from lipgate_edge.avatar.captions import CaptionRenderer
print(*CaptionRenderer((800, 480)).paginate_text("\xc9tage 5")[0].lines)
"""


@cache
def get_avatar(instance=0):
    """Return a shared avatar. Each value of `instance` is a separate object."""
    return load_avatar("iris", SIZE)


@pytest.fixture
def cjk_font_path():
    try:
        return ImageFont.truetype("NotoSansCJK-Regular.ttc").path
    except OSError:
        return skip_or_fail("fonts-noto-cjk")


def compute_overlay_mask(**options):
    """Return a mask of the pixels that the overlay changes."""
    avatar_frame = get_avatar().render(make_pose()).copy()
    return (Overlay(get_avatar()).render(make_pose(), **options) != avatar_frame).any(-1)


def test_blank_caption_leaves_the_frame_unchanged():
    assert not compute_overlay_mask(caption=" \n", state="speaking").any()


def test_caption_does_not_cover_the_open_mouth():
    avatar = get_avatar()
    mouth_mask = (avatar.render(make_pose(jaw=0.75)).copy() != avatar.render(POSES["aa"])).any(-1)
    caption_mask = compute_overlay_mask(caption=LONG_CAPTION)
    assert mouth_mask.any()
    assert caption_mask.sum() > 5000
    assert not (caption_mask & mouth_mask).any()


@pytest.mark.parametrize(
    ("options", "corner_x"),
    [
        ({"disconnected": True}, WIDTH_PX),
        ({"state": "away"}, WIDTH_PX),
        ({"state": "listening"}, 0),
        ({"state": "thinking"}, 0),
    ],
)
def test_badge_is_small_and_in_its_corner(options, corner_x):
    rows, columns = compute_overlay_mask(**options).nonzero()
    assert 200 < len(rows) < 0.01 * WIDTH_PX * HEIGHT_PX
    assert rows.max() < 40
    assert (np.abs(columns - corner_x) < 40).all()


@given(st.lists(RENDER_ARGUMENTS, min_size=1, max_size=5))
def test_copying_only_the_changed_regions_matches_a_full_redraw(calls):
    overlay = Overlay(get_avatar())
    framebuffer = np.zeros((HEIGHT_PX, WIDTH_PX, 3), np.uint8)
    for arguments in calls:
        pixels = overlay.render(*arguments)
        left, top, right, bottom = overlay.changed or (0, 0, 0, 0)
        framebuffer[top:bottom, left:right] = pixels[top:bottom, left:right]
    assert np.abs(framebuffer.astype(int) - Overlay(get_avatar(instance=1)).render(*calls[-1])).max() <= 2
    overlay.render(*calls[-1])
    assert overlay.changed is None


def test_long_caption_is_paginated_at_the_speech_rate():
    pages = CaptionRenderer(SIZE).paginate_text(LONG_CAPTION)
    assert " ".join(line for page in pages for line in page.lines) == LONG_CAPTION
    assert pages[0].start_s == 0
    assert 3 < pages[1].start_s < 7
    overlay = Overlay(get_avatar())
    overlay.render(make_pose(), LONG_CAPTION, 0)
    overlay.render(make_pose(), LONG_CAPTION, pages[1].start_s - 0.1)
    assert overlay.changed is None
    overlay.render(make_pose(), LONG_CAPTION, pages[1].start_s + 0.1)
    assert overlay.changed


@given(st.text(max_size=120) | st.text("Wi 。，（五", max_size=200))
def test_any_text_fits_the_frame(text):
    renderer = CaptionRenderer((240, 240))
    for page in renderer.paginate_text(text):
        assert renderer.draw_page(page).width <= 240
        assert 1 <= len(page.lines) <= 2


def test_overlong_caption_is_truncated():
    pages = CaptionRenderer(SIZE).paginate_text("a" * 10**6)
    assert sum(len(line) for page in pages for line in page.lines) == MAX_CAPTION_CHARACTERS


@pytest.mark.usefixtures("cjk_font_path")
@pytest.mark.parametrize("width", range(240, 300, 14))
def test_chinese_has_glyphs_and_no_line_starts_with_punctuation(width):
    renderer = CaptionRenderer((width, 240))
    lines = [line for page in renderer.paginate_text(CHINESE_CAPTION) for line in page.lines]
    assert "".join(lines) == CHINESE_CAPTION
    assert not any(line[0] in "，。！" for line in lines)
    first_image, second_image = (renderer.draw_page(renderer.paginate_text(text)[0]) for text in ("五楼", "六楼"))
    assert first_image.tobytes() != second_image.tobytes()


@pytest.mark.usefixtures("cjk_font_path")
@pytest.mark.parametrize(
    ("caption", "expected_line", "expected_warnings"),
    [
        ("Going up 🛗", "Going up", []),
        ("五楼 🧑🏽\u200d🚒", "五楼", []),
        ("Étage 🛗", "Étage", []),
        ("Floor 𓀀", "Floor 𓀀", ["no font has every character of a caption: set `font` under [avatar]"]),
    ],
)
def test_only_missing_text_logs_a_warning_and_it_names_no_installed_font(
    caption, expected_line, expected_warnings, caplog
):
    captions._warn_of_missing_glyphs_once.cache_clear()
    assert CaptionRenderer(SIZE).paginate_text(caption)[0].lines == (expected_line,)
    assert caplog.messages == expected_warnings


def test_configured_font_takes_precedence(cjk_font_path):
    assert CaptionRenderer(SIZE, cjk_font_path).paginate_text("Going up")[0].font.path == cjk_font_path


def test_invalid_font_file_is_rejected(tmp_path):
    (tmp_path / "invalid.ttf").write_text("not a font")
    with pytest.raises(InputError, match=r"invalid\.ttf"):
        Overlay(get_avatar(), tmp_path / "invalid.ttf")


def test_without_system_fonts_accents_are_removed_and_a_warning_names_the_package(tmp_path):
    environment = {"XDG_DATA_HOME": str(tmp_path), "XDG_DATA_DIRS": str(tmp_path)}
    command = [sys.executable, "-c", ACCENTED_CAPTION_SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "Etage 5\n"
    assert "fonts-noto-cjk" in result.stderr
