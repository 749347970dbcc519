"""Backup and restore. A backup is one SQLite file: the database, plus the settings, token and certificate authority."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Generator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.core.registry import DeviceRecord, DeviceRegistry
from lipgate_gateway.folder import DirectoryLockedError, Folder
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_gateway.storage.database import GatewayDatabase, WriteBatch
from lipgate_gateway.storage.revocation_list import REVOCATION_FILE_NAME, RevocationList, read_revocation_list
from lipgate_gateway.storage.schema import read_schema_version
from lipgate_gateway.storage.snapshot import copy_stored_state
from lipgate_link.file_utils import write_file_atomically
from lipgate_link.protocol.messages import get_priority_level

BACKED_UP_FILES = ("tls/ca.key", "tls/ca.pem", "token", "read-only-token", "gateway.toml")

_COPY_HISTORY_STATEMENTS = {
    # Audit records are matched by content, since they are not stored in the order of their IDs.
    "the later audit log": """
        INSERT INTO log SELECT NULL, at, kind, subject, event, summary, detail FROM live.log
        WHERE at || event || subject NOT IN (SELECT at || event || subject FROM main.log) ORDER BY id""",
    "the later readings": """
        INSERT INTO reading_batches SELECT * FROM live.reading_batches
        WHERE id > (SELECT coalesce(max(id), 0) FROM main.reading_batches)""",
    "the receipts, pending alarms and queued alerts": "REPLACE INTO service_state SELECT * FROM live.service_state",
}


class _BackupContents(NamedTuple):
    database_bytes: bytes
    files: dict[str, bytes]  # by path relative to the gateway directory
    date_text: str  # local time of its newest audit record


class _SiteState(NamedTuple):
    devices: list[DeviceRecord]
    revocations: RevocationList
    site_secret: bytes


def create_backup(directory: Folder, path: Path) -> None:
    """Write a backup to the new file `path`. The gateway may be running, and its disk full or read-only."""
    if path.exists():
        raise ResourceError(f"{path} exists; choose another name")
    output_directory = path.absolute().parent
    if not output_directory.is_dir():
        raise ResourceError(f"cannot write {path}: there is no directory {path.parent}")
    with (
        _prepare_database(directory, output_directory) as database_path,
        tempfile.TemporaryDirectory(dir=output_directory, prefix=".lipgate") as temporary_directory,
    ):
        temporary_path = Path(temporary_directory, "backup")
        temporary_path.touch(0o600)
        file_rows = [
            (name, file_path.read_bytes()) for name in BACKED_UP_FILES if (file_path := directory.path / name).exists()
        ]
        try:
            with closing(sqlite3.connect(f"{database_path.absolute().as_uri()}?mode=rw", uri=True)) as connection:
                connection.execute("VACUUM INTO ?", (str(temporary_path),))
            with closing(sqlite3.connect(temporary_path)) as connection, connection:
                connection.execute("CREATE TABLE files (name TEXT PRIMARY KEY, data BLOB NOT NULL)")
                connection.executemany("INSERT INTO files VALUES (?, ?)", file_rows)
        except sqlite3.Error as error:
            raise ResourceError(f"cannot back up {directory.database_path} to {path}: {error}") from None
        temporary_path.replace(path)


def restore_backup(directory: Folder, path: Path, new_machine: bool = False) -> list[str]:
    """Restore the devices and baselines in the backup `path`, and return notes for the operator.

    Later quarantines, removals, revoked grants, new keys, audit records and readings are kept. Without a record of
    them in `directory`, raise `InputError` unless `new_machine` is true. The gateway must be stopped.
    """
    backup = _read_backup(path)
    revocations = read_revocation_list(directory.path / REVOCATION_FILE_NAME)
    if not new_machine and not directory.path.exists():
        raise _create_no_revocations_error(directory, backup)
    directory.path.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with directory.hold_lock(), directory.run_as_owner():
            notes = _restore_into_directory(directory, backup, revocations, new_machine)
    except DirectoryLockedError:
        raise DirectoryLockedError(f"stop the gateway in {directory.path} first") from None
    call_operation(directory, "bundles")
    return notes


@contextmanager
def _prepare_database(directory: Folder, scratch_directory: Path) -> Generator[Path]:
    """Yield the path of an up-to-date database that SQLite can open: a copy, if a stopped gateway is read-only."""
    database_path = directory.require_database()
    with suppress(DirectoryLockedError), directory.hold_lock():
        with directory.run_as_owner():
            is_read_only = directory.is_read_only()
        if is_read_only:
            with copy_stored_state(directory, scratch_directory) as snapshot:
                GatewayDatabase(snapshot.database_path).close()  # imports the revocation list
                yield snapshot.database_path
            return
    with suppress(InputError):  # on a full disk, back up what is already stored
        call_operation(directory, "save")
    yield database_path


def _restore_into_directory(
    directory: Folder, backup: _BackupContents, revocations: RevocationList | None, new_machine: bool
) -> list[str]:
    """Prepare the restored database in a staging directory, then swap it in."""
    live = _read_live_state(directory)
    live_devices = live.devices if live else []
    if live:
        revocations = live.revocations
    with tempfile.TemporaryDirectory(dir=directory.path, prefix=".restore") as staging_directory:
        staged_path = Path(staging_directory, directory.database_path.name)
        write_file_atomically(staged_path, backup.database_bytes)
        with closing(sqlite3.connect(staged_path)) as connection:
            connection.execute("DROP TABLE files")
        backed_up = _read_site_state(staged_path)
        backed_up_names = {device.name for device in backed_up.devices}
        is_other_site = live is not None and live.site_secret != backed_up.site_secret
        if not new_machine and is_other_site and live_devices:
            raise InputError(
                f"{directory.path} holds another site; name a new directory with --dir, or pass --new-machine"
            )
        if not new_machine and (revocations is None or (is_other_site and revocations == RevocationList())):
            raise _create_no_revocations_error(directory, backup)
        with closing(sqlite3.connect(staged_path)) as connection, connection:
            connection.execute("DELETE FROM service_state")  # the backup's alarms and alerts are outdated
        lost_history = _copy_history(directory.database_path, staged_path) if directory.has_database() else []
        # Opening the database imports this file, which drops the devices whose keys were retired after the backup.
        revocations_json = (revocations or RevocationList()).encode_json()
        write_file_atomically(staged_path.with_name(REVOCATION_FILE_NAME), revocations_json)
        with closing(GatewayDatabase(staged_path)) as database:
            registry = DeviceRegistry(database.load_devices())
            rekeyed = [
                device for device in live_devices if device.name in backed_up_names and device.name not in registry
            ]
            restricted = _restrict_permissions(registry, live_devices)
            record = AuditRecord(time.time(), "action", "", "restore", f"restored the backup of {backup.date_text}")
            record.id = database.get_last_record_id() + 1
            database.write_critical(WriteBatch(devices=rekeyed + restricted, audit_records=[record]))
            quarantines = database.load_revocation_list().quarantines
        archive_suffix = f".before-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        archived_path = _archive_database(directory.database_path, archive_suffix)
        staged_path.replace(directory.database_path)
    directory.make_private()
    replaced_files = _restore_files(directory, backup.files, archive_suffix if new_machine or is_other_site else None)

    restored_names = {device.name for device in (*registry, *rekeyed)}
    unchecked_names = [] if live and not is_other_site else [device.name for device in registry if device.grants]
    items_by_heading = {
        "still quarantined": sorted(quarantines),
        "could not be copied from the previous database": lost_history,
        "permissions that were reduced after the backup stay reduced": sorted(device.name for device in restricted),
        f"check the grants, which are as on {backup.date_text}": sorted(unchecked_names),
        f"replaced, and kept with the suffix {archive_suffix}": replaced_files,
        "not restored, since their keys were retired": sorted(backed_up_names - restored_names),
        "enrolled after the backup, and now gone": sorted({device.name for device in live_devices} - restored_names),
    }
    notes = [f"{heading}: {', '.join(items)}" for heading, items in items_by_heading.items() if items]
    if archived_path.exists():
        notes.append(f"the previous database is in {archived_path}")
    return notes


def _read_backup(path: Path) -> _BackupContents:
    path.stat()  # report a missing file as such, and not as a damaged one
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as connection:
            read_schema_version(connection, path)
            if (integrity := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(integrity)
            file_rows = connection.execute("SELECT name, data FROM files")
            files = {name: data for name, data in file_rows if name in BACKED_UP_FILES}
            [(timestamp,)] = connection.execute("SELECT coalesce(max(at), 0) FROM log")
    except sqlite3.Error as error:
        raise InputError(f"{path} is damaged, or not from `lipgate gateway backup` ({error})") from None
    return _BackupContents(path.read_bytes(), files, time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)))


def _read_site_state(database_path: Path) -> _SiteState:
    with closing(GatewayDatabase(database_path)) as database:
        return _SiteState(database.load_devices(), database.load_revocation_list(), database.load_site_secret())


def _read_live_state(directory: Folder) -> _SiteState | None:
    """Return None if the database is missing or damaged."""
    if directory.has_database():
        with suppress(ValueError):
            return _read_site_state(directory.database_path)
    return None


def _copy_history(live_path: Path, staged_path: Path) -> list[str]:
    """Copy the rows that are newer than the backup, and return the descriptions of those that are unreadable."""
    unreadable = []
    for description, statement in _COPY_HISTORY_STATEMENTS.items():
        with closing(sqlite3.connect(staged_path, isolation_level=None)) as connection:
            try:
                connection.execute("ATTACH ? AS live", (str(live_path),))
                connection.execute(statement)
            except sqlite3.DatabaseError:
                unreadable.append(description)
    return unreadable


def _restrict_permissions(backed_up: DeviceRegistry, live_devices: list[DeviceRecord]) -> list[DeviceRecord]:
    """Intersect each device's backed-up and live permissions, and return the records that change."""
    changed = []
    for live in live_devices:
        if old := backed_up.get(live.name):
            grants = {
                target: min(priority, live.grants[target], key=get_priority_level)
                for target, priority in old.grants.items()
                if target in live.grants
            }
            groups = tuple(group for group in old.groups if group in live.groups)
            restricted = replace(old, grants=grants, groups=groups, unwitnessed=old.unwitnessed and live.unwitnessed)
            if restricted != old:
                changed.append(restricted)
    return changed


