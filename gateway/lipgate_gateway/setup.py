"""Creates a gateway directory that is ready to run, with secure defaults."""

import fcntl
import ipaddress
import json
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path
from string import Template

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.core.registry import DeviceRegistry
from lipgate_gateway.folder import SETTINGS_FILE_NAME, Folder
from lipgate_gateway.mqtt.credential_files import CredentialFiles
from lipgate_gateway.settings import DASHBOARD_PORT, MQTT_PORT, MQTT_TLS_PORT, WILDCARD_HOSTS, GatewaySettings
from lipgate_gateway.storage.database import GatewayDatabase
from lipgate_link.file_utils import write_file_atomically
from lipgate_link.keys import parse_broker_url
from lipgate_service.addresses import format_address, parse_address
from lipgate_service.config import load_settings, parse_settings
from lipgate_service.text_files import read_small_text_file

TOKEN_ENTROPY_BYTES = 24
MIN_TOKEN_CHARS = 16

# What an interrupted `create` can leave behind. A directory that holds only these may be used again.
_GENERATED_NAMES = frozenset(
    "gateway.db gateway.db-wal gateway.db-shm distrust.json reserve token tls mosquitto .gitignore".split()
)
_SIOCGIFADDR = 0x8915  # Linux ioctl: get an interface's IPv4 address
_IFREQ_BYTES = 40
_IFREQ_ADDRESS = slice(20, 24)

type _TomlTable = dict[str, object]


def create(
    directory: Folder | str | Path,
    *,
    brokers: Sequence[str] = (),
    listen: str | None = None,
    addresses: Sequence[str] = (),
    tls: bool = True,
    ca: Path | None = None,
    own_ca: bool = False,
    mosquitto: bool = False,
    web: str = "127.0.0.1",
    prefix: str = "lipgate",
    round_seconds: float = 60,
) -> Folder:
    """Create a gateway in a new or empty directory. The keywords are the options of `lipgate gateway init`.

    Listeners beyond loopback use TLS unless `tls` is false. `own_ca` issues a certificate for the hosts in `brokers`.
    Raise `InputError` for an invalid argument, and `ResourceError` if the directory is in use.
    """
    if not isinstance(directory, Folder):
        directory = Folder(directory)
    if directory.settings_path.exists():
        raise ResourceError(f"{directory.path} already holds a gateway; edit {directory.settings_path} to change it")
    if directory.path.exists() and any(path.name not in _GENERATED_NAMES for path in directory.path.iterdir()):
        raise ResourceError(f"{directory.path} holds other files; name a new or empty directory with --dir")
    if brokers and listen:
        raise InputError("--listen is for the embedded broker, and --broker names another; choose one")
    if brokers and mosquitto:
        raise InputError("--mosquitto is for a broker on this machine, and --broker names another; choose one")
    web_table = _build_web_table(web, addresses, tls)
    if brokers or ca or own_ca:
        broker_table = _build_remote_broker_table(brokers, ca, own_ca)
    else:
        broker_table = _build_local_broker_table(listen or "127.0.0.1", addresses, tls, mosquitto)
    settings_text = Template((files(__package__) / SETTINGS_FILE_NAME).read_text("utf-8")).substitute(
        prefix=_format_toml_value(prefix),
        broker=_format_toml_table(broker_table),
        web=_format_toml_table(web_table),
        round=f"{round_seconds:g}",
    )
    try:
        settings_bytes = settings_text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"an option contains {error.object[error.start]!r}, which is not valid UTF-8") from None
    settings = parse_settings(settings_text, directory.settings_path, GatewaySettings)
    directory.path.mkdir(0o700, parents=True, exist_ok=True)
    with directory.hold_lock(), directory.run_as_owner():
        directory.make_private()
        with closing(GatewayDatabase(directory.database_path)) as database:
            registry = DeviceRegistry(database.load_devices())
            CredentialFiles(directory, settings, registry, database.load_site_secret()).write_mosquitto_files()
        load_token(directory)
        write_file_atomically(directory.settings_path, settings_bytes)  # last: it marks the directory as complete
    return directory


