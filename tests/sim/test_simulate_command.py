import json

import pytest

from lipgate.cli import main


def run_simulate(capsys, *options):
    assert main(["simulate", "--nodes", "25", "--rounds", "80", "--attack", "flood", *map(str, options)]) == 0
    return capsys.readouterr().out


def test_command_is_deterministic_and_writes_a_report(capsys, tmp_path):
    output = run_simulate(capsys, "--json", "--report", tmp_path / "run.html")
    assert output == run_simulate(capsys, "--json") != run_simulate(capsys, "--json", "--seed", 1)
    summary = json.loads(output)
    assert [summary[key] for key in ("compromised", "detected", "honest", "falsely_accused")] == [2, 2, 23, 0]
    assert 0 < summary["delay"] <= summary["longest_delay"] < 25
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 4
    assert all(attack["reason"] in page for attack in summary["attacks"])
    assert "Detected 2 of 2 attacks" in run_simulate(capsys)


@pytest.mark.parametrize(
    "options", ["--nodes 2 --attack none --rounds 5", "--nodes 3 --loss 0.95 --compromised 0.9 --strength random"]
)
def test_smallest_fleets_run(options, tmp_path):
    assert main(["simulate", *options.split(), "--report", str(tmp_path / "run.html")]) == 0


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ("--loss 30", "loss must be from 0 to 0.95"),
        ("--loss nan", "loss must be"),
        ("--attack jam", "not one of falsify"),
        ("--strength 3", "name one attack"),
        ("--rounds 10", "rounds must be from 60"),
        ("--report nowhere/run.html", "directory"),
    ],
)
def test_invalid_option_is_named(capsys, options, expected_error):
    assert main(["simulate", *options.split()]) == 1
    assert expected_error in capsys.readouterr().err
