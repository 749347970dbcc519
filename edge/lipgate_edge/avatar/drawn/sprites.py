"""Parts with soft shading, which are rasterised once and then reused as sprites."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from lipgate_edge.avatar.base import RgbaLayer
from lipgate_edge.avatar.drawn.canvas import HIGH_DETAIL_SCALE, Canvas
from lipgate_edge.avatar.drawn.colours import BLACK, WHITE, Colour
from lipgate_edge.avatar.drawn.curves import Shape, SimilarityTransform
from lipgate_edge.boxes import Box, get_box_size, get_relative_box, intersect_boxes, unite_boxes

_BLUR_EXTENT_SIGMAS = 2.5
_MIN_DOWNSAMPLED_BLUR_PX = 1.5
_ANTIALIASING_MARGIN_PX = 2
_SMALL_SPRITE_SUPERSAMPLING = 1.5


class Shading(NamedTuple):
    """Colour that is blended over a part, and clipped to it. `blur` is a standard deviation in design units."""

    shapes: Shape | list[Shape]
    colour: Colour
    opacity: float = 1
    blur: float = 0
    inverted: bool = False  # covers everything except `shapes`, which shades the edge of a part


class ShadedPart(NamedTuple):
    shapes: Shape | list[Shape]
    colour: Colour
    shadings: Sequence[Shading] = ()
    opacity: float = 1
    blur: float = 0
    shadow_colour: Colour | None = None  # of a drop shadow on the parts below


def list_shapes(shapes: Shape | list[Shape]) -> list[Shape]:
    return shapes if isinstance(shapes, list) else [shapes]


def _get_bounding_box(shapes: list[Shape], transform: SimilarityTransform, blur: float) -> Box:
    points = np.concatenate(shapes)
    margin = _BLUR_EXTENT_SIGMAS * blur + _ANTIALIASING_MARGIN_PX / abs(transform.factor)
    return transform.map_rectangle(
        points.real.min() - margin, points.imag.min() - margin, points.real.max() + margin, points.imag.max() + margin
    )


def _render_mask(shading: Shading, transform: SimilarityTransform, box: Box) -> Image.Image:
    """Return the alpha mask of `shading` within `box`. For speed, a wide blur is applied at reduced resolution."""
    blur_px = shading.blur * abs(transform.factor)
    reduction = max(1, int(blur_px / _MIN_DOWNSAMPLED_BLUR_PX))
    padding = math.ceil(_BLUR_EXTENT_SIGMAS * blur_px / reduction)
    width, height = get_box_size(box)
    alpha = round(255 * shading.opacity)
    mask_size = math.ceil(width / reduction) + 2 * padding, math.ceil(height / reduction) + 2 * padding
    mask = Image.new("L", mask_size, alpha if shading.inverted else 0)
    factor, origin = transform.crop_to(box)
    with Canvas(mask, SimilarityTransform(factor / reduction, origin / reduction + padding * (1 + 1j))) as canvas:
        for shape in list_shapes(shading.shapes):
            canvas.fill_shape(shape, BLACK if shading.inverted else (alpha, alpha, alpha))
    if not blur_px:
        return mask
    mask = mask.filter(ImageFilter.GaussianBlur(blur_px / reduction))
    unpadded_box = padding, padding, padding + width / reduction, padding + height / reduction
    return mask.resize((width, height), Image.Resampling.BILINEAR, unpadded_box)


def apply_shadings(image: Image.Image, box: Box, transform: SimilarityTransform, shadings: Sequence[Shading]) -> None:
    """Blend `shadings` in place over `image`, which covers `box` of the frame."""
    for shading in shadings:
        shaded_box: Box | None = box
        if not shading.inverted:
            shaded_box = intersect_boxes(box, _get_bounding_box(list_shapes(shading.shapes), transform, shading.blur))
        if shaded_box:
            fill = Image.new("RGB", get_box_size(shaded_box), shading.colour)
            image.paste(fill, get_relative_box(shaded_box, box)[:2], _render_mask(shading, transform, shaded_box))


def rasterise_parts(
    parts: Sequence[ShadedPart], transform: SimilarityTransform, clip_box: Box | None = None
) -> RgbaLayer:
    """Composite `parts` from back to front, within `clip_box` (pixels) if that is given."""
    all_shapes = [shape for part in parts for shape in list_shapes(part.shapes)]
    layer_box = _get_bounding_box(all_shapes, transform, max(part.blur for part in parts))
    if clip_box:
        layer_box = intersect_boxes(layer_box, clip_box) or layer_box
    image = Image.new("RGBA", get_box_size(layer_box))
    for part in parts:
        shapes = list_shapes(part.shapes)
        if part.shadow_colour:
            shadow = Shading([shape + 4j for shape in shapes], part.shadow_colour, opacity=0.55, blur=4)
            alpha = image.getchannel("A")
            apply_shadings(image, layer_box, transform, [shadow])
            image.putalpha(alpha)  # the shadow must not cover transparent pixels
        if part_box := intersect_boxes(layer_box, _get_bounding_box(shapes, transform, part.blur)):
            part_image = Image.new("RGB", get_box_size(part_box), part.colour)
            apply_shadings(part_image, part_box, transform, part.shadings)
            part_image.putalpha(_render_mask(Shading(shapes, WHITE, part.opacity, part.blur), transform, part_box))
            image.alpha_composite(part_image, get_relative_box(part_box, layer_box)[:2])
    return RgbaLayer(image, layer_box)


class Sprite:
    """Groups of parts, rasterised once for a frame of `scale` pixels per design unit, to be drawn at any angle.

    The image is stored at twice its resolution, so that nearest-neighbour sampling looks like bilinear interpolation
    at a twentieth of the cost. `clip_rectangle` is in design units.
    """

    def __init__(self, scale: float, *groups: Sequence[ShadedPart], clip_rectangle: Box | None = None) -> None:
        if scale < HIGH_DETAIL_SCALE:
            scale *= _SMALL_SPRITE_SUPERSAMPLING
        transform = SimilarityTransform(scale, 0)
        clip_box = transform.map_rectangle(*clip_rectangle) if clip_rectangle else None
        layers = [rasterise_parts(parts, transform, clip_box) for parts in groups if parts]
        box = unite_boxes(*(layer.box for layer in layers)) or (0, 0, 1, 1)
        image = Image.new("RGBA", get_box_size(box))
        for layer in layers:
            image.alpha_composite(layer.image, get_relative_box(layer.box, box)[:2])
        self._image = image.resize((2 * image.width, 2 * image.height), Image.Resampling.BILINEAR)
        self._pixels_per_unit = 2 * scale
        self._left, self._top, self._right, self._bottom = (edge / scale for edge in box)

    def render_layer(self, transform: SimilarityTransform, stretch: float = 0) -> RgbaLayer:
        """Return the transformed sprite, with its bottom edge moved down by `stretch` design units."""
        box = transform.map_rectangle(self._left, self._top, self._right, self._bottom + stretch)
        scale_x = self._pixels_per_unit
        scale_y = self._pixels_per_unit / (1 + stretch / (self._bottom - self._top))
        inverse = 1 / transform.factor  # Pillow's affine matrix maps output pixels to source pixels
        corner = -transform.crop_to(box).origin * inverse - complex(self._left, self._top)
        x_row = scale_x * inverse.real, -scale_x * inverse.imag, scale_x * corner.real
        y_row = scale_y * inverse.imag, scale_y * inverse.real, scale_y * corner.imag
        return RgbaLayer(self._image.transform(get_box_size(box), Image.Transform.AFFINE, x_row + y_row), box)
