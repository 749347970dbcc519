"""Anti-aliased polygon filling, for the parts of the face that are redrawn in every frame."""

from functools import lru_cache
from typing import Any, Self

import aggdraw
import numpy as np
from PIL import Image

from lipgate_edge.avatar.base import Pixels
from lipgate_edge.avatar.drawn.colours import WHITE, Colour
from lipgate_edge.avatar.drawn.curves import Shape, SimilarityTransform, mirror_shape

HIGH_DETAIL_SCALE = 1.3  # pixels per design unit, above which the face is drawn in full detail


@lru_cache(maxsize=1024)
def _get_brush(colour: Colour, alpha: int) -> Any:
    return aggdraw.Brush(colour, alpha)


class Canvas:
    """Collects polygons in design units, and fills them into `target` in place when its `with` block exits."""

    def __init__(self, target: Image.Image | Pixels, transform: SimilarityTransform) -> None:
        self.is_high_detail = abs(transform.factor) > HIGH_DETAIL_SCALE
        self._target = target
        self._transform = transform
        if isinstance(target, Image.Image):
            self._context = aggdraw.Draw(target)
        else:
            self._context = aggdraw.Draw("RGB", (target.shape[1], target.shape[0]))
            self._context.frombytes(target.tobytes())
        self._curves: list[Shape] = []
        self._polygons: list[tuple[int, Any]] = []  # the number of points in `_curves`, and the brush
        self._point_stride = 1 if self.is_high_detail else 2  # fill time grows with the number of points

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The points are transformed here because aggdraw's `settransform` leaks memory.
        points = np.concatenate(self._curves) * self._transform.factor + self._transform.origin
        coordinates = points.view(np.float64).tolist()
        start = 0
        for point_count, brush in self._polygons:
            stop = start + 2 * point_count
            self._context.polygon(coordinates[start:stop], brush)
            start = stop
        if isinstance(self._target, Image.Image):
            self._context.flush()
        else:
            self._target[:] = np.frombuffer(self._context.tobytes(), np.uint8).reshape(self._target.shape)

    def fill_shape(self, shape: Shape, colour: Colour = WHITE, opacity: float = 1) -> None:
        self._curves.append(shape)
        self._polygons.append((len(shape), _get_brush(colour, round(255 * opacity))))

    def fill_between(
        self, first: Shape, second: Shape, colour: Colour = WHITE, opacity: float = 1, mirror: bool = False
    ) -> None:
        """Fill between two curves, each with an odd number of points. With `mirror`, also fill the mirror image."""
        forward = first[:: self._point_stride]
        backward = second[:: -self._point_stride]
        self._curves += forward, backward
        self._polygons.append((len(forward) + len(backward), _get_brush(colour, round(255 * opacity))))
        if mirror:
            self.fill_between(mirror_shape(first), mirror_shape(second), colour, opacity)
