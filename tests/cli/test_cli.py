"""Exit statuses, error reporting and lazy imports of the `lipgate` command."""

import subprocess
import sys

import pytest

import lipgate
from lipgate.cli import COMMAND_SUMMARIES, main
from lipgate.commands import models as models_command
from lipgate.commands._file_results import print_file_results
from lipgate_errors import InputError, LipgateError, ResourceError


def run_command_raising(error, monkeypatch):
    def raise_error(_args):
        raise error

    monkeypatch.setattr(models_command, "run_command", raise_error)
    return main(["models"])


@pytest.mark.parametrize("error_type", [LipgateError, InputError, ResourceError, OSError, TimeoutError])
def test_user_error_is_printed_as_one_line(error_type, monkeypatch, capsys):
    assert run_command_raising(error_type("the cause"), monkeypatch) == 1
    assert capsys.readouterr() == ("", "lipgate: the cause\n")


@pytest.mark.parametrize("error_type", [ValueError, KeyError, RuntimeError])
def test_internal_error_propagates(error_type, monkeypatch):
    with pytest.raises(error_type):
        run_command_raising(error_type("a bug"), monkeypatch)


def test_keyboard_interrupt_exits_silently(monkeypatch, capsys):
    assert run_command_raising(KeyboardInterrupt(), monkeypatch) == 130
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("dance", "invalid choice: 'dance'"),
        ("animate a.wav -o a.csv --fps fast", "'fast' is not a number"),
        ("animate a.wav -o a.csv --fps nan", "nan is not between 1 and 240"),
        ("animate a.wav -o a.mp4 --size 9x9", "64 to 4096 pixels, not 9x9"),
        ("gateway enrol boiler --position 1", "'1' is not two or three numbers"),
        ("train emotion clips -o model --steps 0", "'0' is not a positive integer"),
    ],
)
def test_usage_error_is_printed_as_one_line(command_line, expected_message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command_line.split())
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    "command_line",
    [
        "animate corrupt -o out.csv",
        "stream corrupt",
        "say corrupt --to panel",
        "phrases --key corrupt -o phrases",
        "edge --config corrupt",
        "edge --key corrupt",
        "node --config corrupt",
        "node --key corrupt",
        "replay corrupt",
        "lipread corrupt",
        "lipread video.mp4 --model corrupt",
        "emotion corrupt",
        "emotion audio.wav --model corrupt",
        "gateway --dir site restore corrupt --new-machine",
        "models fetch --folder weights --wheel corrupt",
        "demo --avatar corrupt",
    ],
)
def test_corrupt_input_file_is_a_user_error(command_line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corrupt").write_bytes(b"\xff\x00not a valid file\n" * 40)
    assert main(command_line.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("lipgate: ")
    assert "corrupt" in line


def test_file_loop_continues_after_a_user_error_but_not_after_a_bug(capsys):
    def process_file(file_name):
        if file_name == "invalid":
            raise InputError("invalid file")
        return str(int(file_name))

    assert print_file_results(["invalid", "1"], process_file) == 1
    assert capsys.readouterr() == ("1\n", "lipgate: invalid file\n")
    with pytest.raises(ValueError, match="invalid literal"):
        print_file_results(["bug"], process_file)


def test_lipgate_error_is_exported():
    assert lipgate.LipgateError is LipgateError


def test_help_imports_no_heavy_library():
    script = f"""
import contextlib, sys, lipgate.cli
for command in [[], *([name] for name in {list(COMMAND_SUMMARIES)})]:
    with contextlib.suppress(SystemExit):
        lipgate.cli.main([*command, "--help"])
sys.exit(" ".join({{"numpy", "av", "aiohttp", "asyncio", "cryptography", "PIL"}} & sys.modules.keys()) or None)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
