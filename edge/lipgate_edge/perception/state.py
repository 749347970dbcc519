"""The I/O-free logic of perception: tracked faces, utterances and times in; presence, word and emotion events out."""

from collections import deque
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from lipgate_edge.runtime.events import ControllerEvent
from lipgate_models.array_types import FloatArray, RgbImage
from lipgate_models.emotion import EmotionRecogniser, VoiceFrames, geometry
from lipgate_models.lipread import LipReader, MouthFrame, WordSegmenter

if TYPE_CHECKING:
    from lipgate_models.tracker import TrackedFace

ARRIVAL_DELAY_S = 0.3  # how long a face must be visible before a person is present
MAX_TRACKING_GAP_S = 0.6  # A longer gap restarts the arrival delay.
DEPARTURE_DELAY_S = 2.0
MIN_GAZE_SHIFT = 0.15  # in half image widths; the avatar ignores smaller movements
MIN_SHAPE_INTERVAL_S = 0.19  # five face shapes a second, allowing for jitter in the frame times
SHAPES_PER_PREDICTION = 7
PREDICTION_INTERVAL_S = 0.6
VOICE_EXPIRY_S = 4.0
MIN_EMOTION_CONFIDENCE = 0.5
MIN_WORD_CONFIDENCE = 0.9

# The avatar never mirrors a negative emotion.
EXPRESSION_BY_EMOTION = {
    "happy": "happy",
    "calm": "calm",
    "sad": "concerned",
    "angry": "concerned",
    "fear": "concerned",
    "disgust": "concerned",
}


class PerceptionState:
    """What is known about the person in front of the appliance. Times are monotonic seconds.

    `gaze_target` is the person's position from -1 to 1, with x to the right and y down as seen facing the screen.
    """

    def __init__(
        self,
        lip_reader: LipReader | None = None,
        emotion_recogniser: EmotionRecogniser | None = None,
        min_word_confidence: float = MIN_WORD_CONFIDENCE,
    ) -> None:
        self.lip_reader = lip_reader
        self.emotion_recogniser = emotion_recogniser
        self.is_present = False
        self.gaze_target = (0.0, 0.0)
        self._min_word_confidence = min_word_confidence
        self._word_segmenter = WordSegmenter()
        self._face_shapes: deque[FloatArray] = deque(maxlen=SHAPES_PER_PREDICTION)
        self._voice_probabilities: FloatArray | None = None
        self._candidate_emotion: str | None = None  # from the latest prediction
        self._confirmed_emotion: str | None = None  # from two consecutive predictions
        self._reported_emotion: str | None = None
        self._first_face_time = -inf
        self._last_face_time = -inf
        self._last_shape_time = -inf
        self._last_prediction_time = -inf
        self._last_utterance_time = -inf

    @property
    def expression(self) -> str:
        """The avatar's response to the person's emotion, or "" for none."""
        return EXPRESSION_BY_EMOTION.get(self._confirmed_emotion or "", "")

    def process_frame(self, face: TrackedFace | None, image: RgbImage | None, now: float) -> list[ControllerEvent]:
        """Return new events. Call this for each camera frame, and periodically with None while there are no frames."""
        events: list[ControllerEvent] = []
        if face and image is not None:
            events += self._detect_arrival(now)
            self._update_gaze_target(face, image)
            self._sample_face_shape(face, now)
            events += self._read_lips(face, image, now)
        elif now - self._last_face_time > DEPARTURE_DELAY_S:
            if self.is_present:
                events.append({"event": "presence", "present": False})
            self.is_present = False
            self.gaze_target = (0.0, 0.0)
            self._face_shapes.clear()
        return events + self._update_emotion(now)

    def process_utterance(self, samples: FloatArray, now: float) -> None:
        """Classify a complete utterance, sampled at 16 kHz."""
        if not self.emotion_recogniser:
            return
        probabilities = self.emotion_recogniser.classify_voice(VoiceFrames.from_audio(samples).remove_silence())
        if probabilities is not None:
            self._voice_probabilities = probabilities
            self._last_utterance_time = now

    def _detect_arrival(self, now: float) -> list[ControllerEvent]:
        if now - self._last_face_time > MAX_TRACKING_GAP_S:
            self._first_face_time = now
        self._last_face_time = now
        if self.is_present or now - self._first_face_time < ARRIVAL_DELAY_S:
            return []
        self.is_present = True
        return [{"event": "presence", "present": True}]

    def _update_gaze_target(self, face: TrackedFace, image: RgbImage) -> None:
        height, width = image.shape[:2]
        image_x, y = (2 * face.centre / (width, height) - 1).clip(-1, 1).tolist()
        x = -image_x  # The camera and the person face each other.
        if self.is_present and np.hypot(x - self.gaze_target[0], y - self.gaze_target[1]) > MIN_GAZE_SHIFT:
            self.gaze_target = (x, y)

    def _sample_face_shape(self, face: TrackedFace, now: float) -> None:
        if self.emotion_recogniser and now - self._last_shape_time >= MIN_SHAPE_INTERVAL_S:
            self._last_shape_time = now
            self._face_shapes.append(geometry.normalise_shapes(face.mesh[geometry.MESH_INDICES, :2]))

    def _read_lips(self, face: TrackedFace, image: RgbImage, now: float) -> list[ControllerEvent]:
        if self.lip_reader and (clip := self._word_segmenter.push_frame(MouthFrame.from_face(now, face, image))):
            reading = self.lip_reader.read_clip(clip)
            if reading.text and reading.confidence >= self._min_word_confidence:
                return [{"event": "word", "text": reading.text, "confidence": round(reading.confidence, 3)}]
        return []

    def _update_emotion(self, now: float) -> list[ControllerEvent]:
        """Report an emotion once, after two consecutive confident predictions of it."""
        recogniser = self.emotion_recogniser
        if not recogniser or now - self._last_prediction_time < PREDICTION_INTERVAL_S:
            return []
        self._last_prediction_time = now
        face_probabilities = recogniser.classify_faces(np.array(self._face_shapes)) if self.is_present else None
        voice_probabilities = self._voice_probabilities if now - self._last_utterance_time < VOICE_EXPIRY_S else None
        prediction = recogniser.predict_emotion(voice_probabilities, face_probabilities)
        if prediction.emotion is None:
            self._candidate_emotion = None
            self._confirmed_emotion = None
            self._reported_emotion = None
            return []
        confidence = prediction.scores[prediction.emotion]
        emotion = prediction.emotion if confidence >= MIN_EMOTION_CONFIDENCE else None
        if emotion != self._candidate_emotion:
            self._candidate_emotion = emotion
            return []
        self._confirmed_emotion = emotion  # Two low-confidence predictions clear it without an event.
        if emotion in (None, self._reported_emotion):
            return []
        self._reported_emotion = emotion
        return [{"event": "emotion", "emotion": emotion, "confidence": round(confidence, 3)}]
