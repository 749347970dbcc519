"""The service behind `lipgate node`: reads JSON lines and sends them to the gateway as encrypted packets."""

import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from lipgate.node.spool import ReadingSpool, find_spool_path
from lipgate_errors import InputError, ResourceError
from lipgate_link.endpoints.runner import EndpointRunner
from lipgate_link.keys import Bundle
from lipgate_link.node import Node
from lipgate_link.node_input import MAX_LINE_BYTES, handle_input_line
from lipgate_link.outbox import ReadingStore
from lipgate_link.protocol.header import KIND_OFFSET, PacketKind
from lipgate_link.transports.mqtt import DeviceMqttTransport
from lipgate_link.transports.serial import SerialTransport
from lipgate_service.config import SettingsSection
from lipgate_service.logging_setup import LogLevel, LogThrottle, configure_logging
from lipgate_service.systemd import SystemdWatchdog, notify_systemd

GATEWAY_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.2
COMMIT_REQUEST_INTERVAL_S = 1.0
FIRST_COMMIT_REQUEST_INTERVAL_S = 0.125
MIN_READING_INTERVAL_S = 0.025  # keeps a long file within the gateway's rate limit
MAX_UNTHROTTLED_WARNINGS = 10

logger = logging.getLogger(__name__)


class NodeSettings(SettingsSection, frozen=True):
    """The node's TOML file. `deploy/node.toml` documents each setting."""

    key_path: Path | None = msgspec.field(default=None, name="key")
    input_path: Path | None = msgspec.field(default=None, name="input")
    state_directory: Path | None = msgspec.field(default=None, name="state")
    round_seconds: float = msgspec.field(default=60.0, name="round_seconds")
    watcher_location: Literal["node", "gateway"] = msgspec.field(default="node", name="watcher")
    serial_port: str | None = msgspec.field(default=None, name="serial")
    baud_rate: int = msgspec.field(default=115200, name="baud")
    echo_packets: bool = msgspec.field(default=False, name="echo")
    log_level: LogLevel = msgspec.field(default="info", name="log")


def run_node(settings: NodeSettings) -> None:
    """Run until the input ends or SIGTERM arrives.

    Raises `InputError` at the end if a line was invalid, and `TimeoutError` if the gateway did not confirm delivery.
    """
    key_path = _find_key_path(settings)
    configure_logging(settings.log_level)
    bundle = Bundle.load(key_path)
    input_file = _open_input(settings.input_path)
    boot_time = time.monotonic()
    store = _open_store(settings, bundle, boot_time)
    try:
        is_watching = settings.watcher_location == "node"
        node = Node(bundle, boot_time, round_seconds=settings.round_seconds, watch=is_watching, store=store)
        _serve_input(settings, bundle, node, store, input_file)
    finally:
        if isinstance(store, ReadingSpool):
            store.close()


def _serve_input(settings: NodeSettings, bundle: Bundle, node: Node, store: ReadingStore, input_file: BinaryIO) -> None:
    runner = EndpointRunner(
        node,
        partial(SerialTransport, settings.serial_port, baud_rate=settings.baud_rate)
        if settings.serial_port
        else partial(DeviceMqttTransport, bundle),
        on_sent=_print_packet if settings.echo_packets else lambda _packet: None,
    )
    stop_event = threading.Event()
    input_result: Future[int] = Future()  # the number of invalid lines
    input_result.add_done_callback(lambda _: stop_event.set())

    def read_input() -> None:
        try:
            input_result.set_result(_forward_lines(input_file, node, store, runner))
        except Exception as error:
            input_result.set_exception(error)

    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    runner.start()
    threading.Thread(target=read_input, name="input", daemon=True).start()  # a blocked read must not delay the exit
    notify_systemd("READY=1")
    try:
        _monitor_connection(node, runner, stop_event)
        if input_result.done():
            _flush_readings(node, store, runner)
            if invalid_line_count := input_result.result():
                raise InputError(f"{invalid_line_count} of the input's lines were skipped; the log names them")
    finally:
        notify_systemd("STOPPING=1")
        runner.close()


def _find_key_path(settings: NodeSettings) -> Path:
    if settings.key_path:
        return settings.key_path
    if credentials_directory := os.environ.get("CREDENTIALS_DIRECTORY"):
        return Path(credentials_directory, "key")
    raise InputError("a node needs its key file: give --key, or set `key` in the configuration")


