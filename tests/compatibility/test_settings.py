"""Every documented TOML setting. Unknown settings are rejected, so a file that loads proves its keys exist."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from lipgate.cli import main
from tests.compatibility.snapshot import FIXTURES_DIRECTORY, assert_matches_snapshot

SETTINGS_DIRECTORY = FIXTURES_DIRECTORY / "settings"
PIXEL_TOLERANCE = 1.5
EDGE_CHOICES = {
    "log": "debug info warning error",
    "speaker.kind": "device browser none",
    "screen.kind": "auto fullscreen window browser none",
    "lips.engine": "network patterns",
    "lips.runtime": "litert onnx",
    "camera.kind": "picamera2 usb",
}


def check_edge_settings(path):
    return main(["edge", "--check", "--config", str(path), "--key", str(FIXTURES_DIRECTORY / "lobby.key")])


def test_gateway_settings(run_gateway, gateway_directory):
    shutil.copy(SETTINGS_DIRECTORY / "gateway.toml", gateway_directory)
    (gateway_directory / "ca.pem").write_text(json.loads((FIXTURES_DIRECTORY / "lobby.key").read_text())["ca"])
    status = run_gateway("status", exit_status=1)
    assert (status["prefix"], status["round_seconds"]) == ("campus/north", 30)
    assert status["brokers"] == ["mqtts://broker.example:8883"]


def test_edge_settings():
    assert check_edge_settings(SETTINGS_DIRECTORY / "edge.toml") == 0


@pytest.mark.parametrize("setting", EDGE_CHOICES)
def test_edge_setting_choices(setting, tmp_path):
    for choice in EDGE_CHOICES[setting].split():
        (tmp_path / "edge.toml").write_text(f'{setting} = "{choice}"')
        assert check_edge_settings(tmp_path / "edge.toml") == 0


def test_edge_avatar_path_setting(tmp_path):
    (tmp_path / "edge.toml").write_text('avatar.path = "me.jpg"')
    assert check_edge_settings(tmp_path / "edge.toml") == 0


def test_node_settings(run_gateway, gateway_directory):
    run_gateway("bundles", "n1")
    settings_path = shutil.copy(SETTINGS_DIRECTORY / "node.toml", gateway_directory)
    (gateway_directory / "readings.jsonl").touch()
    command = [sys.executable, "-m", "lipgate", "node", "--config", settings_path]
    subprocess.run(command, check=True, cwd=gateway_directory)


def test_theme_settings(render_thumbnail, tmp_path):
    Image.new("RGB", (64, 64), "#406020").save(tmp_path / "lobby.png")
    theme_path = shutil.copy(SETTINGS_DIRECTORY / "theme.toml", tmp_path)
    assert_matches_snapshot("theme", render_thumbnail(theme_path), PIXEL_TOLERANCE)


def test_artwork_settings(render_thumbnail, tmp_path):
    Image.new("RGBA", (240, 240)).save(tmp_path / "base.png")
    for name in "A", "B", "C", "D", "E", "F", "blink":
        Image.new("RGB", (40, 20), "red").save(tmp_path / f"{name}.png")
    shutil.copy(SETTINGS_DIRECTORY / "artwork.toml", tmp_path)
    assert_matches_snapshot("artwork", render_thumbnail(tmp_path), PIXEL_TOLERANCE)
