"""Models that users trained with release 0.1.0 must give the same results."""

from pathlib import Path

import pytest

import lipgate_models
from lipgate import LipSync
from lipgate_models.media import read_audio
from tests.compatibility.snapshot import FIXTURES_DIRECTORY, assert_matches_snapshot

MODELS_DIRECTORY = FIXTURES_DIRECTORY / "models"
VIDEO_PATH = FIXTURES_DIRECTORY / "word.mp4"
# Quantised kernels round differently on each CPU architecture.
MOTION_TOLERANCE = 0.03
PROBABILITY_TOLERANCE = 0.05
PIXEL_TOLERANCE = 1.5


@pytest.mark.parametrize(
    ("model_name", "engine", "runtime"),
    [("tuned", "network", "litert"), ("patterns", "patterns", "litert"), ("patterns", "patterns", "onnx")],
)
def test_lip_sync_model(model_name, engine, runtime):
    samples, sample_rate = read_audio(VIDEO_PATH)
    lip_sync = LipSync(sample_rate=sample_rate, engine=engine, runtime=runtime, model=MODELS_DIRECTORY / model_name)
    motion = lip_sync.push_motion(samples)
    statistics = {"mean": motion.mean(0).tolist(), "deviation": motion.std(0).tolist()}
    assert_matches_snapshot(f"model-{model_name}", statistics, MOTION_TOLERANCE)


@pytest.mark.parametrize(
    ("model_name", "engine", "options"),
    [("words.npz", "network", ["--listen"]), ("words.npz", "dhmm", []), ("lipread", "dhmm", [])],
)
def test_lip_reading_model(model_name, engine, options, run_json):
    result = run_json("lipread", VIDEO_PATH, "--model", MODELS_DIRECTORY / model_name, "--engine", engine, *options)
    assert result.pop("file") == str(VIDEO_PATH)
    assert_matches_snapshot(f"model-{Path(model_name).stem}-{engine}", result, PROBABILITY_TOLERANCE)


def test_emotion_model(run_json):
    result = run_json("emotion", VIDEO_PATH, "--model", MODELS_DIRECTORY / "emotions.npz")
    del result["file"]
    assert_matches_snapshot("model-emotions", result, PROBABILITY_TOLERANCE)


def test_personal_avatar(render_thumbnail):
    assert_matches_snapshot("model-avatar", render_thumbnail(MODELS_DIRECTORY / "personal.avatar"), PIXEL_TOLERANCE)


@pytest.mark.parametrize(
    "file_names",
    [
        "eye.tflite eye-memory.tflite ear.tflite ear-memory.tflite dhmm-digits.npz dhmm-grid.npz",
        "voice.tflite face.tflite forests.npz",
    ],
)
def test_weights_directory_file_names(file_names):
    """A directory that `train --data` wrote replaces the shipped one, so both must use the same file names."""
    shipped_names = {path.name for path in Path(lipgate_models.__file__).parent.rglob("weights/*")}
    assert set(file_names.split()) <= shipped_names
