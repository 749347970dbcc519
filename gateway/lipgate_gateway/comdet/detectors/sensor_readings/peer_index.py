"""Spatial look-up of the series of one quantity."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from lipgate_gateway.comdet.events import Position

PEER_COUNT = 8
MAX_ADJACENT_ROWS = 64


class PeerIndex:
    """Table rows in ascending order, grouped by room, and sorted along the axis of greatest spatial variance."""

    def __init__(self, rows: list[int], rooms: Sequence[str], positions: NDArray[np.float64]) -> None:
        self.rows = rows
        self.rows_by_room: dict[str, list[int]] = {}
        for row, room in zip(rows, rooms, strict=True):
            self.rows_by_room.setdefault(room, []).append(row)
        has_position = np.isfinite(positions[:, 0])
        self._axis = int(positions[has_position].std(axis=0).argmax()) if has_position.any() else 0
        order = np.argsort(positions[:, self._axis], kind="stable")[: has_position.sum()]  # NaN sorts last
        self._sorted_rows = np.array(rows)[order]
        self._sorted_positions = positions[order]
        self._coordinates = self._sorted_positions[:, self._axis].tolist()

    def find_nearest_rows(self, position: Position, excluded_row: int) -> list[int]:
        """Return the PEER_COUNT rows nearest to `position`, in no particular order."""
        coordinates = self._coordinates
        coordinate = position[self._axis]
        centre = bisect_left(coordinates, coordinate)
        half_width = 3 * isqrt(len(coordinates)) + PEER_COUNT
        while True:  # widen the window until no row outside it can be nearer
            start = max(centre - half_width, 0)
            stop = min(centre + half_width, len(coordinates))
            offsets = self._sorted_positions[start:stop] - position
            squared_distances = np.einsum("ij,ij->i", offsets, offsets)
            if len(offsets) > PEER_COUNT:
                nearest = squared_distances.argpartition(PEER_COUNT)[: PEER_COUNT + 1]
            else:
                nearest = np.arange(len(offsets))
            edge_distances = [
                abs(coordinates[edge] - coordinate) for edge in (start - 1, stop) if 0 <= edge < len(coordinates)
            ]
            if not edge_distances or squared_distances[nearest[-1]] <= min(edge_distances) ** 2:
                return [row for row in self._sorted_rows[start + nearest].tolist() if row != excluded_row][:PEER_COUNT]
            half_width *= 2


def list_adjacent_rows(sorted_rows: list[int], row: int) -> list[int]:
    """Return the rows on both sides of `row`, nearest first."""
    index = bisect_left(sorted_rows, row)
    following = sorted_rows[index + 1 : index + MAX_ADJACENT_ROWS]
    preceding = sorted_rows[max(index - MAX_ADJACENT_ROWS, 0) : index][::-1]
    return [other for pair in zip_longest(following, preceding) for other in pair if other][:MAX_ADJACENT_ROWS]
