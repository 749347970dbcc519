"""`lipgate emotion` and `lipgate train emotion`."""

import numpy as np
import pytest
from PIL import Image

from lipgate_models.emotion import EMOTIONS, EmotionRecogniser, EmotionRecording, VoiceFrames
from lipgate_models.emotion.recogniser import fuse_probabilities
from lipgate_models.media import read_audio, video_frames
from tests.support.encoding import encode_speech
from tests.support.face_videos import write_face_video
from tests.support.faces import make_head_image
from tests.support.speech import encode_wav, load_speech


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_smile_is_happy_at_any_rotation(cli, tmp_path):
    make_head_image().save(tmp_path / "a.png")
    make_head_image(400).rotate(90).save(tmp_path / "b.JPG")
    for result in cli.run_command("emotion", tmp_path / "a.png", tmp_path / "b.JPG", "--json"):
        assert list(result) == ["file", "emotion", "scores"]
        assert result["emotion"] == "happy"
        assert tuple(result["scores"]) == EMOTIONS
        assert sum(result["scores"].values()) == pytest.approx(1, abs=1e-3)


def test_voice_scores_ignore_gain_and_encoding_and_exclude_surprise(cli, tmp_path):
    paths = [write_file(tmp_path / f"{gain}.wav", encode_wav(gain * load_speech())) for gain in (1, 0.1)]
    paths.append(write_file(tmp_path / "a.flac", encode_speech("flac", "welcome")))
    original, attenuated, flac = (result["scores"] for result in cli.run_command("emotion", *paths, "--json"))
    assert original["surprise"] == 0
    assert attenuated == pytest.approx(original, abs=0.05)
    assert flac == pytest.approx(original, abs=0.05)


def test_neutral_announcements_are_not_classified_as_anger_or_fear():
    recogniser = EmotionRecogniser()
    for name in ("welcome", "going-up", "going-down", "third-floor", "ground-floor", "notice"):
        scores = EmotionRecording(VoiceFrames.from_audio(load_speech(name))).predict_emotion(recogniser).scores
        assert max(scores["angry"], scores["fear"]) < 0.5


def test_input_without_speech_or_face_has_no_emotion(cli, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 32000)
    tone = 0.3 * np.sin(np.arange(32000) / 20)
    noise_bursts = noise * (np.arange(32000) // 8000 % 2)
    signals = [np.zeros(32000), noise, tone, noise_bursts, noise[:5]]
    paths = [write_file(tmp_path / f"{index}.wav", encode_wav(signal)) for index, signal in enumerate(signals)]
    Image.new("RGB", (90, 90), "grey").save(tmp_path / "grey.png")
    paths += [tmp_path / "grey.png", write_face_video(tmp_path / "black.mp4", "--", blank_frames=range(9))]
    results = cli.run_command("emotion", *paths, "--json")
    assert [(result["emotion"], result["scores"]) for result in results] == [(None, {})] * 7


def test_text_file_is_rejected(cli, tmp_path):
    assert "notes.txt is not audio" in cli.run_failing_command("emotion", write_file(tmp_path / "notes.txt", b"hello"))


def test_timeline_marks_speech_and_face_and_output_video_is_annotated(cli, tmp_path):
    speech = load_speech("third-floor")
    silence = np.zeros(24000, np.float32)
    audio = np.concatenate([silence, speech, silence])
    script = "-" * (len(audio) // 2000)
    input_path = write_face_video(tmp_path / "a.mp4", script, fps=15, rotated=True, blank_frames=range(15), audio=audio)
    output_path = tmp_path / "annotated.mp4"

    [result] = cli.run_command("emotion", input_path, "--timeline", "-o", output_path, "--json")

    spans = result["timeline"]
    assert [span["start"] for span in spans] == [0, *(span["end"] for span in spans[:-1])]
    speech_spans = [span for span in spans if span["speech"]]
    assert speech_spans[0]["start"] == pytest.approx(1.5, abs=0.4)
    assert speech_spans[-1]["end"] == pytest.approx(1.5 + len(speech) / 16000, abs=0.4)
    assert (spans[0]["face"], spans[0]["emotion"], spans[-1]["face"]) == (False, None, True)

    input_times, input_images = zip(*video_frames(input_path), strict=True)
    output_times, output_images = zip(*video_frames(output_path), strict=True)
    changed_fractions = (np.abs(np.array(output_images, np.int16) - input_images).max(3) > 60).mean((1, 2))
    assert changed_fractions[0] == 0
    assert 0.01 < changed_fractions[-1] < 0.2
    assert output_times == pytest.approx(input_times, abs=0.07)
    assert read_audio(output_path)[0].std() == pytest.approx(audio.std(), rel=0.2)
    assert "would overwrite" in cli.run_failing_command("emotion", input_path, "-o", input_path)


def test_user_model_has_custom_labels_and_does_not_need_shipped_networks(cli, tmp_path, monkeypatch):
    sample_rates = {"Calm": 13000, "excited": 22000}  # a false sample rate changes both speed and pitch
    for label, sample_rate in sample_rates.items():
        for name in ("welcome", "going-up", "going-down", "third-floor", "fifth-floor"):
            write_file(tmp_path / "clips" / label / f"{name}.wav", encode_wav(load_speech(name), sample_rate))
    write_file(tmp_path / "clips/Calm/silent.wav", encode_wav(np.zeros(9000)))
    model_path = tmp_path / "custom.npz"
    assert "calm (5), excited (5)" in cli.run_command("train", "emotion", tmp_path / "clips", "-o", model_path)

    speech = load_speech("ground-floor")
    paths = [write_file(tmp_path / f"{rate}.wav", encode_wav(speech, rate)) for rate in sample_rates.values()]
    monkeypatch.delattr(np, "fromfile")  # which reads the shipped networks
    results = cli.run_command("emotion", *paths, "--model", model_path, "--json")
    assert [result["emotion"] for result in results] == ["calm", "excited"]


def test_fusion_multiplies_shared_classes_and_keeps_face_only_class():
    voice = np.array([0.8, 0.2, 0])
    face = np.array([0.2, 0.4, 0.4])
    assert fuse_probabilities(voice, face) == pytest.approx([0.4, 0.2, 0.4])
    assert fuse_probabilities(voice, None) is voice
    assert fuse_probabilities(None, face) is face
