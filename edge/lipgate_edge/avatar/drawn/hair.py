"""Hairstyles. A lock of hair is the region between two curves, and its strands are interpolated between them."""

import random
from typing import NamedTuple

import numpy as np

from lipgate_edge.avatar.drawn.colours import Colour, mix_colours, parse_colour, scale_colour
from lipgate_edge.avatar.drawn.curves import (
    Shape,
    join_curves,
    make_ellipse,
    parse_path,
    parse_symmetric_path,
    stroke_curve,
)
from lipgate_edge.avatar.drawn.sprites import ShadedPart, Shading
from lipgate_edge.avatar.theme import HairTheme


class _HairLock(NamedTuple):
    """Both paths run from the root to the tip, and have the same number of segments."""

    inner_path: str
    outer_path: str
    highlight_position: float  # 0 at the root, 1 at the tip


class _Hairstyle(NamedTuple):
    front_locks: tuple[_HairLock, ...]
    back_locks: tuple[_HairLock, ...] = ()
    nape_half_path: str | None = None  # the hair that is visible behind the neck


_HAIRSTYLES = {
    "bob": _Hairstyle(
        nape_half_path="0 36 L 132 36 C 140 110 134 170 92 180 C 60 184 30 178 0 178",
        front_locks=(
            _HairLock(
                "34 -130 C 70 -118 102 -80 110 -24 C 115 14 118 56 112 92 C 107 124 96 156 68 178",
                "40 -188 C 100 -196 143 -134 151 -56 C 155 -14 170 34 170 84 C 170 146 130 194 68 178",
                highlight_position=0.19,
            ),
            _HairLock(
                "20 -150 C -50 -130 -102 -90 -110 -24 C -115 14 -118 56 -112 92 C -107 124 -96 156 -68 178",
                "44 -186 C -36 -226 -143 -176 -153 -56 C -157 -14 -171 34 -171 84 C -171 146 -130 194 -68 178",
                highlight_position=0.25,
            ),
            _HairLock(
                "20 -130 C -10 -110 -56 -92 -88 -62 C -112 -38 -114 10 -134 54",
                "44 -186 C 6 -202 -56 -190 -98 -148 C -138 -106 -142 -30 -134 54",
                highlight_position=0.42,
            ),
            _HairLock(
                "39 -129 C 28 -102 0 -84 -40 -74 C -78 -64 -108 -44 -122 -4",
                "44 -186 C 20 -190 -16 -176 -50 -142 C -84 -108 -112 -60 -122 -4",
                highlight_position=0.38,
            ),
        ),
    ),
    "bun": _Hairstyle(
        back_locks=(
            _HairLock(
                "-4 -150 C -4 -160 -2 -170 0 -170 C 2 -170 4 -160 4 -150",
                "-52 -156 C -80 -192 -50 -230 0 -230 C 50 -230 80 -192 52 -156",
                highlight_position=0.38,
            ),
        ),
        front_locks=(
            _HairLock(
                "-30 -126 C 10 -110 56 -96 84 -70 C 102 -50 110 -20 116 22",
                "-30 -182 C 26 -196 86 -178 116 -134 C 142 -94 142 -36 122 8",
                highlight_position=0.4,
            ),
            _HairLock(
                "-24 -128 C -50 -118 -76 -98 -92 -70 C -104 -48 -112 -20 -116 22",
                "-26 -181 C -62 -186 -100 -166 -120 -128 C -140 -88 -140 -36 -122 8",
                highlight_position=0.36,
            ),
            _HairLock(
                "-26 -124 C -54 -116 -78 -98 -92 -70 C -104 -46 -110 -20 -126 -2",
                "-28 -164 C -60 -160 -90 -134 -104 -98 C -114 -68 -114 -26 -126 -2",
                highlight_position=0.4,
            ),
            _HairLock(
                "-28 -125 C -14 -92 26 -76 62 -66 C 90 -58 110 -40 124 -8",
                "-27 -178 C 6 -180 52 -164 82 -128 C 106 -98 118 -50 124 -8",
                highlight_position=0.36,
            ),
        ),
    ),
    "short": _Hairstyle(
        front_locks=(
            _HairLock(
                "-58 -112 C -82 -110 -94 -92 -98 -68 C -101 -46 -110 -34 -110 26",
                "-54 -172 C -98 -170 -126 -136 -130 -88 C -132 -56 -126 -20 -117 20",
                highlight_position=0.3,
            ),
            _HairLock(
                "40 -126 C 76 -116 94 -96 98 -68 C 101 -46 110 -34 110 26",
                "50 -176 C 100 -172 128 -136 131 -88 C 132 -56 126 -20 117 20",
                highlight_position=0.35,
            ),
            _HairLock(
                "-66 -130 C -50 -156 -20 -164 14 -166 C 40 -168 66 -176 76 -202",
                "-76 -164 C -66 -194 -34 -208 0 -204 C 30 -200 52 -192 76 -202",
                highlight_position=0.35,
            ),
            _HairLock(
                "-62 -118 C -40 -140 0 -140 36 -138 C 76 -136 108 -146 120 -174",
                "-74 -160 C -50 -188 -6 -190 34 -182 C 70 -175 96 -164 120 -174",
                highlight_position=0.36,
            ),
            _HairLock(
                "-62 -109 C -40 -116 -12 -100 30 -94 C 76 -88 120 -100 137 -134",
                "-72 -150 C -50 -172 -8 -166 30 -152 C 70 -138 104 -124 137 -134",
                highlight_position=0.33,
            ),
            _HairLock(
                "-64 -108 C -50 -116 -32 -108 -14 -96 C 2 -86 22 -80 44 -84",
                "-70 -140 C -54 -150 -28 -140 -8 -122 C 8 -106 22 -90 44 -84",
                highlight_position=0.4,
            ),
        ),
    ),
}


