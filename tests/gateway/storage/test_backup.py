"""Backup and restore never undo a later loss of trust."""

import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.folder import Folder
from lipgate_gateway.storage.backup import create_backup, restore_backup
from lipgate_gateway.storage.database import GatewayDatabase
from lipgate_link.keys import Bundle
from tests.support.gateways import GatewayHarness, create_gateway_directory, enrol_nodes, get_states
from tests.support.programs import require_program


@pytest.fixture
def changed_directory(tmp_path):
    """Return a gateway directory in which devices were quarantined, removed, rekeyed and enrolled after a backup."""
    directory = create_gateway_directory(tmp_path / "site")
    enrol_nodes(directory, "kept", "compromised", "removed", "rekeyed")
    create_backup(directory, tmp_path / "backup")
    shutil.copy(directory.database_path, tmp_path / "plain copy")
    for operation, name in (("quarantine", "compromised"), ("remove", "removed"), ("rotate", "rekeyed")):
        call_operation(directory, operation, name=name)
    enrol_nodes(directory, "later")
    return directory


def test_restore_keeps_later_quarantines_removals_and_keys(changed_directory, tmp_path):
    directory = changed_directory
    key = Bundle.load(directory.get_key_path("rekeyed")).key
    notes = restore_backup(directory, tmp_path / "backup")
    assert get_states(directory) == {"kept": "learning", "compromised": "quarantined", "rekeyed": "learning"}
    assert Bundle.load(directory.get_key_path("rekeyed")).key == key
    assert "enrolled after the backup, and now gone: later" in notes
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600


def test_restore_keeps_later_audit_records_and_readings_without_duplicates(tmp_path):
    with GatewayHarness(tmp_path / "site") as gateway:
        node = gateway.add_device("node")
        node.send_reading(heat=1.0)
        create_backup(gateway.directory, tmp_path / "backup")
        node.send_reading(heat=2.0)
        gateway.call_operation("quarantine", name="node", reason="seen open")
    audit_log = gateway.call_operation("log")
    for _ in range(2):
        restore_backup(gateway.directory, tmp_path / "backup")
        assert [
            record for record in gateway.call_operation("log") if record["event"] not in ("restore", "bundles")
        ] == audit_log
        assert [reading["values"]["heat"] for reading in gateway.call_operation("readings", name="node")] == [1, 2]
    assert [record["event"] for record in gateway.call_operation("log")][:4] == ["bundles", "restore"] * 2


def test_restore_does_not_reinstate_revoked_grants(tmp_path):
    directory = create_gateway_directory(tmp_path / "site")
    call_operation(
        directory, "enrol", devices=[{"name": "voice", "kind": "voice", "grants": dict.fromkeys("abc", "urgent")}]
    )
    create_backup(directory, tmp_path / "backup")
    call_operation(directory, "revoke", name="voice", to="a")
    call_operation(directory, "grant", name="voice", to="b", priority="low")
    assert "permissions that were reduced after the backup stay reduced: voice" in restore_backup(
        directory, tmp_path / "backup"
    )
    with closing(GatewayDatabase(directory.database_path)) as database:
        assert [device.grants for device in database.load_devices()] == [{"b": "low", "c": "urgent"}]


def test_restore_does_not_reinstate_groups_or_unwitnessed(tmp_path):
    directory = create_gateway_directory(tmp_path / "site")
    appliance = {"name": "panel", "kind": "appliance"}
    node = {"name": "node"}
    call_operation(directory, "enrol", devices=[appliance | {"groups": ["lifts", "all"]}, node | {"unwitnessed": True}])
    create_backup(directory, tmp_path / "backup")
    call_operation(
        directory, "enrol", devices=[appliance | {"groups": ["all"]}, node | {"unwitnessed": False}], update=True
    )
    restore_backup(directory, tmp_path / "backup")
    with closing(GatewayDatabase(directory.database_path)) as database:
        assert {(device.groups, device.unwitnessed) for device in database.load_devices()} == {
            (("all",), False),
            ((), False),
        }


