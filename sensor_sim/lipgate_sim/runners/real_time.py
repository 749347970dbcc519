"""Runs a scenario in real time, over an MQTT broker."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from msgspec import structs

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.comdet import BaseStation, ComDetEvent, IntruderAlarm, TrustStateChanged
from lipgate_gateway.core.engine import EngineOutput, GatewayEngine
from lipgate_gateway.folder import Folder
from lipgate_link.keys import Bundle
from lipgate_link.transports.mqtt import MqttClient, get_downlink_topic, get_uplink_topic
from lipgate_sim.live import POLL_INTERVAL_S, LiveFleet
from lipgate_sim.model.environment import Environment
from lipgate_sim.reporting.scoring import SimulationResult, score_run
from lipgate_sim.scenario import Scenario, plan_attacks

CONNECT_TIMEOUT_S = 5.0
MIN_POLLS_PER_ROUND = 4
MAX_AUDIT_RECORDS = 100_000


def run_on_broker(scenario: Scenario, broker_url: str, round_seconds: float) -> tuple[Environment, SimulationResult]:
    """Run with a private gateway and topic prefix, so that other sites on the broker are unaffected."""
    fleet = _create_fleet(scenario, round_seconds)
    topic_prefix = f"lipgate-simulate-{secrets.token_hex(4)}"
    with run_private_gateway(fleet, broker_url, topic_prefix) as events:
        _run_fleet(scenario, fleet, fleet.create_bundles(broker_url, topic_prefix))
    return fleet.environment, _score_events(scenario, fleet, events, fleet.start_time)


def run_on_gateway(
    scenario: Scenario, directory: Folder, broker_url: str | None = None
) -> tuple[Environment, SimulationResult]:
    """Enrol the fleet at a running gateway, score it from the audit log, and remove it again.

    Raises InputError if the gateway is not running, or has devices of its own.
    """
    status = call_operation(directory, "status")
    if not status["running"]:
        raise InputError(f"the gateway in {directory.path} is not running; start it with `lipgate gateway`")
    if status["devices"]:
        raise InputError(
            f"simulated readings could affect the trust states of the devices in {directory.path};"
            " use a gateway with none enrolled"
        )
    fleet = _create_fleet(scenario, status["round_seconds"])
    devices = [{"name": name, "kind": "node", "place": position} for name, position in fleet.positions.items()]
    call_operation(directory, "enrol", devices=devices)
    try:
        bundles = [Bundle.load(directory.get_key_path(name)) for name in fleet.names]
        if broker_url:
            bundles = [structs.replace(bundle, brokers=(broker_url,)) for bundle in bundles]
        _run_fleet(scenario, fleet, bundles)
        records = call_operation(directory, "log", kinds=["verdict", "intruder"], limit=MAX_AUDIT_RECORDS)
    finally:
        for name in fleet.names:
            call_operation(directory, "remove", name=name)
    wall_start_time = fleet.start_time + time.time() - time.monotonic()
    events = [_parse_audit_record(record) for record in reversed(records) if record["at"] >= wall_start_time]
    return fleet.environment, _score_events(scenario, fleet, events, wall_start_time)


@contextmanager
def run_private_gateway(fleet: LiveFleet, broker_url: str, topic_prefix: str) -> Iterator[list[ComDetEvent]]:
    """Run a gateway engine for `fleet` alone, and yield a list that collects its state changes and alarms.

    Raises ResourceError if the broker cannot be reached.
    """
    base_station = BaseStation(
        fleet.round_seconds, lambda now: f"round {(now - fleet.start_time) / fleet.round_seconds:.0f}"
    )
    engine = GatewayEngine(fleet.create_devices(), base_station)
    events: list[ComDetEvent] = []
    lock = threading.Lock()
    closed = threading.Event()

    def apply_output(output: EngineOutput) -> None:
        new_events, packets = output
        events.extend(event for event in new_events if isinstance(event, TrustStateChanged | IntruderAlarm))
        for packet in packets:
            client.publish(get_downlink_topic(topic_prefix, packet.device_name), packet.data)

    def receive_packet(_topic: str, packet: bytes) -> None:
        with lock:
            apply_output(engine.receive_packet(packet, time.monotonic()))

    def poll_engine() -> None:
        while not closed.wait(min(POLL_INTERVAL_S, fleet.round_seconds / MIN_POLLS_PER_ROUND)):
            with lock:
                apply_output(engine.poll(time.monotonic()))

    client = MqttClient([broker_url], [get_uplink_topic(topic_prefix)], receive_packet)
    threading.Thread(target=poll_engine, name="gateway", daemon=True).start()
    client.start()
    try:
        if not client.connected.wait(CONNECT_TIMEOUT_S):
            raise ResourceError(client.error_message)
        yield events
    finally:
        closed.set()
        client.close()


def _create_fleet(scenario: Scenario, round_seconds: float) -> LiveFleet:
    fleet = LiveFleet(
        scenario.nodes,
        round_seconds,
        loss=scenario.loss,
        seed=scenario.seed,
        neighbour_count=scenario.neighbours,
        name_prefix="sim",
    )
    for attack in plan_attacks(scenario, fleet.environment, fleet.router.relays):
        fleet.launch_attack(attack)
    return fleet


def _run_fleet(scenario: Scenario, fleet: LiveFleet, bundles: Sequence[Bundle]) -> None:
    with closing(fleet):
        fleet.start(bundles)
        while fleet.environment.round_index < scenario.rounds:
            time.sleep(POLL_INTERVAL_S)


def _parse_audit_record(record: Mapping[str, Any]) -> ComDetEvent:
    if record["kind"] == "intruder":
        return IntruderAlarm(record["subject"], record["at"], record["summary"])
    reasons = tuple(record["detail"].get("reasons", ()))
    return TrustStateChanged(record["subject"], record["event"], record["at"], reasons)


def _score_events(
    scenario: Scenario, fleet: LiveFleet, events: Sequence[ComDetEvent], start_time: float
) -> SimulationResult:
    """`start_time` is the start of round 1, on the events' clock."""
    shifted_events = [replace(event, timestamp=event.timestamp - start_time + fleet.round_seconds) for event in events]
    return score_run(scenario, fleet.names, fleet.attacks, shifted_events, fleet.round_seconds)
