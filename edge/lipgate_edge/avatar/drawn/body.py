"""Neck, shoulders and clothes."""

from lipgate_edge.avatar.drawn.colours import WHITE, Colour, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import (
    Shape,
    make_ellipse,
    make_mirrored_pair,
    parse_path,
    parse_symmetric_path,
    stroke_path,
)
from lipgate_edge.avatar.drawn.head import SkinPalette
from lipgate_edge.avatar.drawn.sprites import ShadedPart, Shading, list_shapes
from lipgate_edge.avatar.theme import Theme

BODY_BOTTOM_Y = 560  # the frame must not extend below this coordinate

_SHOULDER_PATH = "C 84 216 140 222 170 240 C 204 260 212 320 218 400 L 228 570"
_STRONG_WIDTH_SCALE = 1.13


def build_body_parts(theme: Theme) -> list[ShadedPart]:
    clothes = theme.clothes
    build_outfit = {"scarf": _build_scarf_outfit, "tie": _build_tie_outfit, "sweater": _build_sweater}[clothes.style]
    outfit = build_outfit(parse_colour(clothes.colour), parse_colour(clothes.shirt), parse_colour(clothes.accent))
    neck = _build_neck(SkinPalette.from_theme(theme.face))
    width_scale = _STRONG_WIDTH_SCALE if theme.face.features == "strong" else 1
    return [_widen_part(part, width_scale) for part in [neck, *outfit]]


def _widen_part(part: ShadedPart, scale: float) -> ShadedPart:
    def widen_shapes(shapes: Shape | list[Shape]) -> list[Shape]:
        return [shape.real * scale + 1j * shape.imag for shape in list_shapes(shapes)]

    shadings = [shading._replace(shapes=widen_shapes(shading.shapes)) for shading in part.shadings]
    return part._replace(shapes=widen_shapes(part.shapes), shadings=shadings)


def _darken_colour(colour: Colour) -> Colour:
    return scale_colour(colour, 0.55, 0.55, 0.62)


def _lighten_colour(colour: Colour) -> Colour:
    return mix_colours(scale_colour(colour, 1.2, 1.2, 1.2), WHITE, 0.14)


def _build_neck(skin: SkinPalette) -> ShadedPart:
    outline = parse_symmetric_path("0 90 L 46 90 C 44 130 42 160 46 186 C 50 204 62 212 80 220 L 40 300 L 0 300")
    shadings = [
        Shading(make_mirrored_pair(make_ellipse(52, 180, 10, 60)), skin.shadow, opacity=0.7, blur=7),
        Shading(make_ellipse(4, 146, 76, 56), skin.shadow, blur=8),
        Shading(make_ellipse(3, 138, 66, 46), skin.deep_shadow, opacity=0.55, blur=8),
    ]
    return ShadedPart(outline, skin.base, shadings)


def _build_torso(neckline_path: str, colour: Colour) -> ShadedPart:
    shoulders = make_mirrored_pair(stroke_path("70 216 C 110 232 160 236 186 276", 26))
    sides = [make_ellipse(226, 440, 34, 190), make_ellipse(-236, 440, 24, 180)]
    arm_creases = make_mirrored_pair(stroke_path("164 290 C 152 380 154 480 160 760", 9))
    shadings = [
        Shading(shoulders, _lighten_colour(colour), opacity=0.6, blur=9),
        Shading(sides, _darken_colour(colour), opacity=0.6, blur=14),
        Shading(arm_creases, _darken_colour(colour), opacity=0.8, blur=2),
    ]
    return ShadedPart(parse_symmetric_path(f"{neckline_path} {_SHOULDER_PATH} L 0 570"), colour, shadings)


def _build_jacket(colour: Colour) -> list[ShadedPart]:
    shadow_colour = _darken_colour(colour)
    lapel_colour = mix_colours(colour, _lighten_colour(colour), 0.35)
    right_lapel, left_lapel = make_mirrored_pair(
        parse_path("52 200 C 70 208 88 222 102 256 L 84 268 L 98 286 C 74 336 36 384 -4 420 C 26 340 52 270 52 200")
    )
    lapel_edge = Shading(stroke_path("56 200 C 54 270 28 340 -4 420", 8), _lighten_colour(colour), opacity=0.6, blur=2)
    buttons = [make_ellipse(8, 440, 7, 7), make_ellipse(8, 510, 7, 7)]
    seam = stroke_path("-5 418 L -7 570", 2.5, taper=0)
    return [
        _build_torso("0 400 C 26 340 52 270 52 201", colour),
        ShadedPart(left_lapel, lapel_colour, [lapel_edge], shadow_colour=shadow_colour),
        ShadedPart(right_lapel, lapel_colour, [lapel_edge], shadow_colour=shadow_colour),
        ShadedPart(buttons, shadow_colour),
        ShadedPart(seam, shadow_colour, opacity=0.7, blur=0.6),
    ]


