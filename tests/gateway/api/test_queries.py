"""What the queries report about a device's past: its evidence after a restart, and nothing of a removed device."""

import json
import shutil
from functools import partial

import pytest

from lipgate.cli import main
from lipgate_errors import InputError
from lipgate_gateway.api import models
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.core.events import ReadingReceived
from lipgate_gateway.folder import Folder
from lipgate_gateway.storage.database import GatewayDatabase, WriteBatch
from tests.compatibility.snapshot import FIXTURES_DIRECTORY
from tests.support.gateways import GatewayHarness

SUSPECT_NAME = "n2"  # in the fixture, five witnesses reported that it had been moved


@pytest.fixture
def directory(tmp_path):
    return Folder(shutil.copytree(FIXTURES_DIRECTORY / "gateway", tmp_path / "gateway"))


@pytest.fixture
def call_stopped_gateway(directory):
    """Each call loads the stored state again, as a restart does."""
    return partial(call_operation, directory)


def list_accusers(call_gateway):
    return {witness for witness, name in call_gateway("nodes")["accusations"] if name == SUSPECT_NAME}


def test_evidence_outlasts_a_restart_and_a_manual_quarantine_but_not_a_release(call_stopped_gateway, directory, capsys):
    details = call_stopped_gateway("node", name=SUSPECT_NAME)
    [suspicion_reason] = details["node"]["reasons"]
    evidence = details["evidence"]
    accusers = {witness["name"] for witness in evidence["detail"]["witnesses"] if witness["accuses"]}
    assert len(accusers) == 5
    assert list_accusers(call_stopped_gateway) == accusers

    call_stopped_gateway("quarantine", name=SUSPECT_NAME, reason="lid is open")
    details = call_stopped_gateway("node", name=SUSPECT_NAME)
    assert "; ".join(details["node"]["reasons"]) == f"by an operator: lid is open; {suspicion_reason}"
    assert details["evidence"] == evidence
    assert {witness["name"] for witness in details["comdet"]["witnesses"] if witness["accuses"]} == accusers
    assert list_accusers(call_stopped_gateway) == accusers

    main(["gateway", "--dir", str(directory.path), "node", SUSPECT_NAME])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("n5 ")] == ["-", "-86"]  # now, and in the evidence

    call_stopped_gateway("release", name=SUSPECT_NAME)
    assert call_stopped_gateway("node", name=SUSPECT_NAME)["evidence"] is None
    assert list_accusers(call_stopped_gateway) == set()


def test_new_device_inherits_nothing_from_a_removed_one_of_the_same_name(call_stopped_gateway):
    assert call_stopped_gateway("readings", name=SUSPECT_NAME)
    call_stopped_gateway("remove", name=SUSPECT_NAME)
    call_stopped_gateway("enrol", devices=[{"name": SUSPECT_NAME}])
    call_stopped_gateway("quarantine", name=SUSPECT_NAME)
    details = call_stopped_gateway("node", name=SUSPECT_NAME)
    assert [verdict["summary"] for verdict in details["verdicts"]] == ["n2 is quarantined: by an operator"]
    assert details["evidence"] == details["verdicts"][0]
    assert list_accusers(call_stopped_gateway) == set()
    assert call_stopped_gateway("readings", name=SUSPECT_NAME) == []
    assert "suspect" in [record["event"] for record in call_stopped_gateway("log", subject=SUSPECT_NAME)]


def test_readings_start_at_the_new_enrolment_and_outlast_an_update(tmp_path):
    with GatewayHarness(tmp_path) as gateway:
        old_device = gateway.add_device("boiler")
        old_device.send_reading(heat=1.0)
        old_device.close()
        gateway.call_operation("remove", name="boiler")
        gateway.add_device("boiler").send_reading(heat=2.0)
        gateway.call_operation("enrol", devices=[{"name": "boiler", "room": "attic"}], update=True)
        assert [reading["values"] for reading in gateway.call_operation("readings", name="boiler")] == [{"heat": 2.0}]


def list_all_readings(directory, name, capsys):
    capsys.readouterr()
    main(["gateway", "--dir", str(directory.path), "--json", "readings", name, "--all"])
    return [reading["values"]["heat"] for reading in json.loads(capsys.readouterr().out)]


def test_late_reading_of_a_new_device_is_listed_and_a_removed_devices_stay_reachable(tmp_path, capsys):
    with GatewayHarness(tmp_path) as gateway:
        old_device = gateway.add_device("boiler")
        old_device.send_reading(heat=1.0)
        old_device.close()
        gateway.call_operation("remove", name="boiler")
        assert list_all_readings(gateway.directory, "boiler", capsys) == [1.0]
        gateway.enrol_device("boiler", "node")
        late_reading = ReadingReceived("boiler", "learning", {"heat": 2.0}, age_s=3600.0)
        gateway.service_thread.call_function(gateway.runtime.handle_events, [late_reading])
        assert [reading["values"] for reading in gateway.call_operation("readings", name="boiler")] == [{"heat": 2.0}]
        assert list_all_readings(gateway.directory, "boiler", capsys) == [2.0, 1.0]
        with pytest.raises(InputError, match="no device named 'boyler'"):
            gateway.call_operation("readings", name="boyler", removed=True)


def test_all_readings_are_listed_once_across_pages(call_stopped_gateway, directory, capsys, monkeypatch):
    call_stopped_gateway("enrol", devices=[{"name": "boiler"}])
    timestamps = [50, 51, 51, 52, 10, 11, 11, 11, 12, 13]  # the wall clock was set back after the fourth
    database = GatewayDatabase(directory.database_path)
    for index, timestamp in enumerate(timestamps):
        database.write_routine(WriteBatch(), {"boiler": [(timestamp, "trusted", {"heat": index})]})
    database.close()
    monkeypatch.setattr(models, "MAX_QUERY_ROWS", 4)
    assert list_all_readings(directory, "boiler", capsys) == [4, 5, 6, 7, 8, 9, 0, 1, 2, 3]


def test_move_reports_that_it_cleared_a_suspicion(call_stopped_gateway):
    summary = call_stopped_gateway("moved", name=SUSPECT_NAME)["summary"]
    assert summary == "moved n2, which cleared its suspicion; it is learning"
    assert "cleared its suspicion" in call_stopped_gateway("log", kinds=["action"])[0]["summary"]
    assert call_stopped_gateway("moved", name="n3")["summary"] == "moved n3; it is learning"


def test_command_line_errors_name_the_option_that_helps(call_stopped_gateway):
    with pytest.raises(InputError, match=r"^list.csv:2: n1 is already enrolled; --update changes it"):
        call_stopped_gateway("enrol", devices=[{"name": "n1", "origin": "list.csv:2"}])
