"""The schema of `gateway.toml`."""

import re
from pathlib import Path
from typing import Annotated, Literal, override
from urllib.parse import urlsplit

from msgspec import Meta, field

from lipgate_errors import InputError
from lipgate_gateway.core.rate_limits import RateLimits
from lipgate_gateway.integrations.third_party.sources import SourceFormat, SourceParser, create_source_parser
from lipgate_link.keys import parse_broker_url, validate_name, validate_topic_prefix
from lipgate_link.protocol.messages import MAX_CAPTION_CHARS, Priority
from lipgate_service.addresses import parse_address
from lipgate_service.config import SettingsSection
from lipgate_service.logging_setup import LogLevel

MQTT_PORT = 1883
MQTT_TLS_PORT = 8883
DASHBOARD_PORT = 8470
WILDCARD_HOSTS = ("0.0.0.0", "::")
DEFAULT_BAUD_RATE = 115200

_HOST_PATTERN = r"[\w.-]+|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}"  # a name, an IPv4 address or an IPv6 address
_TOPIC_FILTER_PATTERN = r"((\+|[^/+#\0]*)/)*(\+|#|[^/+#\0]*)"

PositiveNumber = Annotated[float, Meta(gt=0, le=1e9)]
BaudRate = Annotated[int, Meta(gt=0)]
SingleLine = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]+\Z", description="one line of text")]
AlertEvent = Literal["alarm", "alarm_failure", "quarantine", "suspect", "intruder", "offline", "online", "storage"]


class RemoteBrokerSettings(SettingsSection, frozen=True):
    """External brokers, tried in order."""

    urls: tuple[str, ...] = ()
    username: str | None = None
    password: str | None = None
    ca: Path | None = None

    def __post_init__(self) -> None:
        for url in self.urls:
            parse_broker_url(url)
        if self.password is not None and self.username is None:
            raise InputError("a password needs a username")


class BrokerSettings(RemoteBrokerSettings, frozen=True):
    """The devices' broker: those in `urls`, or else one on this machine that serves `listen`."""

    mosquitto: bool = False  # that one is Mosquitto, which deploy/install.sh configures, and not the embedded broker
    listen: str = f"127.0.0.1:{MQTT_PORT}"
    addresses: tuple[str, ...] = ()  # this machine's host names, for key files and the certificate
    tls: bool = False  # with the site's own certificate authority
    device_username: str | None = None
    device_password: str | None = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        parse_address(self.listen, MQTT_PORT)
        for host in self.addresses:
            if not re.fullmatch(_HOST_PATTERN, host):
                raise InputError(f"the address {host!r} must be only a name or an IP address; `listen` has the port")
        if self.urls and self.mosquitto:
            raise InputError("mosquitto = true is for a broker on this machine, and urls names another; choose one")
        if not self.urls and (self.username or self.device_username or self.ca):
            raise InputError("username, device_username and ca are for a broker in urls; the gateway generates its own")

    @property
    def is_embedded(self) -> bool:
        return not self.urls and not self.mosquitto

    @property
    def listen_address(self) -> tuple[str, int]:
        return parse_address(self.listen, MQTT_TLS_PORT if self.tls else MQTT_PORT)


class GuestSettings(SettingsSection, frozen=True):
    """Another program's account on the gateway's broker, with the topic filters that it may use."""

    username: Annotated[str, Meta(pattern=r"\A[\w-]+\Z", description="letters, digits, _ and -")]
    password: Annotated[str, Meta(min_length=12)]
    read: tuple[SingleLine, ...] = ()
    write: tuple[SingleLine, ...] = ()

    def __post_init__(self) -> None:
        for topic_filter in (*self.read, *self.write):
            _validate_topic_filter(topic_filter)


class DashboardSettings(SettingsSection, frozen=True):
    enabled: bool = True
    listen: str = f"127.0.0.1:{DASHBOARD_PORT}"
    hosts: tuple[str, ...] = ()
    tls: bool = False
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        parse_address(self.listen, DASHBOARD_PORT)


class StorageSettings(SettingsSection, frozen=True):
    max_mb: Annotated[float, Meta(ge=1, le=1e6)] = 256
    flush_seconds: PositiveNumber = 10


class SerialSinkSettings(SettingsSection, frozen=True):
    port: str
    baud: BaudRate = DEFAULT_BAUD_RATE


