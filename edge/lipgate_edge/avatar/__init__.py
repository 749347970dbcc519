"""Avatar rendering. An `Avatar` renders rig motion, `Life` adds idle animation, and `Overlay` adds captions."""

from lipgate_edge.avatar.base import Avatar, Pixels
from lipgate_edge.avatar.idle_animation import EXPRESSIONS, AvatarState, Life
from lipgate_edge.avatar.loading import DEFAULT_THEME, THEMES, load_avatar
from lipgate_edge.avatar.overlay import Overlay
from lipgate_edge.boxes import Box, Size

__all__ = [
    "DEFAULT_THEME",
    "EXPRESSIONS",
    "THEMES",
    "Avatar",
    "AvatarState",
    "Box",
    "Life",
    "Overlay",
    "Pixels",
    "Size",
    "load_avatar",
]
