"""Publishes readings, states and events as unencrypted JSON over MQTT, for programs that have no key."""

from itertools import islice
from math import inf
from typing import override

import msgspec

from lipgate_gateway.api.models import ReadingsRequest
from lipgate_gateway.api.queries import build_device_row, get_display_state, list_readings
from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.integrations import home_assistant
from lipgate_gateway.integrations.topics import OutputTopics, TopicCategory
from lipgate_gateway.mqtt.transports import TransportManager
from lipgate_gateway.runtime import GatewayRuntime, RuntimeObserver
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.reading_history import ReadingSample

MAX_DEVICES_PER_POLL = 50
STATE_SCAN_INTERVAL_S = 60.0  # No event reports that a node has gained or lost its witnesses.
MIN_BIRTH_RESPONSE_INTERVAL_S = 10.0  # Home Assistant publishes a birth message when it starts.
SENSOR_HISTORY_SAMPLES = 100  # searched at the start for an enrolled node's sensors
PUBLISHED_RECORD_KINDS = ("verdict", "alarm", "intruder", "presence", "storage")


class MqttPublisher(RuntimeObserver):
    """Retained topics are published in batches, and all of them again on each new connection."""

    def __init__(self, runtime: GatewayRuntime, transports: TransportManager) -> None:
        self._runtime = runtime
        self._settings = runtime.settings.outputs
        self._prefix = runtime.settings.prefix
        self._topics = OutputTopics(self._prefix)
        self._pending_devices: dict[str, None] = {}  # an ordered set of the devices whose retained topics are stale
        self._published_states: dict[str, str] = {}
        self._sensor_values: dict[str, dict[str, float | None]] = {}  # by device, then by reading name
        self._connection_count = 0
        self._handled_connection_count = 0
        self._is_birth_pending = False
        self._last_republish_time = -inf
        self._next_scan_time = 0.0
        birth_topics = [f"{self._settings.discovery_prefix}/status"] if self._settings.home_assistant else []
        self._client = transports.add_mqtt_connection(
            self._settings.broker,
            birth_topics,
            self._on_birth_messages,
            will=(self._topics.gateway, b"offline"),
            on_connection=self._on_connection_change,
        )

    async def start(self) -> None:
        """Restore the sensors before connecting, since Home Assistant deletes those that a discovery message omits."""
        if self._settings.home_assistant:
            for name, (_, state, _) in list(self._runtime.devices.latest_samples.items()):
                if third_party_device := self._runtime.third_party.devices.get(name):
                    self._update_sensors(name, state, third_party_device.readings)
                elif name in self._runtime.registry:
                    for reading in await list_readings(self._runtime, ReadingsRequest(name, SENSOR_HISTORY_SAMPLES)):
                        self._update_sensors(name, reading.state, reading.values)
        self._client.start()

    @override
    def on_reading(self, name: str, sample: ReadingSample) -> None:
        timestamp, state, values = sample
        category: TopicCategory = "quarantined" if state == "quarantined" else "readings"
        payload = {"node": name, "at": timestamp, "state": get_display_state(self._runtime, name), "readings": values}
        self._publish_json(self._topics.get_device_topic(category, name), payload)
        if self._settings.home_assistant:
            self._update_sensors(name, state, values)
            self._publish_sensor_values(name)

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        if record.kind in PUBLISHED_RECORD_KINDS:
            payload = {
                "at": record.timestamp,
                "kind": record.kind,
                "event": record.event,
                "node": record.subject,
                "summary": record.summary,
            }
            self._publish_json(self._topics.events, payload)
        if record.kind == "verdict" and record.event in DISTRUSTED_STATES:
            self._publish_device(record.subject)  # Distrust bypasses the queue.

    @override
    def on_device_change(self, name: str) -> None:
        self._pending_devices[name] = None

    def poll(self) -> None:
        """Publish the next batch of retained topics. A state is never published before it is stored."""
        now = self._runtime.clock()
        if not self._client.connected.is_set() or self._runtime.persistence.is_storing_verdicts:
            return
        is_birth_due = self._is_birth_pending and now >= self._last_republish_time + MIN_BIRTH_RESPONSE_INTERVAL_S
        if is_birth_due or self._handled_connection_count != self._connection_count:
            self._republish_all(now)
        if now >= self._next_scan_time:
            self._next_scan_time = now + STATE_SCAN_INTERVAL_S
            for name in self._runtime.devices.list_names():
                if self._published_states.get(name) != get_display_state(self._runtime, name):
                    self._pending_devices[name] = None
        for name in list(islice(self._pending_devices, MAX_DEVICES_PER_POLL)):
            self._publish_device(name)

    def publish_offline(self) -> None:
        """Call this at shutdown: the broker does not send the will after a clean disconnect."""
        self._client.publish(self._topics.gateway, b"offline", retain=True)

    def _on_connection_change(self, is_connected: bool) -> None:
        if is_connected:
            self._connection_count += 1

    def _on_birth_messages(self, messages: list[tuple[str, bytes]]) -> None:
        if any(payload == b"online" for _, payload in messages):
            self._is_birth_pending = True

    def _republish_all(self, now: float) -> None:
        self._handled_connection_count = self._connection_count
        self._is_birth_pending = False
        self._last_republish_time = now
        self._pending_devices |= dict.fromkeys(self._runtime.devices.list_names())
        self._client.publish(self._topics.gateway, b"online", retain=True)
        if self._settings.home_assistant:
            config = home_assistant.build_gateway_config(self._prefix)
            self._publish_json(self._get_discovery_topic("gateway"), config, retain=True)

    def _update_sensors(self, name: str, state: str, values: dict[str, float]) -> None:
        """A quarantined node's reading adds its sensors, but sets none of their values."""
        sensors = self._sensor_values.setdefault(name, {})
        for reading_name, value in values.items():
            if reading_name not in sensors and len(sensors) < home_assistant.MAX_SENSORS_PER_DEVICE:
                sensors[reading_name] = None
                self._pending_devices[name] = None
            if reading_name in sensors and state != "quarantined":
                sensors[reading_name] = value

    def _publish_sensor_values(self, name: str) -> None:
        """They are retained, since Home Assistant subscribes only after the discovery message."""
        payload = {"node": name, "readings": self._sensor_values.get(name, {})}
        self._publish_json(self._topics.get_device_topic("latest", name), payload, retain=True)

    def _publish_device(self, name: str) -> None:
        if not self._client.connected.is_set():
            return
        self._pending_devices.pop(name, None)
        if name not in self._runtime.devices.get_trust_source(name):
            self._clear_device(name)
            return
        row = build_device_row(self._runtime, name)
        self._published_states[name] = row.state
        payload = {"node": name, "kind": row.kind, "state": row.state, "reasons": row.reasons}
        self._publish_json(self._topics.get_device_topic("state", name), payload, retain=True)
        availability = b"online" if row.online else b"offline"
        self._client.publish(self._topics.get_device_topic("availability", name), availability, retain=True)
        if self._settings.home_assistant:
            self._publish_sensor_values(name)
            config = home_assistant.build_device_config(self._prefix, row, sorted(self._sensor_values.get(name, ())))
            self._publish_json(self._get_discovery_topic(name), config, retain=True)

    def _clear_device(self, name: str) -> None:
        """Delete the retained messages of a removed device, by publishing empty ones."""
        self._published_states.pop(name, None)
        self._sensor_values.pop(name, None)
        topics = [self._topics.get_device_topic("state", name), self._topics.get_device_topic("availability", name)]
        if self._settings.home_assistant:
            topics = [self._get_discovery_topic(name), self._topics.get_device_topic("latest", name), *topics]
        for topic in topics:
            self._client.publish(topic, b"", retain=True)

    def _get_discovery_topic(self, name: str) -> str:
        return f"{self._settings.discovery_prefix}/device/{home_assistant.make_object_id(self._prefix, name)}/config"

    def _publish_json(self, topic: str, payload: object, *, retain: bool = False) -> None:
        self._client.publish(topic, msgspec.json.encode(payload), retain=retain)
