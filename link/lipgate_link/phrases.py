"""Phrase files: recordings encrypted for one appliance, which can play them without a network."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lipgate_errors import InputError
from lipgate_link.file_utils import write_file_atomically
from lipgate_link.keys import validate_name
from lipgate_link.protocol.messages import (
    BYTES_PER_SAMPLE,
    PRIORITY_NORMAL,
    Caption,
    PriorityLevel,
    SampleRate,
    ShortText,
)
from lipgate_link.protocol.session import derive_key

FILE_MAGIC = b"lipgate phrase\n"
FILE_FORMAT = 1
FILE_SUFFIX = ".phrase"
MAX_PHRASE_DURATION_S = 120
MAX_FILE_BYTES = 24 << 20

_SALT_BYTES = 16
_AES_KEY_BYTES = 16
_NONCE_BYTES = 12
_HEADER_BYTES = len(FILE_MAGIC) + 1 + _SALT_BYTES


class Phrase(msgspec.Struct, array_like=True, frozen=True):
    """Stored as an array, so the order of the fields is part of the file format."""

    name: str
    sample_rate: SampleRate
    pcm: bytes  # mono, 16-bit, little-endian
    priority: PriorityLevel = PRIORITY_NORMAL
    caption: Caption = ""
    expression: ShortText = ""

    def __post_init__(self) -> None:
        validate_name(self.name, "phrase")
        if not self.pcm or len(self.pcm) % BYTES_PER_SAMPLE:
            raise InputError(f"phrase {self.name} holds no audio")
        if len(self.pcm) > BYTES_PER_SAMPLE * MAX_PHRASE_DURATION_S * self.sample_rate:
            raise InputError(f"phrase {self.name} is longer than {MAX_PHRASE_DURATION_S} s")


def encrypt_phrase(phrase: Phrase, key: bytes, appliance_name: str) -> bytes:
    """Return the file content. Raises `InputError` if a field of `phrase` is out of range."""
    payload = msgspec.msgpack.encode(phrase)
    try:
        msgspec.msgpack.decode(payload, type=Phrase)
    except msgspec.ValidationError as error:
        raise InputError(f"phrase {phrase.name}: its rate, caption or expression is out of bounds: {error}") from None
    header = FILE_MAGIC + bytes([FILE_FORMAT]) + os.urandom(_SALT_BYTES)
    cipher, nonce = _derive_cipher(key, appliance_name, header)
    return header + cipher.encrypt(nonce, payload, header + phrase.name.encode())


def decrypt_phrase(data: bytes, name: str, key: bytes, appliance_name: str) -> Phrase:
    """Return the phrase, or raise `InputError`. `name` is authenticated, so a renamed file is rejected."""
    header = data[:_HEADER_BYTES]
    if len(header) < _HEADER_BYTES or not header.startswith(FILE_MAGIC):
        raise InputError(f"{name}{FILE_SUFFIX} is not a phrase as `lipgate phrases` writes it")
    if header[len(FILE_MAGIC)] > FILE_FORMAT:
        raise InputError(f"phrase {name} was written by a newer lipgate; upgrade this installation")
    cipher, nonce = _derive_cipher(key, appliance_name, header)
    try:
        payload = cipher.decrypt(nonce, data[_HEADER_BYTES:], header + name.encode())
        return msgspec.msgpack.decode(payload, type=Phrase)
    except InvalidTag, msgspec.DecodeError:
        raise InputError(
            f"phrase {name} was changed, renamed, or not encrypted for the current key of {appliance_name}; "
            "install it again with `lipgate phrases`"
        ) from None


def install_phrases(directory: str | Path, phrases: Iterable[Phrase], key: bytes, appliance_name: str) -> None:
    """Write one file for each phrase, or none if any phrase is invalid."""
    contents = {phrase.name: encrypt_phrase(phrase, key, appliance_name) for phrase in phrases}
    for name, data in contents.items():
        # World-readable, because the content is encrypted and the appliance may run as another user.
        write_file_atomically(Path(directory, name + FILE_SUFFIX), data, mode=0o644)


def load_phrase(directory: str | Path, name: str, key: bytes, appliance_name: str) -> Phrase:
    """Raises `FileNotFoundError` if the phrase is not installed, and `InputError` if it cannot be decrypted."""
    validate_name(name, "phrase")
    try:
        with open(Path(directory, name + FILE_SUFFIX), "rb") as file:
            return decrypt_phrase(file.read(MAX_FILE_BYTES), name, key, appliance_name)
    except FileNotFoundError:
        raise FileNotFoundError(f"no phrase {name} in {directory}; install it with `lipgate phrases`") from None


def list_phrase_names(directory: str | Path) -> list[str]:
    return sorted(path.stem for path in Path(directory).glob(f"*{FILE_SUFFIX}"))


def _derive_cipher(key: bytes, appliance_name: str, header: bytes) -> tuple[AESGCM, bytes]:
    """Return the cipher and nonce for the salt in `header`."""
    secret = derive_key(key, "phrase", appliance_name, _AES_KEY_BYTES + _NONCE_BYTES, header[-_SALT_BYTES:])
    return AESGCM(secret[:_AES_KEY_BYTES]), secret[_AES_KEY_BYTES:]
