"""BlazeFace, which proposes square regions that may contain a face."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.io.inference import InferenceModel
from lipgate_models.tracker.opencv import crop_image, cv2, make_crop_matrix

REGION_SCALE = 1.5  # the mesh network expects a square this much larger than the face
_INPUT_SIDE_PX = 128
_INPUT_SIZE = (_INPUT_SIDE_PX, _INPUT_SIDE_PX)
_ANCHOR_LAYERS = ((16, 2), (8, 6))  # grid cells per side, anchors per cell
_MAX_UPSCALED_ZOOM = 2  # a higher zoom is skipped if the image has fewer pixels than its tiles


class SquareRegion(NamedTuple):
    centre: FloatArray
    width_vector: FloatArray  # the top edge, which gives both the size and the rotation


def _make_anchors() -> FloatArray:
    layers = [
        ((np.indices((cell_count, cell_count))[::-1].reshape(2, -1).T + 0.5) / cell_count).repeat(anchor_count, 0)
        for cell_count, anchor_count in _ANCHOR_LAYERS
    ]
    return np.asarray(np.concatenate(layers) * _INPUT_SIDE_PX, np.float32)


_ANCHORS = _make_anchors()


class FaceDetector:
    def __init__(self, model_path: Path) -> None:
        self._model = InferenceModel(model_path)

    def detect_faces(self, rgb: RgbImage, search_regions: list[SquareRegion]) -> Iterator[SquareRegion]:
        """Yield the detections in each search region, by descending score, after non-maximum suppression."""
        for region in search_regions:
            crop_to_image = make_crop_matrix(*region, _INPUT_SIZE)
            boxes, logits = self._run_model(rgb, region)
            positives = np.flatnonzero(logits > 0)
            accepted_centres: list[FloatArray] = []
            for index in positives[np.argsort(-logits.ravel()[positives])]:
                offset, size, left_eye, right_eye = boxes[0, index, :8].reshape(4, 2)
                centre = offset + _ANCHORS[index]
                if all(np.hypot(*(centre - other)) > size.max() / 2 for other in accepted_centres):
                    accepted_centres.append(centre)
                    eye_vector = right_eye - left_eye
                    width_vector = eye_vector / max(np.hypot(*eye_vector), 1e-6) * size.max() * REGION_SCALE
                    yield SquareRegion(
                        crop_to_image @ np.append(centre, np.float32(1)), crop_to_image[:, :2] @ width_vector
                    )

    def detect_at_zoom(self, rgb: RgbImage, zoom: int) -> Iterator[SquareRegion]:
        """Yield the detections in all the tiles of `make_tiles(rgb, zoom)`."""
        scale = min(1.0, zoom * _INPUT_SIDE_PX / max(rgb.shape[:2]))
        if scale == 1 and zoom > _MAX_UPSCALED_ZOOM:
            return
        size = [max(1, round(length * scale)) for length in rgb.shape[1::-1]]
        reduced = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        for centre, width_vector in self.detect_faces(reduced, make_tiles(reduced, zoom)):
            yield SquareRegion(centre / np.float32(scale), width_vector / np.float32(scale))

    def score_region(self, rgb: RgbImage, region: SquareRegion) -> float:
        """Return the highest face logit in `region`."""
        _, logits = self._run_model(rgb, region)
        return float(logits.max())

    def _run_model(self, rgb: RgbImage, region: SquareRegion) -> list[FloatArray]:
        crop = crop_image(rgb, make_crop_matrix(*region, _INPUT_SIZE), _INPUT_SIZE)
        return self._model(crop[None] * np.float32(2 / 255) - np.float32(1))


def make_full_region(rgb: RgbImage, angle_rad: float = 0.0) -> SquareRegion:
    """Return a centred square as large as the image's longer side."""
    size = np.array(rgb.shape[1::-1], np.float32)
    direction = np.array([np.cos(angle_rad), np.sin(angle_rad)], np.float32)
    return SquareRegion((size - 1) / np.float32(2), direction * size.max())


def make_tiles(rgb: RgbImage, zoom: int) -> list[SquareRegion]:
    """Cover the image with squares of 1/`zoom` of its longer side that overlap by half."""
    side = max(rgb.shape[:2]) / zoom
    centres_by_axis = []
    for length in rgb.shape[1::-1]:
        tile_count = max(1, int(np.ceil(2 * length / side - 1.01)))
        centres_by_axis.append((np.arange(tile_count) - (tile_count - 1) / 2) * side / 2 + length / 2)
    width_vector = np.array([side, 0], np.float32)
    return [
        SquareRegion(np.array(centre, np.float32) - np.float32(0.5), width_vector)
        for centre in itertools.product(*centres_by_axis)
    ]
