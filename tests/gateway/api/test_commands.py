"""Operator commands take effect on the running service."""

import asyncio
import logging
from base64 import b64encode

import pytest

from lipgate_gateway import setup
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.daemon import Daemon
from lipgate_gateway.integrations.third_party import monitor
from lipgate_gateway.integrations.third_party.formats import Uplink
from lipgate_link.keys import Bundle
from lipgate_link.protocol.messages import StreamCut, StreamStart
from lipgate_link.protocol.reasons import ReasonCode
from tests.support.brokers import EventLoopThread, RecordingMqttClient
from tests.support.gateways import PCM, GatewayHarness
from tests.support.waiting import wait_until


@pytest.fixture
def gateway(tmp_path):
    with GatewayHarness(tmp_path / "site", round_seconds=1) as gateway:
        yield gateway


def create_client(gateway, bundle, *filters, ca=None):
    return RecordingMqttClient(gateway.broker_port, *filters, username=bundle.username, password=bundle.password, ca=ca)


def test_voice_needs_a_grant_to_speak(gateway):
    panel = gateway.add_device("panel", "appliance", groups=["lifts"])
    voice = gateway.add_device("voice", "voice")
    assert voice.play_speech("panel").reason_code == ReasonCode.NO_GRANT and panel.received_pcm == b""
    gateway.call_operation("grant", name="voice", to="lifts")
    assert voice.play_speech("panel", caption="Going up").result == "played" and panel.received_pcm == PCM
    assert voice.play_speech("panel", priority="urgent").result == "refused"
    gateway.call_operation("revoke", name="voice", to="lifts")
    assert voice.play_speech("panel").result == "refused" and panel.received_pcm == PCM
    audit_log = [(record["kind"], record["event"]) for record in gateway.call_operation("log", subject="voice")][::-1]
    assert audit_log == [
        ("action", "enrol"),
        ("speech", "refused"),
        ("action", "grant"),
        ("speech", "played"),
        ("speech", "refused"),
        ("action", "revoke"),
        ("speech", "refused"),
    ]


@pytest.mark.parametrize(
    ("action", "expected_code"),
    [("quarantine", ReasonCode.QUARANTINED), ("remove", ReasonCode.REMOVED), ("rotate", ReasonCode.KEY_ROTATED)],
)
def test_action_cuts_speech_in_mid_stream(gateway, action, expected_code):
    panel = gateway.add_device("panel", "appliance")
    voice = gateway.add_device("voice", "voice", grants={"*": "normal"})
    panel.is_stalled = True
    voice.start_speech("panel")
    wait_until(lambda: panel.get_events(StreamStart), "the stream to start")
    gateway.call_operation(action, name="voice")
    cut = wait_until(lambda: panel.get_events(StreamCut), "the stream to be cut")[0]
    assert "voice" in cut.reason and cut.reason_code == expected_code
    [record] = gateway.call_operation("log", kinds=["speech"])
    assert record["detail"]["reason_code"] == expected_code


def test_quarantine_survives_restart_key_rotation_and_move(gateway):
    gateway.enrol_device("node")
    gateway.call_operation("quarantine", name="node", reason="its enclosure was open")
    gateway.stop()
    gateway.call_operation("rotate", name="node")
    gateway.start()
    gateway.call_operation("moved", name="node", room="Attic", place=[1, 2, 3])
    row = gateway.get_row("node")
    assert (row["state"], row["room"], row["place"]) == ("quarantined", "Attic", [1, 2, 3])
    assert row["reasons"] == ["by an operator: its enclosure was open"]
    gateway.call_operation("release", name="node")
    gateway.stop()
    assert gateway.get_row("node")["state"] == "learning"


def test_baselines_and_readings_survive_restart_until_the_node_is_moved(gateway):
    node = gateway.add_device("node")
    gateway.finish_learning(node)
    node.send_reading(heat=21.5)
    gateway.stop()
    gateway.start()
    assert gateway.get_row("node")["state"] == "unwitnessed"
    assert [reading["values"] for reading in gateway.call_operation("readings", name="node", limit=2)] == [
        {"heat": 20.0},
        {"heat": 21.5},
    ]
    gateway.call_operation("moved", name="node")
    gateway.stop()
    assert gateway.get_row("node")["state"] == "learning"


def test_node_that_failed_during_a_gateway_outage_is_reported_offline(gateway):
    node = gateway.add_device("node")
    node.send_reading(heat=20.0)
    gateway.stop()
    node.close()
    gateway.start()
    for _ in range(30):
        gateway.advance_clock(1)
    assert [record["summary"] for record in gateway.call_operation("log", kinds=["presence"])] == ["node is offline"]


