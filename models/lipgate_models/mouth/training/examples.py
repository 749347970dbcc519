"""Training examples for the mouth generator, extracted from the open mouths in tracked video."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.mouth.patch import (
    LUMA_WEIGHTS,
    PATCH_X,
    PATCH_Y,
    MouthGeometry,
    TeethPose,
    estimate_material_colours,
    normalise_landmarks,
)
from lipgate_models.portrait.geometry import clamp_unit, sample_image, to_complex
from lipgate_models.portrait.lips import make_mesh_aperture
from lipgate_models.portrait.tracked_video import FaceImage
from lipgate_models.portrait.warp import EDGE_POSITIONS

_MIN_OPEN_GAP = 0.015  # eye distances
_CENTRE_COLUMNS = np.abs(PATCH_X) < 0.1
_FRONT_TEETH_COLUMNS = np.abs(PATCH_X) < 0.25


class MouthExample(NamedTuple):
    geometry: MouthGeometry
    teeth: TeethPose
    materials: FloatArray  # (2, rows, columns): tooth and flesh


def extract_examples(frames: Sequence[FaceImage]) -> list[MouthExample]:
    """`frames` are those of one video, whose narrowest quarter of mouths gives the rest pose and the colours."""
    if not frames:
        return []
    closed_frames = sorted(frames, key=lambda frame: frame.face.lip_gap)[: max(1, len(frames) // 4)]
    rest_points = np.mean([normalise_landmarks(to_complex(frame.face.points)) for frame in closed_frames], axis=0)
    colour_frames = closed_frames[:: len(closed_frames) // 4 + 1]
    colours = np.median([estimate_material_colours(rgb, face) for rgb, face in colour_frames], axis=0)
    rest_width = abs(rest_points[54] - rest_points[48])
    examples = []
    for rgb, face in frames:
        geometry = MouthGeometry.from_landmarks(to_complex(face.points), rest_points)
        if geometry.gap >= _MIN_OPEN_GAP:
            lips = make_mesh_aperture(to_complex(face.mesh))
            positions = PATCH_X * np.float32(2 * rest_width * face.eye_distance / lips.width)
            midline = np.interp(positions, EDGE_POSITIONS, lips.midline).astype(np.float32)
            points = lips.to_image(midline + PATCH_Y * np.float32(face.eye_distance), positions)
            materials = _unmix_materials(sample_image(rgb, points, cubic=True), colours, geometry)
            examples.append(MouthExample(geometry, _measure_teeth_pose(materials, geometry), materials))
    return examples


def _measure_teeth_pose(materials: FloatArray, geometry: MouthGeometry) -> TeethPose:
    tooth, flesh = materials[..., _CENTRE_COLUMNS].mean(-1)
    gap_fractions = PATCH_Y[:, 0] / geometry.gap
    min_luma = np.interp(np.linspace(-0.25, 0.2, 9), gap_fractions, tooth + 0.7 * flesh).min()
    upper_visibility = np.interp(np.linspace(-0.5, -0.25, 5), gap_fractions, tooth).max()
    return TeethPose(float(1 - min_luma / 0.7), float(upper_visibility))


def _unmix_materials(pixels: FloatArray, colours: FloatArray, geometry: MouthGeometry) -> FloatArray:
    """Divide each pixel's luma between tooth and flesh according to its chroma."""
    luma = pixels @ LUMA_WEIGHTS + 1
    material_lumas = colours @ LUMA_WEIGHTS + 1
    tooth_luma, flesh_luma = material_lumas
    tooth_chroma, flesh_chroma = colours / material_lumas[:, None]
    chroma_axis = tooth_chroma - flesh_chroma
    projection = (pixels / luma[..., None] - flesh_chroma) @ chroma_axis / (np.square(chroma_axis).sum() + 1e-4)
    # Chroma subsampling reddens thin teeth, but flesh under the upper lip is never bright.
    below_upper_lip = clamp_unit((PATCH_Y + geometry.compute_gaps(PATCH_X) / 2) / 0.02 + 1)
    upper_teeth_mask = below_upper_lip * clamp_unit(0.5 - PATCH_Y / 0.03) * _FRONT_TEETH_COLUMNS
    brightness = clamp_unit((luma / flesh_luma - 0.72) / 0.25)
    tooth_fraction = clamp_unit(1.5 * projection - 0.15 + upper_teeth_mask * brightness)
    return np.array([luma * tooth_fraction / tooth_luma, luma * (1 - tooth_fraction) / flesh_luma], np.float32)
