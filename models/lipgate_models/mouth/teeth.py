"""The upper teeth that a smiling photo shows. They resemble the person more than generated teeth can."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.mouth.patch import LUMA_WEIGHTS, MouthGeometry
from lipgate_models.portrait.geometry import PointArray, clamp_unit, sample_image
from lipgate_models.portrait.warp import Aperture, ApertureRaster, find_edge_indices

_MIN_HEIGHT = 0.06  # eye distances
_OVERHANG = 0.045  # how far the teeth extend below the seam of closed lips, in eye distances
_EDGE_LUMA_RATIO = 0.72  # to the brightest row; the first darker row is the lower edge of the teeth
_MIN_LUMA_RATIO = 0.88  # to the expected tooth colour, and to the rest of the mouth
_SAMPLE_ROW_COUNT = 24


class TeethLayer(NamedTuple):
    """One value or colour for each pixel."""

    colours: FloatArray
    lighting: FloatArray
    alpha: FloatArray
    below_edge: FloatArray  # the signed distance below the teeth, in eye distances


@dataclass(frozen=True, eq=False)
class PhotoTeeth:
    rgb: RgbImage
    outline: Aperture  # from the upper lip to the lower edge of the teeth
    eye_distance: float
    colour: FloatArray

    @classmethod
    def from_photo(cls, rgb: RgbImage, lips: Aperture, eye_distance: float, expected_colour: FloatArray) -> Self | None:
        """Return None unless there is a tall, bright band directly below the upper lip."""
        heights = lips.lower - lips.upper
        fractions = np.linspace(0, 1, _SAMPLE_ROW_COUNT, dtype=np.float32)[:, None]
        row_colours = np.median(sample_image(rgb, lips.to_image(lips.upper + fractions * heights))[:, 48:-48], axis=1)
        luma = row_colours @ LUMA_WEIGHTS
        brightest_row = int(luma[: _SAMPLE_ROW_COUNT // 2].argmax())
        dark_rows = np.flatnonzero(luma[brightest_row:] < _EDGE_LUMA_RATIO * luma[brightest_row])
        height_fraction = (brightest_row + dark_rows[0]) / (_SAMPLE_ROW_COUNT - 1) if len(dark_rows) else 1.0
        height = height_fraction * heights.max()
        min_luma = _MIN_LUMA_RATIO * max(luma.max(), expected_colour @ LUMA_WEIGHTS)
        if height < _MIN_HEIGHT * eye_distance or luma[brightest_row] < min_luma:
            return None
        outline = Aperture(lips.left, lips.right, lips.upper, lips.upper + np.minimum(heights, np.float32(height)))
        return cls(rgb.copy(), outline, eye_distance, row_colours[brightest_row])

    def render_layer(self, photo_points: PointArray, mouth: ApertureRaster, geometry: MouthGeometry) -> TeethLayer:
        """`photo_points` are the pixels of `mouth` without the movement of the head."""
        outline = self.outline
        eye_distance = np.float32(self.eye_distance)
        positions, offsets = outline.to_local(photo_points)
        indices = find_edge_indices(positions)
        upper = outline.upper.take(indices)
        lower = outline.lower.take(indices)
        pucker = min(max(0.85 - geometry.width, 0), 0.4)  # protruding lips hide and shade the teeth
        height = float((outline.lower - outline.upper).max())
        lift = max(0.72 * height - (_OVERHANG - 0.06 * pucker) * self.eye_distance, 0)
        offsets = offsets + np.float32(lift) * clamp_unit(1.3 * (1 - positions**2))

        margin = np.minimum(0.02 * eye_distance, (lower - upper) / 2)
        sample_offsets = np.minimum(np.maximum(offsets, upper + margin), lower - margin)
        colours = sample_image(self.rgb, outline.to_image(sample_offsets, positions))
        lip_shading = 1 - 0.3 * clamp_unit(1 - mouth.below_upper / (0.035 * eye_distance))
        scaled_positions = mouth.positions * np.float32(1.2 / min(geometry.width + 0.1, 1))
        corner_shading = 1 - 0.4 * clamp_unit(np.square(np.square(scaled_positions)))
        lighting = lip_shading * corner_shading * np.float32(min(0.7 + 3 * geometry.gap, 1) * (1 - 1.4 * pucker))
        alpha = clamp_unit(0.1 + (lower - offsets) / np.float32(max(1.2, 0.016 * self.eye_distance)))
        return TeethLayer(colours, lighting, alpha, (offsets - lower) / eye_distance)
