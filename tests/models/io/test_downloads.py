import json
import zipfile

import pytest

from lipgate_errors import InputError, ResourceError
from lipgate_models.io.downloads import (
    DETECTOR_WEIGHTS,
    DIRECTORY_VARIABLE,
    DOWNLOADABLE_WEIGHTS,
    MESH_WEIGHTS,
    fetch_weights,
    get_default_directory,
    locate_weights,
)


def write_wheel(directory, corrupt=False):
    """Write a minimal mediapipe wheel that contains the real weights."""
    path = directory / "mediapipe-0.10.21-cp311-cp311-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        dist_info = "mediapipe-0.10.21.dist-info"
        wheel.writestr(f"{dist_info}/METADATA", "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21\n")
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\n")
        for weights in DOWNLOADABLE_WEIGHTS:
            content = locate_weights(weights).read_bytes()
            wheel.writestr(weights.wheel_member, content + b"!" if corrupt else content)
    return path


def isolate_downloads(monkeypatch, wheel_directory, cache_directory):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel_directory))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.delenv(DIRECTORY_VARIABLE, raising=False)


def test_first_use_downloads_from_configured_index_and_later_use_reads_cache(tmp_path, monkeypatch):
    wheel_path = write_wheel(tmp_path)
    isolate_downloads(monkeypatch, tmp_path, tmp_path / "cache")
    directory = locate_weights(MESH_WEIGHTS).parent
    assert {path.name for path in directory.iterdir()} == {weights.filename for weights in DOWNLOADABLE_WEIGHTS}
    wheel_path.unlink()
    assert locate_weights(DETECTOR_WEIGHTS).parent == directory == tmp_path / "cache/lipgate/models"


def test_download_failure_explains_offline_installation(tmp_path, monkeypatch):
    isolate_downloads(monkeypatch, tmp_path, tmp_path)
    with pytest.raises(ResourceError, match=r"could not fetch .* on another machine"):
        locate_weights(MESH_WEIGHTS)
    assert not list(get_default_directory().iterdir())


def test_weights_with_wrong_checksum_are_not_stored(tmp_path):
    with pytest.raises(InputError, match="wrong SHA-256"):
        fetch_weights(tmp_path / "models", write_wheel(tmp_path, corrupt=True))
    assert not list((tmp_path / "models").iterdir())


def test_configured_directory_is_read_only(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match="is missing; run `lipgate models fetch"):
        locate_weights(MESH_WEIGHTS)
    assert not list(tmp_path.iterdir())


def test_models_command_fetches_verifies_and_repairs(cli, tmp_path):
    directory = tmp_path / "models"
    fetch_command = ["models", "fetch", "--wheel", write_wheel(tmp_path), "--folder", directory]
    verify_command = ["models", "verify", "--folder", directory]
    cli.run_failing_command(*verify_command)
    cli.run_command(*fetch_command)
    cli.run_command(*verify_command)

    (directory / MESH_WEIGHTS.filename).write_bytes(b"truncated")
    assert "face-mesh is damaged" in cli.run_failing_command(*verify_command, "--json")
    assert [entry["state"] for entry in json.loads(cli.stdout)[:2]] == ["ok", "damaged"]
    cli.run_command(*fetch_command)
    cli.run_command(*verify_command)
