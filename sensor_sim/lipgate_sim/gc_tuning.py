"""Garbage collector settings for long runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATIONS_PER_COLLECTION = 1_000_000


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Make cycle collections rare: a round creates no cycles, and scanning a large fleet is slow."""
    thresholds = gc.get_threshold()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
