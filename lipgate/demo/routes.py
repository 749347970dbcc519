"""The HTTP and WebSocket routes of the demo's page."""

import asyncio
import io
import math
import time
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec
from aiohttp import WSMsgType, web

from lipgate.demo.recordings import read_announcement
from lipgate.demo.scheduler import DemoScheduler
from lipgate.demo.services import VISITOR_NAME
from lipgate_errors import InputError
from lipgate_gateway.api.queries import build_device_row, list_accusations
from lipgate_gateway.dashboard import add_static_routes, mount_dashboard
from lipgate_gateway.dashboard.responses import make_json_response, read_json_body, with_error_responses
from lipgate_link.protocol.messages import BYTES_PER_SAMPLE
from lipgate_link.voice import Speech
from lipgate_service.web_server import WebServer

WEB_DIRECTORY = Path(__file__).parent / "web"
MAX_UPLOAD_BYTES = 32 << 20
MAX_VISITOR_AUDIO_S = 60  # of a file, or of one microphone stream
MAX_WEBSOCKET_MESSAGE_BYTES = 1 << 16
WEBSOCKET_HEARTBEAT_S = 10
DRAWN_LINKS_PER_NODE = 3
RECENT_STREAM_COUNT = 6


class StartScenarioRequest(msgspec.Struct):
    restart: bool = msgspec.field(default=False, name="restart")


class PauseRequest(msgspec.Struct, forbid_unknown_fields=True):
    is_paused: bool = msgspec.field(name="paused")


class RestoreNodeRequest(msgspec.Struct, forbid_unknown_fields=True):
    node_name: str = msgspec.field(name="name")


class CompromiseNodeRequest(msgspec.Struct, forbid_unknown_fields=True):
    node_name: str = msgspec.field(name="name")
    attack: Literal["power", "move", "flood", "falsify"] = msgspec.field(default="power", name="attack")


class DemoRoutes:
    def __init__(self, scheduler: DemoScheduler) -> None:
        self._scheduler = scheduler
        self._services = scheduler.services
        self._visitor_speech: Speech | None = None
        self._upload_lock = asyncio.Lock()  # bounds the memory that concurrent uploads use

    def add_to_server(self, server: WebServer) -> None:
        mount_dashboard(server, self._services.runtime, page_path="/operator")
        add_static_routes(server.app, WEB_DIRECTORY, "/demo", page_path="/")
        server.app.add_routes(
            [
                web.get("/demo/state", self._get_state),
                web.post("/demo/scenario", with_error_responses(self._start_scenario)),
                web.post("/demo/pause", with_error_responses(self._set_paused)),
                web.post("/demo/compromise", with_error_responses(self._compromise_node)),
                web.post("/demo/restore", with_error_responses(self._restore_node)),
                web.post("/demo/audio", with_error_responses(self._play_upload)),
                web.get("/demo/microphone", with_error_responses(self._stream_microphone)),
            ]
        )

    async def _get_state(self, _: web.Request) -> web.Response:
        services = self._services
        names = services.list_enrolled_nodes()
        return make_json_response(
            {
                "now": time.time(),
                "nodes": [build_device_row(services.runtime, name) for name in names],
                "links": [(name, witness) for name in names for witness in self._find_nearest_witnesses(name)],
                "accusations": list_accusations(services.runtime),
                "compromised": self._scheduler.list_compromised_nodes(),
                "scenarioState": self._scheduler.scenario_state,
                "steps": self._scheduler.scenario.steps,
                "epilogue": self._scheduler.scenario.epilogue,
                "target": self._scheduler.scenario.target_name,
                "isPaused": self._scheduler.is_paused,
                "activeSender": services.active_sender,
                "streams": list(islice(reversed(services.stream_records), RECENT_STREAM_COUNT)),
            }
        )

    async def _start_scenario(self, request: web.Request) -> web.Response:
        body = _convert_input(await read_json_body(request), StartScenarioRequest)
        await self._scheduler.start_scenario(restart=body.restart)
        return make_json_response({})

    async def _set_paused(self, request: web.Request) -> web.Response:
        self._scheduler.set_paused(_convert_input(await read_json_body(request), PauseRequest).is_paused)
        return make_json_response({})

    async def _compromise_node(self, request: web.Request) -> web.Response:
        body = _convert_input(await read_json_body(request), CompromiseNodeRequest)
        self._scheduler.compromise_node(body.node_name, body.attack)
        return make_json_response({})

    async def _restore_node(self, request: web.Request) -> web.Response:
        body = _convert_input(await read_json_body(request), RestoreNodeRequest)
        await self._scheduler.restore_node(body.node_name)
        return make_json_response({})

    async def _play_upload(self, request: web.Request) -> web.Response:
        """Play the audio file in the body, and respond with its outcome. A client that disconnects stops it."""
        if (request.content_length or 0) > MAX_UPLOAD_BYTES:
            raise InputError(f"the file is over {MAX_UPLOAD_BYTES >> 20} MB; use a shorter recording")
        async with self._upload_lock:
            file = io.BytesIO(await request.read())
            announcement = await asyncio.to_thread(read_announcement, file, "", MAX_VISITOR_AUDIO_S)
        async with self._scheduler.pause_tasks(), self._services.open_stream(VISITOR_NAME) as speech:
            self._replace_visitor_speech(speech)
            await asyncio.to_thread(speech.write, announcement.pcm)
            return make_json_response(await _wait_for_outcome(speech))

    async def _stream_microphone(self, request: web.Request) -> web.WebSocketResponse:
        """Play binary messages of mono 16-bit PCM at `?rate=` until a text message, then send the outcome."""
        sample_rate = _convert_input(request.query.get("rate"), int, strict=False)
        async with (
            self._scheduler.pause_tasks(),
            self._services.open_stream(VISITOR_NAME, sample_rate=sample_rate) as speech,
        ):
            self._replace_visitor_speech(speech)
            socket = web.WebSocketResponse(
                heartbeat=WEBSOCKET_HEARTBEAT_S, compress=False, max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES
            )
            await socket.prepare(request)
            remaining_bytes = BYTES_PER_SAMPLE * sample_rate * MAX_VISITOR_AUDIO_S
            async for message in socket:
                has_ended = speech.outcome is not None
                if message.type != WSMsgType.BINARY or has_ended or len(message.data) > remaining_bytes:
                    break
                remaining_bytes -= len(message.data)
                await asyncio.to_thread(speech.write, message.data)
            if not socket.closed:
                await socket.send_json(await _wait_for_outcome(speech))
                await socket.close()
        return socket

    def _find_nearest_witnesses(self, name: str) -> list[str]:
        positions = self._services.fleet.positions
        witness_names = [witness.name for witness in self._services.runtime.base_station.get_details(name).witnesses]
        witness_names.sort(key=lambda witness_name: math.dist(positions[name], positions[witness_name]))
        return witness_names[:DRAWN_LINKS_PER_NODE]

    def _replace_visitor_speech(self, speech: Speech) -> None:
        if self._visitor_speech:
            self._visitor_speech.cancel()
        self._visitor_speech = speech


def _convert_input[T](value: object, expected_type: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.convert(value, expected_type, strict=strict)
    except msgspec.ValidationError as error:
        raise InputError(f"invalid request: {error}") from None


async def _wait_for_outcome(speech: Speech) -> dict[str, str]:
    outcome = await asyncio.to_thread(speech.wait)
    return {"result": outcome.result, "reason": outcome.reason, "reason_code": outcome.reason_code}
