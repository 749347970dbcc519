"""The rigid parts of the head: face, ears, nose and glasses."""

from typing import NamedTuple, Self

from lipgate_edge.avatar.drawn.colours import WHITE, Colour, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import (
    Shape,
    make_ellipse,
    make_mirrored_pair,
    parse_path,
    parse_symmetric_path,
    stroke_curve,
    stroke_path,
)
from lipgate_edge.avatar.drawn.sprites import ShadedPart, Shading
from lipgate_edge.avatar.theme import FaceTheme

_HALF_OUTLINE_PATHS = {
    "soft": "0 -160 C 70 -160 116 -110 118 -30 C 119 5 119 38 112 66 C 102 106 66 139 34 153 C 22 158 11 160 0 160",
    "strong": "0 -160 C 72 -160 116 -115 117 -30 C 118 10 117 48 111 80 C 105 110 72 142 42 156 C 29 162 14 163 0 163",
}
_FRECKLE_CENTRES = ((40, 47), (53, 54), (66, 47), (63, 61), (78, 55), (47, 62), (87, 46), (27, 41), (75, 66))
_NOSE_CENTRE = 58j
_STRONG_NOSE_SCALE = 1.18


class SkinPalette(NamedTuple):
    base: Colour
    highlight: Colour
    shadow: Colour
    deep_shadow: Colour
    blush: Colour

    @classmethod
    def from_theme(cls, face: FaceTheme) -> Self:
        base = parse_colour(face.skin)
        return cls(
            base=base,
            highlight=mix_colours(scale_colour(base, 1.16, 1.18, 1.2), (255, 240, 225), 0.12),
            shadow=scale_colour(base, 0.87, 0.72, 0.68),
            deep_shadow=scale_colour(base, 0.64, 0.44, 0.42),
            blush=scale_colour(base, 1, 0.66, 0.72),
        )


def build_face_parts(face: FaceTheme, hair_outlines: list[Shape], show_ears: bool) -> list[ShadedPart]:
    """Return the skin of the face, with the shadow that `hair_outlines` cast on it."""
    skin = SkinPalette.from_theme(face)
    outline = parse_symmetric_path(_HALF_OUTLINE_PATHS[face.features])
    highlights = [make_ellipse(-14, -72, 58, 30), make_ellipse(-62, 40, 30, 16), make_ellipse(58, 40, 22, 12)]
    chin = make_ellipse(-3, 143, 19, 7)
    cheeks = make_mirrored_pair(make_ellipse(70, 56, 27, 17))
    eye_sockets = make_mirrored_pair(make_ellipse(50, -10, 32, 20))
    hair_shadows = [shape + 2 + 8j for shape in hair_outlines]
    shadings = [
        Shading(outline * 0.97 - 7 - 4j, skin.shadow, opacity=0.8, blur=11, inverted=True),
        Shading(highlights, skin.highlight, opacity=0.55, blur=15),
        Shading(chin, skin.highlight, opacity=0.35, blur=7),
        Shading(cheeks, skin.blush, opacity=0.45 if face.features == "soft" else 0.22, blur=12),
        Shading(eye_sockets, skin.shadow, opacity=0.5, blur=7),
        Shading(hair_shadows, mix_colours(skin.shadow, skin.deep_shadow, 0.35), opacity=0.75, blur=5),
        Shading(outline, skin.deep_shadow, opacity=0.5, blur=1.2, inverted=True),
    ]
    if face.freckles:
        freckles = [make_ellipse(x, y, 1.5, 1.3) for x, y in _FRECKLE_CENTRES]
        freckles += [make_ellipse(-x - 2, 108 - y, 1.5, 1.3) for x, y in _FRECKLE_CENTRES]
        shadings.append(Shading(freckles, skin.deep_shadow, opacity=0.38, blur=0.4))
    ear_parts = _build_ear_parts(face, skin) if show_ears else []
    return [*ear_parts, ShadedPart(outline, skin.base, shadings)]


