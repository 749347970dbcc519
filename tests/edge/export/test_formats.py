"""The content of each export format."""

import json
import re
from itertools import pairwise
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from lipgate.cli import main
from lipgate_edge.avatar import load_avatar
from lipgate_edge.export.curves import format_csv_rows
from lipgate_edge.export.motion_source import resample_motion
from lipgate_models.face import blendshapes, faps, landmarks, mouth_shapes, visemes
from lipgate_models.lipsync import LipSync
from lipgate_models.media import read_audio, video_frames
from lipgate_models.rig import Channel
from tests.support.speech import encode_wav, load_speech

SPEECH = load_speech("ground-floor")
SPEECH_DURATION_S = len(SPEECH) / 16000


@pytest.fixture(scope="module")
def audio_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "Tom & Jerry's line.wav"
    path.write_bytes(encode_wav(SPEECH))
    return path


@pytest.fixture(scope="module")
def motion(audio_path):
    lip_sync = LipSync(16000)
    return np.concatenate([lip_sync.push_motion(read_audio(audio_path)[0]), lip_sync.flush_motion()])


@pytest.fixture
def export_file(audio_path, tmp_path):
    def export_file(file_name, *options):
        assert main(["animate", str(audio_path), "-o", str(tmp_path / file_name), *options]) == 0
        return tmp_path / file_name

    return export_file


def read_csv(path, **options):
    header = path.read_text().partition("\n")[0].split(",")
    return header, np.loadtxt(path, delimiter=",", skiprows=1, **options)


def render_expected_frames(motion, fps, size):
    avatar = load_avatar(size=size)
    resampled = np.concatenate(list(resample_motion([motion], fps)))
    return np.array([avatar.render(frame).copy() for frame in resampled], float)


def estimate_frame_lag(frames, expected_frames):
    return min((-1, 0, 1), key=lambda shift: np.square(np.roll(frames, shift, 0) - expected_frames).mean())


@given(st.lists(st.floats(-3, 3, width=32), min_size=1, max_size=20))
def test_csv_values_have_four_decimal_places(values):
    prefix, *cells = format_csv_rows([b"t"], np.array([values], np.float32)).decode().removesuffix("\n").split(",")
    assert prefix == "t"
    assert [float(cell) for cell in cells] == pytest.approx(values, abs=0.000051)


def test_landmarks_match_the_model_frames(export_file, motion):
    header, rows = read_csv(export_file("face.csv"))
    assert header[:4] + header[-1:] == ["t", "x0", "y0", "x1", "y67"]
    np.testing.assert_allclose(rows[:, 0], np.arange(len(motion)) / 50)
    np.testing.assert_allclose(rows[:, 1:].reshape(-1, 68, 2), landmarks.compute_landmarks(motion), atol=1e-3)


def test_viseme_weights_sum_to_one(export_file):
    header, rows = read_csv(export_file("face.csv", "--format", "visemes"))
    assert header == ["t", *visemes.NAMES]
    np.testing.assert_allclose(rows[:, 1:].sum(1), 1, atol=1e-3)
    assert len(set(rows[:, 1:].argmax(1))) > 6


@pytest.mark.parametrize(("fps", "second_timecode"), [(60, "00:00:00:01.000"), (24, "00:00:00:02.500")])
def test_arkit_has_the_live_link_face_layout(export_file, fps, second_timecode):
    path = export_file("face.csv", "--format", "arkit", "--fps", str(fps))
    header, rows = read_csv(path, usecols=range(1, 63))
    assert header[:3] + header[-2:] == ["Timecode", "BlendShapeCount", "EyeBlinkLeft", "RightEyePitch", "RightEyeRoll"]
    assert len(header) == 63
    assert set(rows[:, 0]) == {61}
    assert rows[:, 1 + blendshapes.NAMES.index("jawOpen")].max() > 0.2
    timecodes = [line.partition(",")[0] for line in path.read_text().splitlines()[1:]]
    assert timecodes[1] == second_timecode
    assert timecodes[2 * fps] == "00:00:02:00.000"


def test_curves_have_head_rotation_only_with_idle_animation(export_file):
    def export_head_rotations(*options):
        _, rotations = read_csv(export_file("face.csv", "--format", "arkit", *options), usecols=range(54, 57))
        return rotations

    assert not export_head_rotations().any()
    assert export_head_rotations("--life").any()


