"""Recording lip-reading examples from a camera."""

import numpy as np
import pytest

from lipgate_edge.perception import word_enrolment
from lipgate_models.lipread import LipReader, MouthClip, enrolment
from tests.support.face_videos import WORD_SCRIPTS, get_word_model_path, render_frames

REST_SCRIPT = "-" * 8
SHAPES_PER_SECOND = 8
FRAME_INTERVAL_S = 0.04


class ScriptedCamera:
    """Returns `images` and then None, and advances a simulated clock with each capture."""

    problem = None

    def __init__(self, images):
        self.now = 0.0
        self._images = iter(images)

    def capture(self):
        self.now += FRAME_INTERVAL_S
        return next(self._images, None)


def record_yes_and_no(images, show_prompt, monkeypatch):
    camera = ScriptedCamera(images)
    monkeypatch.setattr(word_enrolment, "monotonic", lambda: camera.now)
    return word_enrolment.record_examples(camera, ["yes", "no"], 2, show_prompt)


def test_each_prompt_records_the_next_word(monkeypatch):
    script = REST_SCRIPT.join(["", *[WORD_SCRIPTS["up"], WORD_SCRIPTS["三"]] * 2, ""])
    images = render_frames(script, np.arange(0, len(script) / SHAPES_PER_SECOND, FRAME_INTERVAL_S))
    prompts = []
    reader = LipReader(record_yes_and_no(images, prompts.append, monkeypatch))
    assert len(prompts) == 4
    assert "“no”" in prompts[1]
    clips = {example.word: MouthClip(example.images) for example in enrolment.load_examples(get_word_model_path())}
    assert [reader.read_clip(clips[word]).text for word in ("up", "三")] == ["yes", "no"]


def test_recording_times_out_without_a_face(monkeypatch):
    with pytest.raises(TimeoutError, match="no face was detected"):
        record_yes_and_no([], print, monkeypatch)
