"""A bounded queue that passes messages from a network thread to the event loop in batches."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable

MAX_QUEUED_MESSAGES = 65536
MAX_QUEUED_BYTES = 32 << 20
# Above either congestion threshold, each origin may add only CONGESTED_MESSAGES_PER_ORIGIN until the queue empties.
CONGESTION_MESSAGE_COUNT = 4096
CONGESTION_BYTES = MAX_QUEUED_BYTES // 4
CONGESTED_MESSAGES_PER_ORIGIN = 256
MAX_BATCH_MESSAGES = 512
BATCH_DELAY_S = 0.004  # under steady traffic, a timer costs far less than a wake-up for each message

logger = logging.getLogger(__name__)

type MessageBatch = list[tuple[str, bytes]]  # origin (a topic or a serial port) and payload


class InboundQueue:
    """One thread calls `put`, and `on_batch` runs on the event loop that created the queue."""

    def __init__(self, on_batch: Callable[[MessageBatch], None]) -> None:
        self.received_count = 0
        self.dropped_count = 0
        self._on_batch = on_batch
        self._loop = asyncio.get_running_loop()
        self._messages: deque[tuple[str, bytes]] = deque()
        self._congested_counts: Counter[str] = Counter()  # by origin
        # Two totals in place of one size, so that each has a single writer thread and needs no lock.
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0
        self._is_drain_scheduled = False
        self._is_closed = False

    def put(self, origin: str, payload: bytes) -> None:
        queued_bytes = self._enqueued_bytes - self._dequeued_bytes
        if len(self._messages) >= CONGESTION_MESSAGE_COUNT or queued_bytes >= CONGESTION_BYTES:
            is_full = len(self._messages) >= MAX_QUEUED_MESSAGES or queued_bytes >= MAX_QUEUED_BYTES
            if is_full or self._congested_counts[origin] >= CONGESTED_MESSAGES_PER_ORIGIN:
                self.dropped_count += 1
                return
            if len(self._congested_counts) < MAX_QUEUED_MESSAGES:
                self._congested_counts[origin] += 1
        elif self._congested_counts and not self._messages:
            self._congested_counts.clear()
        self._enqueued_bytes += len(payload)
        self._messages.append((origin, payload))
        if not self._is_drain_scheduled and not self._is_closed:
            self._is_drain_scheduled = True
            self._loop.call_soon_threadsafe(self._drain_queue)

    def close(self) -> None:
        """Deliver the queued messages, and none after them."""
        while self._deliver_batch():
            pass
        self._is_closed = True

    def _deliver_batch(self) -> bool:
        """Return False if there was nothing to deliver."""
        if self._is_closed or not self._messages:
            return False
        batch = [self._messages.popleft() for _ in range(min(len(self._messages), MAX_BATCH_MESSAGES))]
        self._dequeued_bytes += sum([len(payload) for _, payload in batch])
        self.received_count += len(batch)
        try:
            self._on_batch(batch)
        except Exception:  # a failed batch must not stop later ones
            logger.exception("a batch of %d messages could not be handled", len(batch))
        return True

    def _drain_queue(self) -> None:
        if not self._deliver_batch():
            self._is_drain_scheduled = False
            # Check again: `put` may have appended a message while the flag was still set.
            if self._is_closed or not self._messages:
                return
            self._is_drain_scheduled = True
        delay_s = 0 if len(self._messages) >= MAX_BATCH_MESSAGES else BATCH_DELAY_S
        self._loop.call_later(delay_s, self._drain_queue)
