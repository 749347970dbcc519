"""The emotion of a whole recording, and its timeline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from lipgate_models.array_types import BoolArray, FloatArray
from lipgate_models.emotion.recogniser import EmotionPrediction, EmotionRecogniser
from lipgate_models.emotion.voice import FRAME_RATE, VoiceFrames

_SPEECH_SPAN_S = 3.0  # the target length of a span of the timeline
_SILENCE_SPAN_S = 1.0
_FACE_MARGIN_FRAMES = FRAME_RATE / 20  # a face this near to a span belongs to it too


@dataclass(frozen=True)
class EmotionSpan:
    start: float  # seconds
    end: float
    has_speech: bool
    has_face: bool
    prediction: EmotionPrediction


@dataclass
class EmotionRecording:
    """The three lists have one item for each analysed video frame that contains a face."""

    voice: VoiceFrames | None = None
    face_times: list[float] = field(default_factory=list)  # seconds
    face_shapes: list[FloatArray] = field(default_factory=list)  # from `geometry.normalise_shapes`
    face_boxes: list[FloatArray] = field(default_factory=list)  # left, top, right, bottom
    duration_s: float = 0.0

    @cached_property
    def speech(self) -> VoiceFrames | None:
        return self.voice.remove_silence() if self.voice else None

    def predict_emotion(self, recogniser: EmotionRecogniser) -> EmotionPrediction:
        voice_probabilities = recogniser.classify_voice(self.speech)
        return recogniser.predict_emotion(voice_probabilities, recogniser.classify_faces(np.array(self.face_shapes)))

    def predict_timeline(self, recogniser: EmotionRecogniser) -> list[EmotionSpan]:
        """Return contiguous spans that cover the recording. None crosses the start or the end of speech."""
        is_speech = np.zeros(max(round(self.duration_s * FRAME_RATE), len(self.voice or ()), 1), bool)
        if self.voice and self.speech:
            is_speech[: len(self.voice)] = self.voice.detect_speech()
        face_probabilities = recogniser.classify_faces(np.array(self.face_shapes))
        face_frames = (np.array(self.face_times) * FRAME_RATE).clip(0, len(is_speech) - 1)
        spans = []
        for start, end in _split_spans(is_speech):
            speech = self.voice[start:end] if self.voice and is_speech[start] else None
            if speech and not recogniser.is_speech(speech):
                speech = None
            in_span = (face_frames >= start - _FACE_MARGIN_FRAMES) & (face_frames < end + _FACE_MARGIN_FRAMES)
            span_faces = None if face_probabilities is None else face_probabilities[in_span]
            prediction = recogniser.predict_emotion(recogniser.classify_voice(speech), span_faces)
            spans.append(
                EmotionSpan(start / FRAME_RATE, end / FRAME_RATE, bool(speech), bool(in_span.any()), prediction)
            )
        return spans


def _split_spans(is_speech: BoolArray) -> Iterator[tuple[int, int]]:
    """Divide each run of speech or silence into equal spans, and yield their start and end frames."""
    for start, end in pairwise([0, *np.flatnonzero(np.diff(is_speech)) + 1, len(is_speech)]):
        target_length_s = _SPEECH_SPAN_S if is_speech[start] else _SILENCE_SPAN_S
        span_count = max(1, round((end - start) / FRAME_RATE / target_length_s))
        yield from pairwise(np.linspace(start, end, span_count + 1).astype(int).tolist())
