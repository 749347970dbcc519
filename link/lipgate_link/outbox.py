"""Keeps a node's readings until the gateway has stored them, and decides what to send. No I/O and no clock.

This file stands alone, and imports nothing at run time, so that it also runs under MicroPython. A ping names windows
of reading IDs, and its answer has two bit masks for each: received, and stored. A reading that was not received is
sent again, and one that was stored is deleted.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

WINDOW_READINGS = 32  # consecutive IDs in one window
MAX_WINDOWS = 4  # in one ping
MAX_UNCONFIRMED_READINGS = 32  # the backlog is sent in bursts of this size, one for each receipt
MIN_BURST_READINGS = 8  # the backlog's part of a burst while the sensor is fast
MAX_TRACKED_READINGS = 4096  # sent, and not yet stored
BOOT_ID_SHIFT_BITS = 32  # the IDs of one boot agree above these bits, except after a rare carry
DEFAULT_CAPACITY_READINGS = 2048
MAX_SEQUENCE_NUMBER = 1 << 53


class QueuedReading:
    """For a reading of an earlier boot, `sequence_number` is negative and `uptime` (seconds) is at most 0."""

    __slots__ = ("reading_id", "sequence_number", "uptime", "values")

    def __init__(self, reading_id: int, sequence_number: int, uptime: float, values: dict[str, float]) -> None:
        self.reading_id = reading_id
        self.sequence_number = sequence_number
        self.uptime = uptime
        self.values = values


class ReadingStore:
    """Holds readings in memory, ordered by sequence number. Beyond `capacity`, the oldest is dropped and counted."""

    def __init__(self, capacity: int = DEFAULT_CAPACITY_READINGS) -> None:
        self.capacity = capacity
        self.dropped_count = 0
        self._readings: list[QueuedReading] = []

    def __len__(self) -> int:
        return len(self._readings)

    def add_reading(self, reading: QueuedReading) -> None:
        self._readings.append(reading)
        if len(self._readings) > self.capacity:
            del self._readings[0]
            self.dropped_count += 1

    def remove_readings(self, sequence_numbers: set[int]) -> None:
        self._readings = [reading for reading in self._readings if reading.sequence_number not in sequence_numbers]

    def list_before(self, sequence_number: int, limit: int) -> list[QueuedReading]:
        """Return the `limit` readings that precede `sequence_number`, newest first."""
        earlier = [reading for reading in self._readings if reading.sequence_number < sequence_number]
        earlier.reverse()
        return earlier[:limit]

    def list_after(self, sequence_number: int, limit: int) -> list[QueuedReading]:
        """Return the `limit` readings that follow `sequence_number`, oldest first."""
        return [reading for reading in self._readings if reading.sequence_number > sequence_number][:limit]


class Outbox:
    """The delivery state of one session. The caller adds each new reading to `store`, and sends it at once.

    The backlog is sent newest first, so that the gateway learns the current value of each quantity before older ones.
    """

    def __init__(self, store: ReadingStore) -> None:
        self._store = store
        # Both map a reading ID to its sequence number.
        self._unconfirmed: dict[int, int] = {}  # sent
        self._unstored: dict[int, int] = {}  # received by the gateway, but still in its memory
        self._queried_ids: set[int] = set()  # unconfirmed at the latest ping
        self._live_count = 0  # new readings sent since the previous burst
        self._backlog_end: int | None = MAX_SEQUENCE_NUMBER  # readings from here on have been sent; None if all have

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed)

    @property
    def is_congested(self) -> bool:
        """Whether the next receipt is needed soon, to release the next burst."""
        if self._backlog_end is not None:
            return bool(self._unconfirmed)
        return len(self._unconfirmed) >= MAX_UNCONFIRMED_READINGS

    def track_reading(self, reading: QueuedReading) -> None:
        """Record that a new reading has been sent."""
        self._live_count += 1
        if len(self._unconfirmed) + len(self._unstored) < MAX_TRACKED_READINGS:
            self._unconfirmed[reading.reading_id] = reading.sequence_number
        else:
            self.return_to_backlog(reading.sequence_number)

    def take_burst(self) -> list[QueuedReading]:
        """Return the readings to send now, newest first. Call this when the session starts, and after each receipt."""
        limit = max(MIN_BURST_READINGS, MAX_UNCONFIRMED_READINGS - self._live_count)
        limit = min(limit, MAX_TRACKED_READINGS - len(self._unstored)) - len(self._unconfirmed)
        self._live_count = 0
        burst: list[QueuedReading] = []
        boot_ids = {
            reading_id >> BOOT_ID_SHIFT_BITS for ids in (self._unconfirmed, self._unstored) for reading_id in ids
        }
        while self._backlog_end is not None and len(burst) < limit:
            readings = self._store.list_before(self._backlog_end, limit - len(burst))
            if not readings:
                self._backlog_end = None
            for reading in readings:
                if reading.reading_id not in self._unconfirmed and reading.reading_id not in self._unstored:
                    # The gateway remembers a limited number of boots, and each needs a window of its own.
                    boot_id = reading.reading_id >> BOOT_ID_SHIFT_BITS
                    if boot_id not in boot_ids and len(boot_ids) >= MAX_WINDOWS:
                        return burst
                    boot_ids.add(boot_id)
                    self._unconfirmed[reading.reading_id] = reading.sequence_number
                    burst.append(reading)
                self._backlog_end = reading.sequence_number
        return burst

    def build_query(self) -> list[int]:
        """Return the first ID of each window for the next ping. Unconfirmed readings take precedence."""
        self._queried_ids = set(self._unconfirmed)
        first_ids: list[int] = []
        for reading_id in sorted(self._unconfirmed) + sorted(self._unstored):
            if not any(0 <= reading_id - first_id < WINDOW_READINGS for first_id in first_ids):
                first_ids.append(reading_id)
                if len(first_ids) == MAX_WINDOWS:
                    break
        return first_ids

    def apply_receipt(self, windows: Iterable[tuple[int, int, int]]) -> None:
        """Each window is `(first_id, received_mask, stored_mask)`, where bit n stands for the ID `first_id + n`."""
        stored_sequence_numbers = set()
        for first_id, received_mask, stored_mask in windows:
            for offset in range(WINDOW_READINGS):
                reading_id = first_id + offset
                if reading_id in self._unstored:
                    sequence_number = self._unstored.pop(reading_id)
                elif reading_id in self._queried_ids:  # a reading that followed the ping cannot be judged by it
                    self._queried_ids.remove(reading_id)
                    sequence_number = self._unconfirmed.pop(reading_id)
                else:
                    continue
                if stored_mask >> offset & 1:
                    stored_sequence_numbers.add(sequence_number)
                elif received_mask >> offset & 1:
                    self._unstored[reading_id] = sequence_number
                else:
                    self.return_to_backlog(sequence_number)
        if stored_sequence_numbers:
            self._store.remove_readings(stored_sequence_numbers)

    def return_to_backlog(self, sequence_number: int) -> None:
        """Include a reading that was not sent, or not received, in a later burst."""
        if self._backlog_end is None or self._backlog_end <= sequence_number:
            self._backlog_end = sequence_number + 1
