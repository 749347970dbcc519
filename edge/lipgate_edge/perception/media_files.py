"""Reads photos, videos and audio files into the input types of the lip reader and the emotion recogniser."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from lipgate_edge.avatar.image_files import flatten_on_black, read_rgba_image
from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.emotion import EmotionRecording, VoiceFrames, geometry
from lipgate_models.lipread import MouthClip, extract_mouth_clip
from lipgate_models.media import NoAudioTrackError, NoVideoTrackError, read_audio, video_frames
from lipgate_models.media.wav import is_wav

if TYPE_CHECKING:
    from lipgate_models.tracker import FaceTracker, TrackedFace

MAX_DURATION_S = 3600.0
FACE_SAMPLE_INTERVAL_S = 0.09
_PHOTO_LONG_SIDE_PX = 2000
_PHOTO_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
_SIGNATURE_BYTES = 16


@cache
def get_face_tracker() -> FaceTracker:
    """Return the process's shared tracker, loading its models on first use."""
    from lipgate_models.tracker import FaceTracker

    return FaceTracker()


def read_mouth_clip(path: Path) -> MouthClip:
    return extract_mouth_clip(video_frames(path), get_face_tracker(), str(path))


def read_audio_track(path: Path) -> FloatArray | None:
    """Return mono samples at 16 kHz, or None for a video without audio."""
    try:
        samples, _ = read_audio(path, resample=SAMPLE_RATE, max_duration_s=MAX_DURATION_S)
    except NoAudioTrackError:
        return None
    return samples


def read_photo(path: Path) -> RgbImage | None:
    """Return None if the file is not a still image."""
    signature = _read_signature(path)
    Image.init()
    for format_name, (_, accepts_signature) in Image.OPEN.items():
        # Pillow returns a string for a format that it recognises but cannot decode.
        if format_name in _PHOTO_FORMATS and accepts_signature and accepts_signature(signature) is True:
            return np.asarray(flatten_on_black(read_rgba_image(path, _PHOTO_LONG_SIDE_PX)))
    return None


def read_frames(path: Path) -> Iterator[tuple[float, RgbImage]]:
    """Yield each frame's time in seconds and its image. An audio file yields nothing, even if it has cover art."""
    signature = _read_signature(path)
    if is_wav(signature) or signature.startswith((b"ID3", b"fLaC")) or signature[4:11] == b"ftypM4A":
        return
    with suppress(NoVideoTrackError):
        yield from video_frames(path)


def read_recording(path: Path) -> EmotionRecording:
    """Extract the voice and the face shapes from a photo, a video or an audio file."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file at {path}")
    recording = EmotionRecording()
    if (photo := read_photo(path)) is not None:
        tracker = get_face_tracker()
        if faces := tracker.find(photo):
            _append_face(recording, 0.0, tracker.refine_face(photo, faces[0]))
        return recording
    if (samples := read_audio_track(path)) is not None:
        recording = EmotionRecording(VoiceFrames.from_audio(samples), duration_s=len(samples) / SAMPLE_RATE)
    last_sample_time = -np.inf
    for index, (frame_time, image) in enumerate(read_frames(path)):
        if frame_time > MAX_DURATION_S:
            raise InputError(f"{path} is longer than {MAX_DURATION_S:g} s; use a shorter recording")
        if index == 0:  # An audio file must not load the tracker.
            get_face_tracker().reset()
        recording.duration_s = max(recording.duration_s, frame_time)
        if frame_time - last_sample_time >= FACE_SAMPLE_INTERVAL_S:
            last_sample_time = frame_time
            _append_face(recording, frame_time, get_face_tracker().track(image))
    return recording


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)


def _append_face(recording: EmotionRecording, frame_time: float, face: TrackedFace | None) -> None:
    if face:
        points = face.mesh[geometry.MESH_INDICES, :2]
        recording.face_times.append(frame_time)
        recording.face_shapes.append(geometry.normalise_shapes(points))
        recording.face_boxes.append(np.concatenate([points.min(axis=0), points.max(axis=0)]))