class ThirdPartySourceSettings(SettingsSection, frozen=True):
    """A fleet that does not use lipgate's protocol. `signal` and `counter` name fields of its JSON messages."""

    name: str
    format: SourceFormat
    topic: str = ""
    broker: RemoteBrokerSettings | None = None
    port: str = ""
    baud: BaudRate = DEFAULT_BAUD_RATE
    signal: str = ""
    counter: str = ""

    def __post_init__(self) -> None:
        validate_name(self.name)
        if (self.format == "mysensors") != bool(self.port):
            raise InputError("format mysensors needs a serial port, and no other format takes one")
        if self.broker and not self.broker.urls:
            raise InputError("its broker needs urls")
        for topic_filter in self.create_parser().topic_filters:
            _validate_topic_filter(topic_filter)

    def create_parser(self) -> SourceParser:
        return create_source_parser(self.format, self.topic, self.signal, self.counter)


class AnnouncementRule(SettingsSection, frozen=True):
    """Plays a recording when a node's reading enters a range. With `trusted`, only if the node may speak."""

    node: str
    reading: str
    to: str
    audio: Path
    above: float | None = None
    below: float | None = None
    equals: bool | float | None = None
    caption: Annotated[str, Meta(max_length=MAX_CAPTION_CHARS)] = ""
    priority: Priority = "normal"
    expression: Annotated[str, Meta(max_length=64)] = ""
    quiet_seconds: Annotated[float, Meta(ge=0)] = 60
    repeat_seconds: PositiveNumber | None = None
    trusted: bool = False

    def __post_init__(self) -> None:
        validate_name(self.to, "to")
        has_range = self.above is not None or self.below is not None
        if has_range == (self.equals is not None):
            raise InputError("a rule needs either equals, or one or both of above and below")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise InputError(f"no reading can be both above {self.above:g} and below {self.below:g}; write two rules")


class OutputSettings(SettingsSection, frozen=True):
    mqtt: bool = False
    home_assistant: bool = False
    discovery_prefix: str = "homeassistant"
    broker: RemoteBrokerSettings | None = None

    def __post_init__(self) -> None:
        validate_topic_prefix(self.discovery_prefix)
        if self.broker and not self.broker.urls:
            raise InputError("its broker needs urls")


class WebhookSettings(SettingsSection, frozen=True):
    url: str
    events: tuple[AlertEvent, ...] = (
        "alarm",
        "alarm_failure",
        "quarantine",
        "suspect",
        "intruder",
        "offline",
        "storage",
    )
    secret: str = ""

    def __post_init__(self) -> None:
        url_parts = urlsplit(self.url)
        if url_parts.scheme not in ("http", "https") or not url_parts.hostname:
            raise InputError("the url must begin with http:// or https://")  # not quoted: it may hold a secret


class ComDetSettings(SettingsSection, frozen=True):
    round_seconds: Annotated[float, Meta(ge=0.05, le=86400)] = 60  # the interval at which nodes report


class RateLimitSettings(SettingsSection, frozen=True):
    rate: PositiveNumber = RateLimits().rate
    burst: PositiveNumber = RateLimits().burst


class GatewaySettings(SettingsSection, frozen=True):
    prefix: str = "lipgate"
    log_level: LogLevel = field(name="log", default="info")
    broker: BrokerSettings = BrokerSettings()
    web: DashboardSettings = DashboardSettings()
    storage: StorageSettings = StorageSettings()
    limits: RateLimitSettings = RateLimitSettings()
    comdet: ComDetSettings = ComDetSettings()
    outputs: OutputSettings = OutputSettings()
    guests: tuple[GuestSettings, ...] = field(name="guest", default=())
    serial_sinks: tuple[SerialSinkSettings, ...] = field(name="serial", default=())
    third_party_sources: tuple[ThirdPartySourceSettings, ...] = field(name="stock", default=())
    announcement_rules: tuple[AnnouncementRule, ...] = field(name="announce", default=())
    webhooks: tuple[WebhookSettings, ...] = field(name="webhook", default=())

    def __post_init__(self) -> None:
        validate_topic_prefix(self.prefix)
        if {"up", "down", "out"} & set(self.prefix.split("/")[1:]):
            raise InputError("up, down and out cannot be levels of the prefix, or two sites' topics could overlap")
        _require_unique_names("stock", [source.name for source in self.third_party_sources])
        _require_unique_names("guest", [guest.username for guest in self.guests])


def _require_unique_names(section: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"two [[{section}]] sections have the same name, {max(names, key=names.count)!r}")


def _validate_topic_filter(topic_filter: str) -> None:
    if not re.fullmatch(_TOPIC_FILTER_PATTERN, topic_filter):
        raise InputError(
            f"{topic_filter!r} is not an MQTT topic filter: + and # stand for whole levels, and # comes last"
        )
