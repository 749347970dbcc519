"""Runs a scenario in virtual time, with the real watchers and base station. Runs are deterministic."""

import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from lipgate_gateway.comdet import DISTRUSTED_STATES, AuthenticatedMessage, BaseStation, ComDetEvent, TrustStateChanged
from lipgate_link.watcher import Watcher
from lipgate_sim.attacks import schedule_attack
from lipgate_sim.gc_tuning import defer_garbage_collection
from lipgate_sim.model.benign_events import BenignEventPlanner
from lipgate_sim.model.environment import Environment, ForgedPacket
from lipgate_sim.model.routing import MeshRouter
from lipgate_sim.reporting.scoring import SimulationResult, score_run
from lipgate_sim.scenario import Scenario, plan_attacks

ROUND_SECONDS = 60.0
DIGEST_BITS = 32
REPLAYABLE_PACKET_COUNT = 8

type CleartextHeader = tuple[str, int, int]  # sender name, digest, counter
type WatcherReport = list[tuple[str, int, tuple[int, ...], str]]
type UplinkMessage = tuple[str, AuthenticatedMessage | WatcherReport]  # sender name, payload
type BrokerModel = Callable[[list[UplinkMessage]], list[UplinkMessage]]


@dataclass(slots=True)
class VirtualNode:
    """A node's volatile state, which a reboot clears."""

    watcher: Watcher
    boot_count: int = 0
    boot_time: float = 0.0
    session_start: float = 0.0
    counter: int = 0  # of the session's packets
    serial: int = 0
    recent_headers: deque[CleartextHeader] = field(default_factory=lambda: deque(maxlen=REPLAYABLE_PACKET_COUNT))


def format_clock_time(seconds: float) -> str:
    return f"{int(seconds // 3600) % 24:02}:{int(seconds // 60) % 60:02}"


