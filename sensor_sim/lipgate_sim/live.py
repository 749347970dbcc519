"""A fleet in real time: real node logic, keys and MQTT connections, over a simulated channel, mesh and climate."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.node import Node
from lipgate_link.protocol.header import (
    HEADER_PREFIX,
    PROTOCOL_VERSION,
    PacketKind,
    compute_packet_digest,
    encode_session_address,
    parse_header,
)
from lipgate_link.protocol.messages import StreamOutcome
from lipgate_link.transports.mqtt import DeviceMqttTransport
from lipgate_sim.attacks import ATTACK_TYPES, Attack, schedule_attack
from lipgate_sim.model.environment import Environment, ForgedPacket, NodeBehaviour
from lipgate_sim.model.routing import MeshRouter

MIN_LIVE_NODES = 2
MAX_LIVE_NODES = 250  # each has its own connection
MIN_ROUND_SECONDS = 0.02
MAX_ROUND_SECONDS = 86400
POLL_INTERVAL_S = 0.04
FORGED_BODY_BYTES = 32
CONCLUSIVE_GAIN_DB = 12.0  # a power increase that no battery explains
OVERHEARD_PACKET_KINDS = (PacketKind.READING, PacketKind.BEACON)
LOSSY_PACKET_KINDS = (*OVERHEARD_PACKET_KINDS, PacketKind.REPORT)


class LiveFleet:
    """Enrol `create_devices()` at a gateway with the same `round_seconds`, then call `start`. Thread-safe.

    The gateway sees an attack only through the nodes' packets. `on_outcome(name, outcome)` reports the end of each
    `say`. Raises InputError for an argument out of range, or an unknown node or attack.
    """

    def __init__(
        self,
        node_count: int = 20,
        round_seconds: float = 0.4,
        *,
        loss: float = 0.1,
        seed: int = 0,
        neighbour_count: float = 24,
        name_prefix: str = "n",
        on_outcome: Callable[[str, StreamOutcome], object] = lambda _name, _outcome: None,
    ) -> None:
        if not MIN_LIVE_NODES <= node_count <= MAX_LIVE_NODES:
            raise InputError(f"a live fleet has {MIN_LIVE_NODES} to {MAX_LIVE_NODES} nodes, not {node_count}")
        if not MIN_ROUND_SECONDS <= round_seconds <= MAX_ROUND_SECONDS:
            raise InputError(f"a live round must last from {MIN_ROUND_SECONDS} s to a day, not {round_seconds}")
        self.environment = Environment(node_count, loss, seed, neighbour_count, name_prefix)
        self.router = MeshRouter(self.environment)
        self.names = self.environment.names
        self.positions = {name: self.environment.get_position(index) for index, name in enumerate(self.names)}
        self.round_seconds = round_seconds
        self.attacks: list[Attack] = []
        self.start_time = 0.0  # by `time.monotonic`
        self._on_outcome = on_outcome
        self._keys = {name: generate_key() for name in self.names}
        self._is_delivered = [True] * node_count  # in the current round
        self._bundles: list[Bundle] = []
        self._nodes: list[Node] = []
        self._transports: list[DeviceMqttTransport] = []
        self._boot_counts = [0] * node_count
        self._last_packets: dict[str, bytes] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="fleet", daemon=True)

    def create_devices(self, grants: Mapping[str, str] | None = None) -> list[DeviceRecord]:
        return [
            DeviceRecord(name, "node", self._keys[name], dict(grants or {}), position=self.positions[name])
            for name in self.names
        ]

    def create_bundles(self, broker_url: str, topic_prefix: str = "lipgate") -> list[Bundle]:
        """Return credentials with the keys of `create_devices()`."""
        return [Bundle(name, "node", self._keys[name], (broker_url,), topic_prefix) for name in self.names]

    def start(self, bundles: Sequence[Bundle], timeout: float = 20.0) -> None:
        """Connect each of `names` with its bundle. Raises ResourceError unless all connect within `timeout` seconds."""
        bundles_by_name = {bundle.name: bundle for bundle in bundles}
        self._bundles = [bundles_by_name[name] for name in self.names]
        self._nodes = [Node(bundle, time.monotonic(), round_seconds=self.round_seconds) for bundle in self._bundles]
        self._transports = [
            DeviceMqttTransport(bundle, partial(self._receive_packet, index))
            for index, bundle in enumerate(self._bundles)
        ]
        for transport in self._transports:
            transport.start()
        deadline = time.monotonic() + timeout
        for transport in self._transports:
            if not transport.connected.wait(max(deadline - time.monotonic(), 0)):
                self.close()
                raise ResourceError(transport.error_message)
        self.start_time = time.monotonic()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        for transport in self._transports:
            transport.close()

    @property
    def compromised(self) -> list[str]:
        """The names of the compromised nodes. This is ground truth, which the gateway must not be given."""
        with self._lock:
            return sorted({self.names[attack.node] for attack in self.attacks if not attack.is_keyless})

    def capture(self, name: str, kind: str = "power", strength: float | None = None) -> None:
        """Start an attack in the next round. A keyless attack (replay, impersonate) only uses the node's name.

        `power` always raises the power, by default so far that the evidence is conclusive.
        """
        if kind not in ATTACK_TYPES:
            raise InputError(f"attack {kind[:40]!r} is not one of {', '.join(ATTACK_TYPES)}")
        with self._lock:
            index = self._get_node_index(name)
            if not any(attack.node == index and attack.kind == kind for attack in self.attacks):
                is_power = kind == "power"
                strength = strength or (CONCLUSIVE_GAIN_DB if is_power else ATTACK_TYPES[kind].default_strength)
                start_round = self.environment.round_index + 1
                self.launch_attack(Attack(kind, index, start_round, strength, {index}, sign=1 if is_power else None))

    def launch_attack(self, attack: Attack) -> None:
        with self._lock:
            self.attacks.append(attack)
            schedule_attack(self.environment, attack)

    def recover(self, name: str) -> None:
        """End the node's attacks and restore its position. Only the gateway's operator can end its quarantine."""
        with self._lock:
            index = self._get_node_index(name)
            self.attacks = [attack for attack in self.attacks if attack.node != index]
            self.environment.cancel_scripts(index)
            behaviours = self.environment.behaviours
            behaviours[index] = NodeBehaviour(index, boot_count=behaviours[index].boot_count)

    def say(self, name: str, to: str, pcm: bytes, rate: int, *, priority: str = "normal", caption: str = "") -> int:
        """Send mono 16-bit `pcm` from the node, without blocking. Return the `stream_id` of the later outcome."""
        with self._lock:
            index = self._get_node_index(name)
            node = self._nodes[index]
            now = time.monotonic()
            stream_id = node.start_stream(to, rate, now, priority=priority, caption=caption)
            node.write_audio(stream_id, pcm, now, is_last=True)
            self._flush_packets(index)
            return stream_id

    def cancel_speech(self, name: str, stream_id: int) -> None:
        """End a stream that `say` started, unless it has already ended."""
        with self._lock:
            index = self._get_node_index(name)
            self._nodes[index].cancel_stream(stream_id)
            self._flush_packets(index)

    def _get_node_index(self, name: str) -> int:
        if name not in self.positions:
            raise InputError(f"the fleet has no node {name[:40]!r}")
        return self.names.index(name)

    def _receive_packet(self, index: int, packet: bytes) -> None:
        with self._lock:
            events = self._nodes[index].receive(packet, time.monotonic())
            self._flush_packets(index)
        self._notify_outcomes(index, events)

    def _notify_outcomes(self, index: int, events: Sequence[object]) -> None:
        for event in events:
            if isinstance(event, StreamOutcome):
                self._on_outcome(self.names[index], event)

    def _run_loop(self) -> None:
        next_round_time = self.start_time
        while True:
            now = time.monotonic()
            with self._lock:
                if now >= next_round_time:
                    next_round_time += self.round_seconds * (1 + (now - next_round_time) // self.round_seconds)
                    self._run_round(now)
                events_by_node = [self._poll_node(index, now) for index in range(len(self._nodes))]
            for index, events in enumerate(events_by_node):
                self._notify_outcomes(index, events)
            if self._closed.wait(min(POLL_INTERVAL_S, max(next_round_time - time.monotonic(), 0))):
                return

    def _poll_node(self, index: int, now: float) -> Sequence[object]:
        if self.environment.behaviours[index].is_off:
            return []
        events = self._nodes[index].poll(now)
        self._flush_packets(index)
        return events

    def _run_round(self, now: float) -> None:
        environment = self.environment
        environment.advance_round()
        self.router.repair_routes()
        for index, behaviour in enumerate(environment.behaviours):
            if behaviour.boot_count != self._boot_counts[index]:
                self._boot_counts[index] = behaviour.boot_count
                period = self.round_seconds / min(behaviour.message_rate, 1)
                self._nodes[index] = Node(self._bundles[index], now, round_seconds=period)
            for values in environment.generate_readings(index):
                self._nodes[index].read(values, now)
        outgoing = [(index, packet) for index, node in enumerate(self._nodes) for packet in node.outgoing()]
        overheard = [
            (index, packet) for index, packet in outgoing if parse_header(packet).kind in OVERHEARD_PACKET_KINDS
        ]
        self._last_packets.update((self.names[index], packet) for index, packet in overheard)
        packets = [packet for _, packet in overheard]
        packets += map(self._forge_packet, environment.forged_packets)
        for packet_index, receiver, rssi in environment.compute_observations([index for index, _ in overheard]):
            self._nodes[receiver].overhear(packets[packet_index], rssi)
        digests = {index: compute_packet_digest(packet) for index, packet in overheard}
        watchers = [node.watcher for node in self._nodes if node.watcher]
        self._is_delivered = self.router.forward_packets(digests, watchers)
        for index, packet in outgoing:
            self._publish_packet(index, packet)

    def _flush_packets(self, index: int) -> None:
        for packet in self._nodes[index].outgoing():
            self._publish_packet(index, packet)

    def _publish_packet(self, index: int, packet: bytes) -> None:
        """Readings, beacons and reports are lost if the node's route fails in this round."""
        is_lost = not self._is_delivered[index] and parse_header(packet).kind in LOSSY_PACKET_KINDS
        if not (is_lost or self.environment.behaviours[index].is_off):
            self._transports[index].send(packet)

    def _forge_packet(self, forgery: ForgedPacket) -> bytes:
        last_packet = self._last_packets.get(forgery.sender_name)
        if last_packet and forgery.is_replay:
            return last_packet
        counter = parse_header(last_packet).counter if last_packet else self.environment.round_index
        prefix = HEADER_PREFIX.pack(PROTOCOL_VERSION, PacketKind.READING, counter)
        return prefix + encode_session_address(forgery.sender_name) + os.urandom(FORGED_BODY_BYTES)
