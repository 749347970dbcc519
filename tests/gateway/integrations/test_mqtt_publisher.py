"""Unencrypted MQTT outputs and Home Assistant discovery, as a guest of the broker receives them."""

import json

from lipgate_gateway.integrations.home_assistant import make_object_id
from tests.support.gateways import GatewayHarness
from tests.support.guests import GUEST_TOML, ZIGBEE_SOURCE_TOML, connect_guest
from tests.support.waiting import wait_until

NODE_ID = make_object_id("lipgate", "node")
OUTPUT_FILTERS = ("lipgate/out/#", "homeassistant/#")


def wait_for_payload(client, topic_filter, substring):
    """Return the latest payload on `topic_filter` once it contains `substring`."""

    def find_payload():
        payloads = client.get_payloads(topic_filter)
        return payloads and substring in payloads[-1] and payloads[-1]

    return wait_until(find_payload, f"{substring!r} on {topic_filter}")


def test_outputs_are_disabled_by_default(tmp_path):
    with GatewayHarness(tmp_path, GUEST_TOML) as gateway, connect_guest(gateway, *OUTPUT_FILTERS) as client:
        gateway.add_device("node").send_reading(heat=1.0)
        gateway.call_operation("quarantine", name="node")
        client.publish("lipgate/out/sentinel", b"sentinel")
        assert wait_until(lambda: client.get_payloads("#"), "the sentinel message") == [b"sentinel"]


def test_readings_states_and_discovery_are_published(tmp_path):
    settings = f"outputs.mqtt = true\noutputs.home_assistant = true\n{GUEST_TOML}{ZIGBEE_SOURCE_TOML}"
    with GatewayHarness(tmp_path, settings) as gateway, connect_guest(gateway, *OUTPUT_FILTERS) as client:
        node = gateway.add_device("node", room="Hall")
        node.send_reading(temperature=20.0)
        assert json.loads(wait_for_payload(client, "lipgate/out/readings/node", b"20"))["state"] == "learning"

        gateway.call_operation("quarantine", name="node")
        node.send_reading(temperature=99.0)
        quarantined_reading = json.loads(wait_for_payload(client, "lipgate/out/quarantined/node", b"99"))
        assert quarantined_reading["readings"] == {"temperature": 99.0}
        assert len(client.get_payloads("lipgate/out/readings/node")) == 1
        wait_for_payload(client, "lipgate/out/events", b"node is quarantined")
        wait_for_payload(client, "lipgate/out/availability/node", b"online")

        discovery = json.loads(wait_for_payload(client, "homeassistant/device/+/config", b"temperature"))
        [sensor] = [entity for entity in discovery["components"].values() if "state_class" in entity]
        assert sensor["state_topic"] == "lipgate/out/latest/node"
        assert sensor["unit_of_measurement"] == "°C"
        assert discovery["device"]["suggested_area"] == "Hall"

        client.publish("z2m/Hall door.1", b'{"open": 1}')
        wait_for_payload(client, "lipgate/out/readings/z:Hall%20door%2E1", b"unverified")

        retained_topics = ("lipgate/out/state/node", "lipgate/out/gateway")
        with connect_guest(gateway, *retained_topics) as late_client:
            wait_until(lambda: all(map(late_client.get_payloads, retained_topics)), "the retained messages")
            assert json.loads(late_client.get_payloads("lipgate/out/state/node")[0])["state"] == "quarantined"
            assert set(late_client.get_payloads("lipgate/out/gateway")) == {b"online"}

        gateway.call_operation("remove", name="node")
        wait_until(lambda: client.get_payloads("lipgate/out/state/node")[-1] == b"", "the state to be cleared")
        wait_until(lambda: b"" in client.get_payloads("homeassistant/#"), "the discovery message to be cleared")
        wait_until(lambda: client.get_payloads("lipgate/out/latest/node")[-1] == b"", "the values to be cleared")


def test_sensors_and_their_trusted_values_are_retained_after_a_restart(tmp_path):
    with GatewayHarness(tmp_path, f"outputs.home_assistant = true\n{GUEST_TOML}") as gateway:
        node = gateway.add_device("node")
        node.send_reading(temperature=20.0)
        node.send_reading(**{"it's wet": 0.0})
        gateway.call_operation("quarantine", name="node")
        node.send_reading(temperature=99.0, light=5.0)
        gateway.stop()
        gateway.start()
        with connect_guest(gateway, *OUTPUT_FILTERS) as client:
            latest = json.loads(wait_for_payload(client, "lipgate/out/latest/node", b"readings"))
            discovery = json.loads(wait_for_payload(client, f"homeassistant/device/{NODE_ID}/config", b"components"))
    assert latest["readings"] == {"temperature": 20.0, "it's wet": 0.0, "light": None}
    templates = {entity["name"]: entity["value_template"] for entity in discovery["components"].values()}
    assert templates.keys() == {"Trust", "Distrusted", *latest["readings"]}
    assert """readings["it's wet"]""" in templates["it's wet"]
