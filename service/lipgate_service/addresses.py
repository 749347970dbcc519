"""Listen addresses and server TLS."""

import os
import re
import ssl
from pathlib import Path

from lipgate_errors import InputError, ResourceError

LOOPBACK_HOST = "127.0.0.1"
MAX_PORT = 65535

_ADDRESS_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?")


def parse_address(address: str, default_port: int) -> tuple[str, int]:
    """Split `HOST`, `HOST:PORT`, `[IPV6]:PORT` or `PORT`, or raise `InputError`. The default host is loopback."""
    match = _ADDRESS_PATTERN.fullmatch(f":{address}" if address.isdecimal() else address)
    if not match or int(match["port"] or 0) > MAX_PORT:
        raise InputError(f"{address!r} is not an address; write HOST:PORT, such as {LOOPBACK_HOST}:{default_port}")
    return match["ipv6"] or match["host"] or LOOPBACK_HOST, int(match["port"] or default_port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def create_server_tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    """Without `key`, the private key is read from `certificate`. Raises `ResourceError`."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ResourceError(
            f"cannot use the certificate {certificate} with the key {key or 'in it'}: {error}"
        ) from None
    return context


def create_listen_error(server_name: str, host: str, port: int, error: OSError) -> ResourceError:
    # Name resolution errors have negative numbers, which `os.strerror` does not know.
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
    address = format_address(host, port)
    return ResourceError(f"the {server_name} cannot listen on {address} ({cause}); choose another address or port")
