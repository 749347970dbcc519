"""The key file: a device's name, key and broker credentials."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args
from urllib.parse import urlsplit

import msgspec

from lipgate_errors import InputError
from lipgate_link.file_utils import write_file_atomically

KEY_BYTES = 32
KEY_FILE_FORMAT = 1
MAX_KEY_FILE_BYTES = 1 << 20
DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,31}"

DeviceKind = Literal["node", "voice", "appliance"]
DEVICE_KINDS: tuple[DeviceKind, ...] = get_args(DeviceKind)


class BrokerAddress(NamedTuple):
    host: str
    port: int
    uses_tls: bool


def generate_key() -> bytes:
    return os.urandom(KEY_BYTES)


def validate_name(name: str, label: str = "name") -> str:
    """Return `name` if it is safe in an MQTT topic and a file name, or raise an `InputError` that calls it `label`."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{label} {name[:80]!r} must be 1 to 32 of A-Z, a-z, 0-9, '_' and '-', and not begin with '-'")
    return name


def validate_topic_prefix(prefix: str) -> str:
    """Return `prefix`, or raise `InputError`. Dots are excluded because NATS disconnects a client that uses one."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}(/[A-Za-z0-9_-]{1,64}){0,7}", prefix):
        raise InputError(f"topic prefix {prefix[:80]!r} must be words of A-Z, a-z, 0-9, '_' and '-', joined by '/'")
    return prefix


def parse_broker_url(url: str) -> BrokerAddress:
    """Parse `mqtt://host[:port]` or `mqtts://host[:port]`, or raise `InputError`."""
    if "@" in url:  # the message omits the URL, which may contain a password
        raise InputError("a broker URL must not contain a login; give the username and password as settings")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.scheme in DEFAULT_PORTS:
            port = parts.port or DEFAULT_PORTS[parts.scheme]
            return BrokerAddress(parts.hostname, port, uses_tls=parts.scheme == "mqtts")
    raise InputError(f"broker {url!r} must look like mqtt://host:1883 or mqtts://host:8883")


class _FormatVersion(msgspec.Struct):
    format: int


class Bundle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a key file. The field names are its documented JSON keys."""

    name: str
    kind: DeviceKind
    key: bytes
    brokers: tuple[str, ...] = ("mqtt://127.0.0.1:1883",)
    prefix: str = "lipgate"
    ca: str | None = None  # PEM text; None selects the system's certificate authorities
    username: str | None = None
    password: str | None = None
    format: int = KEY_FILE_FORMAT

    def __post_init__(self) -> None:
        validate_name(self.name)
        validate_topic_prefix(self.prefix)
        if len(self.key) != KEY_BYTES:
            raise InputError(f"the key must be {KEY_BYTES} bytes, not {len(self.key)}")
        if not self.brokers:
            raise InputError("brokers is empty; at least one broker is required")
        for url in self.brokers:
            parse_broker_url(url)

    def __repr__(self) -> str:
        """Omits the key and the password."""
        return f"Bundle({self.name!r}, {self.kind!r}, brokers={self.brokers!r})"

    def require_kind(self, *kinds: DeviceKind) -> Self:
        """Return this bundle if its kind is one of `kinds`, or raise `InputError`."""
        if self.kind not in kinds:
            expected = " or ".join(kinds)
            raise InputError(f"{self.name} is enrolled as kind {self.kind}; this needs a key of kind {expected}")
        return self

    def save(self, path: str | Path, *, sync: bool = True) -> None:
        """Write the key file atomically, readable only by its owner."""
        write_file_atomically(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n", sync=sync)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a key file. Raises `FileNotFoundError`, or `InputError` if it is invalid or has a newer format."""
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_KEY_FILE_BYTES)
        except FileNotFoundError:
            raise FileNotFoundError(f"no key file at {path}; `lipgate gateway enrol` writes one") from None
        try:
            text = data.decode("utf-8-sig")
            version = msgspec.json.decode(text, type=_FormatVersion).format
            if version <= KEY_FILE_FORMAT:
                return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"{path} is not a key file as `lipgate gateway enrol` writes it: {error}") from None
        raise InputError(f"{path} has format {version}, from a newer lipgate; upgrade this installation")
