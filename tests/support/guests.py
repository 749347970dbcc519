"""A guest login to the embedded broker, for tests that act as another program on it."""

from tests.support.brokers import RecordingMqttClient

GUEST_TOML = """
[[guest]]
username = "guest"
password = "a long password"
read = ["lipgate/out/#", "homeassistant/#"]
write = ["z2m/#", "application/#", "homeassistant/status", "lipgate/out/sentinel"]
"""
ZIGBEE_SOURCE_TOML = """
[[stock]]
name = "z"
format = "json"
topic = "z2m/{node}"
"""


def connect_guest(gateway, *topic_filters):
    """Return a client of a `GatewayHarness` whose settings include `GUEST_TOML`."""
    return RecordingMqttClient(gateway.broker_port, *topic_filters, username="guest", password="a long password")
