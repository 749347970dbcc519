"""The files that export the gateway's secrets: each device's key file, and Mosquitto's passwords and ACL."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lipgate_errors import InputError
from lipgate_gateway.core.registry import DeviceRecord, DeviceRegistry
from lipgate_gateway.folder import Folder
from lipgate_gateway.mqtt.acl import BrokerAcl
from lipgate_gateway.settings import WILDCARD_HOSTS, GatewaySettings
from lipgate_link.file_utils import write_file_atomically
from lipgate_link.keys import Bundle, parse_broker_url
from lipgate_service.addresses import format_address
from lipgate_service.text_files import read_small_text_file

MAX_SYNCED_KEY_FILES = 100  # a larger batch is synced once, at its end


class CredentialFiles:
    """Builds and writes credentials. If `settings` use TLS, the constructor creates any missing certificates."""

    def __init__(
        self, directory: Folder, settings: GatewaySettings, registry: DeviceRegistry, site_secret: bytes
    ) -> None:
        broker = settings.broker
        self._directory = directory
        self._settings = settings
        self._registry = registry
        self.acl = BrokerAcl(settings, registry, site_secret)
        self.listen_host, self.broker_port = broker.listen_address
        self._local_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.listen_host, self.listen_host)
        self._advertised_hosts = broker.addresses or (self._local_host,)
        if broker.tls or settings.web.tls:
            from lipgate_gateway.mqtt.certificates import ensure_certificates

            remote_hosts = [parse_broker_url(url).host for url in broker.urls]
            hosts = {*self._advertised_hosts, self.listen_host, *remote_hosts, *settings.web.hosts}
            ensure_certificates(directory, hosts.difference(WILDCARD_HOSTS))
        self.ca_pem = read_ca_certificate(broker.ca or (directory.ca_certificate_path if broker.tls else None))

    @property
    def broker_urls(self) -> tuple[str, ...]:
        """The URLs at which devices reach the broker."""
        return self._settings.broker.urls or tuple(map(self._format_url, self._advertised_hosts))

    @property
    def local_broker_url(self) -> str:
        """The URL at which the gateway reaches a broker on its own machine."""
        return self._format_url(self._local_host)

    def build_bundle(self, device: DeviceRecord) -> Bundle:
        username = self._settings.broker.device_username
        password = self._settings.broker.device_password
        if not username:
            account = self.acl.get_device_account(device)
            username = account.username
            password = account.password
        prefix = self._settings.prefix
        return Bundle(device.name, device.kind, device.key, self.broker_urls, prefix, self.ca_pem, username, password)

    def mark_key_files_pending(self, names: Iterable[str]) -> None:
        """Call this before storing new keys, so that `write_pending_files` can finish the job after a crash."""
        with suppress(OSError):  # a full disk must not prevent a key rotation
            self._store_pending_names(self._load_pending_names().union(names))

    def write_pending_files(self) -> None:
        """Write the files that a killed process left unwritten. After a failure, they stay pending."""
        with suppress(OSError):
            if pending_names := self._load_pending_names():
                for temporary_path in self._directory.keys_directory.glob(".*.key.*"):
                    temporary_path.unlink()
                self.write_credential_files([device for device in self._registry if device.name in pending_names])
                self._store_pending_names(set())

    def write_credential_files(self, devices: Sequence[DeviceRecord]) -> None:
        """Write the key files of `devices`, and Mosquitto's files."""
        self.write_key_files(devices)
        self.write_mosquitto_files()
        self._store_pending_names(self._load_pending_names().difference(device.name for device in devices))

    def write_key_files(self, devices: Sequence[DeviceRecord]) -> None:
        self._directory.keys_directory.mkdir(0o700, exist_ok=True)
        should_sync = len(devices) <= MAX_SYNCED_KEY_FILES
        for device in devices:
            self.build_bundle(device).save(self._directory.get_key_path(device.name), sync=should_sync)
        if not should_sync:
            os.sync()

    def write_mosquitto_files(self) -> None:
        """Update the password and ACL files, if the broker is external. Unchanged files trigger no reload."""
        if self._settings.broker.is_embedded:
            return
        self._directory.mosquitto_directory.mkdir(0o700, exist_ok=True)
        texts = {"acl": self.acl.format_mosquitto_acl(), "passwords": self.acl.format_mosquitto_passwords()}
        for file_name, text in texts.items():
            path = self._directory.mosquitto_directory / file_name
            if not path.exists() or path.read_bytes() != text.encode():
                write_file_atomically(path, text.encode())

    def _load_pending_names(self) -> set[str]:
        path = self._directory.pending_keys_path
        return set(path.read_text("ascii", errors="replace").split()) if path.exists() else set()

    def _store_pending_names(self, names: set[str]) -> None:
        if names:
            write_file_atomically(self._directory.pending_keys_path, "\n".join(sorted(names)).encode())
        else:
            self._directory.pending_keys_path.unlink(missing_ok=True)

    def _format_url(self, host: str) -> str:
        scheme = "mqtts" if self._settings.broker.tls else "mqtt"
        return f"{scheme}://{format_address(host, self.broker_port)}"


def read_ca_certificate(path: Path | None) -> str | None:
    """Return the PEM text in `path`, or None without a path."""
    try:
        return read_small_text_file(path) if path else None
    except UnicodeDecodeError:
        raise InputError(f"the CA {path} is not a certificate in PEM form") from None
