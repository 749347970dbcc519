"""Mouth labels measured on film."""

from pathlib import Path

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import spectra
from lipgate_models.lipsync.training.clips import Label, LabelledClip
from lipgate_models.portrait.tracked_video import track_video
from lipgate_models.tracker import FaceTracker

_SPANS = np.array([(33, 8), (62, 66), (48, 54)])  # jaw, gap and width, as pairs of the 68 points
_CLOSED_GAP = 0.005  # the gap that the tracker reports for closed lips


def _track_mouth(video_path: Path, tracker: FaceTracker) -> FloatArray:
    """Rows of t, jaw, gap and width in eye-corner distances; NaN where no face is seen."""
    rows = []
    for t, _, face in track_video(video_path, tracker):
        spans = (
            np.linalg.norm(np.subtract(*face.points[_SPANS.T]), axis=1) / face.eye_distance if face else [np.nan] * 3
        )
        rows.append((t, *spans))
    return np.array(rows, np.float32).reshape(-1, 4)


def add_tracked_labels(
    clips: list[LabelledClip], video_paths: list[Path], landmarker_path: Path | None
) -> list[LabelledClip]:
    """Labels one speaker's clips from their videos, scaled so that this speaker's range fills the rig's."""
    tracker = FaceTracker(landmarker=landmarker_path)
    tracks = [_track_mouth(video_path, tracker) for video_path in video_paths]
    seen = np.concatenate(tracks)[:, 1:]
    parted = seen[seen[:, 1] > 2 * _CLOSED_GAP]
    if len(parted) < 25:
        raise InputError("found no speaking face in the videos: film one person from the front, in good light")
    jaw, gap, width = parted.T
    zero = np.array([np.percentile(jaw, 2), _CLOSED_GAP, np.median(width)])
    unit = np.array([np.ptp(np.percentile(jaw, (2, 95))) / 0.75, np.percentile(gap, 95) / 0.85, width.std() / 0.3])
    for clip, rows in zip(clips, tracks, strict=True):
        times = np.arange(len(clip.labels)) / spectra.SPECTRA_PER_SECOND
        mouth = np.column_stack([np.interp(times, rows[:, 0], column) for column in rows[:, 1:].T])
        clip.labels[:, Label.JAW :] = np.clip((mouth - zero) / unit, (0, 0, -1), 1)
    return clips
