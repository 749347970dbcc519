"""A node's undelivered readings in an SQLite file, so that they outlast a restart."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import override

import msgspec

from lipgate_errors import ResourceError
from lipgate_link.keys import Bundle
from lipgate_link.outbox import QueuedReading, ReadingStore
from lipgate_service.logging_setup import LogThrottle

# A count and not an age, because a board's wall clock may jump by years after it boots.
SPOOL_CAPACITY_READINGS = 24 * 3600 * 40  # 24 hours at the highest rate that the node accepts
FINGERPRINT_CHARS = 12

_SETUP_SCRIPT = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS readings (
        position INTEGER PRIMARY KEY, id INTEGER NOT NULL, at REAL NOT NULL, uptime REAL NOT NULL, data BLOB NOT NULL
    );
    COMMIT"""

logger = logging.getLogger(__name__)


def find_spool_path(shared_directory: Path, bundle: Bundle) -> Path:
    """Return the node's spool in a directory that may also hold those of other sites' nodes with the same name.

    An existing file matches by key or by site address, so that its readings outlast a change of either one.
    """
    key_fingerprint = _compute_fingerprint(bundle.key)
    site_fingerprint = _compute_fingerprint(msgspec.json.encode([bundle.prefix, bundle.brokers]))
    any_fingerprint = "?" * FINGERPRINT_CHARS
    for pattern in (f"{key_fingerprint}-{any_fingerprint}", f"{any_fingerprint}-{site_fingerprint}"):
        if paths := sorted(shared_directory.glob(f"{bundle.name}-{pattern}.spool")):
            return paths[0]
    return shared_directory / f"{bundle.name}-{key_fingerprint}-{site_fingerprint}.spool"


def _compute_fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:FINGERPRINT_CHARS]


class ReadingSpool(ReadingStore):
    """Opens or creates the file `path`, or raises `ResourceError`. Calls are for one thread at a time.

    `get_uptime` returns the node's uptime in seconds. Readings that cannot be written, as on a full disk, are kept in
    memory by the base class. A damaged file is renamed to `PATH.damaged`.
    """

    def __init__(self, path: Path, get_uptime: Callable[[], float], capacity: int = SPOOL_CAPACITY_READINGS) -> None:
        super().__init__()
        self.path = path
        self._get_uptime = get_uptime
        self._file_capacity = capacity
        self._log_throttle = LogThrottle()
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                self._open_file()
            except sqlite3.OperationalError:
                raise
            except sqlite3.DatabaseError as error:
                damaged_path = path.replace(f"{path}.damaged")
                logger.warning("the spool is damaged (%s); it is now %s", error, damaged_path)
                self._open_file()
        except (OSError, sqlite3.Error) as error:
            is_locked = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another `lipgate node` is using it" if is_locked else getattr(error, "strerror", None) or error
            raise ResourceError(f"cannot open the spool {path}: {cause}") from None

    def close(self) -> None:
        """Close the file, and delete it if it is empty."""
        if not self._row_count:
            self.path.unlink(missing_ok=True)  # while it is still locked
            Path(f"{self.path}-wal").unlink(missing_ok=True)
        self._connection.close()

    @override
    def __len__(self) -> int:
        return self._row_count + super().__len__()

    @override
    def add_reading(self, reading: QueuedReading) -> None:
        position = self._first_position + reading.sequence_number
        row = (position, reading.reading_id, time.time(), reading.uptime, msgspec.msgpack.encode(reading.values))
        is_full = self._row_count >= self._file_capacity
        try:
            with self._connection as transaction:
                if is_full:
                    transaction.execute("DELETE FROM readings WHERE position = (SELECT min(position) FROM readings)")
                transaction.execute("INSERT INTO readings VALUES (?, ?, ?, ?, ?)", row)
        except sqlite3.Error as error:
            self._log_error(error)
            super().add_reading(reading)
            return
        if is_full:
            self.dropped_count += 1
        else:
            self._row_count += 1

    @override
    def remove_readings(self, sequence_numbers: set[int]) -> None:
        super().remove_readings(sequence_numbers)
        positions = [(self._first_position + sequence_number,) for sequence_number in sequence_numbers]
        try:
            with self._connection as transaction:
                removed_count = transaction.executemany("DELETE FROM readings WHERE position = ?", positions).rowcount
        except sqlite3.Error as error:  # the next session sends them again, and the gateway discards the duplicates
            self._log_error(error)
        else:
            self._row_count -= removed_count

    @override
    def list_before(self, sequence_number: int, limit: int) -> list[QueuedReading]:
        readings = self._select_readings("position < ? ORDER BY position DESC", sequence_number, limit)
        readings += super().list_before(sequence_number, limit)
        return sorted(readings, key=lambda reading: -reading.sequence_number)[:limit]

    @override
    def list_after(self, sequence_number: int, limit: int) -> list[QueuedReading]:
        readings = self._select_readings("position > ? ORDER BY position", sequence_number, limit)
        readings += super().list_after(sequence_number, limit)
        return sorted(readings, key=lambda reading: reading.sequence_number)[:limit]

    def _open_file(self) -> None:
        if not self.path.exists():
            self.path.touch(0o600)
        self._connection = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
        try:
            self._connection.executescript(_SETUP_SCRIPT)
            [(row_count, last_position)] = self._connection.execute("SELECT count(*), max(position) FROM readings")
        except sqlite3.Error:
            self._connection.close()
            raise
        self._row_count: int = row_count
        self._first_position: int = (last_position or 0) + 1  # of this boot

    def _select_readings(self, condition: str, sequence_number: int, limit: int) -> list[QueuedReading]:
        boot_timestamp = time.time() - self._get_uptime()  # computed late, when the wall clock has probably been set
        query = f"SELECT position - ?, id, at, uptime, data FROM readings WHERE {condition} LIMIT ?"
        parameters = (self._first_position, self._first_position + sequence_number, limit)
        try:
            return [
                QueuedReading(
                    reading_id,
                    row_sequence_number,
                    uptime if row_sequence_number >= 0 else min(0.0, timestamp - boot_timestamp),
                    msgspec.msgpack.decode(data),
                )
                for row_sequence_number, reading_id, timestamp, uptime, data in self._connection.execute(
                    query, parameters
                )
            ]
        except (sqlite3.Error, msgspec.DecodeError) as error:
            self._log_error(error)
            return []

    def _log_error(self, error: Exception) -> None:
        if self._log_throttle.should_log("error"):
            logger.warning("cannot use the spool %s (%s); new readings may be lost at a restart", self.path, error)
