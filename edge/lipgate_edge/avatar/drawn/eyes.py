"""Eyes, eyelids and brows. Curves describe the eye on the viewer's right, and are mirrored for the other eye."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from lipgate_edge.avatar.drawn.canvas import Canvas
from lipgate_edge.avatar.drawn.colours import WHITE, Colour, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import (
    POINTS_PER_SEGMENT,
    Shape,
    SimilarityTransform,
    make_ellipse,
    parse_path,
    stroke_curve,
)
from lipgate_edge.avatar.drawn.head import SkinPalette
from lipgate_edge.avatar.drawn.sprites import ShadedPart, Shading, Sprite
from lipgate_edge.avatar.theme import Theme
from lipgate_edge.boxes import Size
from lipgate_models.rig import Channel

# Rectangles, in design units, that contain both eyes and both brows in every pose.
EYES_BOUNDS = (-96, -32, 96, 28)
BROWS_BOUNDS = (-90, -76, 90, -14)

_EYE_CENTRE = 53 + 3j
_CLOSED_BLINK_THRESHOLD = 0.97
_SCLERA_COLOUR = (228, 216, 218)
_LID_SHADOW_COLOUR = (70, 40, 60)

# Eyelid edges, relative to _EYE_CENTRE.
_UPPER_LID = parse_path("-26 9 C -25 -9 -13 -19 1 -19 C 15 -19 25 -10 29 2")
_LOWER_LID = parse_path("-26 9 C -19 13 -11 17 2 17 C 15 17 24 12 29 2")
_CLOSED_LID = parse_path("-26 9 C -19 12 -11 15 2 15 C 14 15 23 11 29 2")

# One value for each point of an eyelid or a brow.
_POSITION = np.linspace(0, 1, 2 * POINTS_PER_SEGMENT + 1)  # 0 at the inner corner, 1 at the outer corner
_ARCH = np.sin(np.pi * _POSITION).clip(0)
_LID_NORMALS = np.exp(1j * np.pi * (-0.85 + 0.65 * _POSITION))
_SOFT_LASH_LINE_OFFSETS = _LID_NORMALS * (1 + 4 * _POSITION**0.8) * _ARCH**0.25
_STRONG_LASH_LINE_OFFSETS = _LID_NORMALS * 3.4 * _ARCH**0.45
_LOWER_LASH_LINE_OFFSETS = 1.2j * _ARCH**0.5 * (0.2 + _POSITION)
_RESTING_CREASE = _EYE_CENTRE + _UPPER_LID - 7j * _ARCH**0.4
_BROW_WIDTH_PROFILE = (
    np.minimum(1, _POSITION * (0.16 - _POSITION.clip(0, 0.08)) / 0.0064) ** 0.5 * (1 - _POSITION**2.6) ** 0.75
)

_LONG_LASHES = ((36, 10 - 6j), (32, 9.5 - 8j))  # the index of the root on the upper lid, and the offset of the tip
_LASH_POSITION = np.linspace(0, 1, 7)  # 0 at the root, 1 at the tip
_BROW_CURVES = {
    "soft": parse_path("23 -45 C 33 -50 45 -52 57 -51 C 68 -50 78 -44 85 -36"),
    "strong": parse_path("21 -41 C 32 -45 45 -48 57 -47 C 68 -46 79 -41 87 -33"),
}
_BROW_WIDTHS = {"soft": 6.4, "strong": 11.0}


class EyeRenderer:
    """Draws the eyes and brows for a frame of `scale` pixels per design unit."""

    def __init__(self, theme: Theme, scale: float) -> None:
        self._skin = SkinPalette.from_theme(theme.face)
        self._has_soft_features = theme.face.features == "soft"
        self._brow_curve = _BROW_CURVES[theme.face.features]
        self._brow_width = _BROW_WIDTHS[theme.face.features]
        self._brow_colour = scale_colour(parse_colour(theme.hair.colour), 0.8, 0.76, 0.76)
        self._lash_colour = mix_colours(self._brow_colour, (28, 14, 18), 0.8)
        iris_parts = _build_iris_parts(parse_colour(theme.face.eyes), radius=19.5 if self._has_soft_features else 18)
        self._iris = Sprite(scale, iris_parts, clip_rectangle=(-36, -28, 36, 28))
        self._get_eyeballs = lru_cache(maxsize=2)(self._render_eyeballs)  # they do not change during a blink

    def draw_eyes(self, image: Image.Image, transform: SimilarityTransform, motion: Sequence[float]) -> None:
        upper_lid, lower_lid = self._compute_eyelids(motion)
        if motion[Channel.BLINK] < _CLOSED_BLINK_THRESHOLD:
            opening_mask = Image.new("L", image.size)
            with Canvas(opening_mask, transform) as canvas:
                canvas.fill_between(upper_lid, lower_lid, mirror=True)
            gaze_offset = complex(11 * motion[Channel.GAZE_X], 7 * motion[Channel.GAZE_Y] - 0.5)
            image.paste(self._get_eyeballs(image.size, transform, gaze_offset), mask=opening_mask)

        closure = max(0, motion[Channel.BLINK])
        crease = 0.7 * _RESTING_CREASE + 0.3 * (upper_lid - 7j * _ARCH)
        crease_opacity = 0.42 * (1 - 0.7 * closure)
        lid_shadow = upper_lid + 4.5j * (1 - closure) * _ARCH
        lash_line = upper_lid + (_SOFT_LASH_LINE_OFFSETS if self._has_soft_features else _STRONG_LASH_LINE_OFFSETS)
        line_colour = self._skin.deep_shadow
        with Canvas(image, transform) as canvas:
            canvas.fill_between(crease, crease - 1.1j * _ARCH, line_colour, crease_opacity, mirror=True)
            canvas.fill_between(upper_lid, lid_shadow, _LID_SHADOW_COLOUR, opacity=0.2, mirror=True)
            canvas.fill_between(lower_lid, lower_lid + _LOWER_LASH_LINE_OFFSETS, line_colour, opacity=0.6, mirror=True)
            canvas.fill_between(lash_line, upper_lid, self._lash_colour, mirror=True)
            if self._has_soft_features:
                self._draw_long_lashes(canvas, upper_lid, closure)

    def draw_brows(self, canvas: Canvas, motion: Sequence[float]) -> None:
        brow = motion[Channel.BROW]
        worry = motion[Channel.WORRY]
        brow_lift = brow * (8 + 5 * _ARCH) * (1 if brow > 0 else 0.6)
        worry_lift = worry * (13 * (1 - _POSITION) ** 2 - 3 * _POSITION)
        centre_line = self._brow_curve - 1j * (brow_lift + worry_lift) + 3 * min(worry, 0) * (1 - _POSITION)
        offsets = 0.5j * self._brow_width * _BROW_WIDTH_PROFILE
        canvas.fill_between(centre_line - offsets, centre_line + offsets, self._brow_colour, opacity=0.95, mirror=True)

    def _draw_long_lashes(self, canvas: Canvas, upper_lid: Shape, closure: float) -> None:
        taper = 1 - _LASH_POSITION
        for root_index, tip in _LONG_LASHES:
            bend = 1j * tip.imag * (1 - 1.5 * closure) * _LASH_POSITION**1.8
            curve = upper_lid[root_index] - 1j + tip.real * _LASH_POSITION + bend
            canvas.fill_between(curve - 2.6j * taper, curve + 1.2j * taper, self._lash_colour, mirror=True)

    def _compute_eyelids(self, motion: Sequence[float]) -> tuple[Shape, Shape]:
        """Return the edges of the upper and the lower lid."""
        closure = max(0, motion[Channel.BLINK])
        widening = max(0, -motion[Channel.BLINK])
        smile = max(0, motion[Channel.SMILE])
        droop = 3.5 * motion[Channel.GAZE_Y] - 5.5 * widening + (0.5 if self._has_soft_features else 2.5)
        upper = _UPPER_LID + 1j * _ARCH * (droop + 7 * motion[Channel.WORRY] * (_POSITION - 0.55))
        lower = _LOWER_LID + 1j * _ARCH * (1.5 * widening - 2 * smile - 5 * smile**2)
        return (
            _EYE_CENTRE + upper + (_CLOSED_LID - upper) * closure,
            _EYE_CENTRE + lower + (_CLOSED_LID - lower) * closure**2,
        )

    def _render_eyeballs(self, size: Size, transform: SimilarityTransform, gaze_offset: complex) -> Image.Image:
        image = Image.new("RGB", size, _SCLERA_COLOUR)
        for centre in (_EYE_CENTRE, -_EYE_CENTRE.conjugate()):
            self._iris.render_layer(transform.translate_by(centre + gaze_offset)).paste_onto(image, (0, 0, *size))
        return image


def _build_iris_parts(colour: Colour, radius: float) -> list[ShadedPart]:
    dark_colour = scale_colour(colour, 0.28, 0.28, 0.32)
    light_colour = mix_colours(scale_colour(colour, 1.6, 1.55, 1.4), (255, 240, 200), 0.15)
    fibres = [stroke_curve(direction * np.linspace(8, radius, 5), 0.9) for direction in make_ellipse(0, 0, 1, 1)[::2]]
    pupil = make_ellipse(0, 0, radius / 2, radius / 2)
    shadings = [
        Shading(make_ellipse(2, 10, 11, 6), light_colour, opacity=0.9, blur=3),
        Shading(fibres, dark_colour, opacity=0.16),
        Shading(make_ellipse(0, -15, 22, 11), dark_colour, opacity=0.8, blur=4),
        Shading(make_ellipse(0, 0, radius - 1.6, radius - 1.6), dark_colour, opacity=0.95, blur=1, inverted=True),
        Shading(pupil, (16, 10, 16)),
    ]
    return [
        ShadedPart(make_ellipse(0, 2, 26, 22), (255, 253, 250), blur=4),
        ShadedPart(make_ellipse(0, 0, radius, radius), colour, shadings),
        ShadedPart(make_ellipse(-6.5, -6, 4.6, 4.3), WHITE, opacity=0.95),
        ShadedPart(make_ellipse(7.5, 6.5, 1.9, 1.8), WHITE, opacity=0.6),
    ]
