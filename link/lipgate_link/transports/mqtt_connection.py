"""The life cycle of one connection to one MQTT broker."""

import ssl
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode as MqttReasonCode

from lipgate_link.keys import BrokerAddress
from lipgate_link.transports.paho_client import BoundedPahoClient

CONNECT_TIMEOUT_S = 2.0
WRITE_TIMEOUT_KEEPALIVES = 2


class ConnectionOptions(NamedTuple):
    tls_context: ssl.SSLContext | None
    username: str | None
    password: str | None
    will: tuple[str, bytes] | None
    keepalive: int
    max_payload_bytes: int
    truncate_payloads: bool


class BrokerConnection:
    """Logs in, subscribes to `topics`, calls `on_ready(connection)`, and delivers messages until it stops or fails.

    `on_error(url, message)` reports a failure of the broker. Callbacks run on the thread of `run_until_stopped`; any
    thread may call `publish`, `subscribe` and `wake_loop`.
    """

    def __init__(
        self,
        url: str,
        address: BrokerAddress,
        options: ConnectionOptions,
        topics: list[str],
        *,
        on_ready: Callable[[BrokerConnection], None],
        on_message: Callable[[str, bytes], None],
        on_error: Callable[[str, str], None],
    ) -> None:
        self.url = url
        self.acknowledged_topic_count = 0
        self._address = address
        self._options = options
        self._initial_topics = topics
        self._on_ready = on_ready
        self._on_error = on_error
        self._is_ready = False
        self._has_failed = False
        self._client = BoundedPahoClient(on_message, options.max_payload_bytes, options.truncate_payloads)

    def run_until_stopped(self, stop: threading.Event) -> None:
        """Return once `stop` is set or the connection fails. Raises `OSError` or `ValueError` on an I/O error."""
        self._connect_client()
        client = self._client
        keepalive = self._options.keepalive
        deadline = time.monotonic() + keepalive
        while not self._has_failed and not stop.is_set():
            if self._is_ready and not client.want_write():
                deadline = time.monotonic() + WRITE_TIMEOUT_KEEPALIVES * keepalive
            if time.monotonic() > deadline:  # paho's queue is unbounded if a broker sends but never reads
                self._report_failure("refused to read what it was sent" if self._is_ready else "refused to answer")
            elif client.socket():
                client.run_loop_iteration()
            else:
                self._report_failure("closed the connection")
                return
        self._disconnect_client()

    def publish(self, topic: str, payload: bytes, *, retain: bool) -> bool:
        return self._client.publish(topic, payload, retain=retain).rc == MQTTErrorCode.MQTT_ERR_SUCCESS

    def subscribe(self, topic: str) -> None:
        self._client.subscribe(topic)

    def wake_loop(self) -> None:
        self._client.wake_loop()

    def close(self) -> None:
        self._client.close()

    def _connect_client(self) -> None:
        client = self._client
        options = self._options
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.on_connect = self._handle_connack
        client.on_subscribe = self._handle_suback
        if self._address.uses_tls:
            client.tls_set_context(options.tls_context)
        if options.username is not None:
            client.username_pw_set(options.username, options.password)
        if options.will:
            client.will_set(*options.will, retain=True)
        client.connect(self._address.host, self._address.port, options.keepalive)

    def _disconnect_client(self) -> None:
        """Flush the queued messages and the DISCONNECT packet."""
        self._client.disconnect()
        deadline = time.monotonic() + CONNECT_TIMEOUT_S
        while self._client.socket() and time.monotonic() < deadline:
            self._client.run_loop_iteration()

    def _handle_connack(
        self, _client: object, _userdata: object, _flags: object, reason: MqttReasonCode, _properties: object
    ) -> None:
        if reason.is_failure:
            self._report_failure(f"refused the login ({reason}); check the username and password")
        elif self._initial_topics:
            self._client.subscribe([(topic, 0) for topic in self._initial_topics])
        else:
            self._mark_ready()

    def _handle_suback(
        self, _client: object, _userdata: object, _message_id: int, reasons: list[MqttReasonCode], _properties: object
    ) -> None:
        if self._is_ready:  # a later topic; if it was refused, the next connection reports its name
            self.acknowledged_topic_count += 1
            if any(reason.is_failure for reason in reasons):
                self._report_failure("refused a subscription; check its ACL")
        elif denied := [
            topic for topic, reason in zip(self._initial_topics, reasons, strict=False) if reason.is_failure
        ]:
            self._report_failure(f"refused a subscription to {', '.join(denied)}; check its ACL")
        else:
            self._mark_ready()

    def _mark_ready(self) -> None:
        self._is_ready = True
        self.acknowledged_topic_count = len(self._initial_topics)
        self._on_ready(self)

    def _report_failure(self, description: str) -> None:
        self._has_failed = True
        self._on_error(self.url, f"the broker {self.url} {description}")
