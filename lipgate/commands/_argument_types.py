"""Parsers for argparse's `type=`, and choices that several commands share."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

PRIORITY_CHOICES = ("low", "normal", "high", "urgent")
MIN_IMAGE_SIDE_PX = 64
MAX_IMAGE_SIDE_PX = 4096
MAX_COORDINATE_M = 1e8


def make_float_parser(min_value: float, max_value: float) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise ArgumentTypeError(f"{text!r} is not a number") from None
        if not min_value <= value <= max_value:
            raise ArgumentTypeError(f"{text} is not between {min_value:g} and {max_value:g}")
        return value

    return parse_float


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_image_size(text: str) -> tuple[int, int]:
    """Parse "WIDTHxHEIGHT", or one number for a square."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:[xX×,:]\s*(\d{1,5}))?\s*", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size; write WIDTHxHEIGHT, such as 800x480")
    width = int(match[1])
    height = int(match[2] or match[1])
    if min(width, height) < MIN_IMAGE_SIDE_PX or max(width, height) > MAX_IMAGE_SIDE_PX:
        raise ArgumentTypeError(
            f"each side must be {MIN_IMAGE_SIDE_PX} to {MAX_IMAGE_SIDE_PX} pixels, not {width}x{height}"
        )
    return width, height


def parse_position(text: str) -> list[float]:
    """Parse "X,Y" or "X,Y,Z" in metres. Z defaults to 0."""
    try:
        coordinates = [float(part) for part in text.split(",")]
    except ValueError:
        coordinates = []
    if len(coordinates) == 2:
        coordinates.append(0.0)
    if len(coordinates) != 3 or not all(abs(coordinate) <= MAX_COORDINATE_M for coordinate in coordinates):
        raise ArgumentTypeError(f"{text!r} is not two or three numbers of metres, such as 12.5,-3")
    return coordinates
