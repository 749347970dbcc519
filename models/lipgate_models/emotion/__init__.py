"""Emotion recognition from a voice, a face or both.

Example: `EmotionRecording(VoiceFrames.from_audio(audio)).predict_emotion(EmotionRecogniser())`.
"""

from lipgate_models.emotion.recogniser import EMOTIONS, EmotionPrediction, EmotionRecogniser
from lipgate_models.emotion.recording import EmotionRecording, EmotionSpan
from lipgate_models.emotion.training_set import EmotionTrainingSet
from lipgate_models.emotion.voice import VoiceFrames

__all__ = [
    "EMOTIONS",
    "EmotionPrediction",
    "EmotionRecogniser",
    "EmotionRecording",
    "EmotionSpan",
    "EmotionTrainingSet",
    "VoiceFrames",
]
