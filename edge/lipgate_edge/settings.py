"""The schema of the appliance's configuration file. Field names are TOML keys, documented in `deploy/edge.toml`."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from lipgate_errors import InputError
from lipgate_service.config import SettingsSection
from lipgate_service.logging_setup import LogLevel

Volume = Annotated[float, Meta(ge=0, le=2)]
ScreenSidePixels = Annotated[int, Meta(ge=240, le=1920)]
SpeakerKind = Literal["device", "browser", "file", "none"]
ScreenKind = Literal["auto", "fullscreen", "window", "browser", "file", "none"]


def _validate_file_setting(kind: str, file: Path | None) -> None:
    if kind == "file" and file is None:
        raise InputError('kind = "file" requires `file`')
    if kind != "file" and file is not None:
        raise InputError(f'`file` requires kind = "file", but kind is "{kind}"')


class SpeakerSettings(SettingsSection, frozen=True):
    kind: SpeakerKind = "device"
    name: str | None = None
    volume: Volume = 1.0
    file: Path | None = None

    def __post_init__(self) -> None:
        _validate_file_setting(self.kind, self.file)


class ScreenSettings(SettingsSection, frozen=True):
    kind: ScreenKind = "auto"
    size: tuple[ScreenSidePixels, ScreenSidePixels] | None = None
    rotation: Literal[0, 90, 180, 270] = 0
    fps: Annotated[float, Meta(ge=5, le=60)] = 30.0
    delay_ms: Annotated[float, Meta(ge=-500, le=60)] = 0.0
    file: Path | None = None

    def __post_init__(self) -> None:
        _validate_file_setting(self.kind, self.file)


class AvatarSettings(SettingsSection, frozen=True):
    theme: str | None = None
    path: Path | None = None
    captions: bool = True
    font: Path | None = None

    def __post_init__(self) -> None:
        if self.theme and self.path:
            raise InputError("set `theme` or `path`, not both")


class LipSyncSettings(SettingsSection, frozen=True):
    engine: Literal["network", "patterns"] = "network"
    runtime: Literal["litert", "onnx"] = "litert"
    model: Path | None = None


class KioskSettings(SettingsSection, frozen=True):
    listen: str = "127.0.0.1:8090"
    hosts: tuple[str, ...] = ()


class ControllerSettings(SettingsSection, frozen=True):
    socket: Path | None = None
    phrases: Path | None = None


class ConversationSettings(SettingsSection, frozen=True):
    voice: str
    microphone: str | None = None
    file: Path | None = None


class CameraSettings(SettingsSection, frozen=True):
    kind: Literal["picamera2", "usb", "file"]
    name: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        _validate_file_setting(self.kind, self.file)


class SensesSettings(SettingsSection, frozen=True):
    lipread: bool = False
    words: Path | None = None
    confidence: Annotated[float, Meta(ge=0, le=1)] = 0.9
    emotion: bool = False
    emotions: Path | None = None

    def __post_init__(self) -> None:
        if self.lipread and not self.words:
            raise InputError("`lipread` requires `words`: create that file with `lipgate train lipread`")


class EdgeSettings(SettingsSection, frozen=True):
    key: Path | None = None
    log: LogLevel = "info"
    speaker: SpeakerSettings = SpeakerSettings()
    screen: ScreenSettings = ScreenSettings()
    avatar: AvatarSettings = AvatarSettings()
    lips: LipSyncSettings = LipSyncSettings()
    kiosk: KioskSettings = KioskSettings()
    controller: ControllerSettings = ControllerSettings()
    conversation: ConversationSettings | None = None
    camera: CameraSettings | None = None
    senses: SensesSettings | None = None

    def __post_init__(self) -> None:
        if self.senses and not self.camera:
            raise InputError("[senses] requires a [camera] section")

    @property
    def key_file(self) -> Path:
        """The path in `key`, or else the systemd credential named `key`. Raises InputError if there is neither."""
        if self.key:
            return self.key
        if credentials_directory := os.environ.get("CREDENTIALS_DIRECTORY"):
            return Path(credentials_directory, "key")
        raise InputError(
            "no key: pass --key FILE or set `key` in the configuration; `lipgate gateway enrol` writes one"
        )
