"""Model archives: NumPy .npz files that record their model kind and format version. Nothing is unpickled."""

import io
import zipfile
import zlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipgate_errors import InputError
from lipgate_models.io.atomic import open_atomic

FORMAT_VERSION = 1
KIND_MEMBER = "kind.npy"  # the zip member that identifies a model archive
_MAX_UNCOMPRESSED_BYTES = 1 << 30

type NamedArrays = dict[str, NDArray[Any]]


def pack_archive(kind: str, arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, kind=kind, version=FORMAT_VERSION, **arrays)
    return buffer.getvalue()


def save_archive(kind: str, arrays: Mapping[str, Any], path: Path) -> None:
    with open_atomic(path) as file:
        file.write(pack_archive(kind, arrays))


@contextmanager
def open_archive(kind: str, path: Path) -> Generator[NamedArrays]:
    """Yield the arrays of the archive at `path`.

    Raises `InputError` if the file is corrupt, of another `kind` or of a later format. A `LookupError`, `ValueError`
    or `TypeError` in the block means a missing or malformed array, so it is reported as corruption too.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                raise zipfile.BadZipFile
        with np.load(path, allow_pickle=False) as npz_file:
            arrays = dict(npz_file)
        if str(arrays.pop("kind")) != kind:
            raise KeyError(kind)
        if (version := int(arrays.pop("version"))) <= FORMAT_VERSION:
            yield arrays
            return
    except zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError:
        raise InputError(f"{path} is damaged, or is not a model for {kind}; create one with `lipgate train`") from None
    raise InputError(f"{path} has format version {version}, from a later release; upgrade lipgate")
