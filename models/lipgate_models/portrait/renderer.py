"""Renders the face of one photo at any 68 landmarks, which are in iBUG order."""

from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.mouth.painter import GENERATOR_PATH, MouthPainter
from lipgate_models.mouth.patch import MouthGeometry
from lipgate_models.portrait.eyes import PhotoEyeRenderer
from lipgate_models.portrait.geometry import (
    ImageRegion,
    PointArray,
    compute_bounding_region,
    fit_similarity,
    get_image_region,
    to_complex,
    to_coordinates,
)
from lipgate_models.portrait.lips import find_lip_edges
from lipgate_models.portrait.photo_rig import PhotoRig
from lipgate_models.portrait.warp import EDGE_CENTRE_INDEX, EDGE_POSITIONS, Aperture, ApertureRaster, DisplacementField
from lipgate_models.rig import Channel, make_pose
from lipgate_models.tracker import TrackedFace
from lipgate_models.tracker.opencv import cv2

RIGID_LANDMARKS = [0, 16, 27, 28, 29, 31, 35, 36, 39, 42, 45]  # moved only by the head pose
_CONTROL_LANDMARKS = [*range(36), *range(48, 60)]  # all but the eyes and the inner lips
_FOREHEAD_MESH_INDICES = [21, 103, 109, 338, 332, 251]
_NOSE_BASE_INDEX = 33
_MIN_VISIBLE_GAZE = 0.02
_REST_MOTION = make_pose()