def _archive_database(database_path: Path, archive_suffix: str) -> Path:
    """Keep the database under a new name. A hard link leaves the original in place until it is atomically replaced."""
    archived_path = database_path.with_name(database_path.name + archive_suffix)
    with suppress(FileNotFoundError):
        os.link(database_path, archived_path)
    for sidecar_suffix in ("-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(f"{database_path}{sidecar_suffix}", f"{archived_path}{sidecar_suffix}")
    return archived_path


def _restore_files(directory: Folder, files: dict[str, bytes], archive_suffix: str | None) -> list[str]:
    """Write the missing files. With `archive_suffix`, also replace those that differ, and return their names."""
    replaced_names = []
    for name, content in files.items():
        path = directory.path / name
        if archive_suffix and path.exists() and path.read_bytes() != content:
            path.rename(f"{path}{archive_suffix}")
            replaced_names.append(name)
        if not path.exists():
            write_file_atomically(path, content)
    if archive_suffix:  # the certificate may be signed by the replaced authority; the next start issues a new one
        directory.server_certificate_path.unlink(missing_ok=True)
    return replaced_names


def _create_no_revocations_error(directory: Folder, backup: _BackupContents) -> InputError:
    return InputError(
        f"{directory.path} has no record of quarantines and removals since {backup.date_text}, so this backup could "
        "undo them; copy the old directory's distrust.json there; if it lists none or is lost, pass --new-machine"
    )
