"""systemd integration: readiness, the watchdog and clean shutdown. Outside systemd, notifications are no-ops."""

import asyncio
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

KEEPALIVES_PER_TIMEOUT = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def notify_systemd(*states: str) -> None:
    """Send `sd_notify` states such as `READY=1`, `STATUS=text` or `STOPPING=1`."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # the abstract socket namespace
        address = "\0" + address[1:]
    message = "\n".join(state.replace("\n", " ") for state in states)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
        notify_socket.setblocking(False)
        notify_socket.sendto(message.encode(), address)


class SystemdWatchdog:
    """Call `send_keepalive` from the main loop, at any rate. If the calls stop, systemd restarts the service."""

    def __init__(self) -> None:
        own_pid = str(os.getpid())
        is_monitored = os.environ.get("WATCHDOG_PID", own_pid) == own_pid
        timeout = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 if is_monitored else 0.0
        self._interval = timeout / KEEPALIVES_PER_TIMEOUT
        self._next_keepalive_at = 0.0

    def send_keepalive(self) -> None:
        if self._interval and (now := time.monotonic()) >= self._next_keepalive_at:
            self._next_keepalive_at = now + self._interval
            notify_systemd("WATCHDOG=1")


async def wait_until_stopped(*tasks: asyncio.Future[Any]) -> None:
    """Report readiness, then wait for SIGINT, SIGTERM or the end of any of `tasks`, whose exception is raised."""
    loop = asyncio.get_running_loop()
    stop_requested = asyncio.Event()
    for signal_number in STOP_SIGNALS:
        loop.add_signal_handler(signal_number, stop_requested.set)
    signal_task = asyncio.create_task(stop_requested.wait())
    notify_systemd("READY=1")
    try:
        finished_tasks, _ = await asyncio.wait([signal_task, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in finished_tasks:
            task.result()
    finally:
        notify_systemd("STOPPING=1")
        signal_task.cancel()
        for signal_number in STOP_SIGNALS:
            loop.remove_signal_handler(signal_number)
