"""The stored form of a node's readings, and the selection of those that a query returns. No I/O."""

from collections.abc import Iterable
from operator import itemgetter

import msgspec

# The state of a sample without values that marks a device's removal. Timestamps cannot separate a device from its
# successor, whose late readings may have been measured before the removal.
REMOVAL_MARKER_STATE = "removed"

type ReadingSample = tuple[float, str, dict[str, float]]  # timestamp, the node's trust state, values by quantity
type StoredSample = ReadingSample | tuple[float, str, dict[str, float], bool]  # the fields of `DecodedSample`


class DecodedSample(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    state: str
    values: dict[str, float]
    is_out_of_order: bool = False  # it arrived after a newer reading of its node


def select_readings(
    last_stored_first: Iterable[DecodedSample], limit: int, max_timestamp: float | None, include_removed: bool
) -> list[ReadingSample]:
    """Return the `limit` most recently measured samples up to and including `max_timestamp`, oldest first.

    Samples that were stored before a removal marker are omitted, unless `include_removed`.
    """
    selected: list[ReadingSample] = []
    in_order_count = 0
    for sample in last_stored_first:
        if sample.state == REMOVAL_MARKER_STATE:
            if not include_removed:
                break
        elif max_timestamp is None or sample.timestamp <= max_timestamp:
            selected.append((sample.timestamp, sample.state, sample.values))
            in_order_count += not sample.is_out_of_order
            # What was stored before an in-order sample is older, unless the wall clock was set back. Pages must not
            # omit anything even then.
            if in_order_count >= limit and max_timestamp is None:
                break
            if len(selected) >= 2 * limit:  # a node's backlog may have millions of samples
                selected = _keep_newest(selected, limit)
    return _keep_newest(selected, limit)[::-1]


def _keep_newest(samples: list[ReadingSample], limit: int) -> list[ReadingSample]:
    return sorted(samples, key=itemgetter(0), reverse=True)[:limit]