def get_mosquitto_listener(path: str) -> tuple[int, str, bool] | None:
    """For the installer: return the port, the host and whether to use TLS, or None unless `mosquitto` is set."""
    broker = load_settings(Folder(path).settings_path, GatewaySettings).broker
    host, port = broker.listen_address
    return (port, host, broker.tls) if broker.mosquitto else None


def load_token(directory: Folder, *, renew: bool = False, read_only: bool = False) -> str:
    """Return the operator's token or the read-only one, after generating it if there is none or `renew` is true."""
    path = directory.read_only_token_path if read_only else directory.token_path
    if renew or not path.exists():
        write_file_atomically(path, f"{secrets.token_urlsafe(TOKEN_ENTROPY_BYTES)}\n".encode())
    return read_token(directory, read_only=read_only)


def read_token(directory: Folder, *, read_only: bool = False) -> str:
    """Return the stored token. Raise `InputError` if it is too short or not UTF-8, and `OSError` if there is none."""
    path = directory.read_only_token_path if read_only else directory.token_path
    advice = f"run `lipgate gateway token {'--read-only ' if read_only else ''}--new`"
    try:
        token = read_small_text_file(path).strip()
    except UnicodeDecodeError:
        raise InputError(f"the token in {path} is not UTF-8 text; {advice}") from None
    if len(token) < MIN_TOKEN_CHARS:
        raise InputError(f"the token in {path} is under {MIN_TOKEN_CHARS} characters; {advice}")
    return token


def _build_web_table(listen: str, addresses: Sequence[str], tls: bool) -> _TomlTable:
    host, port = parse_address(listen, DASHBOARD_PORT)
    table: _TomlTable = {"listen": format_address(host, port)}
    if not _is_loopback(host):
        table |= {"tls": tls, "hosts": list(addresses) or _find_reachable_hosts(host)}
    return table


def _build_remote_broker_table(urls: Sequence[str], ca_path: Path | None, own_ca: bool) -> _TomlTable:
    if (ca_path or own_ca) and not any(parse_broker_url(url).uses_tls for url in urls):
        raise InputError("a certificate authority is for a broker whose address begins with mqtts://")
    table: _TomlTable = {"urls": list(urls)}
    if ca_path:
        table["ca"] = str(ca_path.absolute())
    elif own_ca:
        table["tls"] = True
    return table


def _build_local_broker_table(listen: str, addresses: Sequence[str], tls: bool, mosquitto: bool) -> _TomlTable:
    host, _ = parse_address(listen, MQTT_PORT)
    uses_tls = tls and (mosquitto or not _is_loopback(host))
    return {
        "mosquitto": mosquitto,
        "listen": format_address(*parse_address(listen, MQTT_TLS_PORT if uses_tls else MQTT_PORT)),
        "tls": uses_tls,
        "addresses": list(addresses) or _find_reachable_hosts(host),
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _find_reachable_hosts(listen_host: str) -> list[str]:
    """Return `listen_host`, or for a wildcard this machine's first LAN IPv4 address and its mDNS name."""
    if listen_host not in WILDCARD_HOSTS:
        return [listen_host]
    interface_addresses = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as ioctl_socket:
        for _, interface_name in socket.if_nameindex():
            with suppress(OSError):  # the interface has no IPv4 address
                ifreq = fcntl.ioctl(ioctl_socket, _SIOCGIFADDR, interface_name.encode().ljust(_IFREQ_BYTES, b"\0"))
                interface_addresses.append(socket.inet_ntoa(ifreq[_IFREQ_ADDRESS]))
    lan_addresses = [address for address in interface_addresses if not _is_loopback(address)]
    return [*lan_addresses[:1], f"{socket.gethostname().split('.')[0]}.local"]


def _format_toml_table(table: _TomlTable) -> str:
    return "\n".join(f"{key} = {_format_toml_value(value)}" for key, value in table.items())


def _format_toml_value(value: object) -> str:
    """Format a string, a Boolean or a list of strings, whose JSON is also valid TOML."""
    return json.dumps(value, ensure_ascii=False)
