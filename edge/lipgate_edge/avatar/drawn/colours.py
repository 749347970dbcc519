"""Arithmetic on 8-bit RGB colours."""

type Colour = tuple[int, ...]

WHITE = (255, 255, 255)
BLACK = (0, 0, 0)


def parse_colour(hex_colour: str) -> Colour:
    """Parse "#rrggbb"."""
    return tuple(bytes.fromhex(hex_colour[1:]))


def mix_colours(start: Colour, end: Colour, fraction: float) -> Colour:
    """Interpolate linearly: `fraction` 0 returns `start`, and 1 returns `end`."""
    return tuple(round(first + (last - first) * fraction) for first, last in zip(start, end, strict=True))


def scale_colour(colour: Colour, red_gain: float, green_gain: float, blue_gain: float) -> Colour:
    """Multiply each component by its gain, saturating at 255."""
    gains = red_gain, green_gain, blue_gain
    return tuple(min(255, round(component * gain)) for component, gain in zip(colour, gains, strict=True))
