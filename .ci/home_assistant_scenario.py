"""The tests that `.ci/home_assistant` runs."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.brokers import MosquittoBroker, RecordingMqttClient, find_free_port
from tests.support.gateways import GatewayHarness
from tests.support.waiting import wait_until

CI_DIRECTORY = Path(__file__).parent
DEPLOY_DIRECTORY = CI_DIRECTORY.parent / "deploy/mosquitto"
PASSWORD = "at least twelve characters"
UNSAFE_READING_NAME = "'] }}{{ 7 * 6 }} \"\\ é"
SETTINGS_TOML = f"""
outputs.home_assistant = true

[[guest]]
username = "home-assistant"
password = "{PASSWORD}"
read = ["lipgate/out/#", "homeassistant/#"]
write = ["homeassistant/status"]

[[guest]]
username = "zigbee2mqtt"
password = "{PASSWORD}"
write = ["zigbee2mqtt/#"]

[[stock]]
name = "zigbee"
format = "json"
topic = "zigbee2mqtt/{{node}}"
"""


class HomeAssistantProcess(subprocess.Popen):
    def __init__(self, config_directory):
        config_directory.mkdir(exist_ok=True)
        (config_directory / "configuration.yaml").touch()
        command = [os.environ["HOME_ASSISTANT_PYTHON"], CI_DIRECTORY / "home_assistant_process.py", config_directory]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send_request(self, *request):
        print(json.dumps(request), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())

    def add_mqtt(self, port, **tls_settings):
        form = {"broker": "127.0.0.1", "port": port, "username": "home-assistant", "password": PASSWORD}
        form["other_settings"] = {"set_client_cert": False, "set_ca_cert": "off"} | tls_settings
        return self.send_request("add_mqtt", form)

    def wait_for_states(self, expected_states):
        """`expected_states` maps entity names to states. None means that the entity does not exist."""
        states = {}

        def has_expected_states():
            nonlocal states
            states = self.send_request("get_states")
            return all(states.get(name) == state for name, state in expected_states.items())

        try:
            wait_until(has_expected_states, expected_states)
        except AssertionError as error:
            error.add_note(f"the last states were {states}")
            raise


def test_embedded_broker_refuses_home_assistant_and_logs_the_fix(tmp_path, caplog):
    with (
        GatewayHarness(tmp_path / "site", SETTINGS_TOML) as gateway,
        HomeAssistantProcess(tmp_path / "config") as home_assistant,
    ):
        assert home_assistant.add_mqtt(gateway.broker_port)
    assert "protocol level 5" in caplog.text and "mosquitto = true" in caplog.text


def test_home_assistant_follows_a_site_through_mosquitto(tmp_path):
    port = find_free_port()
    settings = "broker.tls = true" + SETTINGS_TOML
    gateway = GatewayHarness(tmp_path / "site", settings, mosquitto=True, listen=f"127.0.0.1:{port}")
    bundle = gateway.enrol_device("cellar")
    ca_path = gateway.directory.ca_certificate_path
    subprocess.run([DEPLOY_DIRECTORY / "lipgate-mosquitto-sync", tmp_path, gateway.directory.path], check=True)
    config = (DEPLOY_DIRECTORY / "lipgate.conf").read_text().replace("/etc/mosquitto/lipgate", str(tmp_path))
    with MosquittoBroker(config.replace("listener 8883", "listener {port} 127.0.0.1"), port), gateway:
        with HomeAssistantProcess(tmp_path / "config") as home_assistant:
            assert not home_assistant.add_mqtt(port, set_ca_cert="custom", certificate_file=str(ca_path))
            home_assistant.wait_for_states({"Gateway lipgate Running": "on", "cellar Trust": "learning"})

            node = gateway.connect_device(bundle).join_session()
            node.send_reading(temperature=4.5)
            node.send_reading(humidity=80.0)
            with RecordingMqttClient(port, username="zigbee2mqtt", password=PASSWORD, ca=ca_path) as zigbee:
                zigbee.publish("zigbee2mqtt/bridge/devices", json.dumps(["x" * 2_000_000]), qos=1, retain=True)
                zigbee.publish("zigbee2mqtt/hall/climate", json.dumps({UNSAFE_READING_NAME: 3}), qos=1)
            first_readings = {
                "cellar temperature": "4.5",
                "cellar humidity": "80.0",
                f"zigbee:hall/climate {UNSAFE_READING_NAME}": "3.0",
            }
            home_assistant.wait_for_states(first_readings)

            gateway.stop()
            home_assistant.wait_for_states({"Gateway lipgate Running": "off", "cellar temperature": "unavailable"})
            node.close()
            gateway.start()
            gateway.connect_device(bundle).join_session().send_reading(humidity=81.0)
            restored_readings = {"cellar temperature": "4.5", "cellar humidity": "81.0"}
            home_assistant.wait_for_states(restored_readings)
            assert home_assistant.send_request("pop_warnings") == []

        with HomeAssistantProcess(tmp_path / "config") as home_assistant:
            home_assistant.wait_for_states(restored_readings)
            gateway.call_operation("quarantine", name="cellar")
            home_assistant.wait_for_states({"cellar Distrusted": "on", "cellar temperature": "unavailable"})
            gateway.call_operation("remove", name="cellar")
            home_assistant.wait_for_states({"cellar Trust": None, "cellar temperature": None})
            gateway.stop()
            home_assistant.wait_for_states({"Gateway lipgate Running": "off"})
            assert home_assistant.send_request("pop_warnings") == []
