"""A sensor node: it sends readings and beacons, reports on its neighbours, and can send speech. No I/O."""

import os
from collections.abc import Callable, Mapping
from typing import override

from lipgate_errors import InputError
from lipgate_link.delivery import AcknowledgedDelivery, OrderedDelivery
from lipgate_link.endpoints.channel import DeviceChannel
from lipgate_link.endpoints.sender import SenderEndpoint, SenderEvent
from lipgate_link.keys import Bundle
from lipgate_link.outbox import QueuedReading, ReadingStore
from lipgate_link.protocol.codec import validate_message
from lipgate_link.protocol.errors import PacketError
from lipgate_link.protocol.header import PacketKind, compute_packet_digest, parse_header
from lipgate_link.protocol.messages import (
    MAX_OBSERVATIONS,
    MAX_RSSI_DBM,
    MIN_RSSI_DBM,
    Beacon,
    PacketObservations,
    Receipt,
    SensorReading,
    WitnessReport,
)
from lipgate_link.watcher import Watcher

HEARTBEAT_INTERVAL_S = 30.0
MAX_RETRY_INTERVAL_S = 15.0
BEACON_DELAY_ROUNDS = 1.5  # after the latest reading
READING_ID_RANDOM_BYTES = 6

_OBSERVED_KINDS = (PacketKind.READING, PacketKind.BEACON)


class Node(SenderEndpoint):
    """Readings stay in `store`, which is in memory by default, until the gateway has stored them.

    With `watch=False`, the node forwards its observations and the gateway runs the watcher.
    """

    def __init__(
        self,
        bundle: Bundle,
        now: float,
        *,
        round_seconds: float = 60.0,
        watch: bool = True,
        store: ReadingStore | None = None,
        random_bytes: Callable[[int], bytes] = os.urandom,
    ) -> None:
        if not round_seconds > 0:
            raise InputError(f"round_seconds must be over 0, not {round_seconds}")
        channel = DeviceChannel(
            bundle.require_kind("node"),
            heartbeat_interval=HEARTBEAT_INTERVAL_S,
            max_retry_interval=MAX_RETRY_INTERVAL_S,
            boot_time=now,
            build_query=self._build_query,
            random_bytes=random_bytes,
        )
        super().__init__(bundle, channel=channel)
        self.watcher = Watcher(bundle.name) if watch else None
        self.sequence_number = 0  # of the next reading or beacon
        self._boot_time = now
        self._round_seconds = round_seconds
        self._next_report_at = now + round_seconds
        self._next_beacon_at = now + round_seconds
        self._observations: list[tuple[str, int, int, int]] = []
        self._store = ReadingStore() if store is None else store
        # Random, so that nothing rests on a stored counter. The ID 0 means none.
        self._next_reading_id = 1 + int.from_bytes(random_bytes(READING_ID_RANDOM_BYTES))
        self._delivery: AcknowledgedDelivery | OrderedDelivery | None = None

    @property
    def is_delivery_complete(self) -> bool:
        """Whether the gateway has acknowledged every reading that it can accept."""
        return self._delivery.is_complete if self._delivery else len(self._store) == 0

    def read(self, values: Mapping[str, float], now: float) -> None:
        """Send a reading of up to 32 named, finite numbers. Raises `InputError` for any other `values`."""
        message = validate_message(SensorReading(self.sequence_number, now - self._boot_time, dict(values)))
        reading = QueuedReading(self._next_reading_id, self.sequence_number, message.uptime, message.values)
        self._store.add_reading(reading)
        self._next_reading_id += 1
        self.sequence_number += 1
        self._next_beacon_at = now + BEACON_DELAY_ROUNDS * self._round_seconds
        if self._delivery and self.is_joined(now):
            self._delivery.send_reading(reading)
        elif self._delivery:
            self._delivery.defer_reading(reading)

    def request_commit(self, now: float) -> None:
        """Ask the gateway to store the readings at once. Before stopping, repeat until `is_delivery_complete`."""
        self.channel.requests_commit = True
        self.channel.send_ping(now)
        self.channel.requests_commit = False

    def overhear(self, packet: bytes, rssi: float) -> None:
        """Record a radio packet and its `rssi` in dBm. Anything but a neighbour's reading or beacon is ignored."""
        try:
            header = parse_header(packet)
        except PacketError:
            return
        if header.kind not in _OBSERVED_KINDS or header.device_name == self.channel.device_name:
            return
        clamped_rssi = round(max(MIN_RSSI_DBM, min(rssi, MAX_RSSI_DBM)))
        observation = (header.device_name, clamped_rssi, compute_packet_digest(packet), header.counter)
        if self.watcher:
            self.watcher.hear(*observation)
            return
        self._observations.append(observation)
        if len(self._observations) == MAX_OBSERVATIONS:
            self._send_report()

    @override
    def receive(self, packet: bytes, now: float) -> list[SenderEvent]:
        previous_join_count = self.channel.join_count
        previous_pong_count = self.channel.pong_count
        events = super().receive(packet, now)
        if self.channel.join_count != previous_join_count:
            self._delivery = self._select_delivery()
        if self._delivery and self.channel.pong_count != previous_pong_count:
            self._delivery.handle_pong(self.channel.last_pong, now - self._boot_time)
        return events

    @override
    def poll(self, now: float) -> list[SenderEvent]:
        events = super().poll(now)
        if now >= self._next_beacon_at:
            self._send_beacon(now)
        if now >= self._next_report_at:
            elapsed_rounds = 1 + (now - self._next_report_at) // self._round_seconds
            self._next_report_at += self._round_seconds * elapsed_rounds
            self._send_report()
        return events

    def _select_delivery(self) -> AcknowledgedDelivery | OrderedDelivery:
        previous = self._delivery
        if isinstance(self.channel.last_pong, Receipt):
            last_sent_sequence_number = previous.last_sent_sequence_number if previous else -1
            return AcknowledgedDelivery(self.channel, self._store, last_sent_sequence_number)
        # Resend only after a gateway restart, so that a broker cannot cause a reading to be counted twice.
        if isinstance(previous, OrderedDelivery) and previous.epoch == self.channel.epoch:
            return previous
        return OrderedDelivery(self.channel, self._store)

    def _build_query(self) -> list[int]:
        return self._delivery.outbox.build_query() if isinstance(self._delivery, AcknowledgedDelivery) else []

    def _send_beacon(self, now: float) -> None:
        if isinstance(self._delivery, OrderedDelivery) and self._delivery.has_backlog:
            return  # it would overtake the readings
        if self.channel.send_message(Beacon(self.sequence_number, now - self._boot_time)):
            self.sequence_number += 1
            self._next_beacon_at = now + self._round_seconds

    def _send_report(self) -> None:
        if self.watcher is None:
            self.channel.send_message(PacketObservations(self._observations))
            self._observations = []
        elif entries := self.watcher.close_round():
            self.channel.send_message(WitnessReport(entries))
