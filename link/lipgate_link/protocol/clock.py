"""Freshness without a wall clock: a message echoes the monotonic clock of its receiver.

Times are in seconds. A tick is a time in whole milliseconds, as sent on the wire.
"""

LEASE_S = 0.9  # how long an echo is fresh; the remaining 0.1 s of the one-second bound lets the speaker drain
MIN_LEASE_S = 0.4  # the lower bound for high-latency speakers; a shorter lease would expire between renewals
MAX_RELATIVE_DRIFT = 1e-3
TICKS_PER_SECOND = 1000


def to_tick(now: float) -> int:
    return int(now * TICKS_PER_SECOND)


def is_fresh(echo: int, now: float) -> bool:
    return abs(now - echo / TICKS_PER_SECOND) < LEASE_S


class PeerClock:
    """Estimates the peer's clock from its ticks. Network delay only lowers the estimate, so it never adds freshness."""

    __slots__ = ("_offset", "_updated_at")

    def __init__(self, peer_tick: int, now: float) -> None:
        self._offset = peer_tick / TICKS_PER_SECOND - now
        self._updated_at = now

    def observe_tick(self, peer_tick: int, now: float) -> None:
        min_offset = self._offset - MAX_RELATIVE_DRIFT * (now - self._updated_at)
        self._offset = max(peer_tick / TICKS_PER_SECOND - now, min_offset)
        self._updated_at = now

    def estimate_time(self, now: float) -> float:
        return now + self._offset

    def estimate_tick(self, now: float) -> int:
        """Return the `echo` for a message that is sent to the peer at `now`."""
        return max(0, to_tick(now + self._offset))
