"""Test images of a face: NASA's public-domain portrait of Eileen Collins, from scikit-image."""

from functools import cache

import numpy as np
from PIL import Image
from skimage import data


@cache
def load_astronaut():
    """Return the 512 x 512 portrait, which shows a smile with the lips apart."""
    return Image.fromarray(data.astronaut())


def make_head_image(side=256):
    return load_astronaut().crop((110, 10, 340, 240)).resize((side, side), Image.Resampling.BICUBIC)


def make_scene(size, *heads):
    """Return a grey RGB array of `size` (width, height) with a head at each (left, top, side)."""
    image = Image.new("RGB", size, (120, 125, 130))
    for left, top, side in heads:
        image.paste(make_head_image(side), (left, top))
    return np.asarray(image)