def test_key_rotation_revokes_the_old_broker_password(gateway):
    old_bundle = gateway.enrol_device("node")
    with create_client(gateway, old_bundle) as client:
        assert client.is_accepted
        gateway.call_operation("rotate", name="node")
        wait_until(lambda: not client.paho.is_connected(), "the old connection to close")
    with create_client(gateway, old_bundle) as client:
        assert not client.is_accepted
    gateway.connect_device(Bundle.load(gateway.directory.get_key_path("node"))).join_session().send_reading(heat=1.0)


def test_device_may_use_only_its_own_topics_over_tls(tmp_path):
    with GatewayHarness(tmp_path / "site", "broker.tls = true") as gateway:
        ca_path = gateway.directory.ca_certificate_path
        panel = gateway.add_device("panel", "appliance")
        bundle = gateway.enrol_device("node")
        assert bundle.brokers[0].startswith("mqtts://")
        with create_client(gateway, bundle, "#", "lipgate/down/panel", "lipgate/down/node", ca=ca_path) as node:
            node.publish("lipgate/up/panel", b"forged", qos=1)
            node.publish("lipgate/down/panel", b"forged", qos=1)
            gateway.advance_clock(1.5)
            panel.join_session()
            gateway.connect_device(bundle).join_session()
            wait_until(lambda: node.messages, "a downlink packet")
        assert {message.topic for message in node.messages} == {"lipgate/down/node"}
        assert gateway.call_operation("status")["counts"]["refused_packets"] == 0


def test_secrets_are_private_and_absent_from_logs_and_replies(gateway, caplog):
    caplog.set_level(logging.DEBUG)
    bundle = gateway.enrol_device("node")
    gateway.connect_device(bundle).join_session().send_reading(heat=1.0)
    output = (
        caplog.text
        + str([gateway.call_operation(query) for query in ("nodes", "log", "status")])
        + str(gateway.get_row("node"))
    )
    for secret in (bundle.password, bundle.key.hex(), b64encode(bundle.key).decode(), repr(bundle.key)):
        assert secret not in output
    assert [
        path for path in (gateway.directory.path, *gateway.directory.path.rglob("*")) if path.stat().st_mode & 0o77
    ] == []


def test_second_service_in_the_directory_is_refused(gateway):
    with pytest.raises(OSError, match="already running"), EventLoopThread(Daemon(gateway.directory)):
        pass
    assert gateway.call_operation("status")["running"]


def test_spoofed_third_party_names_do_not_evict_known_devices(gateway, monkeypatch):
    monkeypatch.setattr(monitor, "MAX_DEVICES", 3)
    for device_id in ["known", "known", *map(str, range(20))]:
        gateway.service_thread.call_function(gateway.runtime.receive_uplink, "z", Uplink(device_id, {}))
    assert [row["name"] for row in gateway.call_operation("nodes")["nodes"]] == ["z:18", "z:19", "z:known"]


def test_address_with_port_is_rejected_and_missing_ca_is_not_regenerated(tmp_path):
    with pytest.raises(ValueError, match="only a name or an IP address"):
        setup.create(tmp_path / "site", listen="0.0.0.0", addresses=["10.0.0.1:8883"])
    directory = setup.create(tmp_path / "site", listen="0.0.0.0", addresses=["10.0.0.1", "fe80::1", "hall.local"])
    (directory.ca_certificate_path).unlink()
    with pytest.raises(OSError, match="devices trust no other"):
        call_operation(directory, "nodes")


def test_quarantine_does_not_wait_for_the_command_lock(tmp_path):
    with GatewayHarness(tmp_path / "site") as gateway:
        gateway.enrol_device("voice", "voice")

        async def quarantine_under_lock():
            async with gateway.runtime.command_lock:
                quarantine_task = asyncio.create_task(gateway.daemon.call("quarantine", name="voice"))
                await asyncio.sleep(0)
                state = gateway.runtime.base_station.get_state("voice")
            await quarantine_task
            return state

        assert gateway.service_thread.run_coroutine(quarantine_under_lock()) == "quarantined"


def test_third_party_device_over_the_limit_is_logged(gateway, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "MAX_DEVICES", 1)
    for device_id in "known", "known", "new":
        gateway.service_thread.call_function(gateway.runtime.receive_uplink, "z", Uplink(device_id, {}))
    assert "z:new is ignored" in caplog.text
