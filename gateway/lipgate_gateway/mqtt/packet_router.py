"""The runtime's outbound transport."""

from lipgate_gateway.core.sessions import OutboundPacket
from lipgate_link.transports.mqtt import MqttClient, get_downlink_topic
from lipgate_link.transports.serial import SerialTransport


class PacketRouter:
    """Sends each packet on its route, which is the connection on which its device was last received."""

    def __init__(self, topic_prefix: str) -> None:
        self.mqtt_connections: list[MqttClient] = []
        self.serial_connections: list[SerialTransport] = []
        self._topic_prefix = topic_prefix

    @property
    def connections(self) -> list[MqttClient | SerialTransport]:
        return [*self.mqtt_connections, *self.serial_connections]

    def send_packets(self, packets: list[OutboundPacket]) -> None:
        for device_name, data, route in packets:
            if isinstance(route, MqttClient):
                route.publish(get_downlink_topic(self._topic_prefix, device_name), data)
            elif isinstance(route, SerialTransport):
                route.send(data)

    def list_problems(self) -> list[str]:
        """Return the distinct error messages of the connections that are down."""
        messages = (connection.error_message for connection in self.connections if not connection.connected.is_set())
        return list(dict.fromkeys(messages))
