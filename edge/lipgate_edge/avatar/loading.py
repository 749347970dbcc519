"""Selection and construction of the avatar that a name or a path refers to."""

import os
from pathlib import Path

from PIL import ImageOps

from lipgate_edge.avatar.base import Avatar
from lipgate_edge.avatar.drawn.character import DrawnAvatar
from lipgate_edge.avatar.image_files import flatten_on_black, read_rgba_image
from lipgate_edge.avatar.theme import Theme
from lipgate_edge.boxes import Size
from lipgate_errors import InputError
from lipgate_service import config

THEMES = ("iris", "theo", "poppy")
DEFAULT_THEME = THEMES[0]
MIN_SIDE_PX = 64
MAX_SIDE_PX = 4096

_THEMES_DIRECTORY = Path(__file__).with_name("themes")


def list_avatar_files(source: str | Path) -> list[Path]:
    """Return the user's files that `load_avatar(source)` may read."""
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return list(path.iterdir())
    if path.suffix.lower() == ".toml" and path.exists():
        background_path = config.load_settings(path, Theme).background.picture
        if background_path:
            return [path, background_path]
    return [path]


def load_avatar(source: str | Path = DEFAULT_THEME, size: Size = (800, 480)) -> Avatar:
    """Return an avatar that renders frames of `size` (width, height) pixels.

    `source` is a name in THEMES, or the path of a theme file, an artwork directory or a photo.
    Raises InputError if `size` is out of range, or if `source` does not exist or is invalid.
    """
    width, height = size
    size = width, height  # callers may pass a list
    if not all(MIN_SIDE_PX <= side <= MAX_SIDE_PX for side in size):
        raise InputError(f"invalid size {width}x{height}: each side must be {MIN_SIDE_PX} to {MAX_SIDE_PX} pixels")
    name = str(source).lower()
    path = _THEMES_DIRECTORY / f"{name}.toml" if name in THEMES else Path(os.path.expanduser(source))
    if not name or not path.exists():
        choices = f"{', '.join(THEMES)}, or the path of a theme file, an artwork directory or a photo"
        raise InputError(f"there is no avatar {str(source)!r}: specify {choices}")
    if path.is_dir():
        from lipgate_edge.avatar.artwork import ArtworkAvatar

        return ArtworkAvatar(path, size)
    if path.suffix.lower() != ".toml":
        from lipgate_edge.avatar.photo import PhotoAvatar

        return PhotoAvatar(path, size)
    theme = config.load_settings(path, Theme)
    background = None
    if background_path := theme.background.picture:
        background = ImageOps.fit(flatten_on_black(read_rgba_image(background_path, 2 * max(size))), size)
    return DrawnAvatar(theme, size, background)
