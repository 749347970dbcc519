"""Opens the MQTT and serial connections of enrolled and third-party devices, and feeds them to the runtime."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, override

from lipgate_gateway.integrations.third_party.formats import MAX_READINGS
from lipgate_gateway.integrations.third_party.payloads import MAX_MESSAGE_BYTES, MAX_NAME_CHARS
from lipgate_gateway.mqtt.credential_files import read_ca_certificate
from lipgate_gateway.mqtt.inbound_queue import InboundQueue, MessageBatch
from lipgate_gateway.mqtt.line_decoder import LineDecoder
from lipgate_gateway.mqtt.packet_router import PacketRouter
from lipgate_gateway.runtime import GatewayRuntime, RuntimeObserver
from lipgate_gateway.settings import RemoteBrokerSettings, SerialSinkSettings, ThirdPartySourceSettings
from lipgate_link.transports.mqtt import MqttClient, get_uplink_topic
from lipgate_link.transports.serial import SerialTransport
from lipgate_service.logging_setup import LogThrottle

SUBSCRIPTION_POLL_INTERVAL_S = 0.002

logger = logging.getLogger(__name__)


class TransportManager(RuntimeObserver):
    """An async context manager that keeps the connections open, and registers each with `router`.

    Each connection has its own queue, so that a flood on one does not delay another. Voice services and appliances
    have a separate MQTT connection, since their speech would otherwise queue in the broker behind a flooding node.
    """

    def __init__(self, runtime: GatewayRuntime, router: PacketRouter, broker_urls: Sequence[str]) -> None:
        self.mqtt_connections = router.mqtt_connections
        self._runtime = runtime
        self._router = router
        self._broker_urls = tuple(broker_urls)
        self._queues: list[InboundQueue] = []
        self._log_throttle = LogThrottle()
        self._speech_topics: set[str] = set()
        all_uplinks = get_uplink_topic(runtime.settings.prefix)
        self.main_connection = self.add_mqtt_connection(None, [all_uplinks], self._receive_node_batch)
        self._speech_connection = self.add_mqtt_connection(None, [], self._receive_speech_batch)
        for device in runtime.registry:
            self.on_device_change(device.name)
        for sink in runtime.settings.serial_sinks:
            self._add_serial_sink(sink)
        for source in runtime.settings.third_party_sources:
            self._add_third_party_source(source)

    async def __aenter__(self) -> Self:
        self._runtime.observers.append(self)
        for connection in self._router.connections:
            connection.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        for queue in self._queues:
            queue.close()
        await asyncio.gather(*(asyncio.to_thread(connection.close) for connection in self._router.connections))

    def add_mqtt_connection(
        self,
        remote: RemoteBrokerSettings | None,
        topics: Sequence[str],
        on_batch: Callable[[MessageBatch], None],
        **options: Any,
    ) -> MqttClient:
        """Create a connection to `remote`, or to the devices' broker if that is None. `options` go to `MqttClient`.

        The caller must start a connection that it adds after the manager has been entered.
        """
        credentials = self._runtime.credentials
        broker = remote or self._runtime.settings.broker
        account = broker if remote or broker.username else credentials.acl.gateway_account
        connection = MqttClient(
            remote.urls if remote else self._broker_urls,
            topics,
            self._add_queue(on_batch).put,
            ca=read_ca_certificate(remote.ca) if remote else credentials.ca_pem,
            username=account.username,
            password=account.password,
            **options,
        )
        self.mqtt_connections.append(connection)
        return connection

    @override
    def on_device_change(self, name: str) -> None:
        device = self._runtime.registry.get(name)
        topic = get_uplink_topic(self._runtime.settings.prefix, name)
        if device and device.kind != "node" and topic not in self._speech_topics:
            self._speech_topics.add(topic)
            self._speech_connection.subscribe(topic)

    @override
    async def wait_until_ready(self) -> None:
        while self._speech_connection.is_subscribing:
            await asyncio.sleep(SUBSCRIPTION_POLL_INTERVAL_S)

    def wait_until_connected(self, timeout: float) -> None:
        """Block for up to `timeout` seconds on each of the two connections to the devices' broker."""
        self.main_connection.connected.wait(timeout)
        self._speech_connection.connected.wait(timeout)

    def poll(self) -> None:
        """Copy the queues' totals to the runtime's counters."""
        counters = self._runtime.counters
        counters["messages"] = sum(queue.received_count for queue in self._queues)
        dropped_count = sum(queue.dropped_count for queue in self._queues)
        if dropped_count > counters["overflow"] and self._log_throttle.should_log("overflow"):
            logger.warning("messages arrive faster than they can be handled; those of the busiest senders are dropped")
        counters["overflow"] = dropped_count

    def _receive_node_batch(self, batch: MessageBatch) -> None:
        # The wildcard subscription also matches the speech topics, which the other connection handles.
        packets = [packet for topic, packet in batch if topic not in self._speech_topics]
        self._runtime.receive_packets(packets, self.main_connection)

    def _receive_speech_batch(self, batch: MessageBatch) -> None:
        self._runtime.receive_packets([packet for _, packet in batch], self._speech_connection)

    def _add_queue(self, on_batch: Callable[[MessageBatch], None]) -> InboundQueue:
        queue = InboundQueue(on_batch)
        self._queues.append(queue)
        return queue

    def _add_serial_sink(self, sink: SerialSinkSettings) -> None:
        def receive_batch(batch: MessageBatch) -> None:
            self._runtime.receive_packets([packet for _, packet in batch], connection)

        connection = SerialTransport(sink.port, partial(self._add_queue(receive_batch).put, sink.port), sink.baud)
        self._router.serial_connections.append(connection)

    def _add_third_party_source(self, source: ThirdPartySourceSettings) -> None:
        topic_filters, parse_message = source.create_parser()
        prefix = self._runtime.settings.prefix
        own_topic_prefixes = (f"{prefix}/up/", f"{prefix}/down/", f"{prefix}/out/")  # a broad filter may match them

        def receive_batch(batch: MessageBatch) -> None:
            for origin, payload in batch:
                try:
                    uplink = None if origin.startswith(own_topic_prefixes) else parse_message(origin, payload)
                except ValueError as error:
                    self._report_loss("stock_unreadable", source.name, origin, f"is unreadable: {error}")
                    continue
                if uplink is None:
                    continue
                if uplink.dropped_reading_count:
                    description = (
                        f"lost {uplink.dropped_reading_count} readings; the limits are {MAX_READINGS} in a message, "
                        f"and {MAX_NAME_CHARS} characters in a name"
                    )
                    self._report_loss("stock_truncated", source.name, origin, description)
                self._runtime.receive_uplink(source.name, uplink)

        if source.port:
            on_line = partial(self._add_queue(receive_batch).put, source.port)
            self._router.serial_connections.append(SerialTransport(source.port, on_line, source.baud, LineDecoder))
        else:
            self.add_mqtt_connection(
                source.broker, topic_filters, receive_batch, max_payload_bytes=MAX_MESSAGE_BYTES, truncate_payloads=True
            )

    def _report_loss(self, counter_name: str, source_name: str, origin: str, description: str) -> None:
        self._runtime.counters[counter_name] += 1
        if self._log_throttle.should_log(f"{counter_name} {source_name}"):
            logger.warning("%s: a message on %.200s %.200s", source_name, origin, description)
