"""Frame output over a WebSocket, with an optional static site on the same server."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, override
from urllib.parse import quote

from aiohttp import web

from lipgate_edge.streaming.frame_scheduler import TimedFrame
from lipgate_edge.streaming.outputs import FrameOutput, encode_json_frame
from lipgate_errors import InputError
from lipgate_models.face.frame import Frame
from lipgate_models.rig import make_pose
from lipgate_service.web_server import WebServer

MAX_CLIENTS = 64
MAX_QUEUED_FRAMES = 50  # for each client; the oldest frame is dropped first
FLUSH_TIMEOUT_S = 2.0  # on closing, for clients to receive their queued frames

_PING_INTERVAL_S = 20
_MAX_INBOUND_MESSAGE_BYTES = 1024

type _MessageQueue = asyncio.Queue[str | None]  # None closes the connection


class WebSocketOutput(FrameOutput):
    """Runs `server` on its own thread, with the WebSocket at /frames and the files of `page_directory` at /."""

    def __init__(self, server: WebServer, fields: Sequence[str], page_directory: Path | None = None) -> None:
        if page_directory and not (page_directory / "index.html").is_file():
            raise InputError(f"--page {page_directory} is not a directory that contains index.html")
        self.has_client = threading.Event()
        self._server = server
        self._fields = fields
        self._page_directory = page_directory.resolve() if page_directory else None
        self._queues_by_sender: dict[asyncio.Task[None], _MessageQueue] = {}
        server.app.router.add_get("/frames", self._serve_websocket)
        server.app.router.add_get("/frames/rest", self._serve_rest_frame)
        server.app.router.add_get("/{name:.*}", self._serve_file)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="web", daemon=True)
        self._thread.start()
        try:
            self._run_coroutine(server.__aenter__())
        except OSError:
            self._stop_loop()
            raise

    @property
    def url(self) -> str:
        return f"ws{self._server.origin.removeprefix('http')}/frames?token={quote(self._server.token)}"

    @override
    def send_frame(self, timed_frame: TimedFrame) -> None:
        if self._queues_by_sender:
            message = encode_json_frame(timed_frame, self._fields).decode()
            self._loop.call_soon_threadsafe(self._broadcast_message, message)

    def close(self) -> None:
        self._run_coroutine(self._stop_server())
        self._stop_loop()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, object]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _broadcast_message(self, message: str | None) -> None:
        for message_queue in self._queues_by_sender.values():
            if message_queue.full():
                message_queue.get_nowait()
            message_queue.put_nowait(message)

    async def _stop_server(self) -> None:
        self._broadcast_message(None)
        if self._queues_by_sender:
            await asyncio.wait(list(self._queues_by_sender), timeout=FLUSH_TIMEOUT_S)
        await self._server.__aexit__()

    async def _serve_websocket(self, request: web.Request) -> web.StreamResponse:
        if len(self._queues_by_sender) >= MAX_CLIENTS:
            raise web.HTTPServiceUnavailable(text=f"The limit of {MAX_CLIENTS} clients has been reached.")
        websocket = web.WebSocketResponse(
            heartbeat=_PING_INTERVAL_S, compress=False, max_msg_size=_MAX_INBOUND_MESSAGE_BYTES
        )
        await websocket.prepare(request)
        message_queue: _MessageQueue = asyncio.Queue(MAX_QUEUED_FRAMES)
        sender = asyncio.create_task(_send_messages(websocket, message_queue))
        self._queues_by_sender[sender] = message_queue
        self.has_client.set()
        try:
            async for _ in websocket:  # aiohttp handles ping and close frames only while it is reading
                pass
        finally:
            del self._queues_by_sender[sender]
            sender.cancel()
        return websocket

    async def _serve_rest_frame(self, _: web.Request) -> web.Response:
        rest_frame = TimedFrame(Frame(0.0, make_pose()), is_speaking=False)
        return web.Response(body=encode_json_frame(rest_frame, self._fields), content_type="application/json")

    async def _serve_file(self, request: web.Request) -> web.StreamResponse:
        if not self._page_directory:
            raise web.HTTPNotFound(text="Frames are on the WebSocket at /frames. To serve a page here, use --page.")
        with contextlib.suppress(OSError, ValueError):  # `relative_to` raises ValueError outside the directory
            path = (self._page_directory / (request.match_info["name"] or "index.html")).resolve()
            is_hidden = any(part.startswith(".") for part in path.relative_to(self._page_directory).parts)
            if path.is_file() and not is_hidden:
                # Replaces the server's strict policy: the user's page may have inline scripts and load libraries.
                return web.FileResponse(path, headers={"Content-Security-Policy": "frame-ancestors 'self'"})
        raise web.HTTPNotFound


async def _send_messages(websocket: web.WebSocketResponse, message_queue: _MessageQueue) -> None:
    with contextlib.suppress(ConnectionError):
        while (message := await message_queue.get()) is not None:
            await websocket.send_str(message)
        await websocket.close()
