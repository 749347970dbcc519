"""Warps a photo to new landmarks: one smooth field for the head, and a discontinuity at the lips and at each eye.

All warps are inverse mappings: a source map holds, for each output pixel, the point of the photo to sample.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from lipgate_models.array_types import FloatArray, IndexArray
from lipgate_models.portrait.geometry import (
    ImageRegion,
    PointArray,
    clamp_unit,
    compute_bounding_region,
    make_pixel_grid,
    sample_image,
    to_complex,
    to_coordinates,
)
from lipgate_models.tracker.opencv import cv2

EDGE_POSITIONS = np.linspace(-1, 1, 129, dtype=np.float32)  # where an aperture's edges are sampled, left to right
EDGE_CENTRE_INDEX = len(EDGE_POSITIONS) // 2
_CORNER_TAPER = np.clip((1 - np.abs(EDGE_POSITIONS)) * 24, 0, 1)
_NODES_PER_EYE_DISTANCE = 16
_BOUNDARY_POINT_COUNT = 24
_KERNEL_RADIUS = 0.05  # eye distances
_REGULARISATION = 0.002  # keeps the system solvable when control points coincide


def find_edge_indices(positions: FloatArray) -> IndexArray:
    """Return the index of the nearest of `EDGE_POSITIONS` to each position."""
    fractions = clamp_unit(positions * np.float32(0.5) + np.float32(0.5))
    return (fractions * (len(EDGE_POSITIONS) - 1) + 0.5).astype(np.intp)


class DisplacementField:
    """A smooth displacement that interpolates control points and falls to zero at an ellipse.

    It is a multiquadric radial basis interpolation, evaluated for each frame on a coarse grid of nodes. The ellipse has
    the horizontal semi-axis `width_vector` and a vertical one of `half_height` pixels.
    """

    def __init__(
        self, centre: complex, width_vector: complex, half_height: float, eye_distance: float, limits: ImageRegion
    ) -> None:
        self._centre = centre
        self._eye_distance = eye_distance
        circle = np.exp(2j * np.pi * np.arange(_BOUNDARY_POINT_COUNT) / _BOUNDARY_POINT_COUNT)
        self._boundary = centre + width_vector * (circle.real + 1j * circle.imag * half_height / abs(width_vector))
        self.region = compute_bounding_region(self._boundary, 0.02 * eye_distance, limits)

        rows, columns = self.region
        self._spacing_px = max(1, round(eye_distance / _NODES_PER_EYE_DISTANCE))
        self._first_node = complex(columns.start, rows.start) - (self._spacing_px + 1) / 2 * (1 + 1j)
        node_rows, node_columns = (slice(0, (span.stop - span.start) // self._spacing_px + 3) for span in self.region)
        self._nodes = make_pixel_grid((node_rows, node_columns)) * self._spacing_px + self._first_node
        self._displacements = np.zeros_like(self._nodes)

        aligned = (self._nodes - centre) / width_vector
        inside = clamp_unit((1 - np.hypot(aligned.real, aligned.imag * abs(width_vector) / half_height)) * 8)
        self._taper = inside * inside * (3 - 2 * inside)
        # Squared distances from the nodes to the knots are one matrix product of these terms with the knots' terms.
        nodes = (self._nodes.ravel() - centre) / eye_distance
        terms = np.column_stack([nodes.real, nodes.imag, np.abs(nodes) ** 2, np.ones(len(nodes))])
        self._node_terms = terms.astype(np.float32)

    def compute_source_map(self, source: PointArray, target: PointArray) -> PointArray:
        """Update the field so that each source point appears at its target, and return the map over `region`."""
        knots = (np.concatenate([target, self._boundary]) - self._centre) / self._eye_distance
        displacements = np.concatenate([source - target, np.zeros(_BOUNDARY_POINT_COUNT)])
        squared_norms = np.abs(knots) ** 2
        ones = np.ones(len(knots))
        knot_terms = np.array([-2 * knots.real, -2 * knots.imag, ones, squared_norms + _KERNEL_RADIUS**2])
        system = np.sqrt(np.column_stack([knots.real, knots.imag, squared_norms, ones]) @ knot_terms)
        system.flat[:: len(knots) + 1] -= _REGULARISATION
        weights = np.linalg.solve(system, np.column_stack([displacements.real, displacements.imag])).astype(np.float32)

        kernel = self._node_terms @ knot_terms.astype(np.float32)
        node_displacements = np.sqrt(kernel, out=kernel) @ weights
        self._displacements = node_displacements.view(np.complex64).reshape(self._nodes.shape) * self._taper

        spacing = self._spacing_px
        rows, columns = self.region
        coarse_map = to_coordinates(self._nodes + self._displacements)
        dense_map = cv2.resize(coarse_map, None, fx=spacing, fy=spacing).view(np.complex64)[spacing:, spacing:, 0]
        return np.asarray(dense_map[: rows.stop - rows.start, : columns.stop - columns.start])

    def map_to_source(self, points: PointArray) -> PointArray:
        """Apply the latest source map to `points`."""
        node_positions = (points[None] - self._first_node) / self._spacing_px
        return points + to_complex(sample_image(to_coordinates(self._displacements), node_positions)[0])

    def to_map_region(self, region: ImageRegion) -> ImageRegion:
        """Convert a region of the image to an index into the source map."""
        rows, columns = region
        top = self.region[0].start
        left = self.region[1].start
        return slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)


@dataclass(frozen=True, eq=False)
class Aperture:
    """The opening of a mouth or an eye: two edges between two corners.

    Its local coordinates are a position, from -1 at the left corner to 1 at the right, and an offset in pixels below
    the chord between the corners. An edge is an offset for each of `EDGE_POSITIONS`.
    """

    left: complex
    right: complex
    upper: FloatArray
    lower: FloatArray

    @classmethod
    def from_contours(cls, upper: PointArray, lower: PointArray) -> Self:
        """The two contours must share their end points."""
        chord = cls(complex(upper[0]), complex(upper[-1]), EDGE_POSITIONS * 0, EDGE_POSITIONS * 0)
        return cls(chord.left, chord.right, chord._fit_edge(upper), chord._fit_edge(lower))

    @property
    def centre(self) -> complex:
        return (self.left + self.right) / 2

    @property
    def width(self) -> float:
        return abs(self.right - self.left)

    @property
    def down(self) -> complex:
        """The unit normal of the chord."""
        return 1j * (self.right - self.left) / self.width

    @cached_property
    def midline(self) -> FloatArray:
        return (self.upper + self.lower) / np.float32(2)

    def to_local(self, points: PointArray) -> tuple[FloatArray, FloatArray]:
        """Return the positions and the offsets of image points."""
        aligned = (points - self.centre) * (1j / self.down)
        return aligned.real * np.float32(2 / self.width), aligned.imag

    def to_image(self, offsets: FloatArray, positions: FloatArray = EDGE_POSITIONS) -> PointArray:
        return np.asarray(self.centre + positions * ((self.right - self.left) / 2) + offsets * self.down, np.complex64)

    def _fit_edge(self, contour: PointArray) -> FloatArray:
        positions, offsets = self.to_local(contour)
        edge = np.interp(EDGE_POSITIONS, np.maximum.accumulate(positions), offsets).astype(np.float32)
        return np.asarray(cv2.GaussianBlur(edge[None], (0, 0), 4)[0], np.float32)


class ApertureRaster:
    """Local coordinates for the output pixels around an aperture, out to `margins_px` (above, below) of its edges."""

    def __init__(self, aperture: Aperture, margins_px: tuple[float, float], limits: ImageRegion) -> None:
        self.aperture = aperture
        self._top_margin, self._bottom_margin = margins_px
        top = aperture.to_image(aperture.upper - self._top_margin)
        bottom = aperture.to_image(aperture.lower + self._bottom_margin)
        self.region = compute_bounding_region(np.concatenate([top, bottom]), 1, limits)
        self.positions, offsets = aperture.to_local(make_pixel_grid(self.region))
        self._edge_indices = find_edge_indices(self.positions)
        self.below_upper = offsets - self.expand_to_pixels(aperture.upper)  # signed distances, in pixels
        self.below_lower = offsets - self.expand_to_pixels(aperture.lower)

    def expand_to_pixels(self, values: FloatArray) -> FloatArray:
        """Convert one value for each of `EDGE_POSITIONS` to one for each pixel."""
        return values.take(self._edge_indices)

    def compute_edge_correction(self, source: Aperture, field: DisplacementField, rigid_px: float = 0.0) -> PointArray:
        """Return the term to add to the source map so that the edges of `source` appear at this aperture's edges.

        The first `rigid_px` above the upper edge move with it without stretching, as eyelashes do.
        """
        aperture = self.aperture
        edges = np.concatenate([aperture.to_image(aperture.upper), aperture.to_image(aperture.lower)])
        positions, offsets = (values.reshape(2, -1) for values in source.to_local(field.map_to_source(edges)))
        expected_offsets = [
            np.interp(positions[0], EDGE_POSITIONS, source.upper),
            np.interp(positions[1], EDGE_POSITIONS, source.lower),
        ]
        errors = ((expected_offsets - offsets) * _CORNER_TAPER).astype(np.float32)
        upper_error, lower_error = map(self.expand_to_pixels, errors)
        gap_fraction = clamp_unit(self.below_upper / np.maximum(self.below_upper - self.below_lower, np.float32(1e-3)))
        top_weight = clamp_unit((self.below_upper + self._top_margin) / np.float32(self._top_margin - rigid_px))
        correction = upper_error * (top_weight - gap_fraction)
        correction += lower_error * (gap_fraction - clamp_unit(self.below_lower / np.float32(self._bottom_margin)))
        return np.asarray(correction * np.complex64(source.down))

    def compute_coverage(self, feather_px: float) -> FloatArray:
        """Return the fraction of each pixel that lies between the edges, which are blurred over `feather_px`."""
        scale = np.float32(1 / feather_px)
        half = np.float32(0.5)
        return clamp_unit(clamp_unit(self.below_upper * scale + half) - clamp_unit(self.below_lower * scale + half))
