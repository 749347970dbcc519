"""Decides what the panel plays: the visitor's audio first, then the scenario, then floor announcements."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import cycle
from typing import Literal, override

from lipgate.demo.recordings import Announcement
from lipgate.demo.scenario import DemoScenario
from lipgate.demo.services import DemoServices, wait_until
from lipgate_errors import InputError, LipgateError
from lipgate_gateway.runtime import RuntimeObserver
from lipgate_gateway.storage.audit_log import AuditRecord

FLOOR_ANNOUNCEMENT_NAMES = (
    "going-up",
    "fifth-floor",
    "going-down",
    "third-floor",
    "going-down",
    "ground-floor",
    "welcome",
    "going-up",
)
ANNOUNCEMENT_INTERVAL_S = 4.0
POLL_INTERVAL_S = 0.1


class DemoScheduler(RuntimeObserver):
    """Runs one task at a time on the panel. It is silent until the first `start_scenario`.

    `create_scenario` is called for each run.
    """

    def __init__(
        self,
        services: DemoServices,
        announcements: dict[str, Announcement],
        create_scenario: Callable[[], DemoScenario],
    ) -> None:
        self.services = services
        self.scenario = create_scenario()
        self.is_paused = False  # by the visitor
        self._announcements = announcements
        self._create_scenario = create_scenario
        self._floor_announcement_names = cycle(FLOOR_ANNOUNCEMENT_NAMES)
        self._has_started = False
        self._current_task: asyncio.Task[None] | None = None
        self._pause_count = 0
        self._speaking_node: str | None = None  # compromised by the visitor, and scheduled before announcements

    @property
    def scenario_state(self) -> Literal["waiting", "running", "finished"]:
        if self.scenario.is_finished:
            return "finished"
        return "running" if self._has_started else "waiting"

    def list_compromised_nodes(self) -> list[str]:
        """Include the scenario's target, which is compromised one step before its attack starts."""
        names = set(self.services.fleet.compromised)
        if self.scenario.target_name and not self.scenario.is_finished:
            names.add(self.scenario.target_name)
        return sorted(names)

    async def run_forever(self) -> None:
        self.services.runtime.observers.append(self)
        try:
            while True:
                if self._has_started and not self._is_blocked:
                    self._current_task = asyncio.create_task(self._run_next_task())
                    await asyncio.wait([self._current_task])
                    if not self._current_task.cancelled():
                        with suppress(LipgateError, OSError):  # the page shows a failed step; announcements continue
                            self._current_task.result()
                await asyncio.sleep(POLL_INTERVAL_S)
        finally:
            self._cancel_current_task()

    async def start_scenario(self, *, restart: bool) -> None:
        """Start the scenario if it has not started. With `restart`, restore all nodes and start it in any case."""
        if self._has_started and not restart:
            return
        async with self.pause_tasks():
            self.scenario = self._create_scenario()
            self._has_started = True
            if restart:
                self.is_paused = False
                for name in self.services.fleet.compromised:
                    await self.services.restore_node(name)

    def compromise_node(self, name: str, attack: str) -> None:
        """Start `attack`. If the panel is only announcing floors, the node also starts to speak."""
        state = self.services.get_trust_state(name)
        if state == "learning":
            raise InputError(f"{name} is still learning, so an attack would become its baseline; wait a few seconds")
        self.services.fleet.capture(name, attack)
        if self.scenario.is_finished and state == "trusted" and not self._speaking_node and not self._is_blocked:
            self._cancel_current_task()
            self._speaking_node = name

    async def restore_node(self, name: str) -> None:
        if name and name == self.scenario.target_name:
            self._end_scenario(f"You restored {name}.")
        await self.services.restore_node(name)

    def set_paused(self, is_paused: bool) -> None:
        """Stop the scenario and the announcements, or resume them. The fleet and the gateway keep running."""
        self.is_paused = is_paused
        if is_paused:
            self._cancel_current_task()

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        if cause := self.scenario.describe_intervention(record):
            self._end_scenario(cause)

    @asynccontextmanager
    async def pause_tasks(self) -> AsyncIterator[None]:
        """Cancel the current task, and start no other within the block. Blocks may overlap."""
        self._pause_count += 1
        self._cancel_current_task()
        try:
            yield
        finally:
            self._pause_count -= 1

    @property
    def _is_blocked(self) -> bool:
        return self.is_paused or self._pause_count > 0

    def _end_scenario(self, cause: str) -> None:
        if not self.scenario.is_finished:
            self._cancel_current_task()
        self.scenario.end_with_epilogue(cause)

    def _cancel_current_task(self) -> None:
        self._speaking_node = None
        if self._current_task:
            self._current_task.cancel()

    async def _run_next_task(self) -> None:
        if not self.scenario.is_finished:
            await self.scenario.run_remaining_steps()
        elif self._speaking_node:
            await self._play_node_speech(self._speaking_node)
        else:
            await asyncio.sleep(ANNOUNCEMENT_INTERVAL_S)
            await self.services.play_announcement(self._announcements[next(self._floor_announcement_names)])

    async def _play_node_speech(self, name: str) -> None:
        speech = self.services.start_node_speech(name, self._announcements["notice"])
        try:
            await wait_until(speech.get_record, f"the speech of {name} to end")
        finally:
            speech.cancel()
            self._speaking_node = None
