"""Decides when verdicts, baselines and readings are written."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from math import inf

from lipgate_gateway.comdet import DISTRUSTED_STATES, TrustStateChanged
from lipgate_gateway.runtime.device_state import DeviceStateCache
from lipgate_gateway.storage.async_writer import AsyncStoreWriter
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import WriteBatch

MAX_BASELINES_PER_POLL = 100  # bounds the time that encoding takes from the event loop
# After a crash, a stale baseline would make gradual drift look like a sudden change.
BASELINE_INTERVAL_ROUNDS = 16
LEARNING_BASELINE_INTERVAL_ROUNDS = 4
WRITE_RETRY_DELAY_S = 1.0
MIN_PROMPT_FLUSH_INTERVAL_S = 0.5  # bounds the writes that alarms, alerts and nodes can cause


class PersistenceScheduler:
    """Schedules the writes of `writer`, and passes each audit record to `report_record`.

    Routine records are reported at once. A loss of trust or a release is reported only after the attempt to store it.
    """

    def __init__(
        self,
        writer: AsyncStoreWriter,
        devices: DeviceStateCache,
        quarantined_names: Iterable[str],
        flush_interval_s: float,
        clock: Callable[[], float],
        report_record: Callable[[AuditRecord], None],
    ) -> None:
        self._writer = writer
        self._devices = devices
        self._quarantined_names = set(quarantined_names)
        self._flush_interval_s = flush_interval_s
        self._clock = clock
        self._report_record = report_record
        self._dirty_baselines: dict[str, None] = {}  # an ordered set of device names
        self._unreported_records: list[AuditRecord] = []
        self._active_commit_count = 0
        self._is_flush_requested = False
        self._next_flush_at = clock() + flush_interval_s
        self._next_prompt_flush_at = -inf
        self._next_retry_at = 0.0
        self._write_task: asyncio.Task[None] | None = None

    @property
    def is_storing_verdicts(self) -> bool:
        """Whether trust states in memory may be ahead of the database, and so must not be published yet."""
        return bool(self._unreported_records or self._active_commit_count)

    def add_routine_record(self, record: AuditRecord) -> None:
        self._writer.assign_record_id(record)
        self._writer.queue_audit_record(record)
        self._report_record(record)

    def add_verdict(self, change: TrustStateChanged, record: AuditRecord) -> None:
        name = change.node
        if change.state not in DISTRUSTED_STATES and name not in self._quarantined_names:
            # A whole fleet can become trusted in one round, so these verdicts share a routine write.
            self.mark_baseline_dirty(name)
            self._is_flush_requested = True
            self.add_routine_record(record)
            return
        self._writer.assign_record_id(record)
        batch = WriteBatch(baselines={name: self._devices.encode_baseline(name)}, audit_records=[record])
        if change.state == "quarantined":
            batch.quarantines[name] = (record.timestamp, "; ".join(change.reasons))
            self._quarantined_names.add(name)
        elif name in self._quarantined_names:
            batch.quarantines[name] = None
            self._quarantined_names.remove(name)
        self._writer.queue_critical(batch)
        self._unreported_records.append(record)

    def mark_baseline_dirty(self, name: str) -> None:
        self._dirty_baselines[name] = None

    def schedule_periodic_baselines(self, round_index: int) -> None:
        if round_index % BASELINE_INTERVAL_ROUNDS == 0:
            self._mark_online_dirty(self._devices.list_names())
        elif round_index % LEARNING_BASELINE_INTERVAL_ROUNDS == 0:
            self._mark_online_dirty(self._devices.list_learning_names())

    def forget_device(self, name: str) -> None:
        self._dirty_baselines.pop(name, None)
        self._quarantined_names.discard(name)
        self._writer.queue_baseline(name, None)

    def poll(self, now: float) -> None:
        """Start a background write if one is due and none is running."""
        self._queue_dirty_baselines()
        should_flush = (
            now >= self._next_flush_at
            or self._writer.needs_early_flush
            or (self._writer.needs_prompt_flush and now >= self._next_prompt_flush_at)
            or (self._is_flush_requested and not self._dirty_baselines)
        )
        is_write_due = should_flush or self._unreported_records or self._writer.has_critical_writes
        is_writing = self._write_task is not None and not self._write_task.done()
        if is_write_due and not is_writing and now >= self._next_retry_at:
            self._write_task = asyncio.create_task(self._write_pending(should_flush))

    async def commit_batch(self, batch: WriteBatch | None = None) -> None:
        """Store the pending verdicts and `batch`, then report their records.

        Raise `StorageError` on failure. The verdicts are then still reported, but the records of `batch` are not.
        """
        batch = batch or WriteBatch()
        records = self._unreported_records
        self._unreported_records = []
        for record in batch.audit_records:
            self._writer.assign_record_id(record)
        self._active_commit_count += 1
        try:
            await self._writer.commit_critical(batch)
            records += batch.audit_records
        finally:
            self._active_commit_count -= 1
            for record in records:
                self._report_record(record)

    async def save_all(self) -> None:
        """Write everything that is queued, and every baseline that may have changed."""
        self._mark_online_dirty(self._devices.list_names())
        while self._dirty_baselines:
            self._queue_dirty_baselines()
            await asyncio.sleep(0)
        await self._write_pending(should_flush=True)

    async def close(self) -> None:
        if self._write_task:
            await self._write_task
        await self.save_all()
        await self._writer.close()

    def _mark_online_dirty(self, names: Iterable[str]) -> None:
        self._dirty_baselines |= dict.fromkeys(filter(self._devices.is_online, names))

    def _queue_dirty_baselines(self) -> None:
        for name in list(islice(self._dirty_baselines, MAX_BASELINES_PER_POLL)):
            del self._dirty_baselines[name]
            self._writer.queue_baseline(name, self._devices.encode_baseline(name))

    async def _write_pending(self, should_flush: bool) -> None:
        with suppress(OSError, ValueError):  # the writer reports the error, and keeps the critical writes queued
            await self.commit_batch()
        if should_flush:
            self._next_flush_at = self._clock() + self._flush_interval_s
            self._next_prompt_flush_at = self._clock() + MIN_PROMPT_FLUSH_INTERVAL_S
            self._is_flush_requested = False
            await self._writer.flush_routine()
        self._next_retry_at = self._clock() + WRITE_RETRY_DELAY_S if self._writer.error_message else 0.0
