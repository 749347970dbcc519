"""Polling in real time."""

import time

POLL_INTERVAL_S = 0.01


def wait_until(condition, description, timeout=60):
    """Return the first true value of `condition()`. After `timeout` seconds, fail and name `description`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(POLL_INTERVAL_S)
    return value
