"""Face tracking of video files, with a cache, for training and benchmarks."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import RgbImage
from lipgate_models.io.atomic import open_atomic
from lipgate_models.media import video_frames
from lipgate_models.tracker import FaceTracker, TrackedFace
from lipgate_models.tracker.face import MESH_POINT_COUNT

_HELD_OUT_INTERVAL = 10
_HASHED_PREFIX_BYTES = 1 << 20


class FaceImage(NamedTuple):
    rgb: RgbImage
    face: TrackedFace


def split_dataset[Item](items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the training items and the held-out items, which are every tenth from the first."""
    training = [item for index, item in enumerate(items) if index % _HELD_OUT_INTERVAL]
    return training, list(items[::_HELD_OUT_INTERVAL])


def compute_cache_key(video_paths: Sequence[Path], tracker: FaceTracker) -> str:
    digest = hashlib.sha256(str(tracker.mesh_side_px).encode())
    for path in video_paths:
        with path.open("rb") as file:
            digest.update(b"%d %b" % (path.stat().st_size, file.read(_HASHED_PREFIX_BYTES)))
    return digest.hexdigest()[:20]


def read_face_images(
    video_path: Path, tracker: FaceTracker, cache_directory: Path | None = None
) -> Iterator[FaceImage]:
    """Yield only the frames that contain a face."""
    return (FaceImage(rgb, face) for _, rgb, face in track_video(video_path, tracker, cache_directory) if face)


def track_video(
    video_path: Path, tracker: FaceTracker, cache_directory: Path | None = None
) -> Iterator[tuple[float, RgbImage, TrackedFace | None]]:
    """Yield each frame's time, image and face. With `cache_directory`, each video is tracked only once."""
    cache_path = cache_directory / f"{compute_cache_key([video_path], tracker)}.npz" if cache_directory else None
    cached_meshes = np.load(cache_path)["points"] if cache_path and cache_path.exists() else None
    meshes = []
    tracker.reset()
    for index, (time, rgb) in enumerate(video_frames(video_path)):
        if cached_meshes is None:
            face = tracker.track(rgb)
            meshes.append(face.mesh if face else np.full((MESH_POINT_COUNT, 3), np.nan, np.float32))
        else:
            mesh = cached_meshes[index]
            face = TrackedFace(mesh[:MESH_POINT_COUNT]) if np.isfinite(mesh).all() else None
        yield time, rgb, face
    if cache_path and cached_meshes is None:
        with open_atomic(cache_path) as file:
            np.savez(file, points=meshes)