class Simulation:
    """`broker` receives each round's messages, and returns those that reach the base station in that round.

    `on_send` receives each round's readings and beacons before any is lost.
    """

    def __init__(self, scenario: Scenario, broker: BrokerModel = lambda messages: messages) -> None:
        self.scenario = scenario
        self.broker = broker
        self.on_send: Callable[[list[UplinkMessage]], object] = lambda _messages: None
        environment = self.environment = Environment(scenario.nodes, scenario.loss, scenario.seed, scenario.neighbours)
        self.router = MeshRouter(environment)
        self.attacks = plan_attacks(scenario, environment, self.router.relays)
        self.events: list[ComDetEvent] = []
        self._nodes = [VirtualNode(Watcher(name)) for name in environment.names]
        self._node_indices = {name: index for index, name in enumerate(environment.names)}
        self._rng = Random(scenario.seed)
        self._distrusted_nodes: set[int] = set()
        for attack in self.attacks:
            schedule_attack(environment, attack)
        enrolled_nodes = [index for index, behaviour in enumerate(environment.behaviours) if not behaviour.is_off]
        self._positions = {environment.names[index]: environment.get_position(index) for index in enrolled_nodes}
        self.base_station = self._create_base_station()
        if scenario.everyday:
            attacked_nodes = {attack.node for attack in self.attacks}
            honest_nodes = [index for index in enrolled_nodes if index not in attacked_nodes]
            relays = set(self.router.parents.values())
            BenignEventPlanner(environment, honest_nodes, scenario.rounds).schedule_events(relays)

    def _create_base_station(self) -> BaseStation:
        base_station = BaseStation(ROUND_SECONDS, format_clock_time)
        for name, position in self._positions.items():
            base_station.enrol_node(name, position=position)
        base_station.poll_events(self.now)
        return base_station

    def _restart_gateway(self) -> None:
        """Restore a new base station from the stored baselines. Every node joins again."""
        snapshots = json.dumps({name: self.base_station.create_snapshot(name) for name in self._positions})
        self.base_station = self._create_base_station()
        for name, snapshot in json.loads(snapshots).items():
            self.base_station.restore_snapshot(name, snapshot, self.now)
        for node in self._nodes:
            node.session_start = self.now
            node.counter = 0

    @property
    def now(self) -> float:
        return self.environment.round_index * ROUND_SECONDS

    @defer_garbage_collection()
    def run(self, round_count: int | None = None) -> SimulationResult:
        """Run `round_count` more rounds, by default to the scenario's end, and score all rounds so far."""
        if round_count is None:
            round_count = self.scenario.rounds - self.environment.round_index
        for _ in range(round_count):
            self._run_round()
        return score_run(self.scenario, self.environment.names, self.attacks, self.events, ROUND_SECONDS)

    def _run_round(self) -> None:
        environment = self.environment
        start_time = self.now
        was_gateway_down = environment.is_gateway_down
        environment.advance_round()
        self.router.repair_routes(self._distrusted_nodes)
        senders, headers, messages = self._generate_messages(start_time)
        self.on_send(messages)
        digests = {sender: digest for sender, (_, digest, _) in zip(senders, headers, strict=True)}
        headers += map(self._forge_header, environment.forged_packets)
        watchers = [node.watcher for node in self._nodes]
        for packet_index, receiver, rssi in environment.compute_observations(senders):
            name, digest, counter = headers[packet_index]
            watchers[receiver].hear(name, rssi, digest, counter)

        is_delivered = self.router.forward_packets(digests, watchers)
        messages = [message for sender, message in zip(senders, messages, strict=True) if is_delivered[sender]]
        for index, watcher in enumerate(watchers):
            if not environment.behaviours[index].is_off and (report := watcher.close_round()) and is_delivered[index]:
                messages.append((watcher.name, report))
        if not was_gateway_down:
            self._deliver_messages(self.broker(messages))
        elif not environment.is_gateway_down:
            self._restart_gateway()

    def _generate_messages(self, start_time: float) -> tuple[list[int], list[CleartextHeader], list[UplinkMessage]]:
        """Return the sender, header and message of each reading in this round."""
        environment = self.environment
        senders: list[int] = []
        headers: list[CleartextHeader] = []
        messages: list[UplinkMessage] = []
        for index, name in enumerate(environment.names):
            node = self._nodes[index]
            behaviour = environment.behaviours[index]
            if node.boot_count != behaviour.boot_count:
                node = self._nodes[index] = VirtualNode(Watcher(name), behaviour.boot_count, start_time, start_time)
            join_uptime = (node.session_start - node.boot_time) * behaviour.clock_rate
            readings = environment.generate_readings(index)
            for number, values in enumerate(readings, 1):
                node.counter += 1
                node.serial += 1
                digest = self._rng.getrandbits(DIGEST_BITS)
                uptime = (start_time + ROUND_SECONDS * number / len(readings) - node.boot_time) * behaviour.clock_rate
                header = (name, digest, node.counter)
                node.recent_headers.append(header)
                senders.append(index)
                headers.append(header)
                message = AuthenticatedMessage(
                    digest, node.session_start, node.counter, node.serial, uptime, values, join_uptime
                )
                messages.append((name, message))
        return senders, headers, messages

    def _forge_header(self, packet: ForgedPacket) -> CleartextHeader:
        """The attacker tracks its victim's counter. Only watchers receive its packets, never the gateway."""
        name = packet.sender_name
        victim = self._nodes[self._node_indices[name]] if name in self._node_indices else None
        if victim and victim.recent_headers and packet.is_replay:
            return self._rng.choice(victim.recent_headers)
        counter = victim.counter + 1 if victim else self.environment.round_index
        return name, self._rng.getrandbits(DIGEST_BITS), counter

    def _deliver_messages(self, messages: list[UplinkMessage]) -> None:
        base_station = self.base_station
        now = self.now
        for name, payload in messages:
            if isinstance(payload, AuthenticatedMessage):
                base_station.receive_message(name, now, payload)
            else:
                base_station.receive_report(name, payload)
        for event in base_station.poll_events(now):
            self.events.append(event)
            if not isinstance(event, TrustStateChanged):
                continue
            if event.state in DISTRUSTED_STATES:
                self._distrusted_nodes.add(self._node_indices[event.node])
            else:
                self._distrusted_nodes.discard(self._node_indices[event.node])
