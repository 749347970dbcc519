"""Generates the documentation's images of the avatar: `python docs/images/draw_avatar.py`."""

import math
from pathlib import Path

from PIL import Image, ImageDraw

from lipgate_edge.avatar import EXPRESSIONS, THEMES, Life, Overlay, load_avatar
from lipgate_edge.avatar.drawn.character import compute_framing
from lipgate_models.face.visemes import POSES

OUTPUT_DIRECTORY = Path(__file__).parent
NEUTRAL_POSE = EXPRESSIONS["neutral"]
COLUMN_GAP_PX = 6
LABEL_HEIGHT_PX = 28


def save_grid(file_name: str, images_by_label: dict[str, Image.Image], column_count: int) -> None:
    width, height = next(iter(images_by_label.values())).size
    cell_width = width + COLUMN_GAP_PX
    cell_height = height + LABEL_HEIGHT_PX
    row_count = math.ceil(len(images_by_label) / column_count)
    grid = Image.new("RGB", (column_count * cell_width - COLUMN_GAP_PX, row_count * cell_height), "white")
    for index, (label, image) in enumerate(images_by_label.items()):
        row, column = divmod(index, column_count)
        x = column * cell_width
        y = row * cell_height
        grid.paste(image, (x, y))
        ImageDraw.Draw(grid).text((x + width / 2, y + height + 13), label, "#333333", anchor="mm", font_size=15)
    grid.save(OUTPUT_DIRECTORY / file_name, quality=85)


def save_overview() -> None:
    overlay = Overlay(load_avatar(size=(800, 480)))
    pixels = overlay.render(NEUTRAL_POSE + 0.8 * POSES["ih"], "Fifth floor. Doors opening.")
    Image.fromarray(pixels).save(OUTPUT_DIRECTORY / "avatar.png", optimize=True)


def save_themes() -> None:
    captions = "Going up.", "Your laundry is ready.", "五楼到了，请注意脚下。"
    images = {
        theme: Image.fromarray(Overlay(load_avatar(theme, (300, 400))).render(NEUTRAL_POSE + POSES[viseme], caption))
        for theme, viseme, caption in zip(THEMES, ("sil", "ih", "E"), captions, strict=True)
    }
    save_grid("themes.jpg", images, column_count=3)


def save_visemes() -> None:
    avatar = load_avatar(size=(640, 640))
    box = compute_framing(avatar.size).map_rectangle(-76, 40, 76, 170)
    images = {name: Image.fromarray(avatar.render(NEUTRAL_POSE + motion)).crop(box) for name, motion in POSES.items()}
    save_grid("mouths.jpg", images, column_count=5)


def save_expressions_and_states() -> None:
    overlay = Overlay(load_avatar(size=(240, 240)))
    images = {name: Image.fromarray(overlay.render(motion)) for name, motion in EXPRESSIONS.items()}
    for state in ("listening", "thinking", "away"):
        images[state] = Image.fromarray(overlay.render(Life().move(0, state=state), state=state))
    save_grid("moods.jpg", images, column_count=4)


if __name__ == "__main__":
    save_overview()
    save_themes()
    save_visemes()
    save_expressions_and_states()
