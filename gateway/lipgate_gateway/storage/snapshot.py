"""Copies the state of a read-only gateway directory, since SQLite must write to recover or migrate a database."""

import shutil
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from lipgate_gateway.folder import Folder
from lipgate_gateway.storage.revocation_list import REVOCATION_FILE_NAME


@contextmanager
def copy_stored_state(directory: Folder, parent_directory: Path | None = None) -> Generator[Folder]:
    """Yield a private, temporary copy of the database, the revocation list and the certificates.

    Hold the lock on `directory`. The default `parent_directory` is the system's temporary directory.
    """
    database_path = directory.require_database()
    source_paths = [
        database_path,
        database_path.with_name(f"{database_path.name}-wal"),  # after a crash, it holds the latest transactions
        directory.path / REVOCATION_FILE_NAME,
        *directory.tls_directory.glob("*"),
    ]
    with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".lipgate") as temporary_directory:
        snapshot = Folder(temporary_directory)
        snapshot.tls_directory.mkdir()
        for path in filter(Path.is_file, source_paths):
            shutil.copyfile(path, snapshot.path / path.relative_to(directory.path))
        yield snapshot
