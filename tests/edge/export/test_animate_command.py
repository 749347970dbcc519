"""`lipgate animate`: inputs, batches, output paths and errors."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lipgate.cli import main
from lipgate_edge.export import batch
from lipgate_edge.export.formats import EXPORT_FORMATS
from lipgate_models.lipsync import ENGINES
from tests.support.encoding import encode_speech
from tests.support.speech import encode_pcm, encode_wav, load_speech
from tests.support.waiting import wait_until

SPEECH = load_speech("going-up")
SPEECH_WAV = encode_wav(SPEECH)
ANIMATE_COMMAND = [sys.executable, "-m", "lipgate", "animate"]
PEAK_MEMORY_SCRIPT = r"""
import re, sys, lipgate.cli
for name in ("short.wav", "short.wav", "long.wav"):
    assert lipgate.cli.main(["animate", name, *sys.argv[1:]]) == 0
    print(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.wav").write_bytes(SPEECH_WAV)


def run_animate(command_line):
    return main(["animate", *command_line.split()])


def list_files(directory="."):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def read_lip_gap(landmarks_csv):
    """Return the vertical distance between landmarks 62 and 66 in each frame."""
    rows = np.loadtxt(landmarks_csv, delimiter=",", skiprows=1)
    return (rows[:, 2 + 2 * 66] - rows[:, 2 + 2 * 62])[: len(SPEECH) // 320]


def correlate_lip_gaps(first_csv, second_csv):
    return np.corrcoef(read_lip_gap(first_csv), read_lip_gap(second_csv))[0, 1]


def test_every_encoding_produces_the_motion_of_the_original():
    encodings = "wav16", "wav24", "float", "mu-law", "flac", "mp3", "ogg", "m4a", "webm"
    inputs = {f"{encoding}.wav": encode_speech(encoding, "going-up") for encoding in encodings}
    inputs["one-silent-channel.mp3"] = encode_wav(SPEECH[:, None] * [0, 1])
    for name, content in inputs.items():
        Path(name).write_bytes(content)
    assert run_animate(f"a.wav {' '.join(inputs)} -o out --format landmarks") == 0
    for name in inputs:
        min_correlation = 0.9 if name == "mu-law.wav" else 0.97
        assert correlate_lip_gaps(f"out/{Path(name).stem}.csv", "out/a.csv") > min_correlation, name
    assert Path("out/one-silent-channel.csv").read_bytes() == Path("out/a.csv").read_bytes()


@pytest.mark.parametrize(
    ("audio_bytes", "options"), [(SPEECH_WAV, []), (encode_pcm(SPEECH), ["--rate", "16000"])], ids=["wav", "raw"]
)
def test_standard_input_to_standard_output(audio_bytes, options):
    command = [*ANIMATE_COMMAND, "-", "-o", "-", "-f", "landmarks", *options]
    result = subprocess.run(command, input=audio_bytes, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    run_animate("a.wav -o a.csv")
    np.testing.assert_allclose(read_lip_gap(io.BytesIO(result.stdout)), read_lip_gap("a.csv"), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "min_correlation"),
    [("--runtime onnx", 0.98), *((f"--engine {name}", 0.5) for name in list(ENGINES)[1:])],
)
def test_other_engines_and_runtimes_correlate_with_the_default(options, min_correlation):
    assert run_animate("a.wav -o a.csv") == 0
    assert run_animate(f"a.wav -o b.csv {options}") == 0
    assert correlate_lip_gaps("a.csv", "b.csv") > min_correlation


def test_batch_continues_after_invalid_files_and_reports_each(capsys):
    flac = encode_speech("flac", "notice")
    Path("partial.flac").write_bytes(flac[: len(flac) // 2])
    Path("empty.wav").touch()
    Path("z.wav").write_bytes(SPEECH_WAV)
    assert run_animate("a.wav partial.flac empty.wav missing.wav z.wav -o out -f visemes --plot --json") == 1
    assert list_files("out") == ["a.csv", "a.png", "z.csv", "z.png"]
    assert Path("out/z.csv").read_bytes() == Path("out/a.csv").read_bytes()
    stdout, stderr = capsys.readouterr()
    results = json.loads(stdout)
    assert list(results[0]) == ["input", "output", "seconds", "silent", "error"]
    assert [result["error"] is None for result in results] == [True, False, False, False, True]
    for message in (
        "partial.flac is truncated",
        "empty.wav is empty",
        "cannot read missing.wav",
        "3 of 5 files failed",
    ):
        assert message in stderr


@pytest.mark.parametrize("export_format", EXPORT_FORMATS.values(), ids=EXPORT_FORMATS)
def test_failure_near_the_end_preserves_the_existing_output(export_format):
    Path("partial.flac").write_bytes(encode_speech("flac", "ground-floor")[:-3000])
    output_path = Path("face" + export_format.suffix)
    output_path.write_text("existing")
    assert run_animate(f"partial.flac -o {output_path} -f {export_format.name} --size 64") == 1
    assert list_files() == ["a.wav", output_path.name, "partial.flac"]
    assert output_path.read_text() == "existing"


def test_every_format_accepts_a_ten_sample_input():
    Path("click.wav").write_bytes(encode_wav(SPEECH[8000:8010]))
    for name, export_format in EXPORT_FORMATS.items():
        assert run_animate(f"click.wav -o {name}{export_format.suffix} -f {name} --size 64 --plot") == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_partial_output(signal_number):
    def restore_sigint():  # a shell starts background jobs with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def has_partial_output():
        return any(Path(name).stat().st_size for name in list_files() if name != "a.wav")

    command = [*ANIMATE_COMMAND, "-", "-o", "a.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=restore_sigint) as process:
        process.stdin.write(SPEECH_WAV[:-2])
        process.stdin.flush()
        wait_until(has_partial_output, "a non-empty temporary output file")
        process.send_signal(signal_number)
        assert process.wait(60) == 128 + signal_number
    assert list_files() == ["a.wav"]


def test_silent_input_produces_a_rest_cue_and_a_warning(capsys):
    Path("zeros.wav").write_bytes(encode_wav(np.zeros(16000)))
    assert run_animate("zeros.wav -o zeros.tsv") == 0
    assert Path("zeros.tsv").read_text() == "0.00\tX\n1.00\tX\n"
    assert "zeros.wav is all silence" in capsys.readouterr().err


def test_inputs_that_share_a_stem_get_distinct_outputs():
    for name in ("a.mp3", "de/hello.wav", "en/hello.wav", "B.wav", "b.flac"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(SPEECH_WAV)
    assert run_animate("a.wav ./a.wav a.mp3 de/hello.wav en/hello.wav B.wav b.flac -o out -f fap") == 0
    assert list_files("out") == ["B.wav.fap", "a.mp3.fap", "a.wav.fap", "b.flac.fap", "de/hello.fap", "en/hello.fap"]


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("talk.mp4 -o talk.mp4", "is an input"),
        ("talk.mp4 -o link.mp4", "is an input"),
        ("a.wav talk.mp4 -o .", "is an input"),
        ("a.wav -o me.gif --avatar me.png --plot", "is an input"),
        ("a.wav -o talk.wav -f landmarks", "extension of an audio file"),
        ("a.wav talk.mp4 -o all.mp4", "several inputs need a directory"),
        ("a.wav -o face", "pass --format"),
        ("a.wav -o face.mp4 -f gif", "does not match"),
        ("a.wav -o face.json -f arkit", "use the extension .csv"),
        ("a.wav -o face.CSV -f rhubarb-xml", "use the extension .xml"),
        ("a.wav -o face.mp4 --size 301x200", "even width"),
        ("a.wav -o face.gif --fps 60", "at most 50"),
        ("a.wav -o face.fap --fps 29.97", "whole number"),
        ("a.wav -o face.mp4 --avatar nobody", "no avatar"),
        ("a.wav -o face.csv --expression smug", "unknown expression"),
        ("a.wav -o face.csv --model none.tflite", "none"),
        ("a.wav -o face.csv --plot talk.mp4", ".png"),
        ("a.wav -o a.wav/face.csv", "cannot write"),
    ],
)
def test_usage_error_is_one_line_and_modifies_no_file(command_line, expected_error, capsys):
    Path("talk.mp4").write_bytes(SPEECH_WAV)
    Path("me.png").write_bytes(SPEECH_WAV)
    os.symlink("talk.mp4", "link.mp4")
    assert run_animate(command_line) == 1
    (error_line,) = capsys.readouterr().err.splitlines()
    assert expected_error in error_line
    assert list_files() == ["a.wav", "link.mp4", "me.png", "talk.mp4"]
    assert all(Path(name).read_bytes() == SPEECH_WAV for name in list_files())


def test_named_pipe_is_written_and_not_replaced():
    os.mkfifo("cues")
    read_descriptor = os.open("cues", os.O_RDONLY | os.O_NONBLOCK)
    assert run_animate("a.wav -o cues -f rhubarb-tsv") == 0
    assert os.read(read_descriptor, 5) == b"0.00\t"
    os.close(read_descriptor)


def test_progress_bar_appears_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(batch, "PROGRESS_DELAY_S", 0)
    run_animate("a.wav -o a.csv")
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_animate("a.wav -o a.csv")
    assert "100% |" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["-o a.csv --plot", "-o a.json"])
def test_memory_does_not_grow_with_the_duration(options):
    for name, duration_s in [("short.wav", 70), ("long.wav", 370)]:
        Path(name).write_bytes(encode_wav(np.resize(load_speech("notice", 8000), 8000 * duration_s), 8000))
    stdout = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *options.split()])
    _, short_peak_kb, long_peak_kb = map(int, stdout.split())
    assert long_peak_kb - short_peak_kb < 6000  # the additional samples alone would take 9600 kB


@pytest.mark.parametrize("file_name", ["anna.tflite", "anna.onnx", "anna.npz"])
def test_model_files_are_not_overwritten(file_name, capsys):
    Path(file_name).write_bytes(b"weights")
    assert run_animate(f"a.wav --model anna --format visemes -o {file_name}") == 1
    assert "is an input" in capsys.readouterr().err
    assert Path(file_name).read_bytes() == b"weights"


def test_theme_background_image_is_not_overwritten(capsys):
    Path("lobby.png").write_bytes(b"image")
    Path("custom.toml").write_text('background = { picture = "lobby.png" }')
    assert run_animate("a.wav --avatar custom.toml -o lobby.gif --plot") == 1
    assert "is an input" in capsys.readouterr().err
    assert Path("lobby.png").read_bytes() == b"image"


def test_invalid_theme_colour_is_reported_with_its_format(capsys):
    Path("custom.toml").write_text("face = { glasses = true }")
    assert run_animate("a.wav --avatar custom.toml -o lobby.gif") == 1
    assert 'face.glasses: expected a colour such as "#d6656b"' in capsys.readouterr().err