def _open_store(settings: NodeSettings, bundle: Bundle, boot_time: float) -> ReadingStore:
    """Open the spool. If the default directory is unusable, fall back to memory, so that readings are still sent."""

    def get_uptime() -> float:
        return time.monotonic() - boot_time

    if state_directory := settings.state_directory or os.environ.get("STATE_DIRECTORY"):
        return ReadingSpool(Path(state_directory, f"{bundle.name}.spool"), get_uptime)
    user_directory = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    try:
        return ReadingSpool(find_spool_path(Path(user_directory, "lipgate"), bundle), get_uptime)
    except ResourceError as error:
        logger.warning("%s; undelivered readings will be lost at a restart, unless you give --state", error)
        return ReadingStore()


def _open_input(path: Path | None) -> BinaryIO:
    if path is None:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if path.is_fifo():
        return open(os.open(path, os.O_RDWR), "rb")  # a writable descriptor prevents EOF when a writer disconnects
    return open(path, "rb")


def _monitor_connection(node: Node, runner: EndpointRunner, stop_event: threading.Event) -> None:
    """Send watchdog keepalives and log session changes until `stop_event` is set."""
    watchdog = SystemdWatchdog()
    was_joined = False
    while not stop_event.wait(POLL_INTERVAL_S):
        with runner.lock_endpoint() as now:
            is_joined = node.is_joined(now)
        if runner.is_running:
            watchdog.send_keepalive()
        if is_joined and not was_joined:
            logger.info("the gateway is connected")
        elif was_joined and not is_joined:
            logger.warning("the gateway is disconnected")
        was_joined = is_joined


def _flush_readings(node: Node, store: ReadingStore, runner: EndpointRunner) -> None:
    """Return when every reading is acknowledged. Raise `OSError` after `GATEWAY_TIMEOUT_S` without progress."""
    request_interval_s = FIRST_COMMIT_REQUEST_INTERVAL_S
    remaining_count = len(store)
    deadline = time.monotonic() + GATEWAY_TIMEOUT_S
    try:
        while not runner.wait_until(lambda: node.is_delivery_complete, 0):
            runner.wait_until_joined(GATEWAY_TIMEOUT_S)
            with runner.lock_endpoint() as now:
                if len(store) < remaining_count:
                    remaining_count = len(store)
                    deadline = now + GATEWAY_TIMEOUT_S
                elif now > deadline:
                    raise TimeoutError(f"the gateway stored no reading within {GATEWAY_TIMEOUT_S:g} s")
                node.request_commit(now)
            runner.wait_until(lambda: node.is_delivery_complete, request_interval_s)
            request_interval_s = min(2 * request_interval_s, COMMIT_REQUEST_INTERVAL_S)
    except (ConnectionError, TimeoutError) as error:
        fate = f"stay in {store.path} for the next start" if isinstance(store, ReadingSpool) else "may be lost"
        raise type(error)(f"{error}; undelivered readings ({len(store)}) {fate}") from None
    if len(store):
        logger.warning("%d readings from before the restart are kept until the gateway is upgraded", len(store))


def _forward_lines(input_file: BinaryIO, node: Node, store: ReadingStore, runner: EndpointRunner) -> int:
    """Pass each line to `node` until EOF, and return the number of invalid lines."""
    invalid_line_count = 0
    throttle = LogThrottle()
    lines = iter(partial(input_file.readline, MAX_LINE_BYTES + 1), b"")
    for line_number, line in enumerate(lines, 1):
        previous_dropped_count = store.dropped_count
        previous_sequence_number = node.sequence_number
        try:
            with runner.lock_endpoint() as now:
                if runner.closed.is_set():  # and so is the spool
                    break
                handle_input_line(node, line, now)
        except ValueError as error:
            invalid_line_count += 1
            if invalid_line_count <= MAX_UNTHROTTLED_WARNINGS or throttle.should_log("invalid line"):
                logger.warning("line %d: %s", line_number, error)
        while line and not line.endswith(b"\n"):  # discard the remainder of an overlong line
            line = input_file.readline(MAX_LINE_BYTES)
        if store.dropped_count != previous_dropped_count and throttle.should_log("queue full"):
            logger.warning("%d readings are undelivered; dropping the oldest", len(store))
        if node.sequence_number != previous_sequence_number:
            time.sleep(MIN_READING_INTERVAL_S)
    return invalid_line_count


def _print_packet(packet: bytes) -> None:
    if packet[KIND_OFFSET] in (PacketKind.READING, PacketKind.BEACON):
        print(f'{{"packet": "{packet.hex()}"}}', flush=True)
