"""Streaming lip sync: audio in, frames of the face rig out."""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from lipgate_errors import InputError
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.framing import FPS, AudioFramer
from lipgate_models.face.frame import Frame
from lipgate_models.lipsync.engine import DELAY_STEPS, NetworkEngine
from lipgate_models.patterns.engine import PatternEngine
from lipgate_models.rig import Channel

__all__ = ["ENGINES", "FPS", "LOOKAHEAD_S", "LipSync"]


class LipSyncEngine(Protocol):
    def __init__(self, model_path: Path | None, runtime: str) -> None: ...

    def reset(self) -> None: ...

    def process_step(self, audio: FloatArray) -> FloatArray:
        """Consume 20 ms at 16 kHz, and return the motion for the start of the step `DELAY_STEPS` earlier."""


ENGINES: dict[str, type[LipSyncEngine]] = {"network": NetworkEngine, "patterns": PatternEngine}
LOOKAHEAD_S = (DELAY_STEPS + 1) / FPS
_MIN_SAMPLE_RATE = 8000
_MAX_SAMPLE_RATE = 96000
_FLOAT32 = np.dtype(np.float32)
_INT16_SCALE = np.array([1 / 32768], np.float32)
_MAX_MEAN_POWER = 1e12  # far above any audio, even unscaled int16 values in a float array


class LipSync:
    """Converts a stream of mono speech to 50 frames a second.

    The frame for second `t` is returned once the audio up to `t + LOOKAHEAD_S` has been pushed, for any chunking.
    `model` names weights made by `lipgate train`. Use one object for each stream, from one thread at a time.
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        *,
        engine: str = "network",
        runtime: str = "litert",
        model: Path | str | None = None,
    ) -> None:
        if not _MIN_SAMPLE_RATE <= sample_rate <= _MAX_SAMPLE_RATE or sample_rate % 1:
            raise InputError(
                f"sample_rate must be an integer from {_MIN_SAMPLE_RATE} to {_MAX_SAMPLE_RATE}, not {sample_rate!r}"
            )
        if engine not in ENGINES:
            raise InputError(f"unknown engine {engine!r}: choose {' or '.join(ENGINES)}")
        self.sample_rate = int(sample_rate)
        self._engine = ENGINES[engine](Path(model) if model else None, runtime)
        self.reset()

    def reset(self) -> None:
        """Discard the stream, as after an interruption. Time restarts from 0."""
        self._framer = AudioFramer(self.sample_rate)
        self._engine.reset()
        self._frame_index = -DELAY_STEPS
        self._pending_byte = b""

    def push(self, samples: ArrayLike | bytes) -> list[Frame]:
        """Return the frames that `samples` complete: int16, floats from -1 to 1, or bytes of 16-bit PCM.

        Raises `InputError`, and leaves the stream unchanged, for stereo, another sample type or NaN.
        """
        if isinstance(samples, (bytes, bytearray)):
            pcm = self._pending_byte + samples
            sample_count = len(pcm) // 2
            self._pending_byte = pcm[2 * sample_count :]
            samples = np.frombuffer(pcm, "<i2", sample_count)
        elif self._pending_byte:
            raise InputError("the last push ended inside a 16-bit sample: push its second byte, or call reset()")
        frames = []
        for step in self._framer.push_audio(_convert_samples(samples)):
            motion = self._engine.process_step(step)
            if self._frame_index >= 0:
                frames.append(Frame(self._frame_index / FPS, motion))
            self._frame_index += 1
        return frames

    def flush(self) -> list[Frame]:
        """End the stream and return its last frames. The next push starts a new stream."""
        total_frame_count = -(-self._framer.input_sample_count * FPS // self.sample_rate)
        missing_frame_count = total_frame_count - max(self._frame_index, 0)
        self._pending_byte = b""
        padding = np.zeros(self.sample_rate * (DELAY_STEPS + 2) // FPS, np.float32)
        frames = self.push(padding)[:missing_frame_count]
        self.reset()
        return frames

    def push_motion(self, samples: ArrayLike | bytes) -> FloatArray:
        """Like `push`, but return one (frames, channels) array."""
        return _stack_motion(self.push(samples))

    def flush_motion(self) -> FloatArray:
        """Like `flush`, but return one (frames, channels) array."""
        return _stack_motion(self.flush())


def _stack_motion(frames: list[Frame]) -> FloatArray:
    return np.array([frame.motion for frame in frames], np.float32).reshape(-1, len(Channel))


def _convert_samples(samples: ArrayLike) -> FloatArray:
    audio: FloatArray = np.asarray(samples)
    if audio.ndim != 1:
        if audio.ndim != 2 or 1 not in audio.shape:
            raise InputError(f"samples must be mono, not of shape {audio.shape}: average the channels first")
        audio = audio.ravel()
    if audio.dtype != _FLOAT32:
        if audio.dtype.char == "h":
            return audio * _INT16_SCALE
        if audio.dtype.kind != "f":
            raise InputError(f"samples must be int16 or floats, not {audio.dtype}")
        audio = audio.astype(np.float32)
    if not float(audio.dot(audio)) <= _MAX_MEAN_POWER * len(audio):
        raise InputError("samples contains NaN or huge values: pass int16, or floats from -1 to 1")
    return audio
