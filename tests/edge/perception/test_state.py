"""Presence, word and emotion events, on synthetic frames and a simulated clock."""

import numpy as np

from lipgate_edge.avatar import Life
from lipgate_edge.perception.media_files import get_face_tracker
from lipgate_edge.perception.state import PerceptionState
from lipgate_models.emotion import EMOTIONS, EmotionPrediction, EmotionRecogniser
from lipgate_models.lipread import LipReader
from lipgate_models.rig import Channel
from tests.support.face_videos import WORD_SCRIPTS, get_word_model_path, render_frames
from tests.support.faces import make_scene
from tests.support.speech import load_speech

REST_SCRIPT = "-" * 8
SHAPES_PER_SECOND = 8


def process_frames(state, images, fps):
    tracker = get_face_tracker()
    tracker.reset()
    events = []
    for index, image in enumerate(images):
        events += state.process_frame(tracker.track(image), image, index / fps)
    return events


def test_enrolled_words_are_reported_and_other_movements_are_not():
    fps = 25
    script = REST_SCRIPT.join(["", WORD_SCRIPTS["三"], "ea", WORD_SCRIPTS["up"], "a-" * 15, ""])
    images = render_frames(script, np.arange(0, len(script) / SHAPES_PER_SECOND, 1 / fps))
    events = process_frames(PerceptionState(LipReader(get_word_model_path())), images, fps)
    assert events[0] == {"event": "presence", "present": True}
    assert [event["text"] for event in events[1:]] == ["三", "up"]


def test_smiling_person_sets_gaze_and_expression_until_departure():
    state = PerceptionState(emotion_recogniser=EmotionRecogniser())
    events = process_frames(state, [make_scene((480, 240), (260, 20, 200))] * 15, fps=5)
    assert [(event["event"], event.get("emotion")) for event in events] == [("presence", None), ("emotion", "happy")]
    assert state.expression == "happy"

    # The right of the camera's image is the left of the screen.
    animation = Life()
    animation.set_gaze_target(0, state.gaze_target)
    assert animation.move(1)[Channel.YAW] < Life().move(1)[Channel.YAW] - 0.3

    assert state.process_frame(None, None, 9) == [{"event": "presence", "present": False}]
    assert state.expression == ""
    assert state.gaze_target == (0, 0)


def test_emotion_is_not_reported_again_after_a_dip_in_confidence():
    confidences = iter([0.9, 0.9, 0.3, 0.3, 0.9, 0.9])

    class ScriptedRecogniser(EmotionRecogniser):
        def predict_emotion(self, voice_probabilities, face_probabilities):
            return EmotionPrediction("sad", {"sad": next(confidences)})

    state = PerceptionState(emotion_recogniser=ScriptedRecogniser())
    counts_and_expressions = [(len(state.process_frame(None, None, now)), state.expression) for now in range(6)]
    assert counts_and_expressions[1::2] == [(1, "concerned"), (0, ""), (0, "concerned")]


def test_angry_voice_gives_a_concerned_expression_that_expires():
    class AngryVoiceRecogniser(EmotionRecogniser):
        def classify_voice(self, speech):
            return np.eye(len(EMOTIONS))[EMOTIONS.index("angry")] if speech else None

    state = PerceptionState(emotion_recogniser=AngryVoiceRecogniser())
    state.process_utterance(load_speech(), 0)
    events = [event for now in range(3) for event in state.process_frame(None, None, now)]
    assert events == [{"event": "emotion", "emotion": "angry", "confidence": 1}]
    assert state.expression == "concerned"
    state.process_frame(None, None, 9)
    assert state.expression == ""
