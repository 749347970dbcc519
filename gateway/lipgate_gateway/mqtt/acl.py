"""Broker accounts and their topic permissions. They limit denial of service; trust never depends on them."""

import hashlib
import hmac
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterator
from typing import NamedTuple

from lipgate_gateway.core.registry import GATEWAY_NAME, DeviceRecord, DeviceRegistry
from lipgate_gateway.settings import GatewaySettings
from lipgate_link.transports.mqtt import get_downlink_topic, get_uplink_topic

_PASSWORD_BYTES = 18
_MOSQUITTO_SALT_BYTES = 12


class BrokerAccount(NamedTuple):
    username: str
    password: str
    read_filters: tuple[str, ...]
    write_filters: tuple[str, ...]


class BrokerAcl:
    """The accounts of the gateway, its guests and its devices.

    A device's password is derived from its key, so it changes with the key and is never stored.
    """

    def __init__(self, settings: GatewaySettings, registry: DeviceRegistry, site_secret: bytes) -> None:
        prefix = settings.prefix
        self._topic_prefix = prefix
        self._username_prefix = prefix.replace("/", ".") + "."
        self._registry = registry
        read_filters = [get_uplink_topic(prefix)]
        for source in settings.third_party_sources:
            if not source.broker:
                read_filters += source.create_parser().topic_filters
        write_filters = [get_downlink_topic(prefix, "+"), f"{prefix}/out/#"]
        if settings.outputs.home_assistant:
            read_filters.append(f"{settings.outputs.discovery_prefix}/status")
            write_filters.append(f"{settings.outputs.discovery_prefix}/device/+/config")
        self.gateway_account = BrokerAccount(
            self._username_prefix + GATEWAY_NAME,
            _derive_password(site_secret),
            tuple(read_filters),
            tuple(write_filters),
        )
        guests = [BrokerAccount(guest.username, guest.password, guest.read, guest.write) for guest in settings.guests]
        self._static_accounts = {account.username: account for account in (*guests, self.gateway_account)}

    def __iter__(self) -> Iterator[BrokerAccount]:
        yield from self._static_accounts.values()
        yield from map(self.get_device_account, self._registry)

    def get_device_account(self, device: DeviceRecord) -> BrokerAccount:
        return BrokerAccount(
            self._username_prefix + device.name,
            _derive_password(device.key),
            (get_downlink_topic(self._topic_prefix, device.name),),
            (get_uplink_topic(self._topic_prefix, device.name),),
        )

    def check_password(self, username: str, password: str) -> bool:
        account = self._find_account(username)
        return account is not None and hmac.compare_digest(account.password.encode(), password.encode())

    def is_topic_allowed(self, username: str, topic: str, is_publish: bool) -> bool:
        if account := self._static_accounts.get(username):
            allowed_filters = account.write_filters if is_publish else account.read_filters
            return any(is_covered_by_filter(topic, allowed_filter) for allowed_filter in allowed_filters)
        # This runs for every message, so it avoids deriving the device's password.
        device_name = username.removeprefix(self._username_prefix)
        if device_name not in self._registry:
            return False
        if is_publish:
            return topic == get_uplink_topic(self._topic_prefix, device_name)
        return topic == get_downlink_topic(self._topic_prefix, device_name)

    def format_mosquitto_passwords(self) -> str:
        """Return a password file of salted SHA-512, which every Mosquitto reads. Random passwords need no KDF."""
        lines = []
        for account in self:
            salt = hashlib.sha256(f"{account.username}:{account.password}".encode()).digest()[:_MOSQUITTO_SALT_BYTES]
            digest = hashlib.sha512(account.password.encode() + salt).digest()
            lines.append(f"{account.username}:$6${b64encode(salt).decode()}${b64encode(digest).decode()}\n")
        return "".join(lines)

    def format_mosquitto_acl(self) -> str:
        lines = []
        for account in self:
            lines.append(f"user {account.username}\n")
            lines += [f"topic read {topic_filter}\n" for topic_filter in account.read_filters]
            lines += [f"topic write {topic_filter}\n" for topic_filter in account.write_filters]
        return "".join(lines)

    def _find_account(self, username: str) -> BrokerAccount | None:
        device_name = username.removeprefix(self._username_prefix)
        if username.startswith(self._username_prefix) and (device := self._registry.get(device_name)):
            return self.get_device_account(device)
        return self._static_accounts.get(username)


def is_covered_by_filter(requested: str, allowed_filter: str) -> bool:
    """Return whether `allowed_filter` matches every topic that `requested`, a topic or a filter, matches."""
    requested_levels = requested.split("/")
    allowed_levels = allowed_filter.split("/")
    for index, allowed_level in enumerate(allowed_levels):
        if allowed_level == "#":
            return True
        if index >= len(requested_levels) or requested_levels[index] == "#":
            return False
        if allowed_level not in ("+", requested_levels[index]):
            return False
    return len(requested_levels) == len(allowed_levels)


def _derive_password(secret: bytes) -> str:
    return urlsafe_b64encode(hmac.digest(secret, b"lipgate broker password", "sha256")[:_PASSWORD_BYTES]).decode()
