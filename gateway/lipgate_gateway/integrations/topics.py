"""The MQTT topics of the unencrypted outputs."""

import re
from typing import Literal

type TopicCategory = Literal["readings", "quarantined", "state", "availability", "latest"]

_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_:-]+")


class OutputTopics:
    def __init__(self, prefix: str) -> None:
        self._root = f"{prefix}/out"
        self.gateway = f"{self._root}/gateway"
        self.events = f"{self._root}/events"

    def get_device_topic(self, category: TopicCategory, device_name: str) -> str:
        """The name is percent-encoded, so that any third-party name is exactly one topic level."""
        return f"{self._root}/{category}/{_UNSAFE_CHARACTERS.sub(_percent_encode, device_name)}"


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())
