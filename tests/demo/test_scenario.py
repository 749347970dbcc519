"""The scenario when the visitor interferes, on the demo's real services and without its page."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from lipgate.demo import scenario as scenario_module
from lipgate.demo import services as services_module
from lipgate.demo.recordings import Announcement, load_announcements
from lipgate.demo.scenario import DemoScenario, ScenarioStep
from lipgate.demo.scheduler import DemoScheduler
from lipgate.demo.services import DemoServices, wait_until
from lipgate_edge.avatar import DEFAULT_THEME
from lipgate_edge.devices.browser import Browser
from lipgate_edge.face import Face

pytestmark = pytest.mark.timeout(600)

SHORT_PCM_BYTES = 4800
COMPROMISE_INDEX = 3
DETECTION_INDEX = 4


@asynccontextmanager
async def run_scheduler(on_step):
    """Yield a running scheduler. Only the compromised node's recording has its full length."""
    announcements = {
        name: announcement if name == "notice" else Announcement(announcement.pcm[:SHORT_PCM_BYTES], "")
        for name, announcement in load_announcements().items()
    }
    browser = Browser((160, 120))
    async with DemoServices(browser.speaker, Face(browser.screen, DEFAULT_THEME)) as services:
        create_scenario = partial(DemoScenario, services, announcements, on_step, waits_for_reader=False)
        scheduler = DemoScheduler(services, announcements, create_scenario)
        task = asyncio.create_task(scheduler.run_forever())
        try:
            yield scheduler
        finally:
            task.cancel()


async def check_restore_during_the_compromise(scheduler):
    scenario = scheduler.scenario
    await wait_until(lambda: scheduler.is_paused, "the compromise")
    [name] = scheduler.list_compromised_nodes()
    await scheduler.restore_node(name)
    assert scheduler.scenario_state == "finished"
    assert scenario.epilogue == f"You restored {name}. That stopped the scenario before its end."
    assert [step.status for step in scenario.steps] == ["done"] * 4 + ["waiting"] * 2
    assert scheduler.list_compromised_nodes() == []


async def check_upload_during_the_detection(scheduler):
    """The attack only falsifies readings, which can make a node suspect at most."""
    scenario = scheduler.scenario
    services = scheduler.services
    await wait_until(lambda: scheduler.is_paused, "the compromise")
    scheduler.set_paused(False)
    [name] = await wait_until(lambda: services.fleet.compromised, "the attack")
    async with scheduler.pause_tasks():  # as an upload does
        await wait_until(lambda: services.get_trust_state(name) == "suspect", "the verdict")
    await wait_until(lambda: scenario.is_finished, "the last step")
    assert [step.status for step in scenario.steps] == ["done"] * 6, scenario.steps
    assert services.fleet.compromised == [name]
    assert "mid-word" not in scenario.steps[DETECTION_INDEX].description
    assert f"{name} is suspect, not quarantined" in scenario.steps[-1].description
    assert scenario.steps[-1].evidence == f"refused: {name} is suspect"


def test_scenario_stays_true_when_the_visitor_interferes(monkeypatch):
    monkeypatch.setattr(services_module, "ROUND_DURATION_S", 0.2)
    monkeypatch.setattr(scenario_module, "ATTACK_KIND", "falsify")
    monkeypatch.setattr(scenario_module, "QUARANTINE_WAIT_ROUNDS", 2)

    async def run_checks():
        def pause_after_compromise(step):
            if step is scheduler.scenario.steps[COMPROMISE_INDEX]:
                scheduler.set_paused(True)

        async with run_scheduler(pause_after_compromise) as scheduler:
            for check in check_restore_during_the_compromise, check_upload_during_the_detection:
                await scheduler.start_scenario(restart=True)
                await check(scheduler)

    asyncio.run(run_checks())


def test_reader_gets_time_for_the_text_of_a_step():
    scenario = DemoScenario(None, {}, print, waits_for_reader=True)
    step = ScenarioStep("", description="word " * 16, evidence="word " * 4)
    assert scenario._compute_reading_seconds(step) > 20 / 200 * 60  # 200 words a minute
