"""Loads PortAudio, and selects one of its devices by name."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from lipgate_errors import ResourceError

type Direction = Literal["input", "output"]
type DeviceInfo = dict[str, Any]

ALSA_CARDS_PATH = Path("/proc/asound/cards")
SYSTEM_ALSA_CONFIG = "/usr/share/alsa/alsa.conf"
HDMI_ALSA_CONFIG = Path(__file__).with_name("hdmi_audio.conf")
PI_HDMI_CARD_PREFIX = "vc4hdmi"


def read_card_ids() -> dict[int, str]:
    """Return each ALSA card's ID by its index."""
    cards = ALSA_CARDS_PATH.read_text() if ALSA_CARDS_PATH.exists() else ""
    return {int(index): card_id for index, card_id in re.findall(r"^ *(\d+) \[(\S+) *\]", cards, re.MULTILINE)}


def import_sounddevice() -> Any:
    """Return the module. If there is a Pi's HDMI card, also add its devices to the ALSA configuration."""
    if any(card_id.startswith(PI_HDMI_CARD_PREFIX) for card_id in read_card_ids().values()):
        config_paths = os.environ.get("ALSA_CONFIG_PATH", SYSTEM_ALSA_CONFIG)
        if str(HDMI_ALSA_CONFIG) not in config_paths:
            os.environ["ALSA_CONFIG_PATH"] = f"{config_paths}:{HDMI_ALSA_CONFIG}"
    try:
        import sounddevice
    except ImportError:
        raise ResourceError("audio needs the sounddevice package: install lipgate with the `devices` extra") from None
    except OSError:
        raise ResourceError("audio needs PortAudio: apt install libportaudio2") from None
    return sounddevice


def find_audio_device(direction: Direction, name: str | None) -> DeviceInfo:
    """Return the default device, or the first whose name or ALSA card ID contains `name` in any letter case.

    An exact name takes precedence. Raises ResourceError if there is no such device.
    """
    sounddevice = import_sounddevice()
    devices: list[DeviceInfo] = [info for info in sounddevice.query_devices() if info[f"max_{direction}_channels"]]
    if not devices:
        raise ResourceError(f"there is no audio {direction}: plug one in, and check that this user is in group `audio`")
    if name is None:
        default_index = sounddevice.default.device[direction]
        return _avoid_raw_hdmi(next((info for info in devices if info["index"] == default_index), devices[0]), devices)
    for info in sorted(devices, key=lambda info: info["name"].lower() != name.lower()):
        if name.lower() in info["name"].lower() or name.lower() in _get_card_id(info).lower():
            return _avoid_raw_hdmi(info, devices)
    device_names = ", ".join(info["name"] for info in devices)
    raise ResourceError(f"no audio {direction} is named {name!r}; there are: {device_names}")


def _get_card_id(device: DeviceInfo) -> str:
    """Return the card ID of a raw `hw:` device, and "" for any other."""
    match = re.search(r"\(hw:(\d+),\d+\)$", device["name"])
    return read_card_ids().get(int(match[1]), "") if match else ""


def _avoid_raw_hdmi(device: DeviceInfo, devices: list[DeviceInfo]) -> DeviceInfo:
    """Replace a Pi's raw HDMI device by the one from `HDMI_ALSA_CONFIG`, which accepts PCM."""
    card_id = _get_card_id(device)
    if not card_id.startswith(PI_HDMI_CARD_PREFIX):
        return device
    return next((info for info in devices if info["name"] == card_id), device)
