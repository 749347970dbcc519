"""The appliance as a service, with the controller socket, the kiosk server and systemd notifications."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack

from lipgate_edge.appliance import Appliance
from lipgate_edge.face import Face
from lipgate_edge.runtime.controller import ControllerServer
from lipgate_edge.runtime.device_factory import DeviceFactory
from lipgate_edge.runtime.events import ControllerEvent, EventListener
from lipgate_link.keys import Bundle
from lipgate_service.systemd import SystemdWatchdog, notify_systemd

_STOP_POLL_INTERVAL_S = 0.25


def run_service(
    factory: DeviceFactory,
    bundle: Bundle,
    get_face: Callable[[], Face | None],
    stop_event: threading.Event,
    on_event: EventListener,
) -> None:
    """Run until `stop_event` is set. Another thread draws the face, and `get_face` returns None until it exists."""
    settings = factory.settings
    appliance = Appliance(
        bundle,
        lip_animator=None if settings.screen.kind == "none" else factory.create_lip_animator(),
        conversation=factory.create_conversation(),
        perception=factory.create_perception(),
        camera=factory.create_camera(),
        speaker=factory.create_speaker(),
        volume=settings.speaker.volume,
        phrases_directory=settings.controller.phrases,
        on_heartbeat=SystemdWatchdog().send_keepalive,
    )
    # A negative screen delay means that the speaker lags behind the screen.
    appliance.player.extra_latency_s = max(-settings.screen.delay_ms / 1000, 0)
    asyncio.run(_serve_appliance(appliance, factory, get_face, stop_event, on_event))


async def _serve_appliance(
    appliance: Appliance,
    factory: DeviceFactory,
    get_face: Callable[[], Face | None],
    stop_event: threading.Event,
    on_event: EventListener,
) -> None:
    loop = asyncio.get_running_loop()
    listeners = [on_event, _update_systemd_status]

    def notify_listeners(event: ControllerEvent) -> None:
        for listener in listeners:
            try:
                listener(event)
            except BrokenPipeError:  # the reader of `--json` has exited
                stop_event.set()

    appliance.on_event = lambda event: loop.call_soon_threadsafe(notify_listeners, event)
    async with AsyncExitStack() as stack:
        if socket_path := factory.settings.controller.socket:
            controller = await stack.enter_async_context(ControllerServer(socket_path, appliance))
            listeners.append(controller.broadcast_event)
        if factory.has_kiosk:
            from lipgate_edge.runtime.kiosk import create_kiosk_server

            server = create_kiosk_server(factory.settings.kiosk, appliance.bundle, factory.browser)
            await stack.enter_async_context(server)
            if "JOURNAL_STREAM" not in os.environ:  # the URL contains the token, which must stay out of the journal
                print(f"The face is at {server.url}", file=sys.stderr, flush=True)
        with appliance:
            notify_systemd("READY=1", "STATUS=waiting for the gateway")
            while not stop_event.is_set() and not appliance.failure:
                if appliance.face is None and (face := get_face()):
                    appliance.attach_face(face)
                await asyncio.sleep(_STOP_POLL_INTERVAL_S)
            notify_systemd("STOPPING=1")
        await asyncio.sleep(0)  # delivers the events that the appliance emitted on exit
    if appliance.failure:
        raise appliance.failure


def _update_systemd_status(event: ControllerEvent) -> None:
    if event["event"] == "gateway":
        notify_systemd("STATUS=connected to the gateway" if event["present"] else "STATUS=waiting for the gateway")
