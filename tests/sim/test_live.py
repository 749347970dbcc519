"""Real nodes, keys and MQTT connections. Rounds follow the wall clock."""

import json
from contextlib import closing

import pytest

from lipgate.cli import main
from lipgate_errors import InputError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.comdet import IntruderAlarm, TrustStateChanged
from lipgate_sim.live import LiveFleet
from lipgate_sim.runners.real_time import run_private_gateway
from tests.support.brokers import EmbeddedTestBroker, MosquittoBroker
from tests.support.gateways import GatewayHarness
from tests.support.waiting import wait_until

SMALL_RUN_ARGUMENTS = ["simulate", "--nodes", "6", "--rounds", "8", "--attack", "none", "--json"]
DETECTION_TIMEOUT_S = 100


def test_node_compromised_during_a_run_is_detected_and_its_audio_refused():
    outcomes = []
    fleet = LiveFleet(9, 0.12, loss=0, on_outcome=lambda name, outcome: outcomes.append((name, outcome)))
    with MosquittoBroker() as broker, run_private_gateway(fleet, broker.url, "site") as events, closing(fleet):

        def get_names_that_reached(state):
            return {event.node for event in events if isinstance(event, TrustStateChanged) and event.state == state}

        def get_alarm_names():
            return {event.node for event in events if isinstance(event, IntruderAlarm)}

        fleet.start(fleet.create_bundles(broker.url, "site"))
        wait_until(lambda: get_names_that_reached("trusted") == set(fleet.names), "all nodes to be trusted")
        fleet.capture("n5", "power", 12)
        fleet.capture("n1", "impersonate")
        wait_until(
            lambda: "n5" in get_names_that_reached("suspect") and get_alarm_names(),
            "n5 to be suspect and an intruder alarm",
            DETECTION_TIMEOUT_S,
        )
        flagged_names = get_names_that_reached("suspect") | get_names_that_reached("quarantined")
        assert flagged_names == {"n5"} == set(fleet.compromised)
        assert "n1" in get_alarm_names()

        fleet.say("n5", "lobby", bytes(3200), 16000)
        name, outcome = wait_until(lambda: outcomes, "the outcome of the stream")[0]
        assert name == "n5"
        assert outcome.result != "played"
        fleet.recover("n5")
        assert fleet.compromised == []
        with pytest.raises(InputError, match="no node"):
            fleet.capture("n10")


def test_relay_that_drops_packets_is_detected():
    fleet = LiveFleet(20, 0.06, loss=0, neighbour_count=16)
    relay_name = fleet.names[min(fleet.router.relays)]
    with MosquittoBroker() as broker, run_private_gateway(fleet, broker.url, "site") as events, closing(fleet):
        fleet.start(fleet.create_bundles(broker.url, "site"))
        wait_until(lambda: fleet.environment.round_index > 45, "round 46")
        fleet.capture(relay_name, "drop", 1)
        wait_until(
            lambda: any(event.node == relay_name and "drop packets" in str(event) for event in events),
            f"packet drop evidence against {relay_name}",
            DETECTION_TIMEOUT_S,
        )


def test_simulate_runs_on_a_broker(capsys):
    with EmbeddedTestBroker() as broker:
        assert main([*SMALL_RUN_ARGUMENTS, "--broker", broker.url, "--round", "0.05"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["honest"] == 6
    assert summary["falsely_accused"] == 0


def test_simulate_on_a_running_gateway_leaves_nothing_enrolled(tmp_path, capsys):
    gateway = GatewayHarness(tmp_path / "site", round_seconds=0.05)
    directory = gateway.directory
    arguments = [*SMALL_RUN_ARGUMENTS, "--gateway", str(directory.path)]
    assert main(arguments) == 1
    assert "not running" in capsys.readouterr().err
    with gateway:
        assert main(arguments) == 0
        assert json.loads(capsys.readouterr().out)["honest"] == 6
        assert len(call_operation(directory, "log", kinds=["action"])) >= 12
        assert call_operation(directory, "status")["devices"] == 0
        call_operation(directory, "enrol", devices=[{"name": "real"}])
        assert main(arguments) == 1
        assert "could affect" in capsys.readouterr().err
