import json
import shutil

import numpy as np
import pytest

from lipgate.cli import main
from lipgate_edge.avatar import load_avatar
from tests.compatibility.snapshot import FIXTURES_DIRECTORY

JAW_CHANNEL = 0
GAP_CHANNEL = 1
CHANNEL_COUNT = 19


@pytest.fixture
def run_json(capsys):
    """Return a function that runs a command with --json and returns its first JSON value."""

    def run_command(*arguments, exit_status=0):
        capsys.readouterr()
        actual_status = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert actual_status == exit_status, output.err
        return json.JSONDecoder().raw_decode(output.out)[0]

    return run_command


@pytest.fixture
def gateway_directory(tmp_path):
    """A writable copy of the directory of a stopped gateway."""
    return shutil.copytree(FIXTURES_DIRECTORY / "gateway", tmp_path / "gateway")


@pytest.fixture
def run_gateway(run_json, gateway_directory):
    """Return a function that runs a `lipgate gateway` action on `gateway_directory`."""

    def run_action(*arguments, exit_status=0):
        return run_json("gateway", "--dir", gateway_directory, *arguments, exit_status=exit_status)

    return run_action


@pytest.fixture
def render_thumbnail():
    """Return a function that renders an avatar with an open mouth and returns the mean RGB of 4x4 blocks."""

    def render_avatar(source):
        motion = np.zeros(CHANNEL_COUNT, np.float32)
        motion[[JAW_CHANNEL, GAP_CHANNEL]] = 0.8
        image = load_avatar(source, (240, 240)).render(motion)
        return image.reshape(4, 60, 4, 60, 3).mean((1, 3)).round(1).ravel().tolist()

    return render_avatar
