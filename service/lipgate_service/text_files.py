"""Reads small text files, such as settings and certificates."""

import io
from pathlib import Path

from lipgate_errors import InputError

MAX_TEXT_FILE_BYTES = 4_000_000


def read_small_text_file(path: Path) -> str:
    """Return the UTF-8 text in `path`. Raises `UnicodeDecodeError`, or `InputError` over `MAX_TEXT_FILE_BYTES`."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_FILE_BYTES + 1)
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_FILE_BYTES / 1e6:g} MB; is it the right file?")
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()  # with universal newlines
