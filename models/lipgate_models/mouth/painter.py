"""Paints the mouth interior for one photo."""

from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.io.inference import InferenceModel
from lipgate_models.mouth import patch
from lipgate_models.mouth.patch import LUMA_WEIGHTS, MouthGeometry, TeethPose
from lipgate_models.mouth.teeth import PhotoTeeth
from lipgate_models.portrait.geometry import clamp_unit, get_image_region, make_pixel_grid, sample_image
from lipgate_models.portrait.warp import EDGE_POSITIONS, Aperture, ApertureRaster
from lipgate_models.rig import Channel
from lipgate_models.tracker import TrackedFace
from lipgate_models.tracker.opencv import cv2

GENERATOR_PATH = Path(__file__).with_name("generator.tflite")
_FULL_LIP_THICKNESS = 0.2  # eye distances
_MIN_OPEN_GAP = 1e-3  # eye distances
_MIN_TRAINED_WIDTH = 0.8  # outside this range, the nearest trained width is stretched
_MAX_TRAINED_WIDTH = 0.96
_MAX_TRAINED_GAP = 0.19
_MIN_VISIBLE_TONGUE = 0.02


class MouthPainter:
    """`lip_thickness` is that of both lips together, in eye distances."""

    def __init__(
        self, rgb: RgbImage, face: TrackedFace, lips: Aperture, lip_thickness: float, generator_path: Path
    ) -> None:
        self._generator = InferenceModel(generator_path)
        self._eye_distance = face.eye_distance
        self._lips = lips
        self._thinness = float(np.clip((_FULL_LIP_THICKNESS - lip_thickness) / 0.035, 0, 1))
        self._photo_openness = float(np.clip((lips.lower - lips.upper).max() / face.eye_distance / 0.03, 0, 1))

        tooth_colour, self._lip_colour = patch.estimate_material_colours(rgb, face)
        self._photo_teeth = PhotoTeeth.from_photo(rgb, lips, face.eye_distance, tooth_colour)
        if self._photo_teeth:
            tooth_colour = self._photo_teeth.colour
        # The interior is darker than the teeth, even if the lips are pale.
        flesh_gain = min(0.72 * (tooth_colour @ LUMA_WEIGHTS) / (self._lip_colour @ LUMA_WEIGHTS + 1), 1)
        flesh_colour = self._lip_colour * flesh_gain

        # Interreflection makes shadows in a mouth redder, so each colour channel has its own exponent.
        reddening = np.clip(4 * (1 - (flesh_colour + 1) / (flesh_colour.mean() + 1)), -0.14, 0.14)
        intensity = np.linspace(0, 2, 256)[:, None, None]
        self._lip_lut = (intensity ** (1 + (1 + self._thinness) * reddening)).astype(np.float32)
        self._photo_teeth_lut = (intensity ** (1 + 0.6 * reddening)).astype(np.float32)
        self._tooth_lut = (tooth_colour * intensity ** (1 + self._thinness * (reddening - 0.4))).astype(np.float32)
        self._flesh_lut = (flesh_colour * intensity ** (1 + reddening + 0.45 * self._thinness)).astype(np.float32)

    def erase_interior(self, rgb: RgbImage) -> RgbImage:
        """Return the photo with its mouth opening filled in, so that no teeth show through closed lips."""
        mouth = ApertureRaster(self._lips, (2, 2), get_image_region(rgb))
        coverage = mouth.compute_coverage(1.0)[..., None]
        result = rgb.copy()
        result[mouth.region] = rgb[mouth.region] * (1 - coverage) + 0.85 * self._lip_colour * coverage + 0.5
        return result

    def paint_mouth(
        self, image: RgbImage, mouth: ApertureRaster, geometry: MouthGeometry, head_offset: complex, motion: FloatArray
    ) -> None:
        """Paint into the full `image`, in place. `head_offset` is the upper jaw's displacement from the photo."""
        is_open = geometry.gap >= _MIN_OPEN_GAP
        if not is_open and not self._photo_openness:
            return
        mouth = ApertureRaster(mouth.aperture, (0.05 * self._eye_distance, 0.025 * self._eye_distance), mouth.region)
        colours = self._shade_lips(image[mouth.region].astype(np.float32), mouth)
        if is_open:
            interior = self._render_interior(mouth, geometry, head_offset, motion)
            feather_px = max(1.2, (0.05 - 0.026 * self._thinness) * self._eye_distance)
            colours = _blend_layers(colours, interior, mouth.compute_coverage(feather_px))
        image[mouth.region] = cv2.convertScaleAbs(colours)

    def _shade_lips(self, colours: FloatArray, mouth: ApertureRaster) -> FloatArray:
        """Darken the lips where they curve inwards, and draw their seam if the photo, being open, has none."""
        eye_distance = np.float32(self._eye_distance)
        above = np.maximum(-mouth.below_upper / eye_distance, 0)
        below = np.maximum(mouth.below_lower / eye_distance, 0)
        gaps = (mouth.aperture.lower - mouth.aperture.upper) / eye_distance
        edge_shadow = mouth.expand_to_pixels((0.14 + 0.04 * self._thinness) * clamp_unit(gaps / 0.05))
        shadow = edge_shadow * clamp_unit(1 - above / 0.05 - below / 0.012)
        if self._photo_openness:
            corner_taper = clamp_unit(12 * (1.06 - np.abs(mouth.positions)))
            seam = self._photo_openness * clamp_unit(1 - above / 0.03 - below / 0.02) * corner_taper
            blurred = cv2.GaussianBlur(colours, (0, 0), max(0.6, 0.008 * self._eye_distance))
            colours = _blend_layers(colours, blurred, clamp_unit(2 * seam))
            seam_shadow = 0.34 * clamp_unit(1 - gaps / 0.06) * clamp_unit(7 * (1 - np.abs(EDGE_POSITIONS)))
            shadow += seam * seam * mouth.expand_to_pixels(seam_shadow)
        return colours * _apply_lut(self._lip_lut, 1 - shadow)

    def _render_interior(
        self, mouth: ApertureRaster, geometry: MouthGeometry, head_offset: complex, motion: FloatArray
    ) -> FloatArray:
        teeth_pose = self._compute_teeth_pose(geometry, motion)
        x = mouth.positions * np.float32(mouth.aperture.width / self._lips.width / 2)
        y = (mouth.below_upper + mouth.below_lower) * np.float32(0.5 / self._eye_distance)
        tooth, flesh = cv2.split(self._generate_materials(x, y, geometry, teeth_pose, motion))
        layer = None
        if self._photo_teeth:
            photo_points = make_pixel_grid(mouth.region) - np.complex64(head_offset)
            layer = self._photo_teeth.render_layer(photo_points, mouth, geometry)
            row_gap = np.float32(0.008 + 0.05 * max(teeth_pose.separation - 0.2, 0))
            tooth *= 1 - clamp_unit(2 - layer.below_edge / row_gap) * np.float32(min(0.3 + teeth_pose.separation, 1))
            flesh = np.clip(flesh, 0.3 - tooth, np.maximum(0.36 - 0.4 * tooth, 0))
        _draw_tongue(tooth, flesh, x, y, geometry.gap, motion)
        interior = _apply_lut(self._tooth_lut, tooth) + _apply_lut(self._flesh_lut, flesh)
        if layer is None:
            return interior
        return _blend_layers(interior, layer.colours * _apply_lut(self._photo_teeth_lut, layer.lighting), layer.alpha)

    def _compute_teeth_pose(self, geometry: MouthGeometry, motion: FloatArray) -> TeethPose:
        gap, jaw, width = geometry
        pucker = max(0.83 - width, 0)
        exposure = float(motion[Channel.TEETH])
        separation = 0.2 + 7 * jaw - 3.2 * gap + 1.5 * pucker * (1 - exposure) + 0.12 * self._thinness - 0.2 * exposure
        visibility = 5 * gap + 0.8 * motion[Channel.BITE] + 0.3 * exposure + 0.15 * self._thinness - pucker
        upper_visibility = 0.2 if self._photo_teeth else float(np.clip(visibility, 0, 0.8))
        return TeethPose(float(np.clip(separation, 0.1, 0.75)), upper_visibility)

    def _generate_materials(
        self, x: FloatArray, y: FloatArray, geometry: MouthGeometry, teeth_pose: TeethPose, motion: FloatArray
    ) -> FloatArray:
        """Return (rows, columns, 2): tooth and flesh at `x` and `y`, in the units of `PATCH_X` and `PATCH_Y`."""
        width = min(max(geometry.width, _MIN_TRAINED_WIDTH), _MAX_TRAINED_WIDTH)
        # The generator was trained on full lips. Thin lips occlude less, which is equivalent to a wider gap.
        gap = geometry.gap + 0.01 + 0.03 * self._thinness + 0.04 * (motion[Channel.TEETH] + motion[Channel.BITE])
        gap = min(gap, _MAX_TRAINED_GAP)
        jaw = min(max(geometry.jaw, 0.2 * gap), 0.04 + 0.7 * gap)
        (materials,) = self._generator(patch.build_generator_input(MouthGeometry(gap, jaw, width), teeth_pose)[None])
        x_fraction = x * np.float32((width / geometry.width) ** 0.6 * (1 - 0.15 * self._thinness) / patch.PATCH_WIDTH)
        y_fraction = (y * np.float32(min(gap / geometry.gap, 1.1)) + 0.008) / np.float32(patch.PATCH_HEIGHT)
        points = (x_fraction + 0.5) * patch.COLUMN_COUNT - 0.5 + 1j * ((y_fraction + 0.5) * patch.ROW_COUNT - 0.5)
        return sample_image(np.ascontiguousarray(materials[0].transpose(1, 2, 0)), points).clip(0)


