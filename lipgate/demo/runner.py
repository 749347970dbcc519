"""Starts and stops the demo."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from lipgate.demo.recordings import load_announcements
from lipgate.demo.routes import MAX_UPLOAD_BYTES, DemoRoutes
from lipgate.demo.scenario import DemoScenario, ScenarioStep
from lipgate.demo.scheduler import DemoScheduler
from lipgate.demo.services import DemoServices
from lipgate_edge.avatar import DEFAULT_THEME
from lipgate_edge.devices.browser import Browser
from lipgate_edge.face import Face
from lipgate_service.systemd import wait_until_stopped
from lipgate_service.web_server import WebServer

SCREEN_SIZE_PX = (800, 520)


async def run_demo(
    listen_address: str | None, avatar: str | None, print_message: Callable[[str], None]
) -> dict[str, Any]:
    """Serve the page at `listen_address` until Ctrl-C or, if that is None, run the scenario once. Return the report."""

    def print_step(step: ScenarioStep) -> None:
        print_message(f"{step.title}. {step.description} [{step.evidence}]")

    server = None if listen_address is None else WebServer(listen_address, max_body_bytes=MAX_UPLOAD_BYTES)
    browser = Browser(SCREEN_SIZE_PX)
    services = DemoServices(browser.speaker, Face(browser.screen, avatar or DEFAULT_THEME))
    announcements = load_announcements()
    create_scenario = partial(DemoScenario, services, announcements, print_step, waits_for_reader=server is not None)
    scheduler = DemoScheduler(services, announcements, create_scenario)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(services)
        if server:
            browser.mount(server.app)
            DemoRoutes(scheduler).add_to_server(server)
            await stack.enter_async_context(server)
            # Deferred until the signal handlers are installed.
            asyncio.get_running_loop().call_soon(print_message, f"Open {server.url}\nCtrl-C ends the demo.")
        playback = scheduler.run_forever() if server else scheduler.scenario.run_remaining_steps()
        tasks = [asyncio.create_task(playback), asyncio.create_task(services.wait_for_failure())]
        for task in tasks:
            stack.callback(task.cancel)
        await wait_until_stopped(*tasks)
        if not server and not scheduler.scenario.is_finished:
            raise InterruptedError("the scenario was stopped before its end")
        return services.build_report()