def _build_shirt(neckline_path: str, colour: Colour) -> ShadedPart:
    edges = make_mirrored_pair(stroke_path("56 190 C 54 270 28 340 0 420", 18))
    shadow = Shading(edges, scale_colour(colour, 0.7, 0.72, 0.8), opacity=0.7, blur=5)
    return ShadedPart(parse_symmetric_path(f"{neckline_path} L 70 220 L 60 430 L 0 430"), colour, [shadow])


def _build_scarf_outfit(jacket_colour: Colour, shirt_colour: Colour, scarf_colour: Colour) -> list[ShadedPart]:
    fold_colour = scale_colour(scarf_colour, 0.78, 0.62, 0.6)
    band = parse_path(
        "-47 188 C -24 210 24 210 47 188 C 53 194 55 202 54 210 C 30 238 -30 238 -54 210 C -55 202 -53 194 -47 188"
    )
    band_folds = [stroke_path("-50 200 C -30 220 0 224 24 220", 4), stroke_path("50 200 C 44 208 36 214 28 218", 3)]
    band_shadings = [
        Shading(band_folds, fold_colour, opacity=0.6),
        Shading(make_mirrored_pair(make_ellipse(56, 200, 10, 24)), fold_colour, opacity=0.7, blur=6),
    ]
    ends = [
        parse_path("24 222 C 0 236 -8 266 2 296 C 28 280 40 250 30 222"),
        parse_path("28 218 C 54 214 80 232 88 262 C 58 262 34 246 26 226"),
    ]
    end_folds = [stroke_path("26 226 C 16 244 10 262 7 280", 5), stroke_path("30 222 C 48 230 62 240 74 252", 5)]
    end_shadings = [
        Shading(end_folds, fold_colour, opacity=0.6),
        Shading(make_ellipse(27, 224, 18, 18), fold_colour, opacity=0.7, blur=5),
    ]
    knot_highlight = Shading(make_ellipse(24, 218, 6, 5), _lighten_colour(scarf_colour), opacity=0.8, blur=3)
    return [
        _build_shirt("0 226 C 24 224 44 212 50 198", shirt_colour),
        *_build_jacket(jacket_colour),
        ShadedPart(band, scarf_colour, band_shadings),
        ShadedPart(ends, scarf_colour, end_shadings),
        ShadedPart(make_ellipse(27, 222, 11, 12), scarf_colour, [knot_highlight]),
    ]


def _build_tie_outfit(jacket_colour: Colour, shirt_colour: Colour, tie_colour: Colour) -> list[ShadedPart]:
    blade = parse_symmetric_path("0 246 L 8 248 C 16 280 20 330 22 420 L 0 420")
    blade_shadow = Shading(make_ellipse(2, 252, 16, 10), _darken_colour(tie_colour), opacity=0.7, blur=4)
    knot = parse_symmetric_path("0 225 L 15 232 C 14 242 11 250 8 254 L 0 255")
    knot_highlight = Shading(make_ellipse(-3, 238, 5, 7), _lighten_colour(tie_colour), opacity=0.7, blur=3)
    collar = parse_path(
        "0 226 C 18 218 38 204 46 184 C 52 190 56 198 57 208 C 54 230 44 250 32 264 C 20 252 8 240 0 226"
    )
    shadow_colour = scale_colour(shirt_colour, 0.55, 0.58, 0.68)
    collar_shadow = Shading(make_mirrored_pair(make_ellipse(52, 192, 12, 18)), shadow_colour, opacity=0.5, blur=7)
    return [
        _build_shirt("0 226 C 18 218 38 204 47 190", shirt_colour),
        ShadedPart(blade, tie_colour, [blade_shadow]),
        ShadedPart(knot, tie_colour, [knot_highlight]),
        *_build_jacket(jacket_colour),
        ShadedPart(make_mirrored_pair(collar), shirt_colour, [collar_shadow], shadow_colour=shadow_colour),
    ]


def _build_sweater(sweater_colour: Colour, collar_colour: Colour, button_colour: Colour) -> list[ShadedPart]:
    collar = parse_path(
        "0 232 C 20 228 42 214 48 194 C 62 198 76 210 80 222 C 76 254 44 276 22 268 C 10 262 2 248 0 232"
    )
    edge_colour = scale_colour(collar_colour, 0.78, 0.78, 0.84)
    collar_edge = Shading(make_mirrored_pair(collar - 1 - 4j), edge_colour, opacity=0.8, blur=4, inverted=True)
    button_highlight = Shading(make_ellipse(-2, 235.5, 2.5, 2.5), WHITE, opacity=0.7, blur=1)
    shadow_colour = _darken_colour(sweater_colour)
    return [
        _build_torso("0 232 C 20 228 42 216 52 200", sweater_colour),
        ShadedPart(make_mirrored_pair(collar), collar_colour, [collar_edge], shadow_colour=shadow_colour),
        ShadedPart(make_ellipse(0, 238, 7.5, 7.5), button_colour, [button_highlight]),
    ]
