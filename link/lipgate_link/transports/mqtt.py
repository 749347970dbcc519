"""An MQTT 3.1.1 client with TLS, authentication and failover between brokers."""

import itertools
import logging
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import closing

from lipgate_errors import InputError
from lipgate_link.keys import Bundle, parse_broker_url
from lipgate_link.protocol.header import MAX_PACKET_BYTES
from lipgate_link.transports.mqtt_connection import CONNECT_TIMEOUT_S, BrokerConnection, ConnectionOptions
from lipgate_link.transports.paho_client import MqttProtocolError

RECONNECT_INTERVAL_S = 0.5  # after each pass through the broker list
DEFAULT_KEEPALIVE_S = 5
NODE_KEEPALIVE_S = 15

logger = logging.getLogger(__name__)


def get_uplink_topic(prefix: str, device_name: str = "+") -> str:
    """Return the topic on which a device publishes; by default, the filter for all devices."""
    return f"{prefix}/up/{device_name}"


def get_downlink_topic(prefix: str, device_name: str) -> str:
    """Return the topic on which the gateway publishes to a device."""
    return f"{prefix}/down/{device_name}"


class MqttClient:
    """Stays connected and subscribed to one of `brokers` from `start` to `close`. Any thread may call its methods.

    The callbacks run on the network thread. Retained messages and payloads over `max_payload_bytes` are discarded;
    with `truncate_payloads`, the latter are cut to `max_payload_bytes + 1` instead, so that the caller can report them.
    `ca` is PEM text, `will` is a topic and a retained payload, and `keepalive` is in seconds.
    """

    def __init__(
        self,
        brokers: Sequence[str],
        topics: Sequence[str],
        on_message: Callable[[str, bytes], object],
        *,
        on_connection: Callable[[bool], object] | None = None,
        ca: str | None = None,
        username: str | None = None,
        password: str | None = None,
        will: tuple[str, bytes] | None = None,
        keepalive: int = DEFAULT_KEEPALIVE_S,
        max_payload_bytes: int = MAX_PACKET_BYTES,
        truncate_payloads: bool = False,
    ) -> None:
        if not brokers:
            raise InputError("brokers is empty; at least one broker is required")
        self.connected = threading.Event()  # set once the initial subscriptions are acknowledged
        self.broker_url: str | None = None
        self.error_message = f"no answer yet from {brokers[0]}"  # why it is not connected
        self._addresses = {url: parse_broker_url(url) for url in brokers}
        uses_tls = any(address.uses_tls for address in self._addresses.values())
        tls_context = _create_tls_context(ca) if uses_tls else None
        self._options = ConnectionOptions(
            tls_context, username, password, will, keepalive, max_payload_bytes, truncate_payloads
        )
        self._topics = list(topics)
        self._on_message = on_message
        self._on_connection = on_connection
        self._connection: BrokerConnection | None = None  # set while it is usable
        self._closed = threading.Event()
        self._logged_errors: dict[str, str] = {}  # the latest for each broker URL
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="mqtt", daemon=True)

    @property
    def is_subscribing(self) -> bool:
        """Whether a topic added by `subscribe` awaits its acknowledgement."""
        connection = self._connection
        return connection is not None and connection.acknowledged_topic_count < len(self._topics)

    def start(self) -> None:
        self._thread.start()

    def subscribe(self, topic: str) -> None:
        """Subscribe to `topic` on this and all later connections."""
        self._topics.append(topic)
        if connection := self._connection:
            connection.subscribe(topic)

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """Queue a QoS 0 message. While disconnected, drop it and return False: a late packet would be rejected."""
        connection = self._connection
        return connection is not None and connection.publish(topic, payload, retain=retain)

    def close(self) -> None:
        """Send the queued messages, and disconnect."""
        self._closed.set()
        if connection := self._connection:
            connection.wake_loop()
        if self._thread.is_alive():
            self._thread.join(CONNECT_TIMEOUT_S)

    def _run_reconnect_loop(self) -> None:
        for broker_number, url in itertools.cycle(enumerate(self._addresses, 1)):
            if self._closed.is_set():
                return
            self._run_connection(url)
            self._handle_disconnect()
            if broker_number == len(self._addresses):
                self._closed.wait(RECONNECT_INTERVAL_S)

    def _run_connection(self, url: str) -> None:
        try:
            connection = BrokerConnection(
                url,
                self._addresses[url],
                self._options,
                self._topics.copy(),
                on_ready=self._handle_ready,
                on_message=self._deliver_message,
                on_error=self._record_error,
            )
            with closing(connection):
                connection.run_until_stopped(self._closed)
        except MqttProtocolError as error:
            self._record_error(url, f"the broker {url} violated the MQTT protocol: {error}")
        except (OSError, ValueError) as error:
            self._record_error(url, f"cannot reach the broker {url}: {error}")

    def _handle_ready(self, connection: BrokerConnection) -> None:
        self._connection = connection
        self.broker_url = connection.url
        for topic in self._topics[connection.acknowledged_topic_count :]:  # added during the handshake
            connection.subscribe(topic)
        self.connected.set()
        self._logged_errors.clear()
        logger.info("connected to %s", connection.url)
        if self._on_connection:
            self._on_connection(True)

    def _handle_disconnect(self) -> None:
        self._connection = None
        self.broker_url = None
        if self.connected.is_set():
            self.connected.clear()
            if self._on_connection and not self._closed.is_set():
                self._on_connection(False)

    def _deliver_message(self, topic: str, payload: bytes) -> None:
        try:
            self._on_message(topic, payload)
        except Exception:  # one message must not end the connection
            logger.exception("the handler of an MQTT message failed")

    def _record_error(self, url: str, message: str) -> None:
        self.error_message = message
        if self._logged_errors.get(url) != message:
            self._logged_errors[url] = message
            logger.warning("%s", message)


class DeviceMqttTransport(MqttClient):
    """A device's uplink and downlink topics, on the brokers that its key file lists."""

    def __init__(
        self,
        bundle: Bundle,
        on_packet: Callable[[bytes], object],
        on_connection: Callable[[bool], object] | None = None,
    ) -> None:
        super().__init__(
            bundle.brokers,
            [get_downlink_topic(bundle.prefix, bundle.name)],
            lambda _topic, packet: on_packet(packet),
            on_connection=on_connection,
            ca=bundle.ca,
            username=bundle.username,
            password=bundle.password,
            keepalive=NODE_KEEPALIVE_S if bundle.kind == "node" else DEFAULT_KEEPALIVE_S,
        )
        self._uplink_topic = get_uplink_topic(bundle.prefix, bundle.name)

    def send(self, packet: bytes) -> bool:
        return self.publish(self._uplink_topic, packet)


def _create_tls_context(ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cadata=ca)
    except ssl.SSLError, TypeError, ValueError:
        raise InputError("the CA is not a certificate in PEM form") from None
