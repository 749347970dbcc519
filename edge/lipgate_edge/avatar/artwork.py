"""An avatar from user-supplied artwork: a base image, and one image for each of Rhubarb's mouth shapes."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageOps

from lipgate_edge.avatar.base import Pixels, RgbaLayer, sanitise_motion
from lipgate_edge.avatar.image_files import read_rgba_image
from lipgate_edge.avatar.theme import HexColour
from lipgate_edge.boxes import Box, Size, get_slices, unite_boxes
from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.face import mouth_shapes
from lipgate_models.rig import Channel
from lipgate_service import config

_FILE_NAME_PATTERN = re.compile(r"(?:[^.].*[-_ ])?(base|blink|[A-HX])\.(?:png|jpe?g|webp)", re.IGNORECASE)
_REQUIRED_IMAGES = ["base", *(letter for letter in mouth_shapes.NAMES if letter not in mouth_shapes.EXTENDED_SHAPES)]
_SETTINGS_FILE_NAME = "artwork.toml"
_MAX_COMPRESSION_NOISE = 12  # the difference in 8-bit levels between two lossy encodings of one image
_BLINK_THRESHOLD = 0.6
_OPAQUE_ALPHA = 255


class ArtworkSettings(config.SettingsSection, frozen=True):
    """`mouth` and `blink` are the centres, in pixels of the base image, of layers that are smaller than it."""

    mouth: tuple[int, int] | None = None
    blink: tuple[int, int] | None = None
    background: HexColour | None = None


class ArtworkAvatar:
    def __init__(self, directory: Path, size: Size) -> None:
        self.size = size
        self.changed: Box | None = None
        image_paths = _find_image_paths(directory)
        settings_path = directory / _SETTINGS_FILE_NAME
        settings = config.load_settings(settings_path, ArtworkSettings) if settings_path.exists() else ArtworkSettings()

        base_image = read_rgba_image(image_paths.pop("BASE"))
        *corner_colour, corner_alpha = np.asarray(base_image.crop((0, 0, 1, 1)))[0, 0].tolist()
        default_background = tuple(corner_colour) if corner_alpha == _OPAQUE_ALPHA else "white"
        self._base_image = Image.new("RGB", size, settings.background or default_background)
        fitted_image = self._fit_to_frame(base_image)
        self._base_image.paste(fitted_image, mask=fitted_image)

        self._layers = {
            name: self._load_layer(path, name, base_image.size, settings) for name, path in image_paths.items()
        }
        self._extended_shapes = "".join(letter for letter in mouth_shapes.EXTENDED_SHAPES if letter in image_paths)
        self._frame: Pixels = np.array(self._base_image)
        self._visible_layers: list[str] = []  # the mouth shape is first

    def render(self, motion: FloatArray) -> Pixels:
        motion = sanitise_motion(motion)
        previous_layers = self._visible_layers
        previous_shape = previous_layers[0] if previous_layers else "X"
        self._visible_layers = [mouth_shapes.select_shape(motion, previous_shape, self._extended_shapes)]
        if motion[Channel.BLINK] > _BLINK_THRESHOLD and "BLINK" in self._layers:
            self._visible_layers.append("BLINK")
        toggled_layers = set(previous_layers) ^ set(self._visible_layers)
        dirty_box = unite_boxes(*(self._layers[name].box for name in toggled_layers))
        if dirty_box:
            patch = self._base_image.crop(dirty_box)
            for name in self._visible_layers:
                self._layers[name].paste_onto(patch, dirty_box)
            self._frame[get_slices(dirty_box)] = np.asarray(patch)
        self.changed = dirty_box if previous_layers else (0, 0, *self.size)
        return self._frame

    def _fit_to_frame(self, image: Image.Image) -> Image.Image:
        return ImageOps.pad(image, self.size, Image.Resampling.LANCZOS, centering=(0.5, 1))

    def _load_layer(self, path: Path, name: str, base_size: Size, settings: ArtworkSettings) -> RgbaLayer:
        """Return the region of an image file that differs from the base image."""
        image = read_rgba_image(path)
        is_opaque = image.getchannel("A").histogram()[_OPAQUE_ALPHA] == image.width * image.height
        tolerance = _MAX_COMPRESSION_NOISE if is_opaque and image.size == base_size else 0
        if image.size != base_size:
            setting_name = "blink" if name == "BLINK" else "mouth"
            centre = settings.blink if name == "BLINK" else settings.mouth
            if not centre or not (0 <= centre[0] < base_size[0] and 0 <= centre[1] < base_size[1]):
                raise InputError(
                    f"{path} is {image.width}x{image.height} and the base image is {base_size[0]}x{base_size[1]}: "
                    f"save it at that size, or set its centre within the base image as `{setting_name} = [x, y]` "
                    f"in {_SETTINGS_FILE_NAME}"
                )
            padded_image = Image.new("RGBA", base_size)
            padded_image.paste(image, (centre[0] - image.width // 2, centre[1] - image.height // 2))
            image = padded_image
        image = self._fit_to_frame(image)
        composite = self._base_image.copy()
        composite.paste(image, mask=image)
        difference = ImageChops.difference(composite, self._base_image)
        box = difference.point(lambda value: 255 if value > tolerance else 0).getbbox() or (0, 0, 1, 1)
        return RgbaLayer(image.crop(box), box)


def _find_image_paths(directory: Path) -> dict[str, Path]:
    """Return the image files by upper-case name: BASE, BLINK or the letter of a mouth shape."""
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        if match := _FILE_NAME_PATTERN.fullmatch(path.name):
            name = match[1].upper()
            if name in paths:
                raise InputError(f"{directory} has both {paths[name].name} and {path.name}: remove one of them")
            paths[name] = path
    if missing_files := [f"{name}.png" for name in _REQUIRED_IMAGES if name.upper() not in paths]:
        raise InputError(f"the artwork directory {directory} lacks {', '.join(missing_files)}")
    return paths
