"""Selects FAP patterns for a key frame every 40 ms, and interpolates linearly between key frames."""

from pathlib import Path

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp import prosody, spectra
from lipgate_models.dsp.framing import STEP_SAMPLES
from lipgate_models.face import faps
from lipgate_models.io.inference import InferenceModel
from lipgate_models.patterns.features import FEATURE_COUNT, PatternFeatureExtractor
from lipgate_models.rig import Channel, clip_motion

DEFAULT_MODEL_PATH = Path(__file__).parent / "weights" / "patterns"
CONTEXT_FRAMES = 17  # a 10 ms feature frame, and eight on each side
KEY_FRAME_LAG_FRAMES = 6  # feature frames from a key frame's time to the end of its context
_SPECTRA_PER_KEY_FRAME = 4
_WINDOW_STARTS = np.arange(_SPECTRA_PER_KEY_FRAME) * spectra.HOP_SAMPLES


class PatternEngine:
    def __init__(self, model_path: Path | None, runtime: str) -> None:
        self._model = InferenceModel(model_path or DEFAULT_MODEL_PATH, runtime)
        if self._model.input_shapes != [(1, CONTEXT_FRAMES * FEATURE_COUNT)]:
            raise InputError(
                f"{model_path} is not a pattern model: choose the engine that it is for, "
                "or run `lipgate train patterns`"
            )
        self.reset()

    def reset(self) -> None:
        self._extractor = PatternFeatureExtractor()
        self._audio = np.zeros(_WINDOW_STARTS[-1] + prosody.WINDOW_SAMPLES, np.float32)
        silent_power = spectra.compute_power_spectra(self._audio, [0], prosody.WINDOW_SAMPLES)
        self._context = PatternFeatureExtractor().extract_features(silent_power).repeat(CONTEXT_FRAMES, 0)
        self._key_frame = np.zeros(len(Channel), np.float32)
        self._is_key_step = True

    def process_step(self, audio: FloatArray) -> FloatArray:
        self._audio = np.concatenate([self._audio[STEP_SAMPLES:], audio])
        self._is_key_step = not self._is_key_step
        if self._is_key_step:
            return self._key_frame.copy()
        power = spectra.compute_power_spectra(self._audio, _WINDOW_STARTS, prosody.WINDOW_SAMPLES)
        features = self._extractor.extract_features(power)
        self._context = np.concatenate([self._context[len(features) :], features])
        (pattern,) = self._model(self._context.reshape(1, -1))
        previous_key_frame = self._key_frame
        self._key_frame = clip_motion(faps.convert_to_motion(pattern[0]))
        return (previous_key_frame + self._key_frame) / 2