class HairParts(NamedTuple):
    nape: list[ShadedPart]
    back: list[ShadedPart]
    front: list[ShadedPart]
    front_outlines: list[Shape]  # for the shadow on the face


def build_hair_parts(hair: HairTheme) -> HairParts:
    style = _HAIRSTYLES[hair.style]
    colour = parse_colour(hair.colour)
    nape = []
    if style.nape_half_path:
        shadow = Shading(make_ellipse(0, 90, 100, 70), scale_colour(colour, 0.34, 0.26, 0.28), opacity=0.9, blur=16)
        outline = parse_symmetric_path(style.nape_half_path)
        nape.append(ShadedPart(outline, scale_colour(colour, 0.66, 0.56, 0.56), [shadow]))
    return HairParts(
        nape=nape,
        back=[_build_lock(lock, colour, casts_shadow=False) for lock in style.back_locks],
        front=[_build_lock(lock, colour, casts_shadow=index > 0) for index, lock in enumerate(style.front_locks)],
        front_outlines=[
            join_curves(parse_path(lock.inner_path), parse_path(lock.outer_path)) for lock in style.front_locks
        ],
    )


def _brighten_colour(colour: Colour) -> Colour:
    return tuple(component + min(component // 2, (255 - component) * 2 // 3) for component in colour)


def _build_lock(lock: _HairLock, colour: Colour, casts_shadow: bool) -> ShadedPart:
    inner = parse_path(lock.inner_path)
    outer = parse_path(lock.outer_path)
    dark_colour = scale_colour(colour, 0.58, 0.48, 0.48)
    light_colour = mix_colours(_brighten_colour(colour), (255, 235, 220), 0.16)
    highlight = lock.highlight_position
    uniform = random.Random(lock.inner_path).uniform  # seeded, so that a lock always looks the same

    def make_strand(offset: float, start: float, end: float, width: float) -> Shape:
        """`offset` is 0 on the inner curve and 1 on the outer. `start` and `end` are 0 at the root and 1 at the tip."""
        curve = inner + (outer - inner) * offset
        indices = np.linspace(max(start, 0), min(end, 1), 32) * (len(curve) - 1)
        return stroke_curve(np.interp(indices, np.arange(len(curve)), curve), width, taper=1.2)

    dark_strands = [
        make_strand(offset, uniform(0, 0.25), uniform(0.75, 1), uniform(2, 4)) for offset in (0.17, 0.38, 0.6, 0.8)
    ]
    light_strands = [
        make_strand(offset, uniform(0.05, 0.2), uniform(0.6, 0.95), uniform(4, 7)) for offset in (0.28, 0.5, 0.7, 0.9)
    ]
    specular_strands = [
        make_strand(offset, highlight - uniform(0.04, 0.12), highlight + uniform(0.04, 0.12), uniform(2.5, 5))
        for offset in np.linspace(0.26, 0.84, 7)
    ]
    root = stroke_curve(np.linspace(inner[0], outer[0], 8, dtype=np.complex128), 12, taper=0)
    tip = stroke_curve(np.linspace(inner[-1], outer[-1], 8, dtype=np.complex128), 30, taper=0)
    shadings = [
        Shading(make_strand(0, 0, 1, 30), dark_colour, opacity=0.7, blur=8),
        Shading(make_strand(0.58, highlight - 0.2, highlight + 0.2, 44), light_colour, opacity=0.55, blur=9),
        Shading(root, dark_colour, opacity=0.55, blur=7),
        Shading(tip, dark_colour, opacity=0.5, blur=12),
        Shading(light_strands, light_colour, opacity=0.16),
        Shading(dark_strands, dark_colour, opacity=0.34),
        Shading(specular_strands, light_colour, opacity=0.5),
    ]
    return ShadedPart(join_curves(inner, outer), colour, shadings, shadow_colour=dark_colour if casts_shadow else None)
