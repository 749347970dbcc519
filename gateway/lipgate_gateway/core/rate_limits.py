"""Per-key rate limits."""

from typing import NamedTuple


class RateLimits(NamedTuple):
    """Sustained messages per second and burst sizes for each key. Excess messages are dropped."""

    rate: float = 50
    burst: float = 1000
    speech_rate: float = 4000
    speech_burst: float = 8000


class TokenBucket:
    """Holds up to `burst` tokens, and gains `rate` tokens per second."""

    __slots__ = ("_burst", "_rate", "_refilled_at", "_tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._burst = burst
        self._tokens = burst
        self._refilled_at = float("-inf")

    def try_consume(self, now: float) -> bool:
        """Consume one token, or return False if there is none."""
        # This runs for every packet, so refill only when the bucket is empty or a second has passed.
        tokens = self._tokens
        if tokens < 1 or now - self._refilled_at >= 1:
            tokens += (now - self._refilled_at) * self._rate
            self._refilled_at = now
            if tokens > self._burst:
                tokens = self._burst
            if tokens < 1:
                self._tokens = tokens
                return False
        self._tokens = tokens - 1
        return True
