"""Classification of a voice and of a face, and the fusion of both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.emotion.features import WEIGHTS_DIRECTORY, EmotionFeatureExtractor, is_noise
from lipgate_models.emotion.forest import RandomForest
from lipgate_models.emotion.geometry import apply_median_filter
from lipgate_models.emotion.voice import MIN_SPEECH_FRAMES, VoiceFrames
from lipgate_models.io.archive import NamedArrays, open_archive, pack_archive

EMOTIONS = ("neutral", "happy", "sad", "angry", "fear", "disgust", "surprise")
FORESTS_FILENAME = "forests.npz"
_ARCHIVE_KIND = "emotion"
_LABELS_KEY = "names"


class Modality(StrEnum):
    """The values are the key prefixes of the forests in model archives."""

    VOICE = "voice"
    FACE = "face"


@dataclass(frozen=True)
class EmotionPrediction:
    emotion: str | None  # None if there is neither speech nor a face
    scores: dict[str, float]  # each label's probability; empty if `emotion` is None


class EmotionRecogniser:
    """`model_path` is a user's model archive, or a directory of retrained weights. The default is the shipped model."""

    def __init__(self, model_path: Path | None = None) -> None:
        model_path = model_path or WEIGHTS_DIRECTORY
        is_directory = model_path.is_dir()
        with open_archive(_ARCHIVE_KIND, model_path / FORESTS_FILENAME if is_directory else model_path) as arrays:
            self._extractor = EmotionFeatureExtractor(model_path, None if is_directory else arrays)
            self.labels = [str(label) for label in arrays[_LABELS_KEY]]
            self._voice_forest = RandomForest.from_arrays(arrays, Modality.VOICE)
            self._face_forest = RandomForest.from_arrays(arrays, Modality.FACE)

    def is_speech(self, voice: VoiceFrames) -> bool:
        return len(voice) >= MIN_SPEECH_FRAMES and not is_noise(self._extractor.extract_voice_features(voice))

    def classify_voice(self, speech: VoiceFrames | None) -> FloatArray | None:
        """Return each label's probability for `speech`, whose silence has been removed; None if it is only noise."""
        if not (self._voice_forest and speech):
            return None
        features = self._extractor.extract_voice_features(speech)
        if is_noise(features):
            return None
        return np.asarray(self._voice_forest.predict_probabilities(features[None])[0])

    def classify_faces(self, shapes: FloatArray) -> FloatArray | None:
        """Return (frames, labels) probabilities for consecutive shapes of one face; None if there are no shapes."""
        if not (self._face_forest and len(shapes)):
            return None
        features = self._extractor.extract_face_features(apply_median_filter(shapes))
        return self._face_forest.predict_probabilities(features)

    def predict_emotion(
        self, voice_probabilities: FloatArray | None, face_probabilities: FloatArray | None
    ) -> EmotionPrediction:
        """Combine the results of `classify_voice` and `classify_faces`."""
        face_mean = face_probabilities.mean(0) if face_probabilities is not None and len(face_probabilities) else None
        probabilities = fuse_probabilities(voice_probabilities, face_mean)
        if probabilities is None:
            return EmotionPrediction(None, {})
        scores = dict(zip(self.labels, probabilities.tolist(), strict=True))
        return EmotionPrediction(self.labels[probabilities.argmax()], scores)


def fuse_probabilities(voice: FloatArray | None, face: FloatArray | None) -> FloatArray | None:
    """Return the normalised product. A class that only one modality was trained on keeps that modality's value."""
    if voice is None or face is None:
        return face if voice is None else voice
    product = voice * face + 1e-30
    is_shared = (voice > 0) & (face > 0)
    unshared = np.where(is_shared, 0, voice + face)
    probabilities = unshared + product / product.sum() * voice[is_shared].sum() * face[is_shared].sum()
    return np.asarray(probabilities / probabilities.sum(), np.float32)


def pack_model(
    labels: Sequence[str], forests: Mapping[Modality, RandomForest], network_files: NamedArrays | None = None
) -> bytes:
    """Return a model archive. A user's model includes `network_files`, so that it is self-contained."""
    arrays: dict[str, object] = {_LABELS_KEY: labels}
    for modality, forest in forests.items():
        arrays.update(forest.to_arrays(modality))
    arrays.update(network_files or {})
    return pack_archive(_ARCHIVE_KIND, arrays)
