"""Curves and polygons as arrays of complex points."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lipgate_edge.boxes import Box

type Shape = NDArray[np.complexfloating[Any, Any]]

POINTS_PER_SEGMENT = 20

_T = np.linspace(0, 1, POINTS_PER_SEGMENT + 1)[1:, None]  # the curve parameter, excluding the segment's start
_CUBIC_BEZIER_BASIS = np.hstack([(1 - _T) ** 3, 3 * (1 - _T) ** 2 * _T, 3 * (1 - _T) * _T**2, _T**3])
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(40) / 40)


class SimilarityTransform(NamedTuple):
    """Maps design units to pixels: `pixel = point * factor + origin`."""

    factor: complex  # the modulus is the scale, and the argument is the rotation
    origin: complex

    def translate_by(self, offset: complex) -> SimilarityTransform:
        """Return this transform with its origin moved by `offset` design units."""
        return SimilarityTransform(self.factor, self.origin + offset * self.factor)

    def crop_to(self, box: Box) -> SimilarityTransform:
        """Return the equivalent transform for an image that was cropped at `box`."""
        return SimilarityTransform(self.factor, self.origin - complex(box[0], box[1]))

    def map_rectangle(self, left: float, top: float, right: float, bottom: float) -> Box:
        """Return the bounding box, in pixels, of a rectangle in design units."""
        corners = [complex(x, y) * self.factor + self.origin for x in (left, right) for y in (top, bottom)]
        xs = [corner.real for corner in corners]
        ys = [corner.imag for corner in corners]
        return math.floor(min(xs)), math.floor(min(ys)), math.ceil(max(xs)), math.ceil(max(ys))


def parse_path(path_data: str) -> Shape:
    """Sample SVG path data that has no `M` command: a start point, then absolute `C` and `L` segments."""
    segments: list[Shape] = []
    for coordinates in re.split("[CL]", path_data):
        points = np.array(coordinates.split(), float).view(complex)
        is_cubic = len(points) == 3
        if is_cubic:
            points = (_CUBIC_BEZIER_BASIS * np.append(segments[-1][-1], points)).sum(1)
        elif segments:
            start = segments[-1][-1]
            points = start + (points - start) * _T[:, 0]
        segments.append(points)
    return np.concatenate(segments)


def parse_symmetric_path(half_path_data: str) -> Shape:
    """Return the polygon that consists of a path and its mirror image."""
    return join_curves(*make_mirrored_pair(parse_path(half_path_data)))


def mirror_shape(shape: Shape) -> Shape:
    """Reflect `shape` in the y axis."""
    return -shape.conj()


def make_mirrored_pair(shape: Shape) -> list[Shape]:
    return [shape, mirror_shape(shape)]


def join_curves(first: Shape, second: Shape) -> Shape:
    """Return the polygon between two curves that have the same direction."""
    return np.concatenate([first, second[::-1]])


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> Shape:
    ellipse: Shape = complex(x, y) + radius_x * _UNIT_CIRCLE.real + 1j * radius_y * _UNIT_CIRCLE.imag
    return ellipse


def stroke_curve(curve: Shape, width: float, taper: float = 0.8) -> Shape:
    """Return the outline of a stroke along `curve`. It narrows to a point at both ends unless `taper` is 0."""
    tangents = np.gradient(curve)
    width_profile = np.sin(np.linspace(0, np.pi, len(curve))).clip(0) ** taper
    offsets = 0.5j * width * width_profile * tangents / (np.abs(tangents) + 1e-9)
    return join_curves(curve + offsets, curve - offsets)


def stroke_path(path_data: str, width: float, taper: float = 0.8) -> Shape:
    return stroke_curve(parse_path(path_data), width, taper)
