"""Gateway data, key files and phrases that release 0.1.0 wrote must load to the same values."""

import json
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from lipgate_link.keys import Bundle
from tests.compatibility.snapshot import (
    FIXTURES_DIRECTORY,
    assert_contains,
    assert_matches_snapshot,
    get_field_names,
)


def execute_sql(directory, statement, *parameters):
    with closing(sqlite3.connect(directory / "gateway.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def read_json_column(directory, table, column, name):
    [(text,)] = execute_sql(directory, f"SELECT {column} FROM {table} WHERE name = ?", name)
    return json.loads(text)


def get_devices(run_gateway):
    """Return the rows of `gateway nodes` by name. `doubt` is generated prose, so only its presence is kept."""
    return {row["name"]: row | {"doubt": bool(row["doubt"])} for row in run_gateway("nodes")["nodes"]}


def test_devices_and_their_details(run_gateway):
    details = {name: run_gateway("node", name)["comdet"] for name in ("n1", "lora:boiler")}
    assert_matches_snapshot("stored-devices", {"devices": get_devices(run_gateway), "details": details})


def test_audit_log_and_readings(run_gateway, gateway_directory):
    columns = "node, at, state, reading, value"
    stored = {
        "log": run_gateway("log", "--kind", "action", "--kind", "speech", "--limit", 7),
        "readings": {name: run_gateway("readings", name, "--limit", 2) for name in ("n1", "n5", "lora:boiler")},
        "view": execute_sql(gateway_directory, f"SELECT {columns} FROM readings ORDER BY at, node, reading LIMIT 2"),
    }
    assert_matches_snapshot("stored-history", stored)


def test_new_audit_records_keep_their_field_names(run_gateway):
    actions = [
        ["enrol", "boiler", "--room", "Cellar", "--floor", "1", "--position", "1,2", "--speak-on", "panel"],
        ["grant", "boiler", "lifts"],
        ["revoke", "boiler", "lifts"],
        ["moved", "boiler", "--room", "Attic", "--floor", "2", "--position", "3,4"],
        ["quarantine", "n1", "--reason", "test"],
        ["release", "tampered"],
        ["rotate", "boiler"],
        ["bundles", "boiler"],
        ["remove", "boiler"],
    ]
    details = {}
    for action in actions:
        run_gateway(*action)
        [record] = run_gateway("log", "--kind", "action", "--limit", 1)
        details[record["event"]] = record["detail"]
    [verdict] = run_gateway("log", "n1", "--kind", "verdict", "--limit", 1)
    details[verdict["event"]] = verdict["detail"]
    assert_matches_snapshot("audit-details", get_field_names(details))


@pytest.mark.parametrize("name", ["n1", "panel", "announcer"])
def test_device_record_survives_a_rewrite(name, run_gateway, gateway_directory):
    original = read_json_column(gateway_directory, "devices", "record", name)
    run_gateway("rotate", name)
    assert_contains(read_json_column(gateway_directory, "devices", "record", name), original, name)


@pytest.mark.parametrize(
    ("name", "changed_keys"),
    [("n1", {"state", "reasons"}), ("n3", {"state", "reasons"}), ("lora:freezer", {"quarantine"})],
)
def test_baseline_survives_a_rewrite(name, changed_keys, run_gateway, gateway_directory):
    """A quarantine makes the gateway serialise the baseline that it loaded."""
    original = read_json_column(gateway_directory, "baselines", "saved", name)
    run_gateway("quarantine", name)
    rewritten = read_json_column(gateway_directory, "baselines", "saved", name)
    for key in changed_keys:
        assert rewritten["judged"].pop(key) != original["judged"].pop(key)
    if ":" in name:
        original["online"] = False  # a third-party device is offline until its first message after a start
    assert_contains(rewritten, original, name)


def test_distrust_file_restores_quarantines_and_retired_keys(run_gateway, gateway_directory):
    distrust_path = gateway_directory / "distrust.json"
    original = json.loads(distrust_path.read_text())
    execute_sql(gateway_directory, "DELETE FROM quarantines")
    execute_sql(gateway_directory, "DELETE FROM retired_keys")
    run_gateway("remove", "n7")
    rewritten = json.loads(distrust_path.read_text())
    assert "n7" in rewritten["retired_keys"].values()
    assert_contains(rewritten, original, "distrust.json")


def test_backup_restores_without_undoing_later_distrust(run_gateway, gateway_directory):
    shutil.rmtree(gateway_directory)
    gateway_directory.mkdir()
    shutil.copy(FIXTURES_DIRECTORY / "gateway/distrust.json", gateway_directory)
    run_gateway("restore", FIXTURES_DIRECTORY / "gateway.backup")
    devices = get_devices(run_gateway)
    assert "retired" not in devices
    assert devices["tampered"]["state"] == "quarantined"
    assert_matches_snapshot("stored-backup", {name: devices[name] for name in ("n1", "panel", "announcer")})
    for name in "token", "gateway.toml":
        assert (gateway_directory / name).read_text() == (FIXTURES_DIRECTORY / "gateway" / name).read_text()


def test_key_file_is_rewritten_with_the_same_key_and_broker_password(run_gateway, gateway_directory):
    key_path = gateway_directory / "keys/panel.key"
    original = json.loads(key_path.read_text())
    key_path.unlink()
    run_gateway("bundles", "panel")
    assert_contains(json.loads(key_path.read_text()), original, "panel.key")


def test_key_file_loads_every_field():
    key_path = FIXTURES_DIRECTORY / "lobby.key"
    loaded = json.loads(msgspec.json.encode(Bundle.load(key_path)))
    assert_contains(loaded, json.loads(key_path.read_text()), "lobby.key")


def test_phrase_decrypts(run_json):
    listing = run_json("phrases", "--key", FIXTURES_DIRECTORY / "lobby.key", "-o", FIXTURES_DIRECTORY / "phrases")
    phrase = {"name": "floor-3", "seconds": 0.5, "priority": "urgent", "caption": "Third floor"}
    assert_contains(listing, {"appliance": "lobby", "phrases": [phrase]})