def _apply_lut(lut: FloatArray, intensity: FloatArray) -> FloatArray:
    """Look up a colour for each intensity, from 0 to 2."""
    return np.asarray(cv2.LUT(cv2.merge([cv2.convertScaleAbs(intensity, alpha=127.5)] * 3), lut), np.float32)


def _blend_layers(background: FloatArray, foreground: FloatArray, alpha: FloatArray) -> FloatArray:
    return np.asarray(cv2.blendLinear(foreground, background, alpha, 1 - alpha), np.float32)


def _draw_tongue(
    tooth: FloatArray, flesh: FloatArray, x: FloatArray, y: FloatArray, gap: float, motion: FloatArray
) -> None:
    """Draw the tongue's tip from the rig, in place: between the teeth, or behind the upper row."""
    protrusion = float(motion[Channel.TONGUE_OUT])
    elevation = float(motion[Channel.TONGUE_UP])
    if max(protrusion, elevation) <= _MIN_VISIBLE_TONGUE:
        return
    scaled_y = (y - np.float32(0.15 * gap)) / np.float32(0.4 * gap + 0.005)
    squared_radius = np.square(x / np.float32(0.22)) + np.square(scaled_y)
    tip_mask = clamp_unit(3 * (1 - squared_radius))
    front_alpha = tip_mask * np.float32(min(1.4 * protrusion, 1))
    back_alpha = tip_mask * np.float32(elevation) * clamp_unit(1 - 2 * tooth)
    tooth *= 1 - front_alpha
    flesh += (0.9 - 0.3 * squared_radius.clip(0, 1) - flesh) * np.maximum(front_alpha, 0.6 * back_alpha)
