"""The installer under a root directory of its own, and the units and settings that it installs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from lipgate_link.keys import Bundle, generate_key
from tests.support.programs import require_program

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
MAX_EXPOSURE_LEVEL = 3.0


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True)


def run_installer(root, *arguments, venv=sys.prefix):
    require_program("systemctl")
    venv_arguments = ["--venv", venv] if venv else []
    return run_command(DEPLOY_DIRECTORY / "install.sh", "--root", root, *venv_arguments, *arguments)


def install_successfully(root, *arguments, **options):
    result = run_installer(root, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_key_file(directory, name, kind):
    Bundle(name, kind, generate_key()).save(directory / f"{name}.key")
    return directory / f"{name}.key"


def create_release(directory):
    """Create a release whose programs are those under test."""
    (directory / "bin").mkdir(parents=True)
    for name in ("python", "lipgate"):
        (directory / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.prefix}/bin/{name}" "$@"\n')
        (directory / "bin" / name).chmod(0o755)


def read_tree(root):
    paths = [directory / name for directory, _, names in root.walk() for name in names]
    return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in paths}


def read_listener_lines(root):
    text = (root / "etc/mosquitto/conf.d/lipgate.conf").read_text()
    return [line for line in text.splitlines() if line.startswith(("listener", "keyfile"))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A Jetson that is gateway, node and appliance."""
    key_directory = tmp_path_factory.mktemp("keys")
    root = tmp_path_factory.mktemp("root")
    (root / "etc").mkdir()
    (root / "etc/nv_tegra_release").touch()
    install_successfully(root, "--gateway", "--listen", "--address", "127.0.0.1")
    install_successfully(root, write_key_file(key_directory, "freezer", "node"))
    install_successfully(root, write_key_file(key_directory, "lobby", "appliance"))
    return root


def test_keys_are_private_and_services_are_enabled(root):
    assert Bundle.load(root / "etc/lipgate/edge.key").name == "lobby"
    assert [path.stat().st_mode & 0o777 for path in (root / "etc/lipgate").glob("*.key")] == [0o600, 0o600]
    assert (root / "var/lib/lipgate-gateway").stat().st_mode & 0o777 == 0o700
    enabled = sorted(path.stem for path in (root / "etc/systemd/system/multi-user.target.wants").iterdir())
    assert enabled == ["lipgate-edge", "lipgate-gateway", "lipgate-node", "mosquitto-lipgate"]
    assert (root / "usr/local/bin/lipgate").resolve() == Path(sys.prefix, "bin/lipgate").resolve()


def test_jetson_gets_kernel_mode_setting(root):
    assert "options nvidia-drm modeset=1" in (root / "etc/modprobe.d/lipgate.conf").read_text()


def test_new_gateway_gets_mosquitto_with_tls_and_acl(root):
    assert read_listener_lines(root) == ["listener 8883 0.0.0.0", "keyfile /etc/mosquitto/lipgate/server.key"]
    assert "user lipgate.gateway" in (root / "var/lib/lipgate-gateway/mosquitto/acl").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], ["listener 8883 127.0.0.1", "keyfile /etc/mosquitto/lipgate/server.key"]),
        (["--listen", "0.0.0.0:1900", "--address", "127.0.0.1", "--no-tls"], ["listener 1900 0.0.0.0"]),
    ],
)
def test_mosquitto_listens_as_init_options_say(tmp_path, arguments, expected):
    install_successfully(tmp_path, "--gateway", *arguments)
    assert read_listener_lines(tmp_path) == expected


def test_existing_mosquitto_is_unchanged_until_settings_ask_for_it(tmp_path):
    (tmp_path / "etc/mosquitto").mkdir(parents=True)
    (tmp_path / "etc/mosquitto/mosquitto.conf").touch()
    assert "embedded broker" in install_successfully(tmp_path, "--gateway")
    assert not (tmp_path / "etc/mosquitto/conf.d").exists()
    settings_path = tmp_path / "var/lib/lipgate-gateway/gateway.toml"
    settings_path.write_text(settings_path.read_text().replace("mosquitto = false", "mosquitto = true"))
    install_successfully(tmp_path)
    assert read_listener_lines(tmp_path) == ["listener 1883 127.0.0.1"]


def test_gateway_with_external_broker_gets_no_mosquitto(tmp_path):
    install_successfully(tmp_path, "--gateway", "--broker", "mqtt://127.0.0.1:1884")
    assert not (tmp_path / "etc/mosquitto").exists()


def test_units_are_valid_and_confined(root, tmp_path):
    analyze = require_program("systemd-analyze")
    unit_directory = root / "etc/systemd/system"
    for path in unit_directory.glob("lipgate-*.d"):
        (tmp_path / path.name).symlink_to(path)
    for unit in [*unit_directory.glob("*.service"), *unit_directory.glob("*.path")]:  # its program must exist
        (tmp_path / unit.name).write_text(re.sub(r"=(?=/opt/|/usr/local/)", f"={root}", unit.read_text()))
    units = [*tmp_path.glob("*.service"), *tmp_path.glob("*.path")]
    verification = run_command(analyze, "verify", "--recursive-errors=no", *units)
    assert len(units) == 5 and verification.returncode == 0, verification.stderr
    assert "lipgate" not in verification.stderr
    for unit in tmp_path.glob("lipgate-*.service"):
        report = run_command(analyze, "security", "--offline=true", unit).stdout
        assert float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report)[1]) <= MAX_EXPOSURE_LEVEL


def test_second_run_keeps_settings_phrases_and_gateway(root):
    settings_path = root / "etc/lipgate/edge.toml"
    settings_path.write_text(settings_path.read_text().replace("#volume = 1.0", "volume = 0.4"))
    (root / "etc/lipgate/phrases/floor-3.phrase").write_bytes(b"kept")
    expected = read_tree(root)
    install_successfully(root)
    assert read_tree(root) == expected


def test_upgrade_switches_releases_only_if_new_one_works(tmp_path):
    root = tmp_path / "root"
    releases = root / "opt/lipgate/releases"
    for name in ("obsolete", "first"):
        create_release(releases / name)
    install_successfully(root, write_key_file(tmp_path, "lobby", "appliance"), venv=releases / "first")
    assert [path.name for path in releases.iterdir()] == ["first"]
    create_release(releases / "second")
    settings_path = root / "etc/lipgate/edge.toml"
    settings_path.write_text("[speaker]\nvolum = 1\n")
    result = run_installer(root, venv=releases / "second")
    assert result.returncode == 1
    assert "did you mean volume?" in result.stderr
    assert (root / "opt/lipgate/current").readlink() == releases / "first"
    settings_path.write_text("")
    install_successfully(root, venv=releases / "second")
    assert (root / "opt/lipgate/current").readlink() == releases / "second"
    assert (releases / "first").exists()


def test_invalid_arguments_install_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "short.key").write_text('{"format": 1, "name": "a", "kind": "node", "key": "AAAA"}')
    for arguments, message in [
        ([], "nothing is installed yet"),
        (["--extra", "train"], "--extra takes photo or onnx"),
        (["--python", "/bin/true", "--gateway"], "/bin/true is not Python 3.14"),
        ([tmp_path / "none.key"], "cannot read the key file"),
        ([tmp_path / "notes.txt"], "is not a key file"),
        ([tmp_path / "short.key"], "must be 32 bytes"),
        ([write_key_file(tmp_path, "assistant", "voice")], "is a voice key"),
    ]:
        result = run_installer(tmp_path / "root", *arguments)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr
        assert not (tmp_path / "root").exists()
