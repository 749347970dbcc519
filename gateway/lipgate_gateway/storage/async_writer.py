"""The event loop's interface to the database. Calls run on a thread, so that a slow disk never delays speech."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lipgate_gateway.storage.audit_log import MAX_RECORD_ID, AuditRecord
from lipgate_gateway.storage.database import GatewayDatabase, WriteBatch
from lipgate_gateway.storage.reading_history import REMOVAL_MARKER_STATE, ReadingSample, StoredSample
from lipgate_gateway.storage.receipt_journal import ReceiptJournal

EARLY_FLUSH_ROW_COUNT = 20_000  # readings and audit records together
MAX_QUEUED_ROWS = 100_000  # of each; while the disk is stalled or full, further rows are dropped and counted


class AsyncStoreWriter:
    """Queues writes in two classes.

    Routine writes wait for `flush_routine`. Critical writes go with the next `commit_critical`, and stay queued until
    one succeeds. `on_error_change` receives `error_message` when storage starts to fail, and "" when it recovers.
    A reading is acknowledged through `journal` only after the transaction that stores both.
    """

    def __init__(
        self, database: GatewayDatabase, journal: ReceiptJournal, on_error_change: Callable[[str], None]
    ) -> None:
        self.error_message = ""
        self.stored_reading_count = 0
        self.dropped_row_count = 0
        self.used_bytes = database.get_used_bytes()
        self._database = database
        self._journal = journal
        self._receipts = journal.ledger
        self._on_error_change = on_error_change
        self._record_ids = itertools.count(database.get_last_record_id() + 1)
        self._executor = ThreadPoolExecutor(1, "database")
        self._write_lock = asyncio.Lock()
        self._critical_batch = WriteBatch()
        self._routine_batch = WriteBatch()
        self._in_flight_batch = WriteBatch()
        self._readings: defaultdict[str, list[StoredSample]] = defaultdict(list)
        self._reading_count = 0

    @property
    def has_critical_writes(self) -> bool:
        return bool(self._critical_batch)

    @property
    def needs_early_flush(self) -> bool:
        return self._reading_count + len(self._routine_batch.audit_records) >= EARLY_FLUSH_ROW_COUNT

    @property
    def needs_prompt_flush(self) -> bool:
        """Whether the service's state has changed, or a node is waiting for an acknowledgement."""
        return bool(self._routine_batch.service_state) or self._receipts.is_commit_requested

    def assign_record_id(self, record: AuditRecord) -> None:
        record.id = next(self._record_ids)

    def queue_reading(self, node_name: str, sample: StoredSample) -> None:
        if self._receipts.is_overflowing:
            self.dropped_row_count += 1
            return
        self._readings[node_name].append(sample)
        self._reading_count += 1
        if self._reading_count >= MAX_QUEUED_ROWS:
            self._receipts.is_overflowing = True

    def queue_removal_marker(self, node_name: str, timestamp: float) -> None:
        """Separate the readings so far from those of a later device with the same name."""
        self._readings[node_name].append((timestamp, REMOVAL_MARKER_STATE, {}))

    def queue_state(self, section: str, key: str, value: bytes | None) -> None:
        """Queue a routine write of a row of `service_state`, or its deletion if `value` is None."""
        self._routine_batch.service_state[section, key] = value

    def queue_audit_record(self, record: AuditRecord) -> None:
        if len(self._routine_batch.audit_records) < MAX_QUEUED_ROWS:
            self._routine_batch.audit_records.append(record)
        else:
            self.dropped_row_count += 1

    def queue_baseline(self, name: str, baseline: bytes | None) -> None:
        """Queue a routine write of the device's baseline, or its deletion if `baseline` is None."""
        self._routine_batch.baselines[name] = baseline

    def queue_critical(self, batch: WriteBatch) -> None:
        """Queue the quarantines, baselines and audit records of `batch`."""
        _discard_superseded_baselines(self._routine_batch, batch)
        queued = self._critical_batch
        queued.quarantines |= batch.quarantines
        queued.baselines |= batch.baselines
        queued.audit_records += batch.audit_records[: MAX_QUEUED_ROWS - len(queued.audit_records)]

    async def commit_critical(self, batch: WriteBatch) -> None:
        """Store the queued critical writes and `batch`. On failure the former stay queued, and `batch` is discarded."""
        async with self._write_lock:
            queued = self._critical_batch
            self._critical_batch = WriteBatch()
            if combined := queued + batch:
                _discard_superseded_baselines(self._routine_batch, batch)
                try:
                    await self._run_write(combined, lambda: self._database.write_critical(combined))
                except OSError, ValueError:
                    self._critical_batch = queued + self._critical_batch
                    raise

    async def flush_routine(self) -> None:
        """Store the routine writes. On failure they stay queued."""
        async with self._write_lock:
            batch = self._routine_batch
            readings = self._readings
            reading_count = self._reading_count
            self._routine_batch = WriteBatch()
            self._readings = defaultdict(list)
            self._reading_count = 0
            self._receipts.is_commit_requested = False
            journal_write = self._journal.prepare_write()
            combined = batch + WriteBatch(service_state=journal_write.changes)
            try:
                await self._run_write(batch, lambda: self._database.write_routine(combined, readings))
            except OSError, ValueError:
                _discard_superseded_baselines(batch, self._critical_batch)
                self._routine_batch = batch + self._routine_batch
                for node_name, samples in self._readings.items():
                    readings[node_name] += samples
                self._readings = readings
                self._reading_count += reading_count
            else:
                self._journal.confirm_write(journal_write)
                self.stored_reading_count += reading_count
                if not self._critical_batch:
                    self._set_error_message("")

    async def query_audit_log(
        self,
        kinds: Sequence[str],
        subject: str | None,
        limit: int,
        before_id: int | None = None,
        device: str | None = None,
    ) -> list[AuditRecord]:
        """Return up to `limit` stored or queued records, newest first."""
        records_by_id = {
            record.id: record
            for batch in (self._routine_batch, self._critical_batch, self._in_flight_batch)
            for record in batch.audit_records
            if (not kinds or record.kind in kinds)
            and (not subject or subject == record.subject)
            and (not device or device in (record.subject, record.detail.get("appliance")))
            and record.id < (before_id or MAX_RECORD_ID)
        }
        stored = await self._run_in_thread(self._database.query_audit_log, kinds, subject, limit, before_id, device)
        records_by_id |= {record.id: record for record in stored}
        return [records_by_id[record_id] for record_id in sorted(records_by_id, reverse=True)[:limit]]

    async def query_readings(
        self, node_name: str, limit: int, max_timestamp: float | None = None, include_removed: bool = False
    ) -> list[ReadingSample]:
        """Apply `select_readings` to the stored and the queued samples."""
        async with self._write_lock:  # during a write, a sample may be neither queued nor stored
            queued_samples = list(self._readings.get(node_name, ()))
            return await self._run_in_thread(
                self._database.query_readings, node_name, limit, max_timestamp, include_removed, queued_samples
            )

    async def close(self) -> None:
        await self._run_in_thread(self._database.close)
        self._executor.shutdown()

    async def _run_write(self, batch: WriteBatch, write: Callable[[], None]) -> None:
        self._in_flight_batch = batch
        try:
            await self._run_in_thread(write)
            self.used_bytes = await self._run_in_thread(self._database.get_used_bytes)
        except (OSError, ValueError) as error:
            self._set_error_message(str(error))
            raise
        finally:
            self._in_flight_batch = WriteBatch()

    async def _run_in_thread[T, *Arguments](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    def _set_error_message(self, message: str) -> None:
        was_failing = bool(self.error_message)
        self.error_message = message
        if was_failing != bool(message):
            self._on_error_change(message)


def _discard_superseded_baselines(older: WriteBatch, newer: WriteBatch) -> None:
    """Keep a routine write, which is stored later, from overwriting a newer critical one."""
    for name in newer.baselines:
        older.baselines.pop(name, None)
