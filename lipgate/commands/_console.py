"""Terminal and signal helpers that the commands share."""

import sys
from collections.abc import Generator
from contextlib import contextmanager

from lipgate_errors import InputError

SIGNAL_EXIT_BASE = 128


def print_error(message: object) -> None:
    print(f"lipgate: {message}", file=sys.stderr)


def to_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def reject_terminal_input(input_names: list[str]) -> None:
    """Raise `InputError` if audio would be read from an interactive terminal."""
    if "-" in input_names and sys.stdin.isatty():
        raise InputError("standard input is a terminal; pipe audio into it, or name a file")


@contextmanager
def exit_on_sigterm() -> Generator[None]:
    """Turn SIGTERM into `SystemExit`, so that clean-up code removes temporary files and sends the final frame."""
    import signal
    import threading

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: sys.exit(SIGNAL_EXIT_BASE + signal_number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
