"""The command line's client: it uses the service's Unix socket, or opens the database if the service is stopped."""

import json
import os
import socket
import sys
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.folder import DirectoryLockedError, Folder

LOCK_TIMEOUT_S = 60.0  # for another command to finish, or for a starting service to open its socket
RETRY_INTERVAL_S = 0.05


def call_operation(directory: Folder, operation: str, /, **arguments: Any) -> Any:
    """Execute one of `operations.OPERATIONS`, and return its reply as JSON values.

    Raise `InputError` if the operation fails, and `ResourceError` if the gateway cannot be reached.
    """
    request = json.dumps({"operation": operation, "arguments": arguments, "by": _describe_user()}).encode()
    directory.require_initialised()
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while not (
        reply_line := _send_to_service(directory, request) or _execute_in_process(directory, operation, request)
    ):
        if time.monotonic() > deadline:
            raise DirectoryLockedError(f"another process holds {directory.path} and does not answer")
        time.sleep(RETRY_INTERVAL_S)
    reply = json.loads(reply_line)
    if "error" in reply:
        raise InputError(reply["error"])
    return reply["data"]


def connect_to_service(directory: Folder) -> socket.socket | None:
    """Return a connection to the control socket, or None if no service is running."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with shorten_socket_path(directory.socket_path) as address:
            connection.connect(address)
    except FileNotFoundError, ConnectionRefusedError:
        connection.close()
        return None
    return connection


@contextmanager
def shorten_socket_path(path: Path) -> Generator[str]:
    """Yield an address for `path` that, on Linux, fits the limit of about 100 bytes for a Unix socket."""
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}" if sys.platform == "linux" else str(path)
    finally:
        os.close(descriptor)


def _send_to_service(directory: Folder, request: bytes) -> bytes | None:
    """Return the reply, or None if no service is running."""
    if (connection := connect_to_service(directory)) is None:
        return None
    with connection, connection.makefile("rb") as reader, suppress(ConnectionError):
        connection.sendall(request + b"\n")
        if (reply_line := reader.readline()).endswith(b"\n"):
            return reply_line
    raise ResourceError("the gateway stopped before it answered; `lipgate gateway log` shows whether this was done")


def _execute_in_process(directory: Folder, operation: str, request: bytes) -> bytes | None:
    """Return the reply, or None if another process holds the lock."""
    # Imported here, so that a command to a running service starts quickly.
    import asyncio
    import logging

    from lipgate_gateway.api.operations import OPERATIONS, handle_control_request
    from lipgate_gateway.runtime import GatewayRuntime
    from lipgate_gateway.settings import GatewaySettings
    from lipgate_gateway.storage.snapshot import copy_stored_state
    from lipgate_service.config import load_settings

    async def execute_request(state_directory: Folder) -> bytes:
        runtime = GatewayRuntime(state_directory, load_settings(directory.settings_path, GatewaySettings))
        try:
            runtime.credentials.write_pending_files()
            return await handle_control_request(runtime, request)
        finally:
            await runtime.close()

    logging.getLogger("lipgate_gateway").addHandler(logging.NullHandler())  # log lines would repeat the reply
    with suppress(DirectoryLockedError), directory.hold_lock(), directory.run_as_owner():
        if not directory.is_read_only():
            return asyncio.run(execute_request(directory))
        if operation in OPERATIONS and OPERATIONS[operation].method != "GET":
            raise ResourceError(
                f"{directory.path} is read-only, so `{operation}` cannot be stored; `backup` still works"
            )
        with copy_stored_state(directory) as snapshot:
            return asyncio.run(execute_request(snapshot))
    return None


def _describe_user() -> str:
    username = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"user {os.getuid()}"
    return f"{username} at the command line"
