"""`lipgate lipread` and `lipgate train lipread`, on synthetic videos."""

import numpy as np
import pytest

from lipgate_models.io import archive
from lipgate_models.lipread import ENGINES, LipReader, MouthClip
from lipgate_models.lipread.enrolment import ARCHIVE_KIND, WordExample, load_examples
from lipgate_models.lipread.vocabulary import DIGITS, GRID_GRAMMAR
from tests.support.face_videos import WORD_SCRIPTS, get_word_model_path, write_face_video, write_word_video
from tests.support.speech import encode_wav, load_speech

PHONE_VIDEO_OPTIONS = [
    {"fps": 15},
    {"fps": 60, "variable_rate": True, "rotated": True},
    {"fps": 30, "blank_frames": (0, 1, 14)},
]


@pytest.fixture
def model_path():
    return get_word_model_path()


@pytest.mark.parametrize("engine", ENGINES)
def test_enrolled_words_are_read_from_phone_videos(engine, model_path, cli, tmp_path):
    expected = [
        (str(write_word_video(tmp_path / f"{text}.mp4", text, speed=0.93, **options)), text)
        for text, options in zip(WORD_SCRIPTS, PHONE_VIDEO_OPTIONS, strict=True)
    ]
    paths = [path for path, _ in expected]
    results = cli.run_command("lipread", *paths, "--model", model_path, "--engine", engine, "--listen", "--json")
    assert [(result["file"], result["text"]) for result in results] == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_shipped_vocabularies_return_only_their_words(engine, cli, tmp_path):
    video_path = write_face_video(tmp_path / "a.mp4", "--aoe-aoe-a--")
    [digit] = cli.run_command("lipread", video_path, "--engine", engine, "--json")
    [sentence] = cli.run_command("lipread", video_path, "--engine", engine, "--vocabulary", "grid", "--json")
    assert list(digit) == ["file", "text", "confidence"]
    assert digit["text"] in DIGITS
    assert all(word in slot for word, slot in zip(sentence["text"].split(), GRID_GRAMMAR, strict=True))
    assert max(digit["confidence"], sentence["confidence"]) <= 0.25  # this is not the training speaker


def test_no_face_or_still_lips_give_empty_text_and_invalid_file_does_not_stop_others(cli, tmp_path):
    audio_path = tmp_path / "audio.wav"
    audio_path.write_bytes(encode_wav(load_speech()))
    blank_path = write_face_video(tmp_path / "blank.mp4", "--", blank_frames=range(9))
    still_path = write_face_video(tmp_path / "still.mp4", "----")
    stderr = cli.run_failing_command("lipread", audio_path, blank_path, still_path, "--json")
    assert "audio.wav has no video track" in stderr
    assert "blank.mp4" in stderr
    assert "no face" in stderr
    assert [(result["text"], result["confidence"]) for result in cli.parse_json_lines()] == [("", 0), ("", 0)]


def test_audio_separates_visually_identical_words_unless_noise_masks_it(model_path):
    examples = load_examples(model_path)
    ambiguous = [example.images for example in examples if example.word == "open the door"]
    distinct = [example.images for example in examples if example.word == "三"]
    clips_by_word = {"going-up": ambiguous, "third-floor": ambiguous, "welcome": distinct}
    audio = {word: load_speech(word) for word in clips_by_word}
    reader = LipReader(
        [
            WordExample.from_clip(word, MouthClip(images), audio[word])
            for word, clips in clips_by_word.items()
            for images in clips
        ]
    )

    assert reader.read_clip(MouthClip(ambiguous[1])).confidence <= 0.5
    for word in ("going-up", "third-floor"):
        assert reader.read_clip(MouthClip(ambiguous[1]), 0.1 * audio[word]).text == word

    speech = audio["going-up"]
    noise = np.random.default_rng(0).normal(0, 10 * speech.std(), len(speech))
    assert reader.read_clip(MouthClip(distinct[1]), (speech + noise).astype(np.float32)).text == "welcome"
    still_clip = MouthClip(ambiguous[1][:1].repeat(30, 0))
    assert not reader.read_clip(still_clip, noise.astype(np.float32)).text
    clip_after_word = MouthClip(distinct[1][:6], start_time=3, face_fraction=0.2)
    assert reader.read_clip(clip_after_word, speech).text == "going-up"


def test_invalid_training_directory_is_reported_and_existing_model_is_kept(model_path, cli, tmp_path):
    output_path = tmp_path / "words.npz"
    output_path.write_bytes(model_path.read_bytes())
    directory = tmp_path / "clips"
    command = ["train", "lipread", directory, "-o", output_path]

    video_path = write_word_video(directory / "up/1.mp4", "up")
    assert "at least two" in cli.run_failing_command(*command)
    (directory / "down").mkdir()
    assert "down contains no clips" in cli.run_failing_command(*command)
    write_face_video(directory / "down/1.mp4", "---")
    assert "1.mp4 shows lips that do not move" in cli.run_failing_command(*command)
    assert output_path.read_bytes() == model_path.read_bytes()
    for model_kind in ("lipread", "emotion"):
        assert "would overwrite" in cli.run_failing_command("train", model_kind, directory, "-o", video_path)


def test_invalid_model_file_is_rejected(model_path, cli, tmp_path, monkeypatch):
    (tmp_path / "truncated.npz").write_bytes(model_path.read_bytes()[:999])
    np.savez(tmp_path / "pickled.npz", kind=np.array(ARCHIVE_KIND, object), version=1)
    for filename in ("truncated.npz", "pickled.npz"):
        assert f"{filename} is damaged" in cli.run_failing_command("lipread", "a.mp4", "--model", tmp_path / filename)
    assert "not a model for emotion" in cli.run_failing_command("emotion", "a.mp4", "--model", model_path)
    monkeypatch.setattr(archive, "FORMAT_VERSION", 0)
    assert "upgrade lipgate" in cli.run_failing_command("lipread", "a.mp4", "--model", model_path)
