"""Which readings have been received and stored, so that a node can send any again and none is stored twice."""

from array import array
from collections.abc import Container, Iterable
from typing import NamedTuple

from lipgate_link.outbox import WINDOW_READINGS

MAX_RANGES_PER_NODE = 128  # each boot and each missing reading adds one; the least recently extended is evicted
BOUNDS_PER_RANGE = 2
MAX_IDS_PER_BOOT = 1 << 32
READING_AGE_RESOLUTION_S = 1

type IdRange = tuple[int, int]  # start and exclusive end
type RangesByNode = dict[str, list[IdRange]]
type _RangeArray = array[int]  # start, end, start, end, ..., with the most recently extended range last


class ReadingOrder(NamedTuple):
    """When a reading was taken, in seconds on any one clock, and its ID, or 0 if it has none."""

    measured_at: float
    reading_id: int = 0

    def precedes(self, other: ReadingOrder) -> bool:
        """The IDs of one boot give the exact order. Times count only if they differ by more than their resolution."""
        if self.reading_id and other.reading_id and abs(self.reading_id - other.reading_id) < MAX_IDS_PER_BOOT:
            return self.reading_id < other.reading_id
        return self.measured_at + READING_AGE_RESOLUTION_S < other.measured_at


class ReceiptLedger:
    """Records reading IDs by node. Unless `has_storage`, a reading counts as stored as soon as it is received."""

    def __init__(self, *, has_storage: bool = False) -> None:
        self.is_commit_requested = False  # a node is waiting for its readings to be stored
        self.is_overflowing = False  # the storage queue is full, so new readings are received but not stored
        self._has_storage = has_storage
        self._ranges: dict[str, _RangeArray] = {}  # stored, or queued for storage
        self._overflow_ranges: dict[str, _RangeArray] = {}
        self._queued_ids: set[tuple[str, int]] = set()

    @property
    def node_count(self) -> int:
        return len(self._ranges)

    def record_reading(self, name: str, reading_id: int) -> bool:
        """Return False if the reading is a duplicate."""
        ranges = self._ranges.get(name)
        if self.is_overflowing:
            if ranges and _get_mask(ranges, reading_id) & 1:
                return False
            return _add_id(self._overflow_ranges, name, reading_id)
        if ranges and ranges[-1] == reading_id and reading_id + 1 not in ranges:  # the usual case: no merge
            ranges[-1] = reading_id + 1
        elif not _add_id(self._ranges, name, reading_id):
            return False
        if self._has_storage:
            self._queued_ids.add((name, reading_id))
        return True

    def build_window(self, name: str, first_id: int) -> tuple[int, int, int]:
        """Return `first_id`, and the masks of the received and of the stored readings from it on."""
        stored_mask = accepted_mask = _get_mask(self._ranges.get(name, ()), first_id)
        for offset in range(accepted_mask.bit_length()):
            if (name, first_id + offset) in self._queued_ids:
                stored_mask &= ~(1 << offset)
        return first_id, accepted_mask | _get_mask(self._overflow_ranges.get(name, ()), first_id), stored_mask

    def list_queued_ids(self) -> list[tuple[str, int]]:
        return list(self._queued_ids)

    def mark_stored(self, queued_ids: Iterable[tuple[str, int]]) -> None:
        """Call after a successful write. Readings that overflowed become missing, so their nodes send them again."""
        self._queued_ids.difference_update(queued_ids)
        self._overflow_ranges.clear()
        self.is_overflowing = False

    def forget_node(self, name: str) -> None:
        self._ranges.pop(name, None)
        self._overflow_ranges.pop(name, None)

    def export_ranges(self) -> RangesByNode:
        return {name: list(zip(ranges[::2], ranges[1::2], strict=True)) for name, ranges in self._ranges.items()}

    def restore_ranges(self, ranges_by_node: RangesByNode, known_names: Container[str]) -> None:
        for name, id_ranges in ranges_by_node.items():
            if name in known_names:
                self._ranges[name] = array("Q", [bound for id_range in id_ranges for bound in id_range])

    def restore_ids(self, stored_ids: Iterable[tuple[str, int]], known_names: Container[str]) -> None:
        for name, reading_id in sorted(stored_ids):
            if name in known_names:
                _add_id(self._ranges, name, reading_id)


def _add_id(ranges_by_node: dict[str, _RangeArray], name: str, reading_id: int) -> bool:
    """Merge `reading_id` with its adjacent ranges. Return False if a range already contains it."""
    ranges = ranges_by_node.setdefault(name, array("Q"))
    if _get_mask(ranges, reading_id) & 1:
        return False
    start = reading_id
    end = reading_id + 1
    if start in ranges:  # `start` is in no range, so it can only be an end
        index = ranges.index(start) - 1
        start = ranges[index]
        del ranges[index : index + 2]
    if end in ranges:
        index = ranges.index(end)
        end = ranges[index + 1]
        del ranges[index : index + 2]
    ranges.extend((start, end))
    del ranges[: -BOUNDS_PER_RANGE * MAX_RANGES_PER_NODE]
    return True


def _get_mask(ranges: _RangeArray | tuple[()], first_id: int) -> int:
    """Return a mask in which bit n is set if `first_id + n` is in `ranges`."""
    mask = 0
    for index in range(0, len(ranges), BOUNDS_PER_RANGE):
        start_offset = ranges[index] - first_id
        end_offset = ranges[index + 1] - first_id
        if start_offset < WINDOW_READINGS and end_offset > 0:
            mask |= (1 << min(end_offset, WINDOW_READINGS)) - (1 << max(start_offset, 0))
    return mask
