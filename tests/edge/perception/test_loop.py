"""The perception thread: alone, and inside an appliance service whose camera is a video."""

import threading

import numpy as np
import pytest

from lipgate import Voice
from lipgate_edge.perception import loop
from lipgate_edge.perception.loop import PerceptionLoop
from lipgate_edge.runtime.vad import UtteranceChunk
from lipgate_edge.settings import EdgeSettings, SensesSettings
from lipgate_errors import InputError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_service.config import parse_settings
from tests.support.face_videos import WORD_SCRIPTS, get_word_model_path, write_face_video
from tests.support.installation import Installation
from tests.support.speech import load_speech
from tests.support.waiting import wait_until

REST_SCRIPT = "-" * 8


class FiniteCamera:
    """Returns each of `images`, and then sets `stop_event`."""

    def __init__(self, images=()):
        self.stop_event = threading.Event()
        self._images = list(images)

    def capture(self, timeout):
        if self._images:
            return self._images.pop(0)
        self.stop_event.set()
        return None


@pytest.mark.parametrize(("is_emotion_enabled", "expected_lengths"), [(False, []), (True, [16000])])
def test_utterance_is_processed_only_if_emotion_is_enabled(is_emotion_enabled, expected_lengths):
    perception = PerceptionLoop(SensesSettings(emotion=is_emotion_enabled))
    utterance_lengths = []
    perception.state.process_utterance = lambda samples, now: utterance_lengths.append(len(samples))
    chunks = [UtteranceChunk(np.zeros(24000, np.float32), is_last) for is_last in (False, True)]
    perception.push_audio(chunks, 48000)
    camera = FiniteCamera()
    events = []
    perception.run(camera, camera.stop_event, events.append)
    assert utterance_lengths == expected_lengths
    assert events == []


def test_exception_is_logged_once_and_the_loop_continues(caplog, monkeypatch):
    monkeypatch.setattr(loop, "IDLE_FRAME_INTERVAL_S", 0)
    camera = FiniteCamera(["not an image"] * 2)
    PerceptionLoop(SensesSettings()).run(camera, camera.stop_event, print)
    assert camera.stop_event.is_set()
    assert caplog.text.count("perception failed") == 1


def test_perception_is_disabled_by_default():
    assert EdgeSettings().senses is None


@pytest.mark.parametrize(
    ("toml_text", "expected_error"),
    [("senses = {}", r"requires a \[camera\]"), ("senses = { lipread = true }", "requires words")],
)
def test_incomplete_settings_are_rejected(tmp_path, toml_text, expected_error):
    with pytest.raises(InputError, match=expected_error):
        parse_settings(toml_text, tmp_path / "edge.toml", EdgeSettings)


def test_events_from_a_video_reach_the_gateway_while_speech_plays(tmp_path):
    video_path = write_face_video(tmp_path / "camera.mp4", f"{REST_SCRIPT}{WORD_SCRIPTS['三']}{REST_SCRIPT}", speed=0.7)
    settings = f"""
        speaker = {{ kind = "none" }}
        screen = {{ kind = "file", file = "face.png", size = [240, 240], fps = 5 }}
        camera = {{ kind = "file", file = "{video_path}" }}
        senses = {{ lipread = true, words = "{get_word_model_path()}", emotion = true, confidence = 0.5 }}
    """
    with Installation(tmp_path) as installation, installation.create_edge_service(settings) as service:
        service.wait_for_event("presence", present=True)
        with Voice(installation.voice_key_path) as voice:
            assert voice.say(load_speech()[:8000], 16000, "lobby")
        service.wait_for_event("word", text="三")

        def get_records_by_event():
            return {record["event"]: record for record in call_operation(installation.gateway_directory, "log")}

        wait_until(lambda: {"presence", "word", "emotion"} <= get_records_by_event().keys(), "all three event types")
        assert get_records_by_event()["word"]["detail"].keys() == {"text", "confidence"}
