"""The database schema. To change it, append a migration; never edit one that has been released."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lipgate_errors import InputError

APPLICATION_ID = 0x4C495047  # "LIPG"

MIGRATIONS = [
    """
    CREATE TABLE devices (name TEXT PRIMARY KEY, key BLOB NOT NULL, record TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE quarantines (name TEXT PRIMARY KEY, at REAL NOT NULL, reason TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE retired_keys (fingerprint TEXT PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE baselines (name TEXT PRIMARY KEY, saved BLOB NOT NULL);
    CREATE TABLE site (secret BLOB NOT NULL);
    CREATE TABLE log (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, subject TEXT NOT NULL,
        event TEXT NOT NULL, summary TEXT NOT NULL, detail TEXT NOT NULL
    );
    CREATE INDEX log_by_kind ON log (kind, id);
    CREATE INDEX log_by_subject ON log (subject, id);
    -- A row is a JSON object of node -> [[at, state, values], ...]. An index by node would dirty a page for each node.
    CREATE TABLE reading_batches (id INTEGER PRIMARY KEY, shelf INTEGER NOT NULL, nodes TEXT NOT NULL);
    CREATE INDEX reading_batches_by_shelf ON reading_batches (shelf, id);
    CREATE VIEW readings AS
        SELECT node.key AS node, json_extract(r.value, '$[0]') AS at, json_extract(r.value, '$[1]') AS state,
               v.key AS reading, v.value AS value
        FROM reading_batches, json_each(nodes) AS node, json_each(node.value) AS r, json_each(r.value, '$[2]') AS v;
    """,
    # What the service resumes from: reading receipts, pending alarms and queued alerts.
    """
    CREATE TABLE service_state (section TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (section, key));
    """,
]


def read_schema_version(connection: sqlite3.Connection, path: Path, migrations: Sequence[str] = MIGRATIONS) -> int:
    """Return the version, or 0 for an empty database. Raise `InputError` for a foreign or a newer database."""
    [(version,)] = connection.execute("PRAGMA user_version")
    [(application_id,)] = connection.execute("PRAGMA application_id")
    if application_id != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise InputError(f"{path} is not a lipgate database")
    if version > len(migrations):
        raise InputError(f"{path} has version {version}, from a newer lipgate; upgrade this one")
    return int(version)


def migrate_schema(connection: sqlite3.Connection, path: Path, migrations: Sequence[str] = MIGRATIONS) -> None:
    """Apply the outstanding migrations in one transaction, after copying the database to `PATH.version-N`."""
    version = read_schema_version(connection, path, migrations)
    if version == len(migrations):
        return
    if version:
        copy_path = path.with_name(f"{path.name}.version-{version}")
        copy_path.touch(0o600)
        with closing(sqlite3.connect(copy_path)) as copy_connection:
            connection.backup(copy_connection)
    version_pragmas = f"PRAGMA user_version = {len(migrations)}; PRAGMA application_id = {APPLICATION_ID}"
    try:
        connection.executescript(f"BEGIN; {';'.join(migrations[version:])}; {version_pragmas}; COMMIT")
    except sqlite3.Error:
        connection.rollback()
        raise
