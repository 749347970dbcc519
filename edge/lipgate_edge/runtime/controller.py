"""The Unix socket for the host machine's controller. Requests, replies and events are JSON lines."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from lipgate_edge.appliance import Appliance
from lipgate_edge.avatar import EXPRESSIONS
from lipgate_edge.runtime.events import ControllerEvent
from lipgate_edge.settings import Volume
from lipgate_errors import InputError, ResourceError
from lipgate_link.protocol.messages import FaceState

MAX_REQUEST_BYTES = 4096
MAX_CLIENTS = 32
MAX_UNREAD_BYTES = 256 * 1024  # a client with a larger backlog is disconnected
PROBE_TIMEOUT_S = 1.0
SOCKET_MODE = 0o660
USAGE_MESSAGE = 'send one of say, cancel, volume, state or status, such as {"say": "floor-3"}'


class ControllerRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The field names are the documented JSON keys. A request contains exactly one command."""

    say: Annotated[str, Meta(max_length=80)] | None = None
    cancel: int | str | None = None
    volume: Volume | None = None
    state: FaceState | None = None
    expression: str = ""
    status: bool | None = None


class _ControllerConnection:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.pending_phrase_ids: set[object] = set()
        self.has_reached_eof = False

    def send_message(self, message: Mapping[str, object]) -> None:
        if self.writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self.writer.transport.abort()
        elif not self.writer.is_closing():
            self.writer.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")

    def send_error(self, message: str) -> None:
        self.send_message({"ok": False, "error": message})


class ControllerServer:
    """An async context manager. Only the socket's owner and group can connect, and requests cannot carry audio."""

    def __init__(self, socket_path: Path, appliance: Appliance) -> None:
        self._socket_path = socket_path
        self._appliance = appliance
        self._connections: set[_ControllerConnection] = set()

    async def __aenter__(self) -> Self:
        listener = _bind_socket(self._socket_path)
        self._server = await asyncio.start_unix_server(self._serve_client, sock=listener, limit=MAX_REQUEST_BYTES)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for connection in self._connections:
            connection.writer.close()
        self._socket_path.unlink(missing_ok=True)

    def broadcast_event(self, event: ControllerEvent) -> None:
        """Send `event` to every client. Call it on the event loop's thread."""
        for connection in list(self._connections):
            connection.send_message(event)
            if event["event"] != "started":
                connection.pending_phrase_ids.discard(event.get("id"))
            self._close_if_finished(connection)

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _ControllerConnection(writer)
        if len(self._connections) >= MAX_CLIENTS:
            connection.send_error(f"the limit of {MAX_CLIENTS} clients has been reached")
            writer.close()
            return
        self._connections.add(connection)
        try:
            with contextlib.suppress(ConnectionError):
                async for line in reader:
                    if line.strip():
                        self._handle_line(line, connection)
                    await asyncio.sleep(0)  # buffered lines would otherwise starve the other tasks
        except ValueError:  # the reader's `limit` was exceeded
            connection.send_error(f"a request must be one line of at most {MAX_REQUEST_BYTES} bytes")
        connection.has_reached_eof = True
        self._close_if_finished(connection)

    def _close_if_finished(self, connection: _ControllerConnection) -> None:
        """Keep a half-closed connection, such as that of `echo | socat`, open until its phrases have finished."""
        if connection.has_reached_eof and (not connection.pending_phrase_ids or connection.writer.is_closing()):
            self._connections.discard(connection)
            connection.writer.close()

    def _handle_line(self, line: bytes, connection: _ControllerConnection) -> None:
        try:
            reply = self._execute_request(msgspec.json.decode(line, type=ControllerRequest), connection)
        except (msgspec.DecodeError, RecursionError) as error:
            connection.send_error(f"{error}; {USAGE_MESSAGE}")
        except (ValueError, OSError) as error:
            connection.send_error(str(error))
        else:
            connection.send_message({"ok": True, **reply})

    def _execute_request(self, request: ControllerRequest, connection: _ControllerConnection) -> Mapping[str, object]:
        state = request.state or ("idle" if request.expression else None)
        commands = request.say, request.cancel, request.volume, state, request.status
        if sum(command is not None for command in commands) != 1:
            raise InputError(USAGE_MESSAGE)
        if request.say is not None:
            phrase_id = self._appliance.play_phrase(request.say)
            connection.pending_phrase_ids.add(phrase_id)
            return {"id": phrase_id}
        if request.cancel is not None:
            return {"cancelled": self._appliance.cancel_phrase(request.cancel)}
        if request.volume is not None:
            self._appliance.player.volume = request.volume
            return {}
        if state is not None:
            if request.expression and request.expression not in EXPRESSIONS:
                raise InputError(f"unknown expression {request.expression!r}: choose one of {', '.join(EXPRESSIONS)}")
            self._appliance.set_face_state(state, request.expression)
            return {}
        return self._appliance.get_health()


def is_socket_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(PROBE_TIMEOUT_S)
        return probe.connect_ex(str(path)) == 0


def _bind_socket(path: Path) -> socket.socket:
    """Bind a socket at `path`, replacing a stale socket file. Raises ResourceError."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():
            if is_socket_listening(path):
                raise OSError("another appliance is using it")
            path.unlink()
        listener.bind(str(path))
        path.chmod(SOCKET_MODE)  # there is no race: connections are refused until `listen` is called
    except OSError as error:
        listener.close()
        raise ResourceError(f"cannot create the controller socket {path}: {error.strerror or error}") from None
    return listener
