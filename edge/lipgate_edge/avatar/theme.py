"""The schema of a theme file: the drawn character's colours, hair, clothes and background."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from lipgate_service.config import SettingsSection

HexColour = Annotated[str, msgspec.Meta(pattern="^#[0-9a-fA-F]{6}$", description='a colour such as "#d6656b"')]


class FaceTheme(SettingsSection, frozen=True):
    skin: HexColour = "#f0bd9a"
    lips: HexColour = "#d6656b"
    eyes: HexColour = "#2f8f8a"
    features: Literal["soft", "strong"] = "soft"
    freckles: bool = False
    glasses: HexColour | None = None
    earrings: HexColour | None = None


class HairTheme(SettingsSection, frozen=True):
    style: Literal["bob", "bun", "short"] = "bob"
    colour: HexColour = "#5a3028"


class ClothesTheme(SettingsSection, frozen=True):
    style: Literal["scarf", "tie", "sweater"] = "scarf"
    colour: HexColour = "#1f4f6e"
    shirt: HexColour = "#f7f5f2"
    accent: HexColour = "#f0894a"


class BackgroundTheme(SettingsSection, frozen=True):
    top: HexColour = "#cfe8ec"
    bottom: HexColour = "#8fbfce"
    picture: Path | None = None


class Theme(SettingsSection, frozen=True):
    face: FaceTheme = FaceTheme()
    hair: HairTheme = HairTheme()
    clothes: ClothesTheme = ClothesTheme()
    background: BackgroundTheme = BackgroundTheme()
