"""The avatar and lip-sync options that `animate` and `stream` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._argument_types import parse_image_size
from lipgate_errors import InputError

if TYPE_CHECKING:
    from lipgate_edge.avatar import Avatar
    from lipgate_models.lipsync import LipSync


def add_face_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", type=int, metavar="HZ", help="the input is raw mono 16-bit PCM at this sample rate")
    avatar_group = parser.add_argument_group("avatar")
    avatar_group.add_argument("--avatar", help="a theme name or file, an artwork directory, or a photo")
    avatar_group.add_argument(
        "--size", type=parse_image_size, default=(640, 640), metavar="WxH", help="image size (default: 640x640)"
    )
    avatar_group.add_argument("--expression", metavar="NAME", help="neutral, happy, sad, calm, angry, concerned, ...")
    model_group = parser.add_argument_group("model")
    model_group.add_argument("--engine", choices=["network", "patterns"], default="network")
    model_group.add_argument("--runtime", choices=["litert", "onnx"], default="litert")
    model_group.add_argument("--model", type=Path, metavar="FILE", help="your own weights")


def create_lip_sync(args: argparse.Namespace, sample_rate: int) -> LipSync:
    from lipgate_models.lipsync import LipSync

    return LipSync(sample_rate, engine=args.engine, runtime=args.runtime, model=args.model)


def create_avatar(args: argparse.Namespace) -> Avatar:
    from lipgate_edge.avatar import DEFAULT_THEME, load_avatar

    return load_avatar(args.avatar or DEFAULT_THEME, args.size)


def parse_expression(text: str | None) -> str:
    """Return the expression that `text` names in any letter case, or "neutral" if it is empty."""
    from lipgate_edge.avatar.idle_animation import EXPRESSIONS

    expression = (text or "neutral").lower()
    if expression not in EXPRESSIONS:
        raise InputError(f"unknown expression {text!r}: choose one of {', '.join(EXPRESSIONS)}")
    return expression
