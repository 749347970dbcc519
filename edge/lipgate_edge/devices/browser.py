"""A web page as screen and speaker. It receives rendered frames and audio blocks, each with a timestamp."""

import asyncio
import contextlib
import io
import struct
import time
from collections import deque
from pathlib import Path
from typing import override

from aiohttp import web
from PIL import Image

from lipgate_edge.boxes import Box
from lipgate_edge.devices import AUDIO_BLOCK_S, FULL_FRAME
from lipgate_edge.devices.pacing import PacedSpeaker
from lipgate_link.pcm import encode_pcm
from lipgate_models.array_types import FloatArray, RgbImage

WEB_DIRECTORY = Path(__file__).parent / "web"
MESSAGE_HEADER = struct.Struct("<IId")  # message type, sample rate in Hz, timestamp in seconds
IMAGE_MESSAGE = 0
AUDIO_MESSAGE = 1
MAX_VIEWER_COUNT = 16
MAX_QUEUED_AUDIO_S = 0.5
MAX_QUEUED_IMAGES = 2


class _ViewerQueue:
    """The messages not yet sent to one page. A slow page loses images first, and never delays another page."""

    def __init__(self) -> None:
        self.audio_blocks: deque[bytes] = deque(maxlen=round(MAX_QUEUED_AUDIO_S / AUDIO_BLOCK_S))
        self.images: deque[bytes] = deque(maxlen=MAX_QUEUED_IMAGES)
        self.needs_first_image = True
        self._loop = asyncio.get_running_loop()
        self._has_messages = asyncio.Event()

    def notify_sender(self) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._has_messages.set)

    async def send_messages(self, socket: web.WebSocketResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while await self._has_messages.wait():
                self._has_messages.clear()
                while messages := self.audio_blocks or self.images:
                    await socket.send_bytes(messages.popleft())


class BrowserSpeaker(PacedSpeaker):
    def __init__(self, viewers: set[_ViewerQueue], needs_viewer: bool) -> None:
        super().__init__(rate=48000)
        self._viewers = viewers
        self._needs_viewer = needs_viewer

    @override
    def write_block(self, samples: FloatArray, start_time: float) -> None:
        is_missing = self._needs_viewer and not self._viewers
        self.problem = "no page is open; open the address that `lipgate edge` printed" if is_missing else None
        if self._viewers:
            payload = encode_pcm(samples) if samples.any() else b""
            message = MESSAGE_HEADER.pack(AUDIO_MESSAGE, self.rate, start_time) + payload
            for viewer in list(self._viewers):
                viewer.audio_blocks.append(message)
                viewer.notify_sender()


class BrowserScreen:
    problem: str | None = None

    def __init__(self, viewers: set[_ViewerQueue], size: tuple[int, int]) -> None:
        self._viewers = viewers
        self.size = size

    def show(self, image: RgbImage, changed: Box | None = FULL_FRAME) -> None:
        viewers = [viewer for viewer in list(self._viewers) if changed or viewer.needs_first_image]
        if viewers:
            message = io.BytesIO()
            message.write(MESSAGE_HEADER.pack(IMAGE_MESSAGE, 0, time.monotonic()))
            Image.fromarray(image).save(message, "JPEG", quality=92, subsampling=0)
            for viewer in viewers:
                viewer.needs_first_image = False
                viewer.images.append(message.getvalue())
                viewer.notify_sender()

    def close(self) -> None:
        pass


class Browser:
    """A `speaker` and a `screen` that reach every page running `face.js`. The hosting server authenticates requests.

    With `needs_viewer`, speech counts as played only while a page is open.
    """

    def __init__(self, size: tuple[int, int] = (800, 480), *, needs_viewer: bool = False) -> None:
        self._viewers: set[_ViewerQueue] = set()
        self._sockets: set[web.WebSocketResponse] = set()
        self.speaker = BrowserSpeaker(self._viewers, needs_viewer)
        self.screen = BrowserScreen(self._viewers, size)

    def mount(self, app: web.Application, prefix: str = "/face") -> None:
        """Add the routes `PREFIX/face.js` and `PREFIX/stream`, the WebSocket that the script opens."""
        app.router.add_get(f"{prefix}/face.js", self._serve_script)
        app.router.add_get(f"{prefix}/stream", self._serve_stream)
        app.on_shutdown.append(self._close_sockets)

    async def _serve_script(self, _: web.Request) -> web.FileResponse:
        return web.FileResponse(WEB_DIRECTORY / "face.js", headers={"Content-Type": "text/javascript"})

    async def _serve_stream(self, request: web.Request) -> web.WebSocketResponse:
        if len(self._sockets) >= MAX_VIEWER_COUNT:
            raise web.HTTPServiceUnavailable(text=f"{MAX_VIEWER_COUNT} pages are showing this face already")
        socket = web.WebSocketResponse(heartbeat=10, compress=False, max_msg_size=1024, timeout=1)
        await socket.prepare(request)
        viewer = _ViewerQueue()
        self._viewers.add(viewer)
        self._sockets.add(socket)
        sender_task = asyncio.create_task(viewer.send_messages(socket))
        try:
            async for _ in socket:
                pass
        finally:
            sender_task.cancel()
            self._viewers.discard(viewer)
            self._sockets.discard(socket)
        return socket

    async def _close_sockets(self, _: web.Application) -> None:
        await asyncio.gather(*(socket.close() for socket in self._sockets))
