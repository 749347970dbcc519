"""Quarantines and retired keys. They are mirrored in `distrust.json`, so that an old database cannot undo them."""

import hashlib
from pathlib import Path

import msgspec
from msgspec import field

from lipgate_errors import InputError

REVOCATION_FILE_NAME = "distrust.json"

_FINGERPRINT_HEX_DIGITS = 32

type Quarantine = tuple[float, str]  # timestamp and reason


class RevocationList(msgspec.Struct):
    quarantines: dict[str, Quarantine] = field(name="quarantines", default_factory=dict)  # by device name
    retired_keys: dict[str, str] = field(name="retired_keys", default_factory=dict)  # fingerprint -> device name
    format_version: int = field(name="format", default=1)

    def encode_json(self) -> bytes:
        return msgspec.json.encode(self)


def read_revocation_list(path: Path) -> RevocationList | None:
    """Return None if `path` does not exist. Raise `InputError` if it is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=RevocationList)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); remove it, and it is rebuilt from the database") from None


def compute_key_fingerprint(key: bytes) -> str:
    return hashlib.sha256(b"lipgate fingerprint" + key).hexdigest()[:_FINGERPRINT_HEX_DIGITS]
