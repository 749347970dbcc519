"""Face detection and tracking with Google's BlazeFace detector and face mesh. Requires the `photo` extra."""

from lipgate_models.tracker.face import IBUG_68, TrackedFace
from lipgate_models.tracker.tracking import FaceTracker

__all__ = ["IBUG_68", "FaceTracker", "TrackedFace"]
