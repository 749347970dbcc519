"""The options of every command, and the field names of their --json output."""

import argparse
from itertools import permutations

import numpy as np
import pytest

from lipgate.cli import main
from tests.compatibility.snapshot import FIXTURES_DIRECTORY, assert_matches_snapshot, get_field_names, to_key_set

COMMANDS = "demo animate stream say phrases edge gateway node simulate replay lipread emotion train models doctor"


def describe_parser(parser):
    """Return what a caller can depend on: flags, arity, defaults and choices, but not help text or destinations."""
    description = {}
    positional_count = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            description["subcommands"] = {name: describe_parser(child) for name, child in action.choices.items()}
        elif not isinstance(action, argparse._HelpAction):
            properties = {
                "nargs": action.nargs,
                "default": action.default,
                "const": action.const,
                "required": action.required,
                "repeatable": isinstance(action, argparse._AppendAction),
                "choices": action.choices and to_key_set(action.choices),
            }
            description |= dict.fromkeys(action.option_strings or [f"positional {positional_count}"], properties)
            positional_count += not action.option_strings
    return description


@pytest.mark.parametrize("command", COMMANDS.split())
def test_command_options(command, monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert_matches_snapshot(f"options-{command}", describe_parser(parsers[0]))


def test_version_option(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.startswith("lipgate ")


def test_media_commands_json_fields(run_json, tmp_path):
    raw_path = tmp_path / "tone.raw"
    raw_path.write_bytes((8000 * np.sin(np.arange(3200) / 5)).astype("<i2").tobytes())
    fields = "jaw,visemes,blendshapes,landmarks,faps,rig"
    outputs = {
        "animate": run_json("animate", raw_path, "--rate", 16000, "-o", tmp_path / "tone.csv"),
        "stream": run_json("stream", raw_path, "--rate", 16000, "--fields", fields),
        "emotion": run_json("emotion", FIXTURES_DIRECTORY / "word.mp4", "--timeline"),
        "models": run_json("models"),
    }
    assert_matches_snapshot("json-media", get_field_names(outputs))


def test_simulate_json_fields(run_json):
    result = run_json("simulate", "--nodes", 30, "--rounds", 140, "--compromised", 0.45, "--seed", 0)
    assert_matches_snapshot("json-simulate", get_field_names(result))


def test_replay_json_fields(run_json, tmp_path):
    rows = ["t,observer,sender,rssi_dbm"]
    for round_index in range(80):
        for sender, observer in permutations("abcdef", 2):
            rssi_dbm = -55 if sender == "a" and round_index >= 50 else -70
            rows.append(f"{60 * round_index},{observer},{sender},{rssi_dbm}")
    (tmp_path / "links.csv").write_text("\n".join(rows))
    assert_matches_snapshot("json-replay", get_field_names(run_json("replay", tmp_path / "links.csv")))


def test_gateway_actions_json_fields(run_json, run_gateway, tmp_path):
    outputs = {
        "init": run_json("gateway", "--dir", tmp_path / "new", "init"),
        "enrol": run_gateway("enrol", "boiler"),
        "status": run_gateway("status", exit_status=1),
        "token": run_gateway("token"),
        "backup": run_gateway("backup", tmp_path / "backup"),
        "restore": run_gateway("restore", tmp_path / "backup"),
    }
    assert_matches_snapshot("json-gateway", get_field_names(outputs))
