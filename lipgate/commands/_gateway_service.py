"""Runs a gateway in the foreground."""

import asyncio
import gc
import json
import sys
from pathlib import Path

from lipgate_gateway.daemon import Daemon
from lipgate_gateway.folder import Folder
from lipgate_service.logging_setup import configure_logging
from lipgate_service.systemd import wait_until_stopped

MAX_ANNOUNCEMENT_DURATION_S = 120
GIL_SWITCH_INTERVAL_S = 0.001  # under a message flood, the thread that forwards speech must get the GIL quickly
GC_THRESHOLD_ALLOCATIONS = 50_000  # a large fleet is a million long-lived objects; scanning them finds no garbage


def run_gateway(directory: Folder, print_json: bool) -> None:
    """Serve until SIGINT or SIGTERM."""
    daemon = Daemon(directory, read_audio=_read_announcement)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
    gc.set_threshold(GC_THRESHOLD_ALLOCATIONS)
    configure_logging(daemon.settings.log_level)
    with directory.run_as_owner():
        asyncio.run(_serve_until_stopped(daemon, print_json))


async def _serve_until_stopped(daemon: Daemon, print_json: bool) -> None:
    async with daemon:
        # Deferred until the signal handlers are installed, so that a caller who waits for this output can stop it.
        asyncio.get_running_loop().call_soon(_print_addresses, daemon, print_json)
        await wait_until_stopped(daemon.poll_task)


def _print_addresses(daemon: Daemon, print_json: bool) -> None:
    broker_urls = daemon.runtime.credentials.broker_urls
    dashboard_url = None
    if server := daemon.web_server:
        dashboard_url = server.url if sys.stdout.isatty() else server.origin  # `url` has the token: keep it out of logs
    if print_json:
        print(json.dumps({"brokers": broker_urls, "dashboard": dashboard_url}), flush=True)
    else:
        print(f"Gateway running. Devices: {len(daemon.runtime.registry)}. Broker: {', '.join(broker_urls)}")
        print(f"Dashboard: {dashboard_url or 'off'}", flush=True)


def _read_announcement(path: Path) -> tuple[bytes, int]:
    from lipgate_link.pcm import encode_pcm
    from lipgate_models.media import read_audio

    samples, sample_rate = read_audio(path, max_duration_s=MAX_ANNOUNCEMENT_DURATION_S)
    return encode_pcm(samples), sample_rate
