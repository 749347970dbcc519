"""The options that `edge` and `doctor` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lipgate_edge.settings import EdgeSettings

SCREEN_KINDS = ("auto", "fullscreen", "window", "browser", "none")
SPEAKER_KINDS = ("device", "browser", "none")


def add_appliance_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", "-c", type=Path, metavar="FILE", help="the appliance's TOML file")
    parser.add_argument("--key", type=Path, metavar="FILE", help="its key file, from `lipgate gateway enrol`")
    parser.add_argument("--screen", choices=SCREEN_KINDS, help="default: a window on a desktop, else full screen")
    parser.add_argument("--speaker", choices=SPEAKER_KINDS, help="default: the audio device")
    parser.add_argument("--avatar", metavar="THEME|PATH", help="a theme name or file, an artwork directory, or a photo")


def load_edge_settings(args: argparse.Namespace) -> EdgeSettings:
    """Return the settings in --config, overridden by the other options."""
    from msgspec.structs import replace

    from lipgate_edge.settings import EdgeSettings
    from lipgate_service.config import load_settings

    settings = load_settings(args.config, EdgeSettings) if args.config else EdgeSettings()
    return replace(
        settings,
        key=args.key or settings.key,
        screen=replace(settings.screen, kind=args.screen, file=None) if args.screen else settings.screen,
        speaker=replace(settings.speaker, kind=args.speaker, file=None) if args.speaker else settings.speaker,
        avatar=replace(settings.avatar, theme=args.avatar, path=None) if args.avatar else settings.avatar,
    )
