"""The two ways in which a node delivers its readings. The gateway's answer to the join selects one. No I/O."""

from collections import deque

from lipgate_link.endpoints.channel import CONFIRMATION_INTERVAL_S, MIN_RETRY_INTERVAL_S, DeviceChannel
from lipgate_link.outbox import Outbox, QueuedReading, ReadingStore
from lipgate_link.protocol.clock import to_tick
from lipgate_link.protocol.messages import MAX_READING_AGE_MS, Pong, Receipt, SensorReading

MAX_READINGS_PER_PONG = 45  # with a ping each second, this stays within the gateway's rate limit


class AcknowledgedDelivery:
    """For one session with a gateway that sends receipts. `uptime` is the node's, in seconds."""

    def __init__(self, channel: DeviceChannel, store: ReadingStore, last_sent_sequence_number: int) -> None:
        self.last_sent_sequence_number = last_sent_sequence_number
        self.outbox = Outbox(store)
        self._channel = channel
        self._store = store

    @property
    def is_complete(self) -> bool:
        return len(self._store) == 0

    def send_reading(self, reading: QueuedReading) -> None:
        self.outbox.track_reading(reading)
        self._send_original(reading)
        self._schedule_ping()

    def defer_reading(self, reading: QueuedReading) -> None:
        self.outbox.return_to_backlog(reading.sequence_number)

    def handle_pong(self, pong: Pong, uptime: float) -> None:
        if isinstance(pong, Receipt):
            self.outbox.apply_receipt(pong.windows)
        burst = self.outbox.take_burst()
        previous_sequence_number = self.last_sent_sequence_number
        for reading in reversed(burst):  # ComDet evaluates these, and needs them in order
            if reading.sequence_number > previous_sequence_number:
                self._send_original(reading)
        for reading in burst:
            if reading.sequence_number <= previous_sequence_number:
                age_ms = min(to_tick(uptime - reading.uptime), MAX_READING_AGE_MS)
                sequence_number = max(0, reading.sequence_number)
                message = SensorReading(sequence_number, uptime, reading.values, reading.reading_id, age_ms)
                self._channel.send_message(message)
        self._schedule_ping()

    def _send_original(self, reading: QueuedReading) -> None:
        self.last_sent_sequence_number = reading.sequence_number
        self._channel.send_message(
            SensorReading(reading.sequence_number, reading.uptime, reading.values, reading.reading_id)
        )

    def _schedule_ping(self) -> None:
        if self.outbox.is_congested:
            self._channel.request_confirmation(MIN_RETRY_INTERVAL_S)
        elif self.outbox.has_unconfirmed:
            self._channel.request_confirmation(CONFIRMATION_INTERVAL_S)


class OrderedDelivery:
    """For one run of a 0.1.0 gateway, which detects no duplicates and expects readings in order.

    Each reading is sent once, and deleted when a later ping is answered. Readings of an earlier boot stay in the store
    until the gateway is upgraded, because this one would record them with the wrong time.
    """

    def __init__(self, channel: DeviceChannel, store: ReadingStore) -> None:
        self.epoch = channel.epoch
        self.last_sent_sequence_number = -1
        self.has_backlog = False
        self._channel = channel
        self._store = store
        self._unconfirmed: deque[tuple[int, int]] = deque()  # the channel's `sent_count`, and the sequence number

    @property
    def is_complete(self) -> bool:
        return not self._store.list_after(-1, 1)

    def send_reading(self, reading: QueuedReading) -> None:
        if not self.has_backlog:
            self._send_original(reading)
            self._channel.request_confirmation(CONFIRMATION_INTERVAL_S)

    def defer_reading(self, _reading: QueuedReading) -> None:
        self.has_backlog = True

    def handle_pong(self, _pong: Pong, _uptime: float) -> None:
        confirmed_sequence_numbers = set()
        while self._unconfirmed and self._unconfirmed[0][0] < self._channel.confirmed_count:
            confirmed_sequence_numbers.add(self._unconfirmed.popleft()[1])
        self._store.remove_readings(confirmed_sequence_numbers)
        readings = self._store.list_after(self.last_sent_sequence_number, MAX_READINGS_PER_PONG)
        self.has_backlog = len(readings) == MAX_READINGS_PER_PONG
        for reading in readings:
            self._send_original(reading)
        if self._unconfirmed:
            self._channel.request_confirmation(MIN_RETRY_INTERVAL_S if self.has_backlog else CONFIRMATION_INTERVAL_S)

    def _send_original(self, reading: QueuedReading) -> None:
        self.last_sent_sequence_number = reading.sequence_number
        self._unconfirmed.append((self._channel.sent_count, reading.sequence_number))
        self._channel.send_message(SensorReading(reading.sequence_number, reading.uptime, reading.values))
