"""Classifies a quantity by the name of its reading."""

import re
from enum import StrEnum
from functools import lru_cache


class QuantityKind(StrEnum):
    TEMPERATURE = "temperature"
    HUMIDITY = "humidity"
    OTHER = "other"


# The smallest anomalous change, in °C and %RH. For other quantities it is derived from the fleet's range.
MIN_CHANGES = {QuantityKind.TEMPERATURE: 1.4, QuantityKind.HUMIDITY: 6.0}

_NON_AMBIENT_PATTERN = re.compile(r"batt|cpu|setpoint|\b(set|target)\b")
_HUMIDITY_PATTERN = re.compile(r"humid|\br?hum\b|\brh\b")
_UNCORRELATED_PATTERN = re.compile(
    r"volt|rssi|snr|quality|count|energy|power|current|uptime|light|lux|illum|motion|attempt|retr[iy]"
    r"|\b(seq|sequence|fcnt|epoch|serial|id)\b"
)


@lru_cache(1024)
def classify_quantity(name: str) -> QuantityKind | None:
    """Return None for a quantity that is not evaluated, because it is not correlated between neighbours."""
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if _NON_AMBIENT_PATTERN.search(words):
        return None
    if "temp" in words.replace("attempt", ""):
        return QuantityKind.TEMPERATURE
    if _HUMIDITY_PATTERN.search(words):
        return QuantityKind.HUMIDITY
    return None if _UNCORRELATED_PATTERN.search(words) else QuantityKind.OTHER