def test_restore_into_new_directory_replaces_and_archives_its_files(changed_directory, tmp_path):
    new_directory = create_gateway_directory(tmp_path / "new")
    original_token = new_directory.token_path.read_text()
    shutil.copy(changed_directory.path / "distrust.json", new_directory.path)
    restore_backup(new_directory, tmp_path / "backup")
    assert new_directory.token_path.read_text() == changed_directory.token_path.read_text()
    assert [path.read_text() for path in new_directory.path.glob("token.before-*")] == [original_token]
    assert get_states(new_directory)["compromised"] == "quarantined"
    other_directory = create_gateway_directory(tmp_path / "other")
    enrol_nodes(other_directory, "node")
    with pytest.raises(ValueError, match="another site"):
        restore_backup(other_directory, tmp_path / "backup")


def test_empty_database_is_not_treated_as_a_new_site(changed_directory, tmp_path):
    changed_directory.database_path.write_bytes(b"")
    with pytest.raises(OSError, match="missing or empty"):
        get_states(changed_directory)
    restore_backup(changed_directory, tmp_path / "backup")
    assert get_states(changed_directory)["compromised"] == "quarantined"


@pytest.mark.parametrize("method", ["restore over a damaged database", "copy the old file back"])
def test_old_database_does_not_end_a_quarantine(changed_directory, tmp_path, method):
    directory = changed_directory
    if method.startswith("restore"):
        directory.database_path.write_bytes(b"noise" * 1000)
        with pytest.raises(ValueError, match="damaged"):
            get_states(directory)
        assert "the later audit log, the later readings" in "".join(restore_backup(directory, tmp_path / "backup"))
    else:
        shutil.copy(tmp_path / "plain copy", directory.database_path)
    assert get_states(directory) == {"kept": "learning", "compromised": "quarantined"}


@pytest.mark.parametrize("after_init", [False, True])
def test_restore_without_revocation_list_requires_new_machine(changed_directory, tmp_path, after_init):
    new_directory = create_gateway_directory(tmp_path / "new") if after_init else Folder(tmp_path / "new")
    with pytest.raises(ValueError, match="no record of quarantines"):
        restore_backup(new_directory, tmp_path / "backup")
    restore_backup(new_directory, tmp_path / "backup", new_machine=True)
    assert Bundle.load(new_directory.get_key_path("kept")) == Bundle.load(changed_directory.get_key_path("kept"))


def test_running_gateway_can_be_backed_up_but_not_restored(tmp_path):
    with GatewayHarness(tmp_path / "site") as gateway:
        gateway.add_device("node").send_reading(heat=3.0)
        create_backup(gateway.directory, tmp_path / "backup")
        with pytest.raises(OSError, match="stop the gateway"):
            restore_backup(gateway.directory, tmp_path / "backup")
    restore_backup(gateway.directory, tmp_path / "backup")
    assert gateway.call_operation("readings", name="node")[0]["values"] == {"heat": 3.0}


def test_read_only_directory_of_a_crashed_gateway_is_listed_and_backed_up(tmp_path):
    def run_on_read_only_mount(*arguments):
        script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        command = [sys.executable, "-m", "lipgate", "gateway", "--dir", crashed_path, *arguments]
        namespace = [require_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, crashed_path]
        return subprocess.run(namespace + command, capture_output=True, text=True, check=False)

    crashed_path = tmp_path / "crashed"
    with GatewayHarness(tmp_path / "site", "broker.tls = true") as gateway:
        gateway.enrol_device("hall")  # this stays in the write-ahead log until the database is closed
        shutil.copytree(gateway.directory.path, crashed_path, ignore=shutil.ignore_patterns("*.sock", "*-shm"))
    result = run_on_read_only_mount("nodes")
    if result.stderr.startswith(("unshare:", "mount:")):
        pytest.skip(f"needs a mount namespace: {result.stderr}")
    assert "hall" in result.stdout, result.stderr
    assert "is read-only, so `remove` cannot be stored" in run_on_read_only_mount("remove", "hall").stderr
    assert run_on_read_only_mount("backup", tmp_path / "backup").returncode == 0
    restore_backup(Folder(tmp_path / "new"), tmp_path / "backup", new_machine=True)
    assert get_states(Folder(tmp_path / "new")) == {"hall": "learning"}