def _build_ear_parts(face: FaceTheme, skin: SkinPalette) -> list[ShadedPart]:
    ear = parse_path("108 10 C 118 -6 139 -4 138 19 C 137 36 131 44 127 53 C 123 64 110 64 104 57")
    hollow = parse_path("116 16 C 122 5 131 7 130 20 C 130 30 125 40 116 46")
    ear_shadings = [
        Shading(make_mirrored_pair(hollow), skin.deep_shadow, opacity=0.45, blur=1.6),
        Shading(make_mirrored_pair(make_ellipse(112, 30, 8, 34)), skin.deep_shadow, opacity=0.5, blur=4),
    ]
    parts = [ShadedPart(make_mirrored_pair(ear), mix_colours(skin.base, skin.shadow, 0.4), ear_shadings)]
    if face.earrings:
        colour = parse_colour(face.earrings)
        undersides = make_mirrored_pair(make_ellipse(122, 65, 6, 4))
        earring_shadings = [
            Shading(undersides, scale_colour(colour, 0.7, 0.62, 0.55), opacity=0.8, blur=1.5),
            Shading([make_ellipse(x - 1.5, 58, 2, 2) for x in (-121, 121)], WHITE, opacity=0.9, blur=0.6),
        ]
        parts.append(ShadedPart(make_mirrored_pair(make_ellipse(121, 60, 6.5, 6.5)), colour, earring_shadings))
    return parts


def build_nose_parts(face: FaceTheme) -> list[ShadedPart]:
    skin = SkinPalette.from_theme(face)
    scale = 1 if face.features == "soft" else _STRONG_NOSE_SCALE

    def scale_shape(shape: Shape) -> Shape:
        return (shape - _NOSE_CENTRE) * scale + _NOSE_CENTRE

    side = scale_shape(stroke_path("15 0 C 8 18 11 34 17 50", 9))
    tip = scale_shape(make_ellipse(0, 52, 15, 10))
    underside = scale_shape(parse_symmetric_path("0 57 C 7 57 13 52 18 50 C 21 57 17 61 12 62 C 8 64 5 67 0 67") + 0.5)
    wing = scale_shape(stroke_path("15 45 C 21 50 22 58 15 61.5", 2))
    nostril = scale_shape(stroke_path("5 62 C 7 58.5 11 57.5 14.5 60", 3.2))
    bridge = scale_shape(stroke_path("-2 8 C -2 20 -2 34 -3 46", 6))
    tip_highlight = scale_shape(make_ellipse(-2.5, 48, 6, 4.2))
    return [
        ShadedPart(side, skin.shadow, opacity=0.6, blur=3.5),
        ShadedPart(tip, skin.blush, opacity=0.35, blur=5),
        ShadedPart(underside, skin.shadow, opacity=0.95, blur=2),
        ShadedPart(make_mirrored_pair(wing), skin.deep_shadow, opacity=0.25, blur=0.7),
        ShadedPart(make_mirrored_pair(nostril), skin.deep_shadow, opacity=0.7, blur=0.5),
        ShadedPart(bridge, skin.highlight, opacity=0.7, blur=2.5),
        ShadedPart(tip_highlight, mix_colours(skin.highlight, WHITE, 0.2), opacity=0.85, blur=2),
    ]


def build_glasses_parts(colour: Colour) -> list[ShadedPart]:
    lens = parse_path(
        "56 -31 C 84 -31 99 -20 99 2 C 99 28 82 43 56 43 C 30 43 13 26 13 2 C 13 -20 30 -31 56 -31 L 60 -31"
    )
    rims = make_mirrored_pair(stroke_curve(lens, 3.6, taper=0))
    temples = make_mirrored_pair(stroke_path("98 -6 L 112 -8", 4, taper=0))
    bridge = stroke_path("-14 -2 C -7 -9 7 -9 14 -2", 3.6, taper=0)
    frame = [*rims, *temples, bridge]
    highlight = Shading(make_ellipse(-20, -34, 110, 10), mix_colours(colour, WHITE, 0.4), opacity=0.8, blur=6)
    return [
        ShadedPart(make_mirrored_pair(lens), WHITE, opacity=0.07),
        ShadedPart([shape + 1 + 4j for shape in frame], (90, 40, 30), opacity=0.22, blur=1.6),
        ShadedPart(frame, colour, [highlight]),
    ]
