"""Reading of user-supplied image files."""

import warnings
from pathlib import Path

from PIL import Image, ImageOps

from lipgate_errors import InputError

MAX_IMAGE_PIXELS = 80_000_000


def read_rgba_image(path: Path, min_long_side: int | None = None) -> Image.Image:
    """Return the result of `read_image`, converted to RGBA."""
    return convert_to_rgba(read_image(path, min_long_side))


def read_image(path: Path, min_long_side: int | None = None) -> Image.Image:
    """Decode an image in its own mode, and apply its EXIF orientation.

    With `min_long_side`, a JPEG may be decoded at a reduced size whose longer side has at least that many pixels.
    Raises InputError if the file is not an image, or has more than MAX_IMAGE_PIXELS pixels.
    """
    with path.open("rb") as file:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_IMAGE_PIXELS is lower
                image = Image.open(file)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if min_long_side:
                width, height = (max(1, side * min_long_side // max(image.size)) for side in image.size)
                image.draft(None, (width, height))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        except Image.DecompressionBombError:
            raise InputError(f"{path} has over {MAX_IMAGE_PIXELS // 10**6} million pixels: reduce its size") from None
        except OSError, SyntaxError, ValueError:
            raise InputError(f"{path} is damaged or not an image: save it as PNG") from None
    return image


def convert_to_rgba(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow's conversion clips 16-bit values to 255 instead of scaling them
        image = image.point(lambda value: value / 257)
    return image.convert("RGBA")


def flatten_on_black(rgba_image: Image.Image) -> Image.Image:
    """Return an RGB image: `rgba_image` composited over black."""
    background = Image.new("RGB", rgba_image.size)
    background.paste(rgba_image, mask=rgba_image)
    return background
