"""The face tracker: the detector proposes regions, and the mesh network confirms and then tracks each face."""

import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.io.downloads import DETECTOR_WEIGHTS, MESH_WEIGHTS, locate_weights
from lipgate_models.io.inference import InferenceModel
from lipgate_models.tracker.detector import REGION_SCALE, FaceDetector, SquareRegion, make_full_region, make_tiles
from lipgate_models.tracker.face import LEFT_EYE_CORNER_INDEX, MESH_POINT_COUNT, RIGHT_EYE_CORNER_INDEX, TrackedFace
from lipgate_models.tracker.opencv import crop_image, make_crop_matrix

DEFAULT_MESH_SIDE_PX = 192
_LANDMARKER_MESH_SIDE_PX = 256
_LANDMARKER_MESH_MEMBER = "face_landmarks_detector.tflite"
_ZOOM_LEVELS = (1, 2, 4, 8)  # the detector finds faces above 1/7 of its input, so these reach 1/50 of the image
_FALLBACK_ANGLES_RAD = np.radians([60, -60, 120, -120, 180])
_MAX_FACE_COUNT = 32
_MIN_FACE_SEPARATION = 0.7  # eye distances
_REFIT_COUNT = 2  # each fit centres and levels the region of the next
_REFINEMENT_OFFSET = 0.02  # of the region's width


