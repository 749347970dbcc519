"""Logging to standard error, one line per record, formatted for a terminal or for the systemd journal."""

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Literal, override

LogLevel = Literal["debug", "info", "warning", "error"]

_PACKAGE_LOGGERS = ("lipgate", "lipgate_edge", "lipgate_gateway", "lipgate_link", "lipgate_service", "lipgate_sim")
_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_SYSLOG_CRITICAL = 2


def escape_unprintable(text: str) -> str:
    """Escape line breaks and control codes, so that untrusted text cannot forge a log line or control a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _SingleLineFormatter(logging.Formatter):
    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = escape_unprintable(record.message)
        if "JOURNAL_STREAM" in os.environ and not sys.stderr.isatty():
            return f"<{_SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_CRITICAL)}>{message}"
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname.lower():7} {message}"


def configure_logging(level: LogLevel = "info") -> None:
    """Log lipgate's records from `level` upwards, and other libraries' from `warning` upwards."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SingleLineFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for logger_name in _PACKAGE_LOGGERS:
        logging.getLogger(logger_name).setLevel(level.upper())


class LogThrottle:
    """Allows one record per key every `interval` seconds. Keys are never evicted, so use a fixed set of them."""

    def __init__(self, interval: float = 60.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval = interval
        self._clock = clock
        self._next_allowed_at: dict[str, float] = {}

    def should_log(self, key: str) -> bool:
        now = self._clock()
        if now < self._next_allowed_at.get(key, now):
            return False
        self._next_allowed_at[key] = now + self._interval
        return True
