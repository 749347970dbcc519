"""Runs the CNN-LSTM, one 20 ms step at a time."""

from pathlib import Path

import numpy as np

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.framing import STEP_SAMPLES
from lipgate_models.io.inference import InferenceModel

DEFAULT_MODEL_PATH = Path(__file__).parent / "weights" / "lipsync"
DELAY_STEPS = 3  # between the step that contains a moment and the step that returns its frame


class NetworkEngine:
    """The graph includes the spectrum, because one call to NumPy's FFT costs half as much as the whole network."""

    def __init__(self, model_path: Path | None, runtime: str) -> None:
        model = InferenceModel(model_path or DEFAULT_MODEL_PATH, runtime)
        if len(model.input_shapes) != 2 or model.input_shapes[0] != (STEP_SAMPLES,):
            raise InputError(
                f"{model_path} is not a lip-sync network: choose the engine that it is for, "
                "or run `lipgate train lipsync`"
            )
        self._run_model = model.run
        self._initial_state = np.zeros(model.input_shapes[1], np.float32)
        self.reset()

    def reset(self) -> None:
        self._state = self._initial_state

    def process_step(self, audio: FloatArray) -> FloatArray:
        motion, self._state = self._run_model(audio, self._state)
        return motion