class FaceTracker:
    """Finds faces in still images, and tracks one face through a video.

    `weights_directory` replaces the download cache. `landmarker` is the path of MediaPipe's `face_landmarker.task`,
    whose 256 px mesh tracks lips more accurately than the default 192 px mesh, at three times the cost.
    """

    def __init__(self, weights_directory: Path | None = None, *, landmarker: Path | None = None) -> None:
        self._detector = FaceDetector(locate_weights(DETECTOR_WEIGHTS, weights_directory))
        if landmarker:
            self._mesh_model = _load_landmarker_mesh(landmarker)
            self.mesh_side_px = _LANDMARKER_MESH_SIDE_PX
        else:
            self._mesh_model = InferenceModel(locate_weights(MESH_WEIGHTS, weights_directory))
            self.mesh_side_px = DEFAULT_MESH_SIDE_PX
        self.reset()

    def reset(self) -> None:
        """Discard the tracking state, such as before another video."""
        self._last_face: TrackedFace | None = None
        self._missed_frame_count = 0

    def track(self, rgb: RgbImage) -> TrackedFace | None:
        """Return the tracked face in the next frame: initially the largest, and after a loss the nearest."""
        face = None
        if self._last_face and not self._missed_frame_count:
            face = self._fit_mesh(rgb, _make_face_region(self._last_face))
        face = face or self._acquire_face(rgb)
        self._missed_frame_count = 0 if face else self._missed_frame_count + 1
        self._last_face = face or self._last_face
        return face

    def find(self, rgb: RgbImage) -> list[TrackedFace]:
        """Return the faces in a still image, largest first. Faces far smaller than the largest may be omitted."""
        faces: list[TrackedFace] = []
        for zoom in _ZOOM_LEVELS:
            is_last_level = bool(faces)
            faces = self._confirm_faces(rgb, self._detector.detect_at_zoom(rgb, zoom), faces)
            if is_last_level:
                break
        if not faces:
            faces = self._search_regions(rgb, [make_full_region(rgb, angle) for angle in _FALLBACK_ANGLES_RAD])
        return sorted((self._correct_inversion(rgb, face) for face in faces), key=lambda face: -face.eye_distance)

    def refine_face(self, rgb: RgbImage, face: TrackedFace, crop_count: int = 6) -> TrackedFace:
        """Reduce the mesh noise for a still image by averaging over `crop_count` slightly shifted crops."""
        centre, width_vector = _make_face_region(face)
        directions = np.exp(2j * np.pi * np.arange(crop_count) / crop_count)
        offsets = np.c_[directions.real, directions.imag] * _REFINEMENT_OFFSET * np.hypot(*width_vector)
        fits = [self._fit_mesh(rgb, SquareRegion(centre + offset, width_vector)) for offset in offsets]
        return TrackedFace(np.mean([fit.mesh for fit in [face, *fits] if fit], axis=0))

    def _acquire_face(self, rgb: RgbImage) -> TrackedFace | None:
        last_face = self._last_face
        if last_face is None and not self._missed_frame_count:
            return next(iter(self.find(rgb)), None)
        # Searching one tile per frame finds small faces at a bounded cost.
        tiles = [*make_tiles(rgb, 2), *make_tiles(rgb, 4)]
        regions = [make_full_region(rgb), tiles[self._missed_frame_count % len(tiles)]]
        if last_face is None:
            return max(self._search_regions(rgb, regions), key=lambda face: face.eye_distance, default=None)
        regions.append(SquareRegion(last_face.centre, 2 * _make_face_region(last_face).width_vector))
        faces = self._search_regions(rgb, regions)
        return min(faces, key=lambda face: float(np.hypot(*(face.centre - last_face.centre))), default=None)

    def _correct_inversion(self, rgb: RgbImage, face: TrackedFace) -> TrackedFace:
        """Both networks can fit an upright face to an inverted one, but the detector's score is then lower."""
        region = _make_face_region(face)
        inverted_region = SquareRegion(region.centre, -region.width_vector)
        if self._detector.score_region(rgb, region) >= self._detector.score_region(rgb, inverted_region):
            return face
        return next(iter(self._search_regions(rgb, [inverted_region])), face)

    def _search_regions(self, rgb: RgbImage, regions: list[SquareRegion]) -> list[TrackedFace]:
        return self._confirm_faces(rgb, self._detector.detect_faces(rgb, regions))

    def _confirm_faces(
        self, rgb: RgbImage, detections: Iterable[SquareRegion], known_faces: Sequence[TrackedFace] = ()
    ) -> list[TrackedFace]:
        """Return `known_faces`, plus each new detection to which the mesh network fits a face."""
        faces = list(known_faces)

        def is_new_face(centre: FloatArray) -> bool:
            return all(np.hypot(*(centre - face.centre)) > _MIN_FACE_SEPARATION * face.eye_distance for face in faces)

        for region in detections:
            face = self._fit_mesh(rgb, region) if is_new_face(region.centre) else None
            for _ in range(_REFIT_COUNT):
                face = face and self._fit_mesh(rgb, _make_face_region(face))
            if face and is_new_face(face.centre):
                faces.append(face)
            if len(faces) >= _MAX_FACE_COUNT:
                break
        return faces

    def _fit_mesh(self, rgb: RgbImage, region: SquareRegion) -> TrackedFace | None:
        size = (self.mesh_side_px, self.mesh_side_px)
        crop_to_image = make_crop_matrix(*region, size)
        crop = crop_image(rgb, crop_to_image, size)
        coordinates, presence_logit, *_ = self._mesh_model(crop[None] * np.float32(1 / 255))
        if presence_logit.item() <= 0:
            return None
        mesh = coordinates.reshape(-1, 3)[:MESH_POINT_COUNT]
        # The network puts pixel centres at half-integers, and OpenCV at integers.
        image_points = (mesh[:, :2] - np.float32(0.5)) @ crop_to_image[:, :2].T + crop_to_image[:, 2]
        return TrackedFace(np.column_stack([image_points, mesh[:, 2] * np.hypot(*crop_to_image[:, 0])]))


def _make_face_region(face: TrackedFace) -> SquareRegion:
    right = face.mesh[RIGHT_EYE_CORNER_INDEX, :2] - face.mesh[LEFT_EYE_CORNER_INDEX, :2]
    right /= max(np.hypot(*right), 1e-6)
    axes = np.array([right, [-right[1], right[0]]])
    aligned_points = axes @ face.mesh[:, :2].T
    min_corner = aligned_points.min(1)
    max_corner = aligned_points.max(1)
    return SquareRegion((min_corner + max_corner) / 2 @ axes, right * (max_corner - min_corner).max() * REGION_SCALE)


def _load_landmarker_mesh(path: Path) -> InferenceModel:
    try:
        with zipfile.ZipFile(path) as archive:
            content = archive.read(_LANDMARKER_MESH_MEMBER)
    except zipfile.BadZipFile, KeyError:
        raise InputError(
            f"{path} is not MediaPipe's face_landmarker.task: it contains no {_LANDMARKER_MESH_MEMBER}"
        ) from None
    return InferenceModel(path / _LANDMARKER_MESH_MEMBER, content=content)
