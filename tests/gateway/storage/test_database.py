"""The database's reserved space, size limit and schema versions."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.storage import schema
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import GatewayDatabase, StorageError, WriteBatch
from tests.support.gateways import create_gateway_directory, get_states


def test_routine_writes_leave_the_reserved_space_for_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=100, f_frsize=4096))
    with closing(GatewayDatabase(tmp_path / "db")) as database:
        with pytest.raises(StorageError, match="the disk is full"):
            database.write_routine(WriteBatch(), {"node": [(1.0, "trusted", {})]})
        database.write_critical(WriteBatch(quarantines={"node": (1.0, "why")}))
        assert list(database.load_revocation_list().quarantines) == ["node"]


def test_size_limit_prunes_the_oldest_readings_and_no_action(tmp_path):
    with closing(GatewayDatabase(tmp_path / "db", max_mb=1)) as database:
        database.write_critical(
            WriteBatch(
                audit_records=[
                    AuditRecord(0, "action", "node", "enrol", "", id=1),
                    AuditRecord(0, "speech", "", "", "", id=2),
                ]
            )
        )
        for timestamp in range(60):
            forgeries = [
                AuditRecord(timestamp, "forgery", "", "", "", id=3 + 50 * timestamp + index) for index in range(50)
            ]
            database.write_routine(
                WriteBatch(audit_records=forgeries), {"node": [(timestamp, "trusted", {"heat": 1.0})] * 1000}
            )
        assert database.get_used_bytes() <= 1e6 and (tmp_path / "db").stat().st_size < 1.3e6
        samples = database.query_readings("node", 100_000)
        assert 0 < samples[0][0] < samples[-1][0] == 59
        assert [len(database.query_audit_log([kind], None, 9999)) for kind in ("action", "speech", "forgery")] == [
            1,
            1,
            200,
        ]
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        assert connection.execute("SELECT * FROM readings WHERE at = 59").fetchone() == (
            "node",
            59,
            "trusted",
            "heat",
            1.0,
        )


def test_version_1_database_opens(tmp_path):
    directory = create_gateway_directory(tmp_path / "site")
    directory.database_path.unlink()
    with closing(sqlite3.connect(directory.database_path)) as connection:
        connection.executescript((Path(__file__).parent / "version-1.sql").read_text())
    assert get_states(directory) == {
        "panel": "trusted",
        "learnt": "unwitnessed",
        "caught": "quarantined",
        "z:door": "unverified",
    }
    assert call_operation(directory, "node", name="learnt")["node"]["grants"] == {"panel": "high"}
    assert call_operation(directory, "readings", name="learnt", limit=1)[0]["values"] == {"heat": 20.0}


def test_migration_is_atomic_and_newer_database_is_rejected(tmp_path):
    path = create_gateway_directory(tmp_path / "site").database_path
    migration = "ALTER TABLE devices ADD COLUMN colour"
    with closing(sqlite3.connect(path)) as connection:
        with pytest.raises(sqlite3.Error):
            schema.migrate_schema(connection, path, [*schema.MIGRATIONS, migration, "DROP TABLE nothing"])
        schema.migrate_schema(connection, path, [*schema.MIGRATIONS, migration])
        assert connection.execute("SELECT colour FROM devices").fetchall() == []
    with pytest.raises(ValueError, match="from a newer lipgate"):
        GatewayDatabase(path)
    GatewayDatabase(path.with_name(f"gateway.db.version-{len(schema.MIGRATIONS)}")).close()


def test_query_finds_a_reading_behind_any_number_of_batches_and_orders_late_ones(tmp_path):
    with closing(GatewayDatabase(tmp_path / "db")) as database:
        database.write_routine(WriteBatch(), {"door": [(3.0, "trusted", {"open": 1.0})]})
        with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
            [(shard_index,)] = connection.execute("SELECT shelf FROM reading_batches")
            other_batch = (shard_index, '{"other": [[4.0, "trusted", {"door": 1.0}]]}')
            connection.executemany("INSERT INTO reading_batches VALUES (NULL, ?, ?)", [other_batch] * 5001)
        for timestamp in (1.0, 2.0):
            database.write_routine(WriteBatch(), {"door": [(timestamp, "trusted", {"open": 0.0}, True)]})
        assert database.query_readings("door", 1) == [(3.0, "trusted", {"open": 1.0})]
        assert [timestamp for timestamp, _, _ in database.query_readings("door", 9)] == [1, 2, 3]
