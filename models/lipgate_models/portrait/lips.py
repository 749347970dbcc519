"""Locates the inner lip edges in a photo's pixels. The mesh is off by a pixel or two, which would duplicate a lip."""

import itertools

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.mouth.patch import LUMA_WEIGHTS
from lipgate_models.portrait.geometry import PointArray, clamp_unit, sample_image, to_complex
from lipgate_models.portrait.warp import EDGE_POSITIONS, Aperture
from lipgate_models.tracker.face import LOWER_LIP, LOWER_LIP_OUTER, UPPER_LIP, UPPER_LIP_OUTER, TrackedFace

_MAX_CLOSED_GAP = 0.02  # eye distances
_MAX_GREYSCALE_REDNESS = 0.04
_MAX_SEARCH_FRACTION = 0.6  # of the lip's thickness
_SEARCH_OFFSETS = np.linspace(-0.08, 0.08, 81, dtype=np.float32)  # from the mesh's edge, in eye distances
_ARCH = (1 - EDGE_POSITIONS**2) ** 0.7
_CANDIDATE_CURVES = np.array(
    [
        _ARCH * (offset + slope * EDGE_POSITIONS + curvature * EDGE_POSITIONS**2)
        for offset, slope, curvature in itertools.product(
            _SEARCH_OFFSETS[10:-10:2], _SEARCH_OFFSETS[32:49:4], _SEARCH_OFFSETS[25:56:5]
        )
    ]
)


def make_mesh_aperture(mesh: PointArray) -> Aperture:
    """Return the mesh's inner lip edges, extended to the outer corners of the mouth."""
    left_corner, *_, right_corner = UPPER_LIP_OUTER
    upper, lower = (mesh[[left_corner, *contour[1:-1], right_corner]] for contour in (UPPER_LIP, LOWER_LIP))
    return Aperture.from_contours(upper, lower)


def find_lip_edges(rgb: RgbImage, face: TrackedFace) -> Aperture:
    """Return the inner lip edges, between the outer corners of the mouth."""
    mesh = to_complex(face.mesh)
    eye_distance = face.eye_distance
    outer = Aperture.from_contours(mesh[UPPER_LIP_OUTER], mesh[LOWER_LIP_OUTER])
    inner = make_mesh_aperture(mesh)

    def sample_strip(edge: FloatArray, direction: int) -> FloatArray:
        return sample_image(rgb, inner.to_image(edge + direction * eye_distance * _SEARCH_OFFSETS[:, None]), cubic=True)

    if face.lip_gap < _MAX_CLOSED_GAP:
        luma = sample_strip(inner.midline, 1) @ LUMA_WEIGHTS
        seam = inner.midline + eye_distance * _select_curve(-luma / (luma.mean() + 1), stiffness=60)
        return Aperture(inner.left, inner.right, seam, seam)

    def refine_edge(inner_edge: FloatArray, outer_edge: FloatArray, direction: int) -> FloatArray:
        lip_points = inner.to_image(0.3 * inner_edge + 0.7 * outer_edge)[None, 24:-24]
        lip_colour = np.median(sample_image(rgb, lip_points)[0], axis=0)
        distances = _compute_colour_distance(sample_strip(inner_edge, direction), lip_colour)
        distances[_SEARCH_OFFSETS[:, None] * eye_distance > _MAX_SEARCH_FRACTION * np.abs(outer_edge - inner_edge)] = 0
        scores = np.cumsum(distances - np.float32(0.4), axis=0)
        return inner_edge + direction * eye_distance * _select_curve(scores, stiffness=300)

    upper = refine_edge(inner.upper, outer.upper, -1)
    lower = refine_edge(inner.lower, outer.lower, 1)
    midline = (upper + lower) / 2
    margin = 0.007 * eye_distance * clamp_unit(12 * (1 - np.abs(EDGE_POSITIONS)))  # keeps blurred teeth off the lips
    return Aperture(inner.left, inner.right, np.minimum(upper - margin, midline), np.maximum(lower + margin, midline))


def _compute_colour_distance(colours: FloatArray, lip_colour: FloatArray) -> FloatArray:
    """Return 0 for the lip's colour, up to 1 for shadow or teeth."""
    luma_ratio = (colours @ LUMA_WEIGHTS + 8) / (lip_colour @ LUMA_WEIGHTS + 8)
    lip_redness = _compute_redness(lip_colour)
    if lip_redness < _MAX_GREYSCALE_REDNESS:
        return clamp_unit(np.maximum((1 - luma_ratio) / 0.4, (luma_ratio - 1) / 0.3))
    return clamp_unit(np.maximum((1 - luma_ratio) / 0.5, (1 - _compute_redness(colours) / lip_redness) / 0.6))


def _compute_redness(colours: FloatArray) -> FloatArray:
    return np.asarray((colours[..., 0] - colours[..., 1]) / (colours[..., 0] + colours[..., 1] + 16))


def _select_curve(scores: FloatArray, stiffness: float) -> FloatArray:
    """Return the candidate curve with the best mean of `scores` (offsets, positions), less a penalty on its size."""
    rows = np.rint((_CANDIDATE_CURVES - _SEARCH_OFFSETS[0]) / (_SEARCH_OFFSETS[1] - _SEARCH_OFFSETS[0])).astype(int)
    totals = scores[rows, np.arange(len(EDGE_POSITIONS))].mean(1) - stiffness * np.square(_CANDIDATE_CURVES).mean(1)
    return np.asarray(_CANDIDATE_CURVES[totals.argmax()], np.float32)
