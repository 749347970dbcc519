"""The options that every export format receives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lipgate_edge.avatar.base import Avatar


@dataclass(frozen=True)
class ExportOptions:
    fps: float
    avatar: Avatar | None = None  # required by the video formats
    expression: str | None = None  # also enables idle animation: blinks, glances and head sway
    extended_shapes: str = "GHX"  # the optional mouth shapes that cues may use
    preston_blair: bool = False  # a DAT file has Preston Blair names instead of letters
