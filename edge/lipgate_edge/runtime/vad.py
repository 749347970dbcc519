"""Energy-based voice activity detection, which splits microphone audio into utterances. No I/O."""

from collections import deque
from typing import NamedTuple

import numpy as np

from lipgate_models.array_types import FloatArray

FRAME_S = 0.02
PRE_EMPHASIS_COEFFICIENT = 0.8  # attenuates low-frequency noise
PRE_EMPHASIS_POWER_GAIN = 4
POWER_SMOOTHING_FACTOR = 0.3
MIN_SPEECH_POWER = 10 ** (-52 / 10)  # -52 dBFS
MIN_SIGNAL_TO_NOISE_RATIO = 10 ** (10 / 10)  # 10 dB
NOISE_WINDOW_FRAMES = 150  # the noise floor is the minimum smoothed power in this window
ONSET_WINDOW_FRAMES = 15
MIN_ONSET_SPEECH_FRAMES = 6
END_SILENCE_FRAMES = 35
MAX_UTTERANCE_FRAMES = 750


class UtteranceChunk(NamedTuple):
    samples: FloatArray
    is_last: bool


class VoiceActivityDetector:
    """Detects utterances in a stream of mono samples.

    An utterance starts when MIN_ONSET_SPEECH_FRAMES of the last ONSET_WINDOW_FRAMES exceed the noise floor, and
    includes that whole window. It ends after END_SILENCE_FRAMES without speech, or at MAX_UTTERANCE_FRAMES.
    """

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self._frame_length = round(sample_rate * FRAME_S)
        self._partial_frame: FloatArray = np.zeros(0, np.float32)
        self._smoothed_powers: deque[float] = deque(maxlen=NOISE_WINDOW_FRAMES)
        self._onset_window: deque[tuple[FloatArray, bool]] = deque(maxlen=ONSET_WINDOW_FRAMES)  # frame, is speech
        self._utterance_frame_count = 0
        self._silent_frame_count = 0

    @property
    def is_active(self) -> bool:
        return self._utterance_frame_count > 0

    def push_samples(self, samples: FloatArray) -> list[UtteranceChunk]:
        """Process a block of any length, and return the audio that belongs to utterances."""
        samples = np.concatenate([self._partial_frame, samples])
        framed_length = len(samples) - len(samples) % self._frame_length
        self._partial_frame = samples[framed_length:]
        frames = samples[:framed_length].reshape(-1, self._frame_length)
        return [chunk for frame in frames if (chunk := self._process_frame(frame))]

    def interrupt_utterance(self) -> list[UtteranceChunk]:
        """Discard the buffered audio. If an utterance is active, end it by returning an empty last chunk."""
        was_active = self.is_active
        self._utterance_frame_count = 0
        self._partial_frame = np.zeros(0, np.float32)
        self._onset_window.clear()
        return [UtteranceChunk(np.zeros(0, np.float32), is_last=True)] if was_active else []

    def _process_frame(self, frame: FloatArray) -> UtteranceChunk | None:
        is_speech = self._classify_frame(frame)
        if self.is_active:
            self._utterance_frame_count += 1
            self._silent_frame_count = 0 if is_speech else self._silent_frame_count + 1
            if self._silent_frame_count >= END_SILENCE_FRAMES or self._utterance_frame_count >= MAX_UTTERANCE_FRAMES:
                self._utterance_frame_count = 0
            return UtteranceChunk(frame, is_last=not self.is_active)
        self._onset_window.append((frame, is_speech))
        if sum(was_speech for _, was_speech in self._onset_window) < MIN_ONSET_SPEECH_FRAMES:
            return None
        onset_samples = np.concatenate([samples for samples, _ in self._onset_window])
        self._utterance_frame_count = len(self._onset_window)
        self._silent_frame_count = 0
        self._onset_window.clear()
        return UtteranceChunk(onset_samples, is_last=False)

    def _classify_frame(self, frame: FloatArray) -> bool:
        """Update the noise floor, and return True if the frame's power is high enough for speech."""
        power = float(np.var(frame[1:] - PRE_EMPHASIS_COEFFICIENT * frame[:-1]) * PRE_EMPHASIS_POWER_GAIN)
        if self._smoothed_powers:
            self._smoothed_powers.append(
                (1 - POWER_SMOOTHING_FACTOR) * self._smoothed_powers[-1] + POWER_SMOOTHING_FACTOR * power
            )
        else:
            self._smoothed_powers.append(power)
        return power > max(MIN_SIGNAL_TO_NOISE_RATIO * min(self._smoothed_powers), MIN_SPEECH_POWER)
