"""Real-time lip sync for appliances, driven only by verified audio."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lipgate_errors import LipgateError
    from lipgate_link.voice import Voice
    from lipgate_models.face.frame import Frame
    from lipgate_models.lipsync import LipSync

__all__ = ["Frame", "LipSync", "LipgateError", "Voice"]

# Imported on first use, so that a command loads only the libraries that it needs.
_MODULE_BY_NAME = {
    "Frame": "lipgate_models.face.frame",
    "LipSync": "lipgate_models.lipsync",
    "LipgateError": "lipgate_errors",
    "Voice": "lipgate_link.voice",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'lipgate' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
