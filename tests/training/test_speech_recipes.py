"""The lip-sync recipes, for a few steps, through `lipgate train`, on corpora that are made up here."""

import re

import numpy as np
import pytest
import torch

from lipgate import LipSync
from lipgate.cli import main
from lipgate_models.lipsync.engine import DEFAULT_MODEL_PATH
from lipgate_models.lipsync.training import corpus, espeak, fit, validation, weights
from lipgate_models.lipsync.training.clips import Label
from lipgate_models.lipsync.training.network import LipSyncNetwork
from lipgate_models.lipsync.training.phones import PHONES
from lipgate_models.lipsync.training.tuning import tune_to_tracks
from lipgate_models.patterns.training import isodata
from lipgate_models.rig import SPEECH_CHANNEL_COUNT
from lipgate_models.training import slimming
from tests.support.faces import make_head_image
from tests.support.programs import require_program
from tests.support.speech import encode_wav, load_speech

pytestmark = pytest.mark.timeout(900)
TEXTS = {"going-down": "doors closing going down", "third-floor": "third floor meeting rooms print shop and library"}


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def render_video(audio, video, portrait):
    audio = write_file(portrait.with_name("line.wav"), encode_wav(audio))
    assert (
        main(["animate", str(audio), "--avatar", str(portrait), "--size", "224", "--fps", "25", "-o", str(video)]) == 0
    )
    return video


@pytest.fixture(scope="module")
def portrait(tmp_path_factory):
    make_head_image().save(file := tmp_path_factory.mktemp("portrait") / "me.png")
    return file


@pytest.fixture(scope="module")
def directories(tmp_path_factory, portrait):
    require_program("espeak-ng"), require_program("fluidsynth")
    data_directory, work_directory = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("work")
    for source in ("librispeech", "speechocean", "grid"):
        names = {f"{speaker}/{line}": line for speaker in ("a", "b") for line in TEXTS} | {"s2/scored": "going-down"}
        for name, line in names.items():
            if source == "grid":
                render_video(load_speech(line), data_directory / source / f"{name}.mp4", portrait)
            else:
                write_file(data_directory / source / f"{name}.wav", encode_wav(load_speech(line)))
        rows = "".join(f"{name}\t{TEXTS[line]}\n" for name, line in names.items())
        write_file(data_directory / source / "text.tsv", f"clip\ttext\n{rows}".encode())
    for actor in range(8):
        write_file(data_directory / f"crema-d/{actor}/{actor}_DOWN_NEU_XX.wav", encode_wav(load_speech("going-down")))
        write_file(
            data_directory / f"noise/hiss/{actor}.wav", encode_wav(np.random.default_rng(actor).normal(0, 0.1, 16000))
        )
    corpus.load_corpus(data_directory, work_directory, synthetic_count=30)
    return data_directory, work_directory


def test_the_corpus_is_aligned_and_split_by_speaker(directories):
    loaded = corpus.load_corpus(*directories)
    training, held_out = ({clip.speaker for clip in part["librispeech"]} for part in vars(loaded).values())
    assert len(training) == len(held_out) == 1 and training | held_out == {"a", "b"}
    phones = loaded.training["librispeech"][0].labels[:, Label.PHONE].astype(int)
    assert "G OW IH NG D AW N" in " ".join(PHONES[phone] for phone in phones[np.diff(phones, prepend=0) != 0])
    assert loaded.training["grid"][0].labels[:, Label.GAP].std() > 0.1


def test_mandarin_is_spoken_with_its_phones():
    require_program("espeak-ng")
    assert [phone for *_, phone in espeak.synthesise_text("ba1 ma3", "cmn-latn-pinyin")[1] if phone != "SIL"][::2] == [
        "P",
        "M",
    ]


@pytest.mark.parametrize(("recipe", "engine"), [("lipsync", "network"), ("patterns", "patterns")])
def test_a_recipe_makes_a_model_that_both_runtimes_run(directories, tmp_path, recipe, engine):
    data_directory, work_directory = map(str, directories)
    model_path = tmp_path / "made.v1"
    assert (
        main(
            [
                "train",
                recipe,
                "--data",
                data_directory,
                "--work",
                work_directory,
                "--steps",
                "40",
                "-o",
                str(model_path),
            ]
        )
        == 0
    )
    lite, onnx = (
        LipSync(engine=engine, runtime=name, model=model_path).push_motion(load_speech()) for name in ("litert", "onnx")
    )
    assert lite.std() > 0.01
    assert np.abs(lite - onnx).mean() < 0.01


def test_the_shipped_files_are_one_network():
    trained = fit.predict_motion(weights.load_checkpoint(DEFAULT_MODEL_PATH)[0], load_speech())
    assert (
        np.abs(
            validation.load_animator(DEFAULT_MODEL_PATH)(load_speech())[: len(trained), :SPEECH_CHANNEL_COUNT] - trained
        ).mean()
        < 0.004
    )


def test_slimming_removes_dead_channels_and_changes_nothing():
    network = LipSyncNetwork()
    for group in network.get_channel_groups():
        group.norm.weight.data[::2] = 0
    before = fit.run_network(network, load_speech()).shape
    slimming.prune_channels(network.get_channel_groups(), 0.01)
    assert [len(group.producer.weight) for group in network.get_channel_groups()] == [88, 104, 80]
    torch.testing.assert_close(fit.run_network(network, load_speech()).shape, before)


def test_isodata_finds_clusters_that_are_there():
    centres = np.array([[0, 0], [0, 3], [3, 0], [3, 3], [9, 9]], np.float32)
    points = centres.repeat(100, 0) + np.random.default_rng(0).normal(0, 0.1, (500, 2)).astype(np.float32)
    found = isodata.find_clusters(
        points, isodata.IsodataSettings(target_cluster_count=8, split_above=0.3, merge_below=1)
    )
    assert sorted(found.round().tolist()) == centres.tolist()


def test_tuning_learns_a_speakers_habit(tmp_path):
    audio = np.concatenate([load_speech("notice"), load_speech("welcome"), load_speech("third-floor")])
    baseline = validation.load_animator(DEFAULT_MODEL_PATH)(audio)[:, :3]
    before, after = tune_to_tracks(audio, baseline * np.float32([1.2, 1, -1]), tmp_path / "mine")
    assert after < before / 2
    assert np.corrcoef(validation.load_animator(tmp_path / "mine")(audio)[:, 2], baseline[:, 2])[0, 1] < -0.8


def test_tuning_from_video_prints_its_errors_or_asks_for_more(tmp_path, portrait, capsys):
    short = str(render_video(load_speech("third-floor"), tmp_path / "short.mp4", portrait))
    assert main(["train", "lipsync", short, "-o", str(tmp_path / "mine")]) == 1
    assert "20 s are needed" in capsys.readouterr().err
    assert main(["train", "lipsync", *[short] * 7, "-o", str(tmp_path / "mine")]) == 0
    before, after = map(float, re.findall(r"0\.\d+", capsys.readouterr().out.splitlines()[-1]))
    assert after < before
