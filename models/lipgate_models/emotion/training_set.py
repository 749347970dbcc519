"""Fits an emotion model to a user's labelled recordings, on the features of the shipped networks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.emotion.features import EmotionFeatureExtractor
from lipgate_models.emotion.forest import RandomForest, fit_forest
from lipgate_models.emotion.geometry import apply_median_filter
from lipgate_models.emotion.recogniser import Modality, pack_model
from lipgate_models.emotion.recording import EmotionRecording

_MAX_FRAMES_PER_VIDEO = 8
_MIN_LABEL_COUNT = 2
_TREE_COUNT = 200


class _ClipFeatures(NamedTuple):
    label: str
    features: FloatArray  # (examples, features)


class EmotionTrainingSet:
    def __init__(self) -> None:
        self._extractor = EmotionFeatureExtractor()
        self._clips: dict[Modality, list[_ClipFeatures]] = {modality: [] for modality in Modality}

    def add_recording(self, label: str, recording: EmotionRecording) -> bool:
        """Return False if the recording was ignored, because it contains neither speech nor a face."""
        if recording.speech:
            features = self._extractor.extract_voice_features(recording.speech)[None]
            self._clips[Modality.VOICE].append(_ClipFeatures(label, features))
        if recording.face_shapes:
            shapes = apply_median_filter(np.array(recording.face_shapes))
            features = self._extractor.extract_face_features(shapes[:: len(shapes) // _MAX_FRAMES_PER_VIDEO + 1])
            self._clips[Modality.FACE].append(_ClipFeatures(label, features))
        return bool(recording.speech or recording.face_shapes)

    def fit_model(self) -> bytes:
        """Return a model archive with a forest for each modality that has two or more labels.

        Raises `InputError` if there are fewer than two labels, or if some label would be in no forest.
        """
        labels = sorted({clip.label for clips in self._clips.values() for clip in clips})
        if len(labels) < _MIN_LABEL_COUNT:
            raise InputError(f"training needs at least two different emotions, got {labels}")
        trainable = {
            modality: clips
            for modality, clips in self._clips.items()
            if len({clip.label for clip in clips}) >= _MIN_LABEL_COUNT
        }
        if unused_labels := sorted(set(labels) - {clip.label for clips in trainable.values() for clip in clips}):
            raise InputError(
                f"label {unused_labels[0]!r} shares no modality with another label: "
                "add clips of speech or of faces, to match the other labels"
            )
        forests = {modality: _fit_clip_forest(clips, labels) for modality, clips in trainable.items()}
        return pack_model(labels, forests, self._extractor.network_files)


def _fit_clip_forest(clips: Sequence[_ClipFeatures], labels: list[str]) -> RandomForest:
    features = np.concatenate([clip.features for clip in clips])
    clip_indices = np.repeat(np.arange(len(clips)), [len(clip.features) for clip in clips])
    label_indices = np.array([labels.index(clip.label) for clip in clips])[clip_indices]
    return fit_forest(features, label_indices, len(labels), tree_count=_TREE_COUNT, group_indices=clip_indices)
