"""Payloads for Home Assistant's MQTT device discovery."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from lipgate_gateway.api.models import DeviceRow
from lipgate_gateway.integrations.topics import OutputTopics

MAX_SENSORS_PER_DEVICE = 128
_UNITS_BY_DEVICE_CLASS = {"temperature": "°C", "humidity": "%", "battery": "%"}


def make_object_id(prefix: str, name: str) -> str:
    """Return a valid Home Assistant ID. The digest separates names that differ only in replaced characters."""
    slug = re.sub(r"[^A-Za-z0-9_-]", "_", f"{prefix}_{name}")
    digest = hashlib.sha256(f"{prefix} {name}".encode()).hexdigest()[:8]
    return f"{slug}_{digest}"


def build_gateway_config(prefix: str) -> dict[str, Any]:
    object_id = make_object_id(prefix, "gateway")
    return {
        "device": {"identifiers": [object_id], "name": f"Gateway {prefix}", "manufacturer": "lipgate"},
        "origin": {"name": "lipgate"},
        "components": {
            "running": {
                "platform": "binary_sensor",
                "name": "Running",
                "device_class": "connectivity",
                "state_topic": OutputTopics(prefix).gateway,
                "payload_on": "online",
                "payload_off": "offline",
                "unique_id": f"{object_id}_running",
            }
        },
    }


def build_device_config(prefix: str, row: DeviceRow, reading_names: Iterable[str]) -> dict[str, Any]:
    """Describe a device with two trust entities and a sensor for each of `reading_names`."""
    topics = OutputTopics(prefix)
    object_id = make_object_id(prefix, row.name)
    trust_topics = {
        "state_topic": topics.get_device_topic("state", row.name),
        "availability": [{"topic": topics.gateway}],
    }
    components: dict[str, dict[str, Any]] = {
        "trust": {
            "platform": "sensor",
            "name": "Trust",
            "value_template": _build_template("value_json.state"),
            **trust_topics,
        },
        "distrusted": {
            "platform": "binary_sensor",
            "name": "Distrusted",
            "device_class": "problem",
            "value_template": _build_template("'ON' if value_json.state in ('suspect', 'quarantined') else 'OFF'"),
            **trust_topics,
        },
    }
    for reading_name in reading_names:
        components[make_object_id("reading", reading_name)] = _build_sensor_config(topics, row.name, reading_name)
    device_info = {
        "identifiers": [object_id],
        "name": row.label or row.name,
        "model": row.kind,
        "via_device": make_object_id(prefix, "gateway"),
    }
    if row.room:
        device_info["suggested_area"] = row.room
    return {
        "device": device_info,
        "origin": {"name": "lipgate"},
        "components": {key: config | {"unique_id": f"{object_id}_{key}"} for key, config in components.items()},
    }


def _build_sensor_config(topics: OutputTopics, device_name: str, reading_name: str) -> dict[str, Any]:
    config = {
        "platform": "sensor",
        "name": reading_name,
        "state_class": "measurement",
        "state_topic": topics.get_device_topic("latest", device_name),
        "value_template": _build_template(f"value_json.readings[{reading_name!a}] | default(none)"),  # a Jinja literal
        "availability_mode": "all",
        "availability": [
            {"topic": topics.gateway},
            {"topic": topics.get_device_topic("availability", device_name)},
            {
                "topic": topics.get_device_topic("state", device_name),
                "value_template": _build_template("'offline' if value_json.state == 'quarantined' else 'online'"),
            },
        ],
    }
    if unit := _UNITS_BY_DEVICE_CLASS.get(reading_name):
        config |= {"device_class": reading_name, "unit_of_measurement": unit}
    return config


def _build_template(expression: str) -> str:
    """Return a template that also accepts the empty message that deletes a retained topic."""
    return f"{{{{ ({expression}) if value_json is defined else none }}}}"
