"""The demo's services. Each is the production code, and they communicate only through the broker."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self, override

from msgspec.structs import replace

from lipgate.demo.broker import start_broker_process
from lipgate.demo.intruder import Intruder
from lipgate.demo.recordings import SAMPLE_RATE_HZ, Announcement
from lipgate_edge.appliance import Appliance
from lipgate_edge.devices import Speaker
from lipgate_edge.face import Face
from lipgate_edge.runtime.events import ControllerEvent
from lipgate_gateway import setup
from lipgate_gateway.api.commands import store_devices
from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_gateway.daemon import Daemon
from lipgate_gateway.runtime import RuntimeObserver
from lipgate_gateway.settings import BrokerSettings, DashboardSettings, GatewaySettings
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_link.keys import generate_key
from lipgate_link.transports.mqtt import get_uplink_topic
from lipgate_link.voice import Outcome, Speech, Voice
from lipgate_service.config import load_settings
from lipgate_sim.live import LiveFleet

PANEL_NAME = "elevator-panel"
CONTROLLER_NAME = "controller"
VISITOR_NAME = "visitor"
NODE_COUNT = 20
ROUND_DURATION_S = 0.4  # a real site's rounds last a minute
WAIT_TIMEOUT_S = 45.0
CONDITION_POLL_INTERVAL_S = 0.05
FAILURE_POLL_INTERVAL_S = 0.5
MAX_STREAM_RECORDS = 1000

type StreamResultGetter = Callable[[], AuditRecord | None]  # None until the stream has ended


class NodeSpeech(NamedTuple):
    get_record: StreamResultGetter
    cancel: Callable[[], None]


async def wait_until[T](condition: Callable[[], T | None], description: str) -> T:
    """Return the first true value of `condition`. Raise `TimeoutError` after `WAIT_TIMEOUT_S`."""
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {WAIT_TIMEOUT_S:.0f} s waiting for {description}")
        await asyncio.sleep(CONDITION_POLL_INTERVAL_S)
    return value


class DemoServices(RuntimeObserver):
    """An async context manager that runs the broker, gateway, fleet, panel and senders in a temporary directory."""

    def __init__(self, speaker: Speaker, face: Face) -> None:
        self.fleet = LiveFleet(NODE_COUNT, ROUND_DURATION_S)
        self.stream_records: deque[AuditRecord] = deque(maxlen=MAX_STREAM_RECORDS)
        self.active_sender: str | None = None  # whose stream the panel is playing
        self._speaker = speaker
        self._face = face
        self._voices: dict[str, Voice] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            password = secrets.token_urlsafe()
            broker_url = await stack.enter_async_context(start_broker_process(password))
            await self._start_gateway(stack, broker_url, password)
            await store_devices(self.runtime, self._create_devices())
            bundles = {device.name: self.runtime.credentials.build_bundle(device) for device in self.runtime.registry}

            stack.push_async_callback(asyncio.to_thread, self.fleet.close)
            await asyncio.to_thread(self.fleet.start, [bundles[name] for name in self.fleet.names])
            controller_topic = get_uplink_topic(self.runtime.settings.prefix, CONTROLLER_NAME)
            self.intruder = Intruder(broker_url, controller_topic, password)
            self.intruder.client.start()
            stack.push_async_callback(asyncio.to_thread, self.intruder.client.close)
            self.panel = Appliance(bundles[PANEL_NAME], self._speaker, self._face, on_event=self._on_panel_event)
            stack.push_async_callback(asyncio.to_thread, self.panel.__exit__)
            await asyncio.to_thread(self.panel.__enter__)
            for name in (CONTROLLER_NAME, VISITOR_NAME):
                self._voices[name] = await asyncio.to_thread(Voice, bundles[name], timeout=WAIT_TIMEOUT_S)
                stack.push_async_callback(asyncio.to_thread, self._voices[name].close)
            await wait_until(lambda: self.panel.is_connected, "the panel to join")
            await wait_until(self.intruder.client.connected.is_set, "the intruder to connect")
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        if record.kind in ("speech", "forgery"):
            self.stream_records.append(record)

    def expect_stream(self, sender_name: str, kind: str = "speech") -> StreamResultGetter:
        """Return a getter for the audit record of the next stream of this `kind` to end under `sender_name`."""
        last_id = self.stream_records[-1].id if self.stream_records else 0

        def find_record() -> AuditRecord | None:
            for record in self.stream_records:
                if record.id > last_id and record.subject == sender_name and record.kind == kind:
                    return record
            return None

        return find_record

    @asynccontextmanager
    async def open_stream(
        self, voice_name: str, caption: str = "", sample_rate: int = SAMPLE_RATE_HZ
    ) -> AsyncIterator[Speech]:
        """Yield a stream to the panel, and cancel it on exit. The visitor's streams interrupt all others."""
        priority = "urgent" if voice_name == VISITOR_NAME else "normal"
        voice = self._voices[voice_name]
        speech = await asyncio.to_thread(voice.start, sample_rate, PANEL_NAME, priority=priority, caption=caption)
        try:
            yield speech
        finally:
            speech.cancel()

    async def play_announcement(self, announcement: Announcement) -> Outcome:
        """Send `announcement` as the controller, and wait for its outcome."""
        async with self.open_stream(CONTROLLER_NAME, announcement.caption) as speech:
            await asyncio.to_thread(speech.write, announcement.pcm)
            return await asyncio.to_thread(speech.wait)

    def start_node_speech(self, node_name: str, announcement: Announcement) -> NodeSpeech:
        get_record = self.expect_stream(node_name)
        stream_id = self.fleet.say(
            node_name, PANEL_NAME, announcement.pcm, SAMPLE_RATE_HZ, caption=announcement.caption
        )
        return NodeSpeech(get_record, partial(self.fleet.cancel_speech, node_name, stream_id))

    def get_trust_state(self, name: str) -> str:
        return self.runtime.base_station.get_state(self.runtime.devices.require_known(name))

    def list_enrolled_nodes(self) -> list[str]:
        """Return the fleet's names, except those that the visitor removed on the dashboard."""
        return [name for name in self.fleet.names if name in self.runtime.registry]

    async def restore_node(self, name: str) -> None:
        """End the attack on a node and, as an operator would, reset its baselines."""
        self.fleet.recover(name)
        if name in self.runtime.registry:
            operation = "release" if self.get_trust_state(name) in DISTRUSTED_STATES else "moved"
            await self.daemon.call(operation, name=name)

    async def wait_for_failure(self) -> None:
        """Raise the exception that stops the gateway or the panel."""
        while not self.panel.failure:
            await asyncio.wait([self.daemon.poll_task], timeout=FAILURE_POLL_INTERVAL_S)
            if self.daemon.poll_task.done():
                return self.daemon.poll_task.result()
        raise self.panel.failure

    def build_report(self) -> dict[str, Any]:
        """Return the object that `lipgate demo --json` prints."""
        device_names = self.runtime.devices.list_names()
        return {
            "frames": self.panel.frame_count,
            "compromised": self.fleet.compromised,
            "quarantined": sorted(name for name in device_names if self.get_trust_state(name) == "quarantined"),
            "streams": [
                {"source": record.subject, "outcome": record.event, "reason": record.detail["reason"]}
                for record in self.stream_records
            ],
        }

    async def _start_gateway(self, stack: AsyncExitStack, broker_url: str, password: str) -> None:
        temporary_path = stack.enter_context(TemporaryDirectory(prefix="lipgate-demo-"))
        directory = setup.create(temporary_path, round_seconds=ROUND_DURATION_S)
        broker_settings = BrokerSettings(
            urls=(broker_url,),
            username="gateway",
            password=password,
            device_username="device",
            device_password=password,
        )
        settings = load_settings(directory.settings_path, GatewaySettings)
        self.daemon = Daemon(directory, replace(settings, broker=broker_settings, web=DashboardSettings(enabled=False)))
        await stack.enter_async_context(self.daemon)
        self.runtime = self.daemon.runtime
        self.runtime.observers.append(self)
        await wait_until(self.daemon.transports.main_connection.connected.is_set, "the gateway to reach the broker")

    def _create_devices(self) -> list[DeviceRecord]:
        return [
            *self.fleet.create_devices({PANEL_NAME: "normal"}),
            DeviceRecord(PANEL_NAME, "appliance", generate_key()),
            DeviceRecord(CONTROLLER_NAME, "voice", generate_key(), {PANEL_NAME: "normal"}, unwitnessed=True),
            DeviceRecord(VISITOR_NAME, "voice", generate_key(), {PANEL_NAME: "urgent"}, unwitnessed=True),
        ]

    def _on_panel_event(self, event: ControllerEvent) -> None:
        if event["event"] == "started":
            self.active_sender = str(event["source"])
        elif event["event"] in ("spoke", "cut") and event["source"] == self.active_sender:
            self.active_sender = None
