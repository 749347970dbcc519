"""The `Avatar` protocol, and the positioned images from which avatars compose a frame."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lipgate_edge.boxes import Box, Size, get_relative_box, get_slices, intersect_boxes
from lipgate_models.array_types import FloatArray
from lipgate_models.rig import MIN_MOTION

type Pixels = NDArray[np.uint8]

_MAX_MOTION = np.ones_like(MIN_MOTION)


class Avatar(Protocol):
    @property
    def size(self) -> Size:
        """Width and height in pixels."""

    @property
    def changed(self) -> Box | None:
        """The region that the last `render` modified, or None if it modified nothing."""

    def render(self, motion: FloatArray) -> Pixels:
        """Return a (height, width, 3) RGB frame. The buffer is reused: copy it to keep it, and do not modify it."""


class RgbaLayer(NamedTuple):
    """A translucent image, and its position in the frame."""

    image: Image.Image
    box: Box

    def paste_onto(self, target: Image.Image, target_box: Box) -> None:
        """Alpha-blend this layer onto `target`, which covers `target_box` of the frame."""
        if intersect_boxes(self.box, target_box):
            target.paste(self.image, get_relative_box(self.box, target_box)[:2], self.image)


class PixelPatch(NamedTuple):
    """Opaque RGB pixels, and their position in the frame."""

    pixels: Pixels
    box: Box

    def copy_to(self, frame: Pixels, clip_box: Box | None = None) -> None:
        """Write the patch into `frame`, only within `clip_box` if that is given."""
        if visible_box := intersect_boxes(self.box, clip_box or self.box):
            frame[get_slices(visible_box)] = self.pixels[get_slices(get_relative_box(visible_box, self.box))]


def sanitise_motion(motion: FloatArray) -> FloatArray:
    """Return a copy of `motion` with each channel clipped to its range, and NaN replaced by 0."""
    clipped: FloatArray = np.minimum(np.maximum(motion, MIN_MOTION), _MAX_MOTION)  # faster than np.clip on one frame
    clipped[np.isnan(clipped)] = 0
    return clipped
