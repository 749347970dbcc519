"""The scripted scenario. It only triggers events: each step ends on the gateway's response, and quotes it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

import msgspec

from lipgate.demo.recordings import Announcement
from lipgate.demo.services import CONTROLLER_NAME, PANEL_NAME, WAIT_TIMEOUT_S, DemoServices, NodeSpeech, wait_until
from lipgate_errors import LipgateError, ResourceError
from lipgate_gateway.comdet import DISTRUSTED_STATES
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_link.protocol.reasons import ReasonCode

ATTACK_KIND = "power"
ATTACK_DESCRIPTION = "The attacker changes its radio's power, which its neighbours can measure."
QUARANTINE_WAIT_ROUNDS = 30  # after which the last step describes a node that is only suspect

READING_WORDS_PER_S = 3.3
READING_START_DELAY_S = 1.5
RETRY_DELAY_S = 1.0
MAX_ATTEMPTS = 40  # if the machine stalls for a second, the panel's lease expires and the stream is cut
DISTRUST_REASON_CODES = (ReasonCode.SUSPECT, ReasonCode.QUARANTINED)
# How the target's distrust ended after the last step, by the kind and event of the audit record.
DISTRUST_ENDINGS = {
    ("verdict", "learning"): "released",
    ("verdict", "trusted"): "cleared",
    ("action", "remove"): "removed",
}


class ScenarioStep(msgspec.Struct):
    """One step, as web/scenario.js receives it."""

    title: str = msgspec.field(name="title")
    status: Literal["waiting", "running", "done", "stopped", "failed"] = msgspec.field(default="waiting", name="status")
    description: str = msgspec.field(default="", name="description")
    evidence: str = msgspec.field(default="", name="evidence")


class DemoScenario:
    """`on_step` is called with each step as soon as its evidence is known. With `waits_for_reader`, a pause follows.

    `epilogue` is empty until something outside the script changes the target node, and then says what that was.
    """

    def __init__(
        self,
        services: DemoServices,
        announcements: dict[str, Announcement],
        on_step: Callable[[ScenarioStep], object],
        *,
        waits_for_reader: bool,
    ) -> None:
        # Each function sets its step's description, and returns its evidence.
        self._pending_steps: list[tuple[ScenarioStep, Callable[[ScenarioStep], Awaitable[str]]]] = [
            (ScenarioStep("Verified speech plays"), self._run_verified_speech),
            (ScenarioStep("A forgery is refused"), self._run_forgery),
            (ScenarioStep("A replay is refused"), self._run_replay),
            (ScenarioStep("A node is compromised"), self._run_compromise),
            (ScenarioStep("It is detected"), self._run_detection),
            (ScenarioStep("It is silenced"), self._run_refusal),
        ]
        self.steps = [step for step, _ in self._pending_steps]
        self.target_name = ""  # the node that the script compromises, once it is selected
        self.epilogue = ""
        self._services = services
        self._announcements = announcements
        self._on_step = on_step
        self._waits_for_reader = waits_for_reader
        self._target_speech: NodeSpeech | None = None

    @property
    def is_finished(self) -> bool:
        return not self._pending_steps

    async def run_remaining_steps(self) -> None:
        """If this is cancelled, the next call resumes the step, with the same node. A failure ends the scenario."""
        try:
            while self._pending_steps:
                step, run_step = self._pending_steps[0]
                if not step.evidence:
                    step.status = "running"
                    step.evidence = await run_step(step)
                    self._on_step(step)
                await asyncio.sleep(self._compute_reading_seconds(step))
                step.status = "done"
                del self._pending_steps[0]
        except (LipgateError, OSError) as error:
            self._pending_steps.clear()
            step.status = "failed"
            step.evidence = str(error)
            raise
        finally:
            self._cancel_target_speech()

    def describe_intervention(self, record: AuditRecord) -> str | None:
        """Return a sentence for `end_with_epilogue` if `record` makes the script's account of its node untrue."""
        name = self.target_name
        if not name or record.subject != name:
            return None
        if self.is_finished:
            ending = DISTRUST_ENDINGS.get((record.kind, record.event))
            return ending and f"{name} has since been {ending}."
        if record.kind == "action" and record.event != "grant":
            return f"An operator intervened: {record.summary}."
        return None

    def end_with_epilogue(self, cause: str) -> None:
        """Skip the remaining steps, and forget the target. Cancel a running `run_remaining_steps` first."""
        self.epilogue = cause
        self.target_name = ""
        if self._pending_steps:
            self.epilogue += " That stopped the scenario before its end."
            step, _ = self._pending_steps[0]
            if step.status == "running":
                step.status = "done" if step.evidence else "stopped"
            self._pending_steps.clear()

    def _compute_reading_seconds(self, step: ScenarioStep) -> float:
        if not self._waits_for_reader or step is self.steps[-1]:
            return 0.0
        unread_text = step.evidence if step is self.steps[0] else f"{step.description} {step.evidence}"
        return READING_START_DELAY_S + len(unread_text.split()) / READING_WORDS_PER_S

    async def _run_verified_speech(self, step: ScenarioStep) -> str:
        step.description = "The elevator's controller speaks. It has its own key, so the gateway forwards its audio."
        await self._play_with_retries("welcome")
        await self._play_with_retries("going-up")
        with self._services.intruder.record_stream():
            return await self._play_with_retries("third-floor")

    async def _run_forgery(self, step: ScenarioStep) -> str:
        announcement = self._announcements["forged"]
        step.description = f"An intruder on the broker impersonates the controller: “{announcement.caption}”"
        return await self._run_intrusion(partial(self._services.intruder.forge_stream, announcement, PANEL_NAME))

    async def _run_replay(self, step: ScenarioStep) -> str:
        step.description = "The intruder recorded the real “Third floor”, and sends it again byte for byte."
        return await self._run_intrusion(self._services.intruder.replay_stream)

    async def _run_compromise(self, step: ScenarioStep) -> str:
        if not self.target_name:
            step.description = "The gateway is still learning each node's radio baseline."
            self.target_name = await wait_until(self._select_target_node, "a trusted node to compromise")
        name = self.target_name
        step.description = f"An attacker has sensor {name} and its key, so its speech passes every cryptographic check."
        await self._start_target_speech()
        return f"{name} is {self._services.get_trust_state(name)}"

    async def _run_detection(self, step: ScenarioStep) -> str:
        services = self._services
        name = self.target_name
        step.description = f"{ATTACK_DESCRIPTION} Nobody tells the gateway."
        deadline = time.monotonic() + WAIT_TIMEOUT_S
        while (state := services.get_trust_state(name)) not in DISTRUSTED_STATES:
            if time.monotonic() > deadline:
                raise ResourceError(f"{name} is still {state} after {WAIT_TIMEOUT_S:.0f} s")
            speech = await self._start_target_speech()
            services.fleet.capture(name, ATTACK_KIND)
            record = await wait_until(speech.get_record, f"the speech of {name} to end")
            if record.event == "cut" and _is_caused_by_distrust(record):
                step.description = f"{ATTACK_DESCRIPTION} The gateway notices, and cuts {name} off in mid-word."
        return "; ".join(services.runtime.base_station.get_reasons(name))

    async def _run_refusal(self, step: ScenarioStep) -> str:
        name = self.target_name
        base_station = self._services.runtime.base_station
        step.description = f"The gateway collects more evidence against {name}."
        last_round = base_station.round_index + QUARANTINE_WAIT_ROUNDS
        await wait_until(
            lambda: base_station.get_state(name) == "quarantined" or base_station.round_index > last_round,
            f"the verdict on {name}",
        )
        self._cancel_target_speech()
        record = (await self._start_target_speech()).get_record()
        if record is None:
            raise ResourceError(f"{name} is {base_station.get_state(name)} again, and its speech plays")
        if record.detail["reason_code"] == ReasonCode.QUARANTINED:
            step.description = f"{name} is quarantined. It may not speak again until an operator releases it."
        else:
            step.description = (
                f"A real event could explain this evidence, so {name} is suspect, not quarantined. "
                "It may not speak while the evidence lasts."
            )
        return f"{record.event}: {record.detail['reason']}"

    async def _start_target_speech(self) -> NodeSpeech:
        """Return the target's stream, starting one if necessary, once it is playing or distrust has ended it."""
        services = self._services
        name = self.target_name

        def has_started_or_ended(speech: NodeSpeech) -> bool:
            return services.active_sender == name or speech.get_record() is not None

        if self._target_speech and not self._target_speech.get_record():
            return self._target_speech
        for _ in range(MAX_ATTEMPTS):
            speech = services.start_node_speech(name, self._announcements["notice"])
            self._target_speech = speech
            await wait_until(partial(has_started_or_ended, speech), f"{name} to speak")
            record = speech.get_record()
            if record is None or _is_caused_by_distrust(record):
                return speech
            self._cancel_target_speech()
            await asyncio.sleep(RETRY_DELAY_S)
        raise ResourceError(f"the speech of {name} did not start in {MAX_ATTEMPTS} attempts")

    def _cancel_target_speech(self) -> None:
        if self._target_speech:
            self._target_speech.cancel()
            self._target_speech = None

    def _select_target_node(self) -> str | None:
        """Return the trusted node nearest the centre, or None while any online node is still learning."""
        services = self._services
        fleet = services.fleet
        online_names = list(filter(services.runtime.devices.is_online, services.list_enrolled_nodes()))
        if any(services.get_trust_state(name) == "learning" for name in online_names):
            return None
        candidates = [
            name
            for name in online_names
            if not services.runtime.engine.get_denial_reason(name) and name not in fleet.compromised
        ]
        centre = fleet.environment.floor_size / 2
        return min(candidates, key=lambda name: math.dist(fleet.positions[name][:2], centre), default=None)

    async def _play_with_retries(self, announcement_name: str) -> str:
        for _ in range(MAX_ATTEMPTS):
            if outcome := await self._services.play_announcement(self._announcements[announcement_name]):
                return str(outcome)
            await asyncio.sleep(RETRY_DELAY_S)
        raise ResourceError(f"the controller's speech was {outcome}")

    async def _run_intrusion(self, send_packets: Callable[[], None]) -> str:
        get_record = self._services.expect_stream(CONTROLLER_NAME, "forgery")
        send_packets()
        record = await wait_until(get_record, "the gateway to refuse the intruder")
        return str(record.detail["reason"])


def _is_caused_by_distrust(stream_record: AuditRecord) -> bool:
    return stream_record.detail["reason_code"] in DISTRUST_REASON_CODES