def test_fap_has_the_dialect_of_xface_and_greta(export_file, motion):
    header, *lines = export_file("face.fap").read_text().splitlines()
    assert header == f"2.1 Tom___Jerry_s_line 25 {len(lines) // 2}"
    (mask,) = {tuple(map(int, line.split())) for line in lines[::2]}
    assert len(mask) == 68
    assert mask[:3] == (0, 0, 1)
    rows = np.array([[int(value) for value in line.split()] for line in lines[1::2]])
    assert rows.shape == ((len(motion) + 1) // 2, 1 + sum(mask))
    assert rows[:, 0].tolist() == list(range(len(rows)))
    assert np.median(np.abs(rows[:, 1] - faps.compute_faps(motion[::2])[:, 0])) <= 0.5


def test_all_rhubarb_formats_contain_the_same_cues(export_file, audio_path, motion):
    rows = [line.split("\t") for line in export_file("face.tsv").read_text().splitlines()]
    duration_s = int(SPEECH_DURATION_S * 100) / 100
    assert rows[0][0] == "0.00"
    assert rows[-1] == [f"{duration_s:.2f}", "X"]
    cues = [(float(start), float(end), shape) for (start, shape), (end, _) in pairwise(rows)]
    shapes = [shape for _, _, shape in cues]
    assert min(end - start for start, end, _ in cues[:-1]) > 0.079
    assert all(shape != next_shape for shape, next_shape in pairwise(shapes))
    assert len(set(shapes)) >= 6
    closure_times = np.flatnonzero(mouth_shapes.detect_closures(motion)) / 50
    assert len(closure_times)
    assert all(any(start - 0.021 <= t <= end for start, end, shape in cues if shape == "A") for t in closure_times)

    document = json.loads(export_file("face.json").read_text())
    assert document["metadata"] == {"soundFile": str(audio_path), "duration": duration_s}
    assert [tuple(cue.values()) for cue in document["mouthCues"]] == cues

    root = ElementTree.parse(export_file("face.xml")).getroot()
    assert (root.tag, root.findtext("metadata/soundFile")) == ("rhubarbResult", str(audio_path))
    assert [(float(cue.get("start")), float(cue.get("end")), cue.text) for cue in root.find("mouthCues")] == cues

    header, *keyframes = export_file("face.dat").read_text().splitlines()
    assert header == "MohoSwitch1"
    assert keyframes[:-1] == [f"{1 + round(start * 100) * 24 // 100} {shape}" for start, _, shape in cues]


@pytest.mark.parametrize("fps", [1, 6])
def test_dat_at_a_low_frame_rate_keeps_closures_and_duration(export_file, fps):
    cues = map(str.split, export_file("face.tsv", "--extended-shapes", "X").read_text().splitlines())
    closure_frames = {1 + int(float(start) * fps) for start, shape in cues if shape == "A"}
    assert closure_frames
    dat_path = export_file("face.dat", "--fps", str(fps), "--preston-blair", "--extended-shapes", "X")
    keyframes = [(int(frame), name) for frame, name in map(str.split, dat_path.read_text().splitlines()[1:])]
    frame_numbers, names = zip(*keyframes, strict=True)
    assert np.diff(frame_numbers).min() >= 1
    assert frame_numbers[-1] <= 2 + SPEECH_DURATION_S * fps
    assert {frame for frame, name in keyframes if name == "MBP"} == closure_frames
    assert set(names) <= {"MBP", "etc", "E", "AI", "O", "U", "rest"}


@given(st.floats(1, 240), st.integers(0, 199), st.integers(1, 40))
def test_resampling_keeps_a_one_frame_closure_at_any_rate_and_block_size(fps, closure_index, block_count):
    motion = np.tile(visemes.POSES["aa"], (300, 1))
    motion[closure_index] = visemes.POSES["PP"]
    motion[:, Channel.BROW] = np.linspace(0, 1, 300)
    frames = np.concatenate(list(resample_motion(np.array_split(motion, block_count), fps)))
    assert len(frames) == pytest.approx(6 * fps, abs=1)
    assert frames[:, Channel.GAP].min() == 0
    assert frames[:, Channel.GAP].argmin() == pytest.approx(closure_index / 50 * fps, abs=0.51)
    expected_brow = np.minimum(np.arange(len(frames)) / fps * 50 / 299, 1)
    np.testing.assert_allclose(frames[:, Channel.BROW], expected_brow, atol=1e-5)


def test_mp4_contains_the_avatar_the_audio_and_the_synthetic_media_comment(export_file, motion):
    path = export_file("face.mp4", "--size", "160x120", "--no-life")
    with av.open(str(path)) as container:
        assert "Synthetic" in container.metadata["comment"]
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    times, frames = map(np.array, zip(*video_frames(path), strict=True))
    expected_frames = render_expected_frames(motion, 30, (160, 120))
    np.testing.assert_allclose(times, np.arange(len(expected_frames)) / 30, atol=1e-3)
    assert np.abs(frames - expected_frames).mean() < 4
    assert estimate_frame_lag(frames, expected_frames) == 0
    assert np.corrcoef(read_audio(path, resample=16000)[0][: len(SPEECH)], SPEECH)[0, 1] > 0.98


def test_gif_loops_and_has_the_duration_of_the_audio(export_file, motion):
    with Image.open(export_file("face.gif", "--size", "128", "--fps", "30", "--no-life")) as gif:
        assert gif.info["loop"] == 0
        assert b"Synthetic" in gif.info["comment"]
        decoded = [(frame.info["duration"], np.array(frame.convert("RGB"))) for frame in ImageSequence.Iterator(gif)]
    durations_ms, frames = map(np.array, zip(*decoded, strict=True))
    expected_frames = render_expected_frames(motion, 30, (128, 128))
    assert durations_ms.sum() / 1000 == pytest.approx(SPEECH_DURATION_S, abs=0.06)
    assert np.abs(frames - expected_frames).mean() < 4
    assert estimate_frame_lag(frames, expected_frames) == 0


def test_plot_shows_the_waveform_and_curves_only_during_speech(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_wav(np.concatenate([np.zeros(len(SPEECH)), SPEECH])))
    assert main(["animate", str(tmp_path / "a.wav"), "-o", str(tmp_path / "a.tsv"), "--plot"]) == 0
    is_dark = np.array(Image.open(tmp_path / "a.png").convert("L")) < 190
    for panel in (is_dark[50:90], is_dark[160:235]):  # the rows above zero in the waveform and lip gap panels
        assert not panel[:, 120:800].any()
        assert panel[:, 860:].any(0).mean() > 0.2


def test_control_character_in_a_file_name_produces_valid_xml(tmp_path):
    (tmp_path / "a\x01.wav").write_bytes(encode_wav(SPEECH[:8000]))
    assert main(["animate", str(tmp_path / "a\x01.wav"), "-o", str(tmp_path / "a.xml")]) == 0
    assert re.search(r"a\?\.wav$", ElementTree.parse(tmp_path / "a.xml").findtext("metadata/soundFile"))
