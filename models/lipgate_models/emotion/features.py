"""The forests' input features: the outputs of a small network for each modality, plus statistics of the voice."""

from functools import cached_property
from pathlib import Path

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.emotion.voice import VoiceFrames
from lipgate_models.io.archive import NamedArrays
from lipgate_models.io.inference import InferenceModel

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
VOICE_NETWORK_FILENAME = "voice.tflite"  # also a key in a user's model archive, like the next
FACE_NETWORK_FILENAME = "face.tflite"
WINDOW_FRAMES = 96  # the length of the voice network's input
NOISE_CLASS_INDEX = 6  # the voice network's class for non-speech audio, after the six emotions


def split_windows(inputs: FloatArray) -> FloatArray:
    """Return at least two overlapping windows of the frames `inputs`. Short speech is repeated to fill a window."""
    window_count = max(2, round(2 * len(inputs) / WINDOW_FRAMES) - 1)
    last_start = len(inputs) - WINDOW_FRAMES if len(inputs) > WINDOW_FRAMES else len(inputs) / 2
    starts = np.linspace(0, last_start, window_count).astype(int)
    return np.asarray(inputs.take(starts[:, None] + np.arange(WINDOW_FRAMES), 0, mode="wrap"))


def is_noise(voice_features: FloatArray) -> bool:
    """Detect audio, such as a dog or a clock, that energy and zero-crossing rate cannot distinguish from speech."""
    return bool(voice_features[NOISE_CLASS_INDEX] > np.logaddexp.reduce(voice_features[:NOISE_CLASS_INDEX]))


class EmotionFeatureExtractor:
    """Uses the networks in the directory `model_path`, or else those among the `arrays` of a user's model archive."""

    def __init__(self, model_path: Path = WEIGHTS_DIRECTORY, arrays: NamedArrays | None = None) -> None:
        self._model_path = model_path
        self.network_files = {
            filename: arrays[filename] if arrays else np.fromfile(model_path / filename, np.uint8)
            for filename in (VOICE_NETWORK_FILENAME, FACE_NETWORK_FILENAME)
        }

    def extract_voice_features(self, speech: VoiceFrames) -> FloatArray:
        """Return one feature vector, which begins with the network's class logits."""
        windows = split_windows(speech.compute_network_inputs())
        outputs = [self._voice_network(window[None])[0][0] for window in windows]
        return np.concatenate([np.mean(outputs, 0), speech.compute_statistics()])

    def extract_face_features(self, shapes: FloatArray) -> FloatArray:
        """Return one row of features for each face shape."""
        return np.concatenate([self._face_network(shape[None])[0] for shape in shapes])

    @cached_property
    def _voice_network(self) -> InferenceModel:
        return self._load_network(VOICE_NETWORK_FILENAME)

    @cached_property
    def _face_network(self) -> InferenceModel:
        return self._load_network(FACE_NETWORK_FILENAME)

    def _load_network(self, filename: str) -> InferenceModel:
        return InferenceModel(self._model_path / filename, content=self.network_files[filename].tobytes())
