"""An avatar that animates one photo. Requires the `photo` extra."""

from pathlib import Path

import numpy as np

from lipgate_edge.avatar.base import Pixels, sanitise_motion
from lipgate_edge.avatar.photo.framing import frame_face, read_photo
from lipgate_edge.boxes import Box, Size
from lipgate_models.array_types import FloatArray
from lipgate_models.portrait.personal_generator import FaceRetoucher, PersonalAvatar
from lipgate_models.portrait.renderer import PortraitRenderer

_ZIP_SIGNATURE = b"PK"


class PhotoAvatar:
    """`path` is a photo, or an archive written by `lipgate train avatar`."""

    def __init__(self, path: Path, size: Size) -> None:
        self.size = size
        self.changed: Box | None = None
        with path.open("rb") as file:
            is_archive = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        personal = PersonalAvatar.load(path) if is_archive else None
        image, face = frame_face(personal.rgb, personal.face, size) if personal else read_photo(path, size)
        self._renderer = PortraitRenderer(image, face)
        self._retoucher = FaceRetoucher(personal.generator_weights, face) if personal else None
        self._previous_motion: FloatArray | None = None

    def render(self, motion: FloatArray) -> Pixels:
        motion = sanitise_motion(motion)
        renderer = self._renderer
        if self._previous_motion is None:
            self.changed = (0, 0, *self.size)
        elif np.array_equal(motion, self._previous_motion):
            self.changed = None
            return renderer.image
        else:
            rows, columns = renderer.region
            self.changed = columns.start, rows.start, columns.stop, rows.stop
        self._previous_motion = motion
        points = renderer.rig.compute_points(motion)
        renderer.render_frame(points, motion)
        if self._retoucher:
            self._retoucher.retouch_frame(renderer.image, points)
        return renderer.image
