"""Atomic output: a file is either written completely or left unchanged."""

import os
import shutil
import sys
from collections.abc import Generator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from lipgate_errors import InputError

STDOUT_PATH = Path("-")
_WRITE_BUFFER_BYTES = 8192  # the default of 128 KiB holds back seconds of output from a slow stream


@contextmanager
def open_atomic(path: Path) -> Generator[IO[bytes]]:
    """Yield a named, seekable file that replaces `path` only if the block raises no exception.

    `STDOUT_PATH`, pipes and devices cannot be replaced, so they receive a copy of the file instead.
    """
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    if path == STDOUT_PATH or (path.exists() and not path.is_file()):
        with open_temporary_file() as temporary_file:
            yield temporary_file
            with nullcontext(sys.stdout.buffer) if path == STDOUT_PATH else path.open("wb") as destination:
                copy_from_start(temporary_file, destination)
                destination.flush()
        return
    final_path = path.resolve()
    temporary_path = final_path.with_name(f".lipgate-{os.urandom(6).hex()}.part")
    try:
        final_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = temporary_path.open("xb", buffering=_WRITE_BUFFER_BYTES)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    try:
        with temporary_file:
            if final_path.exists():
                shutil.copymode(final_path, temporary_path)
            yield temporary_file
        temporary_path.replace(final_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_overwrite(output_path: Path, required_member: str, description: str) -> None:
    """Raise `InputError` if `output_path` is a non-empty file other than a zip that contains `required_member`.

    This protects the first input of a command such as `-o *.mp4`. `description` names the expected type of file.
    """
    import zipfile

    if output_path.is_file() and output_path.stat().st_size:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(output_path) as archive:
            if required_member in archive.namelist():
                return
        raise InputError(f"-o would overwrite {output_path}, which is not {description}; choose another name")


@contextmanager
def open_temporary_file() -> Generator[IO[bytes]]:
    """Yield a named read-write file, such as for a body whose length must be known before its header is written."""
    import tempfile

    with tempfile.TemporaryDirectory() as directory, Path(directory, "content").open("w+b") as file:
        yield file


def copy_from_start(source: IO[bytes], destination: IO[bytes]) -> None:
    """Rewind `source` and write its whole content at the current position of `destination`."""
    source.seek(0)
    shutil.copyfileobj(source, destination)
