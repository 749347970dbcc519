"""Atomic file replacement."""

import os
import tempfile
from pathlib import Path


def write_file_atomically(path: str | Path, data: bytes, mode: int = 0o600, *, sync: bool = True) -> None:
    """Create or replace `path`, and any missing parent directory. By default only the owner can read the file.

    With `sync`, a power failure leaves either the complete old content or the complete new content.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(descriptor)
        os.chmod(temporary_path, mode)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    if sync and os.name == "posix":
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