class PortraitRenderer:
    """`generator_path` is the mouth generator. None only stretches the seam of the lips, as a benchmark's baseline."""

    def __init__(self, rgb: RgbImage, face: TrackedFace, generator_path: Path | None = GENERATOR_PATH) -> None:
        self.image = rgb.copy()
        self._eye_distance = face.eye_distance
        self._lips = find_lip_edges(rgb, face)
        self.rig = PhotoRig(face, self._lips)
        self._painter = None
        if generator_path:
            self._painter = MouthPainter(rgb, face, self._lips, self.rig.lip_thickness, generator_path)

        mesh = to_complex(face.mesh)
        photo_points = self.rig.photo_points
        self._eyes = [PhotoEyeRenderer(side, mesh, photo_points, face.eye_distance) for side in (0, 1)]
        self._field = _make_head_field(mesh, photo_points, face.eye_distance, get_image_region(rgb))
        self._forehead = mesh[_FOREHEAD_MESH_INDICES]
        self._source_control_points = self._compute_control_points(photo_points)
        source_image = self._painter.erase_interior(rgb) if self._painter else rgb
        self._texture = _make_texture(source_image[self.region])

    @property
    def region(self) -> ImageRegion:
        """The part of `image` that rendering changes."""
        return self._field.region

    def render_frame(self, points: PointArray, motion: FloatArray = _REST_MOTION) -> RgbImage:
        """Update and return `image`. `motion` supplies what the landmarks lack: the gaze, the teeth and the tongue."""
        field = self._field
        eye_distance = self._eye_distance
        source_map = field.compute_source_map(self._source_control_points, self._compute_control_points(points))

        geometry = MouthGeometry.from_landmarks(points, self.rig.rest_points)
        mouth_margins = (0.08 * eye_distance, 0.1 * eye_distance)
        mouth = ApertureRaster(self._make_target_lips(points, geometry), mouth_margins, self.region)
        source_lips = self._make_source_lips(geometry.gap) if self._painter else self._lips
        source_map[field.to_map_region(mouth.region)] += mouth.compute_edge_correction(source_lips, field)

        gaze = complex(motion[Channel.GAZE_X], motion[Channel.GAZE_Y])
        closing_eyes = []
        for eye in self._eyes:
            if abs(gaze) > _MIN_VISIBLE_GAZE:
                eye_region = compute_bounding_region(points[eye.landmark_indices], 0.12 * eye_distance, self.region)
                eye_map = source_map[field.to_map_region(eye_region)]
                eye_map += eye.compute_gaze_correction(eye_map, gaze)
            if lids := eye.rasterise_lids(points, field):
                lid_map = source_map[field.to_map_region(lids.region)]
                closing_eyes.append((eye, lids, self._sample_texture(lid_map)))
                lid_map += eye.compute_lid_correction(lids, field)

        self.image[self.region] = self._sample_texture(source_map)
        for eye, lids, eyeball in closing_eyes:
            eye.composite_eyeball(self.image[lids.region], lids, eyeball)
        if self._painter:
            head_offset = complex(points[_NOSE_BASE_INDEX] - self.rig.photo_points[_NOSE_BASE_INDEX])
            self._painter.paint_mouth(self.image, mouth, geometry, head_offset, motion)
        return self.image

    def _compute_control_points(self, points: PointArray) -> PointArray:
        factor, offset = fit_similarity(self.rig.photo_points[RIGID_LANDMARKS], points[RIGID_LANDMARKS])
        eye_points = [eye.compute_control_points(points) for eye in self._eyes]
        return np.concatenate([points[_CONTROL_LANDMARKS], self._forehead * factor + offset, *eye_points])

    def _make_target_lips(self, points: PointArray, geometry: MouthGeometry) -> Aperture:
        """Move the photo's lip midline to the corners and the centre in `points`, and open it by the gap."""
        lips = Aperture(complex(points[48]), complex(points[54]), self._lips.upper, self._lips.lower)
        _, centre_offsets = lips.to_local(points[[62, 66]])
        centre_shift = float(centre_offsets.mean()) - self._lips.midline[EDGE_CENTRE_INDEX]
        midline = self._lips.midline + np.float32(centre_shift) * (1 - EDGE_POSITIONS**2)
        rest_width = abs(self.rig.rest_points[54] - self.rig.rest_points[48])
        gaps = geometry.compute_gaps(EDGE_POSITIONS * np.float32(lips.width / rest_width / 2))
        half_gaps = gaps * np.float32(self._eye_distance / 2)
        return Aperture(lips.left, lips.right, midline - half_gaps, midline + half_gaps)

    def _make_source_lips(self, gap: float) -> Aperture:
        """Widen the photo's aperture as the mouth opens, so that the shadow between closed lips does not remain."""
        lips = self._lips
        shadow_height = np.float32(min(gap / 0.05, 1) * 0.07 * self.rig.lip_thickness * self._eye_distance)
        excess = (shadow_height * np.sqrt(1 - EDGE_POSITIONS**2) - (lips.lower - lips.upper)).clip(0)
        return Aperture(lips.left, lips.right, lips.upper - 1.4 * excess, lips.lower + excess)

    def _sample_texture(self, source_map: PointArray) -> RgbImage:
        rows, columns = self.region
        coordinates = to_coordinates((source_map - np.complex64(complex(columns.start, rows.start))) * np.float32(2))
        rgba = cv2.remap(self._texture, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))


def _make_head_field(
    mesh: PointArray, points: PointArray, eye_distance: float, limits: ImageRegion
) -> DisplacementField:
    """Return a field whose ellipse encloses the head."""
    right = (points[45] - points[36]) / abs(points[45] - points[36])
    aligned = mesh / right
    min_corner = complex(aligned.real.min(), aligned.imag.min())
    max_corner = complex(aligned.real.max(), aligned.imag.max())
    centre = (min_corner + max_corner) / 2 - 0.08j * eye_distance
    radii = (max_corner - min_corner) / 2 + (0.55 + 0.65j) * eye_distance
    return DisplacementField(complex(centre * right), complex(radii.real * right), radii.imag, eye_distance, limits)


def _make_texture(rgb: RgbImage) -> RgbImage:
    """Upscale by 2, so that bilinear sampling does not blur the photo. An unused fourth channel halves its time."""
    size = (2 * rgb.shape[1], 2 * rgb.shape[0])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    upscaled = cv2.warpAffine(rgb, np.eye(2, 3) / 2, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.cvtColor(upscaled, cv2.COLOR_RGB2RGBA))
