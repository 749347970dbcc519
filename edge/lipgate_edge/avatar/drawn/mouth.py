"""Lips, teeth and tongue. The lips follow the landmarks' displacements, amplified to be legible on a small screen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lipgate_edge.avatar.drawn.canvas import Canvas
from lipgate_edge.avatar.drawn.colours import WHITE, Colour, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import Shape, make_mirrored_pair, parse_path, stroke_curve
from lipgate_edge.avatar.drawn.head import SkinPalette
from lipgate_edge.avatar.theme import FaceTheme
from lipgate_models.face import landmarks
from lipgate_models.rig import Channel

type _YCoordinates = NDArray[np.floating[Any]]  # one for each point of a lip curve

MOUTH_CHANNELS = {*range(Channel.BROW), Channel.SMILE}
MOUTH_BOUNDS = (-68, 66, 68, 170)  # the rectangle, in design units, that contains the mouth in every pose
MAX_CHIN_DROP = 125 * landmarks.JAW_RANGE  # design units

_RESTING_SEAM_Y = 98
_LANDMARK_SCALE = (250, 220j)  # design units per landmark unit, in x and in y
_LIP_LANDMARKS = [54, 51, 62, 66, 57]  # the right corner, then the four points of the midline from top to bottom
_LIP_BASIS = landmarks.BASIS[:, _LIP_LANDMARKS].astype(float).dot(_LANDMARK_SCALE)  # (channel, landmark)
_LIP_BASIS[Channel.YAW :] = 0  # rotations apply to the whole head
_CORNER_DROP, _, _UPPER_LIP_DROP, _LOWER_LIP_DROP, _ = _LIP_BASIS[Channel.GAP].imag.tolist()
_LIP_BASIS[Channel.GAP] = 0  # `compute_lips` applies the gap non-linearly

# Profiles: one value for each point of a lip curve. _X runs from -1 to 1, and is denser near the corners.
_X = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 33))
_MIDDLE_INDEX = len(_X) // 2
_PARABOLA = (1 - _X**2).clip(0)
_CORNER_CURL = np.abs(_X) ** 2.3
_CORNER_WEIGHT = _X**8
_CUPIDS_BOW = np.exp(-((_X / 0.13) ** 2))
_SEAM_PROFILE = 1.1 * np.exp(-((_X / 0.2) ** 2)) - 0.5 * _PARABOLA
_UPPER_LIP_COVERAGE = _PARABOLA**0.25
_SEAM_HALF_WIDTH = 1j * (0.3 + 0.3 * _PARABOLA)
_TEETH_SHADOW_HEIGHT = 1.1 + 12 * _CORNER_CURL**3

_GLOSS_POINTS = slice(11, 20)
_GLOSS_PROFILE = 0.24j * _PARABOLA[::4] ** 0.5
_CHIN_SHADOW_POINTS = slice(8, -8)
_CHIN_SHADOW_PROFILE = 6j * _PARABOLA[::2] ** 1.2
_DIMPLE = stroke_curve(parse_path("-1.6 -3 C 0.4 -2 1.6 -0.4 2 2")[::5], 1.8)

_THROAT_COLOUR = (84, 24, 36)
_TONGUE_COLOUR = (226, 108, 116)
_UPPER_TEETH_COLOUR = (255, 252, 246)
_LOWER_TEETH_COLOUR = (238, 229, 224)
_TEETH_SHADOW_COLOUR = (150, 100, 110)

# A detail is drawn only above its threshold.
_TONGUE_BACK_THRESHOLD = 0.1
_TONGUE_UP_THRESHOLD = 0.1
_TONGUE_UNDERSIDE_THRESHOLD = 0.4
_TONGUE_OUT_THRESHOLD = 0.15
_LOW_DETAIL_DIMPLE_THRESHOLD = 0.2
_VISIBLE_HEIGHT_THRESHOLD = 0.3  # design units


class LipCurves(NamedTuple):
    """The four edges of the lips from top to bottom. Each runs from the left corner to the right."""

    upper_outer: Shape
    upper_inner: Shape
    lower_inner: Shape
    lower_outer: Shape


class _InteriorLayer(NamedTuple):
    """A region inside the mouth, before it is clipped to the opening between the lips."""

    top_y: _YCoordinates
    bottom_y: _YCoordinates
    colour: Colour
    opacity: float = 1


class MouthRenderer:
    def __init__(self, face: FaceTheme) -> None:
        self._skin = SkinPalette.from_theme(face)
        self._lip_colour = parse_colour(face.lips)
        self._upper_lip_colour = scale_colour(self._lip_colour, 0.87, 0.8, 0.82)
        self._seam_colour = scale_colour(self._lip_colour, 0.5, 0.34, 0.36)
        self._gloss_colour = mix_colours(self._lip_colour, (255, 236, 228), 0.6)
        self._gloss_opacity = 0.45 if face.features == "soft" else 0.2
        self._thickness_scale = 1 if face.features == "soft" else 0.8

    def compute_lips(self, motion: Sequence[float]) -> LipCurves:
        """Return the edges of the lips in design units. The coefficients are artistic choices."""
        corner, top, middle, _, bottom = np.dot(motion, _LIP_BASIS).tolist()  # displacements of _LIP_LANDMARKS
        gap = motion[Channel.GAP]
        rounding = motion[Channel.ROUND]
        teeth = motion[Channel.TEETH]
        bite = motion[Channel.BITE]
        press = motion[Channel.PRESS]
        smile = motion[Channel.SMILE]
        parting = min(1, gap / 0.15)
        gap += gap * (1 - gap) * (1.9 * gap - 0.6 - 0.3 * teeth)  # an S-curve: small gaps shrink, and large ones grow

        half_width = 39 + corner.real + 2 * press - 6 * min(smile, 0) - 2 * gap * gap * (1 - 3 * rounding)
        half_width = min(max(half_width - 2 * rounding - 4 * bite, 21), 60)
        inner_half_width = half_width - 0.5 - min(0.42 * half_width, 9.5 * rounding + 2.5 * gap) * parting

        curl = (corner.imag - middle.imag) * (0.95 if smile > 0 else 0.7) - 3.5
        curl *= max(0, 1 - 1.1 * rounding - 0.9 * bite - 0.5 * press)
        seam_y = _RESTING_SEAM_Y + middle.imag + curl * (_CORNER_CURL - 0.25) + _SEAM_PROFILE * (1 - 0.8 * parting)

        corner_drop = gap * _CORNER_DROP * (0.62 + 0.6 * rounding)
        upper_rise = corner_drop - gap * _UPPER_LIP_DROP
        upper_rise += parting * (2.4 * teeth + 4.5 * bite + 2 * rounding * (1 - teeth))
        lower_drop = (gap * _LOWER_LIP_DROP - corner_drop) * (1 - 0.5 * bite)
        lower_drop += parting * (teeth + 3 * rounding * (1 - teeth))
        superellipse = 1 - np.abs(_X) ** (2.8 + teeth - 0.8 * rounding)
        upper_y = seam_y + corner_drop - upper_rise * superellipse ** (0.62 - 0.12 * rounding)
        lower_y = seam_y + corner_drop + lower_drop * (0.5 * (_PARABOLA + superellipse)) ** (0.58 - 0.08 * rounding)

        upper_thickness = self._thickness_scale * max(2.5, 9.5 + 0.6 * (middle.imag - top.imag) - 2.5 * gap)
        lower_thickness = self._thickness_scale * max(3, 13.5 + 0.75 * (bottom.imag - middle.imag) - 5 * gap)
        upper_profile = _PARABOLA ** (1.05 - 0.5 * rounding - 0.2 * gap) - (0.2 - 0.08 * rounding) * _CUPIDS_BOW
        lower_profile = (1 - _CORNER_CURL) ** (0.9 - 0.3 * rounding - 0.2 * gap)
        outer_x = half_width * _X
        inner_x = inner_half_width * _X
        return LipCurves(
            outer_x + 1j * (upper_y - upper_thickness * upper_profile),
            inner_x + 1j * upper_y,
            inner_x + 1j * lower_y,
            outer_x + 1j * (lower_y + lower_thickness * lower_profile),
        )

    def draw_mouth(self, canvas: Canvas, motion: Sequence[float]) -> None:
        upper_outer, upper_inner, lower_inner, lower_outer = self.compute_lips(motion)
        pass_scales = (1, 0.55) if canvas.is_high_detail else (0.85,)  # nested translucent fills imitate a blur
        pass_count = len(pass_scales)

        shadow_top = lower_outer[_CHIN_SHADOW_POINTS]
        for scale in pass_scales:
            shadow_bottom = shadow_top + scale * _CHIN_SHADOW_PROFILE
            canvas.fill_between(shadow_top - 1j, shadow_bottom, self._skin.shadow, 0.42 / pass_count)

        lower_lip_offsets = lower_outer - lower_inner
        upper_lip_top = upper_inner + (upper_outer - upper_inner) * _UPPER_LIP_COVERAGE
        canvas.fill_between(upper_outer, lower_outer, self._lip_colour)
        canvas.fill_between(upper_lip_top, lower_inner + 0.18 * lower_lip_offsets, self._upper_lip_colour, 0.8)

        gloss_line = (lower_inner + 0.5 * lower_lip_offsets)[_GLOSS_POINTS]
        gloss_offsets = lower_lip_offsets[_GLOSS_POINTS].imag * _GLOSS_PROFILE
        gloss_opacity = self._gloss_opacity / pass_count
        for scale in pass_scales:
            offsets = scale * gloss_offsets
            canvas.fill_between(gloss_line - offsets, gloss_line + offsets, self._gloss_colour, gloss_opacity)

        dimple_opacity = min(0.28, 0.1 + 0.3 * motion[Channel.SMILE] - 0.6 * motion[Channel.ROUND])
        if dimple_opacity > (0 if canvas.is_high_detail else _LOW_DETAIL_DIMPLE_THRESHOLD):
            for dimple in make_mirrored_pair(upper_outer[-1] + _DIMPLE * (1 + 0.6 * motion[Channel.SMILE])):
                canvas.fill_shape(dimple, self._skin.deep_shadow, dimple_opacity)

        is_open = motion[Channel.GAP] > 0
        opening_colour = _THROAT_COLOUR if is_open else self._seam_colour
        canvas.fill_between(upper_inner - _SEAM_HALF_WIDTH, lower_inner + _SEAM_HALF_WIDTH, opening_colour)
        if is_open:
            _draw_interior(canvas, motion, upper_inner, lower_inner)


def _draw_interior(canvas: Canvas, motion: Sequence[float], upper_lip: Shape, lower_lip: Shape) -> None:
    """Draw the tongue and the teeth between the inner edges of the lips."""
    jaw, gap, _, rounding, _, bite, teeth, tongue_up, tongue_out, tongue_back = motion[: Channel.BROW]
    upper_y = upper_lip.imag
    lower_y = lower_lip.imag
    top = float(upper_y[_MIDDLE_INDEX])
    bottom = float(lower_y[_MIDDLE_INDEX])
    height = bottom - top
    x = upper_lip.real
    x_squared = x * x
    half_width = float(x[-1])

    def make_parabola(apex_y: float, width: float) -> _YCoordinates:
        return apex_y + x_squared * (8 / width**2)

    teeth_height = min(8.5, 0.52 * (height - 3.5)) * max(0, 1 - 1.15 * rounding)
    teeth_height += (min(11, 0.56 * height) - teeth_height) * min(1, 1.15 * teeth) * (1 - 0.4 * gap * gap)
    teeth_height += (min(height, 10) - teeth_height) * min(1, 1.3 * bite)
    upper_teeth_y = top + teeth_height
    dental_arch = x_squared * (-3 / 36**2) - 4.5 * (half_width / max(half_width, 36)) ** 8 * _CORNER_WEIGHT

    layers = []
    tongue_y = bottom - 0.36 * height
    if tongue_back > _TONGUE_BACK_THRESHOLD:
        back_y = tongue_y - 0.4 * height * tongue_back
        layers.append(_InteriorLayer(make_parabola(back_y, 0.85 * half_width), lower_y, _TONGUE_COLOUR, 0.36))
    layers.append(_InteriorLayer(make_parabola(tongue_y, 0.66 * half_width), lower_y, _TONGUE_COLOUR, 0.62))
    if tongue_up > _TONGUE_UP_THRESHOLD:
        lift = min(1, 1.3 * tongue_up)
        tip_y = tongue_y + (upper_teeth_y - 2.5 - tongue_y) * lift
        layers.append(_InteriorLayer(make_parabola(tip_y, 18), lower_y, _TONGUE_COLOUR, lift))
        if tongue_up > _TONGUE_UNDERSIDE_THRESHOLD:
            opacity = 0.5 * (tongue_up - _TONGUE_UNDERSIDE_THRESHOLD)
            layers.append(_InteriorLayer(make_parabola(tip_y + 5, 13), lower_y, _THROAT_COLOUR, opacity))

    lower_teeth_y = bottom + 2 - 5 * gap + 7 * rounding
    lower_teeth_y += (max(upper_teeth_y + 1.7 + 6 * jaw * jaw, bottom - 10) - lower_teeth_y) * min(1, 1.25 * teeth)
    layers.append(_InteriorLayer(lower_teeth_y + 0.7 * dental_arch, lower_y, _LOWER_TEETH_COLOUR))

    if tongue_out > _TONGUE_OUT_THRESHOLD:
        # The protruding tongue covers the lower lip, so it is drawn unclipped between the two rows of teeth.
        _fill_clipped_layers(canvas, upper_lip, lower_lip, layers)
        layers = []
        protrusion = min(1, 1.5 * tongue_out)
        root = min(0.7 * half_width, 15 + 6 * protrusion) * _X + 1j * (upper_teeth_y - 1)
        length = 1j * (bottom + 3 - upper_teeth_y) * protrusion * _PARABOLA**0.4
        canvas.fill_between(root, root + 1.1 * length, _THROAT_COLOUR, opacity=0.5)
        canvas.fill_between(root, root + length, _TONGUE_COLOUR)
        canvas.fill_between(root + 0.45 * length, root + 0.9 * length, WHITE, opacity=0.15)

    teeth_edge = upper_teeth_y + dental_arch * (1 - 0.5 * bite) - x_squared * x_squared * (bite / 17**4)
    shadow_edge = np.minimum(teeth_edge, upper_y + _TEETH_SHADOW_HEIGHT)
    layers.append(_InteriorLayer(upper_y, teeth_edge, _UPPER_TEETH_COLOUR))
    layers.append(_InteriorLayer(upper_y, shadow_edge, _TEETH_SHADOW_COLOUR, 0.26))
    _fill_clipped_layers(canvas, upper_lip, lower_lip, layers)


def _fill_clipped_layers(canvas: Canvas, upper_lip: Shape, lower_lip: Shape, layers: list[_InteriorLayer]) -> None:
    """Fill the part of each layer that lies between the lips."""
    edges = np.minimum(np.maximum([(layer.top_y, layer.bottom_y) for layer in layers], upper_lip.imag), lower_lip.imag)
    visibility = (edges[:, 1] - edges[:, 0] > _VISIBLE_HEIGHT_THRESHOLD).tolist()
    np.maximum(edges[:, 0], edges[:, 1], out=edges[:, 1])
    for layer, curves, is_visible in zip(layers, upper_lip.real + 1j * edges, visibility, strict=True):
        if any(is_visible):
            first_index = max(0, is_visible.index(True) - 1) // 2 * 2  # even, to suit the canvas's point stride
            points = slice(first_index, len(is_visible) - first_index)
            canvas.fill_between(curves[0, points], curves[1, points], layer.colour, layer.opacity)
