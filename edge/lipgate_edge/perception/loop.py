"""Perception on a live camera and microphone. It runs on its own thread, and drops input when it falls behind."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np
import soxr

from lipgate_edge.devices import Camera
from lipgate_edge.perception.state import PerceptionState
from lipgate_edge.runtime.events import ControllerEvent
from lipgate_edge.runtime.vad import UtteranceChunk
from lipgate_edge.settings import SensesSettings
from lipgate_models.array_types import FloatArray
from lipgate_models.dsp.spectra import SAMPLE_RATE
from lipgate_models.emotion import EmotionRecogniser
from lipgate_models.lipread import LipReader
from lipgate_models.tracker import FaceTracker
from lipgate_service.logging_setup import LogThrottle

IDLE_FRAME_INTERVAL_S = 0.15  # Lip reading runs at the camera's frame rate instead.
CAPTURE_TIMEOUT_S = 0.5

logger = logging.getLogger(__name__)


class PerceptionLoop:
    def __init__(self, settings: SensesSettings) -> None:
        lip_reader = LipReader(settings.words) if settings.lipread and settings.words else None
        emotion_recogniser = EmotionRecogniser(settings.emotions) if settings.emotion else None
        self.state = PerceptionState(lip_reader, emotion_recogniser, settings.confidence)
        self._face_tracker = FaceTracker()
        self._partial_utterance: list[FloatArray] = []
        self._pending_utterances: deque[tuple[FloatArray, int]] = deque(maxlen=1)  # samples and their rate

    def push_audio(self, chunks: list[UtteranceChunk], sample_rate: int) -> None:
        """Queue speech for emotion recognition. The microphone's thread calls this."""
        if not self.state.emotion_recogniser:
            return
        for chunk in chunks:
            self._partial_utterance.append(chunk.samples)
            if chunk.is_last:
                self._pending_utterances.append((np.concatenate(self._partial_utterance), sample_rate))
                self._partial_utterance = []

    def run(self, camera: Camera, stop_event: threading.Event, on_event: Callable[[ControllerEvent], object]) -> None:
        """Process frames until `stop_event` is set. An exception drops one frame, and never stops the appliance."""
        log_throttle = LogThrottle()
        is_reading_lips = False
        while not stop_event.wait(0 if is_reading_lips else IDLE_FRAME_INTERVAL_S):
            try:
                is_reading_lips = self._process_next_frame(camera, on_event)
            except Exception:
                is_reading_lips = False
                if log_throttle.should_log("perception"):
                    logger.exception("perception failed on a frame or an utterance; continuing with the next")

    def _process_next_frame(self, camera: Camera, on_event: Callable[[ControllerEvent], object]) -> bool:
        """Return True if lip reading is enabled and a face is visible."""
        image = camera.capture(timeout=CAPTURE_TIMEOUT_S)
        now = time.monotonic()
        if self._pending_utterances:
            samples, sample_rate = self._pending_utterances.pop()
            self.state.process_utterance(soxr.resample(samples, sample_rate, SAMPLE_RATE), now)
        face = None if image is None else self._face_tracker.track(image)
        for event in self.state.process_frame(face, image, now):
            on_event(event)
        return bool(face and self.state.lip_reader)
