"""Eyelid and iris animation."""

import numpy as np

from lipgate_models.array_types import RgbImage
from lipgate_models.portrait.geometry import PointArray, clamp_unit
from lipgate_models.portrait.warp import (
    EDGE_CENTRE_INDEX,
    EDGE_POSITIONS,
    Aperture,
    ApertureRaster,
    DisplacementField,
    find_edge_indices,
)
from lipgate_models.tracker.face import LOWER_LIDS, UPPER_LIDS
from lipgate_models.tracker.opencv import cv2

_LOWER_BROW_INDICES = [[53, 52, 65], [283, 282, 295]]  # into the mesh, for each side
_MAX_SMOOTH_CLOSURE = 0.08  # of the opening; up to this, a lid compresses the eye instead of covering it
_GAZE_RANGE_X = 0.04  # the iris's travel, in eye distances
_GAZE_RANGE_Y = 0.012


class PhotoEyeRenderer:
    """`side` is 0 for the viewer's left eye and 1 for the right. `points` are always the 68 landmarks."""

    def __init__(self, side: int, mesh: PointArray, photo_points: PointArray, eye_distance: float) -> None:
        self.landmark_indices = slice(36 + 6 * side, 42 + 6 * side)
        self._eye_distance = eye_distance
        lids = Aperture.from_contours(mesh[UPPER_LIDS[side]], mesh[LOWER_LIDS[side]])
        margin = np.sqrt(1 - EDGE_POSITIONS**2) * np.float32(0.01 * eye_distance)  # keeps the sclera off the lids
        self._source = Aperture(lids.left, lids.right, lids.upper - margin, lids.lower + margin)
        self._heights = self._source.lower - self._source.upper
        self._photo_lid_offsets = self._measure_lid_offsets(photo_points)
        brow_distance = np.abs(mesh[_LOWER_BROW_INDICES[side]] - lids.to_image(lids.upper)[EDGE_CENTRE_INDEX]).min()
        self._top_margin = max(0.5 * float(brow_distance), 0.04 * eye_distance)
        self._bottom_margin = 0.06 * eye_distance

    def compute_control_points(self, points: PointArray) -> PointArray:
        """Return points for the displacement field: the corners, and the lids up to `_MAX_SMOOTH_CLOSURE`."""
        aperture = self._align_aperture(points)
        upper_travel, lower_travel = self._measure_lid_travel(points)
        upper = aperture.upper + min(upper_travel, _MAX_SMOOTH_CLOSURE) * self._heights
        lower = aperture.lower + max(lower_travel, -_MAX_SMOOTH_CLOSURE) * self._heights
        offsets = np.array([0, upper[40], upper[88], 0, lower[EDGE_CENTRE_INDEX]], np.float32)
        return aperture.to_image(offsets, EDGE_POSITIONS[[0, 40, 88, -1, EDGE_CENTRE_INDEX]])

    def rasterise_lids(self, points: PointArray, field: DisplacementField) -> ApertureRaster | None:
        """Return the raster of the lids, or None if the displacement field alone moves them far enough."""
        upper_travel, lower_travel = self._measure_lid_travel(points)
        upper_travel = min(upper_travel, 1 + lower_travel)
        if max(upper_travel, -lower_travel) <= _MAX_SMOOTH_CLOSURE:
            return None
        aperture = self._align_aperture(points)
        upper = aperture.upper + upper_travel * self._heights
        lower = aperture.lower + lower_travel * self._heights
        top_margin = self._top_margin + max(upper_travel, 0) * float(self._heights.max())
        lids = Aperture(aperture.left, aperture.right, upper, lower)
        return ApertureRaster(lids, (top_margin, self._bottom_margin), field.region)

    def compute_lid_correction(self, lids: ApertureRaster, field: DisplacementField) -> PointArray:
        return lids.compute_edge_correction(self._source, field, rigid_px=0.012 * self._eye_distance)

    def composite_eyeball(self, image: RgbImage, lids: ApertureRaster, eyeball: RgbImage) -> None:
        """Draw the unstretched `eyeball` between the lids, and the shadow of the lashes along the upper lid."""
        feather_px = max(1.5, 0.018 * self._eye_distance)
        coverage = lids.compute_coverage(feather_px)
        closure = 1 - float((lids.aperture.lower - lids.aperture.upper).max() / self._heights.max())
        corner_taper = lids.expand_to_pixels(clamp_unit(4 * (1 - EDGE_POSITIONS**2)))
        shadow_alpha = clamp_unit(1.4 - np.abs(lids.below_upper) / np.float32(feather_px)) * corner_taper
        shadow_alpha *= np.float32(min(max(1.7 * (closure - 2 * _MAX_SMOOTH_CLOSURE), 0), 1))
        composite = cv2.blendLinear(eyeball, image, coverage, 1 - coverage)
        shadow = cv2.convertScaleAbs(cv2.GaussianBlur(composite, (0, 0), 0.6 * feather_px), alpha=0.68)
        image[:] = cv2.blendLinear(shadow, composite, shadow_alpha, 1 - shadow_alpha)

    def compute_gaze_correction(self, source_map: PointArray, gaze: complex) -> PointArray:
        """Return the term to add to a part of the source map so that the iris moves and the lids do not."""
        positions, offsets = self._source.to_local(source_map)
        indices = find_edge_indices(positions)
        half_heights = (self._heights / 2 + 1e-3).take(indices)
        squared_height = np.square((offsets - self._source.midline.take(indices)) / half_heights)
        x_weight = clamp_unit(1.6 * (1 - positions**2)) * clamp_unit(1.5 * (1.15 - squared_height))
        y_weight = clamp_unit(1 - positions**2) * clamp_unit(1 - squared_height)
        shift = gaze.real * _GAZE_RANGE_X * x_weight + 1j * gaze.imag * _GAZE_RANGE_Y * y_weight
        return np.asarray(shift * (1j * self._source.down * self._eye_distance), np.complex64)

    def _align_aperture(self, points: PointArray) -> Aperture:
        """Return the photo's lids, moved to the eye corners in `points`."""
        eye_points = points[self.landmark_indices]
        return Aperture(complex(eye_points[0]), complex(eye_points[3]), self._source.upper, self._source.lower)

    def _measure_lid_offsets(self, points: PointArray) -> tuple[float, float]:
        _, offsets = self._align_aperture(points).to_local(points[self.landmark_indices])
        return float(offsets[1] + offsets[2]) / 2, float(offsets[4] + offsets[5]) / 2

    def _measure_lid_travel(self, points: PointArray) -> tuple[float, float]:
        """Return how far the upper and the lower lid have moved down, as fractions of the photo's opening."""
        upper, lower = self._measure_lid_offsets(points)
        photo_upper, photo_lower = self._photo_lid_offsets
        height = max(photo_lower - photo_upper, 0.02 * self._eye_distance)
        return (upper - photo_upper) / height, (lower - photo_lower) / height
