"""`lipgate gateway` on a stopped gateway."""

import gzip
import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from lipgate.cli import main
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_gateway.folder import Folder
from lipgate_gateway.settings import GatewaySettings
from lipgate_gateway.storage.database import GatewayDatabase, WriteBatch
from lipgate_link.keys import Bundle, generate_key
from lipgate_service.config import load_settings, parse_settings

DEVICES_CSV = (
    "name,kind,room,floor,x,y,groups,speak_on\nlift,appliance,Lobby,0,,,lifts,\nleak,,Cellar,-1,1.5,2,,lifts\n"
)
KILL_AT_KEY_FILE_SCRIPT = """
import os, signal, sys
from lipgate.cli import main

replace = os.replace
os.replace = lambda old, new: signal.raise_signal(signal.SIGKILL) if new.name == "b.key" else replace(old, new)
main(["gateway", *sys.argv[1:]])
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs `lipgate gateway` in `tmp_path`, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIPGATE_GATEWAY", raising=False)

    def run_command(*arguments, status=0):
        assert main(["gateway", *arguments]) == status
        stdout, stderr = capsys.readouterr()
        assert stderr.count("\n") == bool(status and not stdout)
        return json.loads(stdout) if "--json" in arguments else stderr or stdout

    return run_command


def test_init_enrol_grant_quarantine_and_list(run_command):
    assert "lipgate gateway init" in run_command("nodes", status=1)
    assert "enrol panel --kind appliance" in run_command("init")
    assert "already holds a gateway" in run_command("init", status=1)
    [key_path] = run_command("enrol", "panel", "--kind", "appliance", "--json")["files"]
    assert Bundle.load(key_path).brokers == ("mqtt://127.0.0.1:1883",)
    assert "may speak nowhere" in run_command("enrol", "voice", "--kind", "voice")
    assert "no appliance or group is named pannel" in run_command("grant", "voice", "pannel")
    assert "voice has lost its grant for pannel." in run_command("enrol", "voice", "--update", "--speak-on", "panel")
    run_command("quarantine", "voice", "--reason", "odd\x1b[2J\nnews")
    assert "odd\\x1b[2J\\nnews" in run_command("nodes") + run_command("node", "voice") and "\x1b" not in run_command(
        "log"
    )
    assert [row["name"] for row in run_command("nodes", "--state", "quarantined", "--json")["nodes"]] == ["voice"]
    assert "it is unwitnessed" in run_command("release", "voice")
    assert "Not running" in run_command("status", status=1)
    assert run_command("token") != run_command("token", "--new") == run_command("token")


def test_listening_on_the_lan_enables_tls(run_command, tmp_path):
    run_command("init", "--listen", "--address", "gate.example", "--web", "0.0.0.0")
    bundle = Bundle.load(run_command("enrol", "node", "--json")["files"][0])
    assert bundle.brokers == ("mqtts://gate.example:8883",) and "BEGIN CERTIFICATE" in bundle.ca
    assert load_settings(tmp_path / "lipgate-gateway/gateway.toml", GatewaySettings).web.tls


def test_every_commented_example_in_the_settings_file_is_valid(run_command, tmp_path):
    run_command("init")
    path = tmp_path / "lipgate-gateway/gateway.toml"
    lines = [line[2:] if line[:2] == "# " and not line[2].isupper() else line for line in path.read_text().split("\n")]
    settings = parse_settings("\n".join(lines), path, GatewaySettings)
    assert all((settings.serial_sinks, settings.third_party_sources, settings.announcement_rules))
    assert settings.guests and settings.webhooks


@pytest.mark.parametrize(
    "text",
    [
        DEVICES_CSV,
        "\ufeffDevices of block A;;\r\n\r\nName;Type;Room;Floor;X (m);Y (m);Groups;Speak on\r\n"
        "lift;Appliance;Lobby;0;;;lifts;\r\n;;;;;;;\r\nleak;NODE;Cellar;−1,0;1,5;2;;lifts\r\n",
    ],
)
def test_enrolment_from_spreadsheet_csv(run_command, tmp_path, text):
    run_command("init")
    (tmp_path / "devices.csv").write_bytes(text.encode())
    assert len(run_command("enrol", "devices.csv", "--json")["files"]) == 2
    leak, lift = run_command("nodes", "--json")["nodes"]
    assert (leak["kind"], leak["room"], leak["floor"], leak["place"]) == ("node", "Cellar", "-1", [1.5, 2, 0])
    assert (leak["grants"], lift["kind"], lift["groups"]) == ({"lifts": "normal"}, "appliance", ["lifts"])


def test_room_with_combining_accents_equals_the_typed_one(run_command, tmp_path):
    run_command("init")
    (tmp_path / "devices.csv").write_bytes("name,room\nleak,Cafe\u0301\n".encode())
    run_command("enrol", "devices.csv")
    assert run_command("nodes", "--json")["nodes"][0]["room"] == "Caf\u00e9"


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("two arguments,,,,,,,", "line 4: name 'two arguments' must be"),
        ("LEAK,,,,,,,", "line 4: LEAK differs from leak only in letter case"),
        ("leak,,,,,,,", "line 4: leak is named twice"),
        ("lifts,,,,,,,", "line 4: lifts is already the name of a group"),
        ("Total,,,,1.5,2,,", "line 4: Total looks like a row of totals"),
        ("b,toaster,,,,,,", "line 4: kind 'toaster'"),
        ("b,,,,1,,,", "line 4: a position needs both x and y"),
        ("b,,,,near,1,,", "line 4: x 'near' is not a number"),
    ],
)
def test_invalid_row_rejects_the_whole_enrolment(run_command, tmp_path, row, expected_message):
    run_command("init")
    (tmp_path / "devices.csv").write_text(DEVICES_CSV + row)
    assert expected_message in run_command("enrol", "devices.csv", status=1)
    assert run_command("nodes", "--json")["nodes"] == [] and not list(tmp_path.rglob("*.key"))


def test_update_keeps_the_key_and_omitted_fields(run_command, tmp_path):
    run_command("init")
    [key_path] = run_command("enrol", "node", "--room", "Hall", "--speak-on", "*", "--json")["files"]
    original_bundle = Bundle.load(key_path)
    assert "already enrolled" in run_command("enrol", "node", status=1)
    run_command("enrol", "node", "--update", "--floor", "2")
    [row] = run_command("nodes", "--json")["nodes"]
    assert (row["room"], row["floor"], row["grants"], Bundle.load(key_path)) == (
        "Hall",
        "2",
        {"*": "normal"},
        original_bundle,
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["remove", "nobody"], "no device named 'nobody'"),
        (["enrol", "Node"], "Node differs from node only in letter case"),
        (["release", "node"], "node is learning"),
        (["revoke", "node", "panel"], "has no grant"),
        (["grant", "node", "a/b"], "must be 1 to 32"),
        (["enrol", "missing.csv"], "missing.csv"),
        (["restore", "lipgate-gateway/gateway.toml"], "not from `lipgate gateway backup`"),
        (["init", "--dir", "other", "--prefix", "a.b"], "topic prefix"),
        (["init", "--dir", "other", "--broker", "pi:1883"], "mqtt://host:1883"),
        (["init", "--dir", "."], "holds other files"),
    ],
)
def test_user_error_prints_one_line(run_command, arguments, expected_message):
    run_command("init")
    run_command("enrol", "node")
    assert expected_message in run_command(*arguments, status=1)


def test_position_may_be_negative(run_command, capsys):
    run_command("init")
    run_command("enrol", "leak", "--position", "-3,4", "--floor", "-1")
    assert run_command("nodes", "--json")["nodes"][0]["place"] == [-3, 4, 0]
    with pytest.raises(SystemExit):
        run_command("moved", "leak", "--position", "3;4")
    assert "two or three numbers" in capsys.readouterr().err


def test_enrolled_names_that_differ_only_in_case_stay_usable(run_command):
    run_command("init")
    with closing(GatewayDatabase(Folder().database_path)) as database:
        devices = [DeviceRecord(name, "node", generate_key()) for name in ("N01", "n01")]
        database.write_critical(WriteBatch(devices=devices))
    run_command("enrol", "N01", "n01", "n02", "--update", "--room", "Hall")
    run_command("rotate", "n01")
    assert [row["room"] for row in run_command("nodes", "--json")["nodes"]] == ["Hall"] * 3


@pytest.mark.parametrize("arguments", [["enrol", "b", "c"], ["rotate", "b"]])
def test_next_command_writes_the_key_files_of_a_killed_one(run_command, arguments):
    run_command("init")
    run_command("enrol", "exported", *(["b", "c"] if "rotate" in arguments else []))
    directory = Folder()
    directory.get_key_path("exported").unlink()
    assert subprocess.call([sys.executable, "-c", KILL_AT_KEY_FILE_SCRIPT, *arguments]) == -signal.SIGKILL
    run_command("nodes")
    with closing(GatewayDatabase(directory.database_path)) as database:
        stored_keys = {f"{device.name}.key": device.key for device in database.load_devices()}
    del stored_keys["exported.key"]
    assert {path.name: Bundle.load(path).key for path in directory.keys_directory.iterdir()} == stored_keys
    assert len(stored_keys) == 2 and not directory.pending_keys_path.exists()


@pytest.mark.parametrize(
    ("row", "row_count", "expected_message"),
    [
        (b"a\n", 100_001, "line 100002: an enrolment has at most 100,000 devices"),
        (b"a" * 50_000 + b"\n", 600, "line 202: an enrolment has at most"),
        (b"a" * 50_000, 2, "a line of over 65,536 characters"),
    ],
    ids=["rows", "text", "line"],
)
def test_oversized_enrolment_list_is_refused(run_command, tmp_path, row, row_count, expected_message):
    (tmp_path / "devices.csv.gz").write_bytes(gzip.compress(b"name\n" + row * row_count, compresslevel=1))
    assert expected_message in run_command("enrol", "devices.csv.gz", status=1)


@pytest.mark.parametrize(("file_name", "action"), [("gateway.toml", "nodes"), ("token", "token")])
def test_oversized_text_file_is_refused(run_command, file_name, action):
    run_command("init")
    os.truncate(Folder().path / file_name, 1 << 30)
    assert f"{file_name} is over the limit of 4 MB" in run_command(action, status=1)
