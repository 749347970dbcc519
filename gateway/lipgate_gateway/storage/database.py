"""The gateway's SQLite database."""

import os
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_gateway.storage.audit_log import MAX_RECORD_ID, AuditRecord
from lipgate_gateway.storage.reading_history import DecodedSample, ReadingSample, StoredSample, select_readings
from lipgate_gateway.storage.revocation_list import (
    REVOCATION_FILE_NAME,
    Quarantine,
    RevocationList,
    compute_key_fingerprint,
    read_revocation_list,
)
from lipgate_gateway.storage.schema import migrate_schema, read_schema_version
from lipgate_link.file_utils import write_file_atomically
from lipgate_link.keys import generate_key

SHARD_COUNT = 64  # part of the stored format: the column `reading_batches.shelf` holds the shard index
AUDIT_RECORDS_PER_MB = 200  # kept of each kind; operator actions are never pruned
RESERVED_BYTES = 2 << 20  # preallocated, and released for verdicts and operator actions when the disk is full
RESERVE_STEP_BYTES = RESERVED_BYTES // 64
MAX_DEVICES_USING_RESERVE = 10  # a larger enrolment would exhaust the reserve and still fail

_CONNECTION_PRAGMAS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8000000;
    PRAGMA cache_size = -256  -- kB: most pages are written once, and never read"""

type StateChanges = dict[tuple[str, str], bytes | None]  # rows of `service_state`, by section and key


class StorageError(ResourceError):
    """The database cannot be written, usually because the disk is full."""


@dataclass(kw_only=True)
class WriteBatch:
    """Changes that are stored in one transaction. In the dictionaries, None deletes the row."""

    devices: list[DeviceRecord] = field(default_factory=list)
    removed_names: list[str] = field(default_factory=list)
    retired_devices: list[DeviceRecord] = field(default_factory=list)  # records whose keys are revoked
    quarantines: dict[str, Quarantine | None] = field(default_factory=dict)
    baselines: dict[str, bytes | None] = field(default_factory=dict)
    audit_records: list[AuditRecord] = field(default_factory=list)
    service_state: StateChanges = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, later: Self) -> WriteBatch:
        return WriteBatch(
            devices=self.devices + later.devices,
            removed_names=self.removed_names + later.removed_names,
            retired_devices=self.retired_devices + later.retired_devices,
            quarantines=self.quarantines | later.quarantines,
            baselines=self.baselines | later.baselines,
            audit_records=self.audit_records + later.audit_records,
            service_state=self.service_state | later.service_state,
        )


class GatewayDatabase:
    """Opens, creates or migrates the database at `path`. Calls block, and are for one thread at a time.

    Methods raise `StorageError` if the disk fails and `InputError` if the file is damaged.
    """

    def __init__(self, path: Path, max_mb: float = 256) -> None:
        self.path = path
        self._max_mb = max_mb
        self._reserve_path = path.with_name("reserve")
        self._revocation_path = path.with_name(REVOCATION_FILE_NAME)
        self._retry_with_reserved_space(self._open_connection)
        with suppress(OSError):
            self._refill_reserve()

    def close(self) -> None:
        self._connection.close()

    def load_devices(self) -> list[DeviceRecord]:
        """Return the enrolled devices, omitting those whose keys are retired."""
        retired_keys = self.load_revocation_list().retired_keys
        decode_record = msgspec.json.Decoder(DeviceRecord).decode
        with self._translate_errors():
            return [
                replace(decode_record(record), key=key)
                for key, record in self._connection.execute("SELECT key, record FROM devices").fetchall()
                if compute_key_fingerprint(key) not in retired_keys
            ]

    def load_revocation_list(self) -> RevocationList:
        with self._translate_errors():
            rows = self._connection.execute("SELECT name, at, reason FROM quarantines")
            quarantines = {name: (timestamp, reason) for name, timestamp, reason in rows}
            retired_keys = dict(self._connection.execute("SELECT fingerprint, name FROM retired_keys"))
        return RevocationList(quarantines, retired_keys)

    def load_baselines(self) -> dict[str, bytes]:
        with self._translate_errors():
            return dict(self._connection.execute("SELECT name, saved FROM baselines"))

    def load_service_state(self) -> defaultdict[str, dict[str, bytes]]:
        """Return the values of `service_state` by section and key."""
        sections: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        with self._translate_errors():
            for section, key, value in self._connection.execute("SELECT section, key, value FROM service_state"):
                sections[section][key] = value
        return sections

    def load_site_secret(self) -> bytes:
        """Return the random secret that was generated with the database."""
        with self._translate_errors():
            return bytes(self._connection.execute("SELECT secret FROM site").fetchone()[0])

    def get_last_record_id(self) -> int:
        with self._translate_errors():
            return int(self._connection.execute("SELECT coalesce(max(id), 0) FROM log").fetchone()[0])

    def get_used_bytes(self) -> int:
        with self._translate_errors():
            [(page_count,)] = self._connection.execute("PRAGMA page_count")
            [(free_page_count,)] = self._connection.execute("PRAGMA freelist_count")
            [(page_bytes,)] = self._connection.execute("PRAGMA page_size")
        return int((page_count - free_page_count) * page_bytes)

    def query_audit_log(
        self,
        kinds: Sequence[str],
        subject: str | None,
        limit: int,
        before_id: int | None = None,
        device: str | None = None,
    ) -> list[AuditRecord]:
        """Return up to `limit` records, newest first. `device` is the subject or the appliance. Empty matches all."""
        conditions = ["id < ?"]
        parameters: list[object] = [before_id or MAX_RECORD_ID]
        if kinds:
            conditions.append(f"kind IN ({','.join('?' * len(kinds))})")
            parameters += kinds
        if subject:
            conditions.append("subject = ?")
            parameters.append(subject)
        if device:
            conditions.append("? IN (subject, json_extract(detail, '$.appliance'))")
            parameters.append(device)
        query = (
            "SELECT at, kind, subject, event, summary, detail, id FROM log "
            f"WHERE {' AND '.join(conditions)} ORDER BY id DESC LIMIT ?"
        )
        with self._translate_errors():
            rows = self._connection.execute(query, (*parameters, limit)).fetchall()
            return [
                AuditRecord(timestamp, kind, row_subject, event, summary, msgspec.json.decode(detail), record_id)
                for timestamp, kind, row_subject, event, summary, detail, record_id in rows
            ]

    def query_readings(
        self,
        node_name: str,
        limit: int,
        max_timestamp: float | None = None,
        include_removed: bool = False,
        queued_samples: Sequence[StoredSample] = (),
    ) -> list[ReadingSample]:
        """Apply `select_readings` to the stored samples, followed by `queued_samples`."""
        query = "SELECT nodes FROM reading_batches WHERE shelf = ? AND instr(nodes, ?) ORDER BY id DESC"
        parameters = (_get_shard_index(node_name), _encode_json(node_name))
        split_by_node = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
        decode_samples = msgspec.json.Decoder(list[DecodedSample]).decode
        with self._translate_errors(), closing(self._connection.execute(query, parameters)) as rows:
            batches = chain(
                [msgspec.convert(queued_samples, list[DecodedSample])],
                (decode_samples(split_by_node(shard_json).get(node_name, b"[]")) for (shard_json,) in rows),
            )
            samples = (sample for batch in batches for sample in reversed(batch))
            return select_readings(samples, limit, max_timestamp, include_removed)

    def write_critical(self, batch: WriteBatch) -> None:
        """Store verdicts or operator actions, using the reserved space if the disk is full."""
        if len(batch.devices) > MAX_DEVICES_USING_RESERVE:
            self._write_batch(batch, {})
        else:
            self._retry_with_reserved_space(lambda: self._write_batch(batch, {}))
        self._export_revocation_list()

    def write_routine(self, batch: WriteBatch, readings: dict[str, list[StoredSample]]) -> None:
        """Store readings, baselines and routine audit records. This never uses the reserved space."""
        with self._translate_errors():
            self._refill_reserve()
        self._write_batch(batch, readings)
        self._export_revocation_list()

    def _open_connection(self) -> None:
        with self._translate_errors():
            os.close(os.open(self.path, os.O_CREAT | os.O_RDONLY, 0o600))  # SQLite would make it world-readable
            self._connection = sqlite3.connect(self.path, check_same_thread=False)
            try:
                read_schema_version(self._connection, self.path)  # reject a foreign file before the pragmas alter it
                self._connection.executescript(_CONNECTION_PRAGMAS)
                migrate_schema(self._connection, self.path)
                self._import_revocation_list()
                with self._connection as transaction:
                    statement = "INSERT INTO site SELECT ? WHERE NOT EXISTS (SELECT 1 FROM site)"
                    transaction.execute(statement, (generate_key(),))
            except BaseException:
                self._connection.close()
                raise

    def _import_revocation_list(self) -> None:
        self._exported_revocations = read_revocation_list(self._revocation_path)
        revocations = self._exported_revocations or RevocationList()
        quarantine_rows = [(name, *quarantine) for name, quarantine in revocations.quarantines.items()]
        with self._connection as transaction:
            transaction.executemany("INSERT OR IGNORE INTO quarantines VALUES (?, ?, ?)", quarantine_rows)
            transaction.executemany(
                "INSERT OR IGNORE INTO retired_keys VALUES (?, ?)", revocations.retired_keys.items()
            )
        self._export_revocation_list()

    def _export_revocation_list(self) -> None:
        def write_file() -> None:
            with self._translate_errors():
                write_file_atomically(self._revocation_path, revocations.encode_json())
            self._exported_revocations = revocations

        revocations = self.load_revocation_list()
        if revocations != self._exported_revocations:
            with suppress(StorageError):  # the database has the same data, and the next write retries
                self._retry_with_reserved_space(write_file)

    def _write_batch(self, batch: WriteBatch, readings: dict[str, list[StoredSample]]) -> None:
        shards: dict[int, dict[str, list[StoredSample]]] = defaultdict(dict)
        for node_name, samples in readings.items():
            shards[_get_shard_index(node_name)][node_name] = samples
        with self._translate_errors(), self._connection as transaction:
            transaction.executemany("DELETE FROM devices WHERE name = ?", [(name,) for name in batch.removed_names])
            transaction.executemany(
                "REPLACE INTO devices VALUES (?, ?, ?)",
                [(device.name, device.key, _encode_json(replace(device, key=b""))) for device in batch.devices],
            )
            transaction.executemany(
                "REPLACE INTO retired_keys VALUES (?, ?)",
                [(compute_key_fingerprint(device.key), device.name) for device in batch.retired_devices],
            )
            for name, quarantine in batch.quarantines.items():
                transaction.execute("DELETE FROM quarantines WHERE name = ?", (name,))
                if quarantine:
                    transaction.execute("INSERT INTO quarantines VALUES (?, ?, ?)", (name, *quarantine))
            baselines = batch.baselines.items()
            transaction.executemany(
                "DELETE FROM baselines WHERE name = ?", [(name,) for name, baseline in baselines if not baseline]
            )
            transaction.executemany(
                "REPLACE INTO baselines VALUES (?, ?)", [(name, baseline) for name, baseline in baselines if baseline]
            )
            state_rows = batch.service_state.items()
            transaction.executemany(
                "DELETE FROM service_state WHERE section = ? AND key = ?",
                [key for key, value in state_rows if value is None],
            )
            transaction.executemany(
                "REPLACE INTO service_state VALUES (?, ?, ?)",
                [(*key, value) for key, value in state_rows if value is not None],
            )
            transaction.executemany(
                "REPLACE INTO log VALUES (?, ?, ?, ?, ?, ?, ?)", map(_build_log_row, batch.audit_records)
            )
            transaction.executemany(
                "INSERT INTO reading_batches VALUES (NULL, ?, ?)",
                [(shard_index, _encode_json(shard)) for shard_index, shard in shards.items()],
            )
            self._prune_old_rows({record.kind for record in batch.audit_records} - {"action"})

    def _prune_old_rows(self, audit_kinds: set[str]) -> None:
        for kind in audit_kinds:
            self._connection.execute(
                "DELETE FROM log WHERE kind = ?1 AND id <= "
                "(SELECT id FROM log WHERE kind = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
                (kind, int(self._max_mb * AUDIT_RECORDS_PER_MB)),
            )
        max_bytes = self._max_mb * 1e6
        delete_oldest = "DELETE FROM reading_batches WHERE id IN (SELECT id FROM reading_batches ORDER BY id LIMIT 16)"
        while self.get_used_bytes() > max_bytes:
            if not self._connection.execute(delete_oldest).rowcount:
                break

    def _retry_with_reserved_space(self, write: Callable[[], None]) -> None:
        """Release the reserve in steps until `write` succeeds, since whatever filled the disk takes any surplus."""
        while True:
            try:
                return write()
            except StorageError:
                if not (reserved_bytes := self._get_reserved_bytes()):
                    raise
                os.truncate(self._reserve_path, max(reserved_bytes - RESERVE_STEP_BYTES, 0))

    def _get_reserved_bytes(self) -> int:
        return self._reserve_path.stat().st_size if self._reserve_path.exists() else 0

    def _refill_reserve(self) -> None:
        """Raise `OSError` unless `RESERVED_BYTES` stay free besides the reserve, so routine writes never fill it."""
        file_system = os.statvfs(self.path.parent)
        needs_refill = self._get_reserved_bytes() < RESERVED_BYTES
        required_bytes = 2 * RESERVED_BYTES if needs_refill else RESERVED_BYTES
        if file_system.f_bavail * file_system.f_frsize < required_bytes:
            raise OSError("the disk is full")
        if needs_refill:  # random, so that a compressing file system allocates all of it
            write_file_atomically(self._reserve_path, os.urandom(RESERVED_BYTES), sync=False)

    @contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            yield
        except StorageError:
            raise
        except (sqlite3.OperationalError, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StorageError(f"cannot write {self.path} ({cause}); check the disk's free space") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(f"{self.path} is damaged ({error}); use `lipgate gateway restore`") from None


def _build_log_row(record: AuditRecord) -> tuple[int, float, str, str, str, str, str]:
    detail_json = _encode_json(record.detail)
    return record.id, record.timestamp, record.kind, record.subject, record.event, record.summary, detail_json


def _get_shard_index(node_name: str) -> int:
    return zlib.crc32(node_name.encode()) % SHARD_COUNT


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
