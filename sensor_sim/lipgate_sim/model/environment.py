"""One floor of a building: the nodes' positions, measurements and behaviour, and the packets that each receives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil, pi, sin, sqrt
from typing import NamedTuple

import numpy as np

from lipgate_gateway.comdet import Position
from lipgate_sim.model.radio_channel import FloatArray, IndexArray, RadioChannel

GRID_SPACING_M = 6.0
MAX_GRID_JITTER = 0.35  # fraction of the spacing
DEFAULT_NEIGHBOUR_COUNT = 16
SHADOWING_AREA_GAIN = 1.15  # shadowing enlarges the mean area in radio range
PLACEMENT_ATTEMPTS = 16
NO_NODE = -1

ROUNDS_PER_DAY = 1440
MEAN_TEMPERATURE_C = 21
TEMPERATURE_BIAS_STD_C = 0.5
MEAN_DAILY_AMPLITUDE_C = 2
DAILY_AMPLITUDE_STD_C = 0.3
INITIAL_DRIFT_STD_C = 0.25
DRIFT_STEP_STD_C = 0.02
DRIFT_TIME_CONSTANT_ROUNDS = 300
TEMPERATURE_NOISE_STD_C = 0.03
MEAN_HUMIDITY_RH = 48
RH_PER_DEGREE = 2
HUMIDITY_NOISE_STD_RH = 0.1

type Script = Iterator[None]  # modifies the environment, and yields once per round


@dataclass(slots=True)
class NodeBehaviour:
    """The defaults describe an honest node."""

    radio: int  # index in the channel; differs from the node's index after a move
    gain_db: float = 0.0
    temperature_offset: float = 0.0
    humidity_offset: float = 0.0
    has_climate_sensor: bool = True  # without one, it sends beacons while `event_values` is empty
    event_values: dict[str, float] = field(default_factory=dict)  # added to each reading
    message_rate: float = 1.0  # readings per round
    clock_rate: float = 1.0
    drop_fraction: float = 0.0  # of the packets that it should forward
    is_off: bool = False
    is_duty_cycled: bool = False  # it is off between its readings, so it never relays
    boot_count: int = 0
    is_compromised: bool = False  # it then reports its colluders as if they behaved normally
    false_reports_db: dict[int, float] = field(default_factory=dict)  # added to the RSSI of each victim
    message_credit: float = 0.0  # the fraction of a reading that is carried into the next round


class ForgedPacket(NamedTuple):
    """A packet that a radio without a key sends in this round."""

    radio: int
    sender_name: str
    is_replay: bool  # a copy of one of that node's packets, as opposed to a fabricated one


class Environment:
    """Nodes are indices into `names`."""

    def __init__(
        self,
        node_count: int,
        loss: float,
        seed: int,
        neighbour_count: float = DEFAULT_NEIGHBOUR_COUNT,
        name_prefix: str = "n",
    ) -> None:
        self.rng, channel_rng, self._weather_rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(3))
        self.loss = loss
        self.round_index = 0
        self.names = [f"{name_prefix}{number:0{len(str(node_count))}}" for number in range(1, node_count + 1)]
        rows, columns = np.divmod(np.arange(node_count), ceil(sqrt(node_count)))
        cells = np.stack([columns, rows], axis=1)
        jitter = self.rng.uniform(-MAX_GRID_JITTER, MAX_GRID_JITTER, (node_count, 2))
        self.positions: FloatArray = GRID_SPACING_M * (cells + 0.5 + jitter)
        self.floor_size: FloatArray = GRID_SPACING_M * (cells.max(axis=0) + 1.0)
        range_m = GRID_SPACING_M * sqrt((neighbour_count + 1) / pi / SHADOWING_AREA_GAIN)
        self.channel = RadioChannel(self.positions, range_m, loss, channel_rng)
        self.channel.advance_round()
        self.behaviours = [NodeBehaviour(radio) for radio in range(node_count)]
        self.heating_offsets = np.zeros(node_count)  # °C, from real events
        self.is_gateway_down = False
        self.forged_packets: list[ForgedPacket] = []
        self.temperatures: list[float] = []
        self.humidities: list[float] = []
        self._scripts: list[tuple[int | None, Script]] = []
        self._temperature_biases = self._weather_rng.normal(0, TEMPERATURE_BIAS_STD_C, node_count)
        self._daily_amplitudes = self._weather_rng.normal(MEAN_DAILY_AMPLITUDE_C, DAILY_AMPLITUDE_STD_C, node_count)
        self._temperature_drifts = self._weather_rng.normal(0, INITIAL_DRIFT_STD_C, node_count)
        self._day_phase_rounds = self._weather_rng.uniform(0, ROUNDS_PER_DAY)

    def get_position(self, node: int) -> Position:
        """Return the position at which `node` is enrolled, to 0.1 m."""
        x, y = self.positions[node].tolist()
        return round(x, 1), round(y, 1), 0.0

    def find_nearest_nodes(self, point: FloatArray, count: int) -> list[int]:
        distances = np.hypot(*(self.positions - point).T)
        nodes = np.argpartition(distances, count)[:count] if count < len(distances) else np.arange(len(distances))
        return sorted(nodes.tolist(), key=distances.__getitem__)

    def list_neighbours(self, node: int, margin_db: float = 0.0) -> list[int]:
        """Return the nodes that receive `node`'s original position `margin_db` above sensitivity, strongest first."""
        channel = self.channel
        links = channel.get_outgoing_links(node)
        rssi = channel.mean_rssi[links >> 1]
        is_neighbour = (rssi >= channel.sensitivity + margin_db) & (channel.target[links] < len(self.names))
        neighbours: list[int] = channel.target[links[is_neighbour]][np.argsort(-rssi[is_neighbour])].tolist()
        return neighbours

    def add_radio_near(self, point: FloatArray, distance_m: float) -> int:
        """Add a radio at `distance_m` from `point`, within the floor if possible, and return its index."""
        for angle in self.rng.uniform(0, 2 * pi, PLACEMENT_ATTEMPTS):
            position = point + distance_m * np.array([np.cos(angle), np.sin(angle)])
            if (position >= 0).all() and (position <= self.floor_size).all():
                break
        return self.channel.add_radios(position[None])

    def schedule_script(self, script: Script, start_round: int = 0, node: int | None = None) -> None:
        """Run `script` from `start_round` until it ends, or until `cancel_scripts(node)`."""

        def run_after_delay() -> Script:
            while self.round_index < start_round:
                yield
            yield from script

        self._scripts.append((node, run_after_delay()))

    def cancel_scripts(self, node: int) -> None:
        self._scripts = [(owner, script) for owner, script in self._scripts if owner != node]

    def advance_round(self) -> None:
        self.round_index += 1
        self.forged_packets = []
        self._scripts = [(owner, script) for owner, script in self._scripts if next(script, StopIteration) is None]
        self.channel.advance_round()
        self._sample_weather()

    def _sample_weather(self) -> None:
        rng = self._weather_rng
        node_count = len(self.names)
        biases = self._temperature_biases
        drifts = self._temperature_drifts
        drifts += rng.normal(0, DRIFT_STEP_STD_C, node_count) - drifts / DRIFT_TIME_CONSTANT_ROUNDS
        daily_cycle = sin(2 * pi * (self.round_index + self._day_phase_rounds) / ROUNDS_PER_DAY)
        changes = self._daily_amplitudes * daily_cycle + drifts + self.heating_offsets
        temperatures = MEAN_TEMPERATURE_C + biases + changes + rng.normal(0, TEMPERATURE_NOISE_STD_C, node_count)
        humidities = MEAN_HUMIDITY_RH - RH_PER_DEGREE * (biases + changes)
        humidities += rng.normal(0, HUMIDITY_NOISE_STD_RH, node_count)
        self.temperatures = np.round(temperatures, 2).tolist()
        self.humidities = np.round(humidities.clip(0, 100), 1).tolist()

    def generate_readings(self, node: int) -> list[dict[str, float]]:
        """Return the readings that `node` sends in this round; an empty one is a beacon. Call it once per round."""
        behaviour = self.behaviours[node]
        if behaviour.is_off:
            return []
        count, behaviour.message_credit = divmod(behaviour.message_credit + behaviour.message_rate, 1)
        if not behaviour.has_climate_sensor:
            return [behaviour.event_values] * int(count)
        values = {
            "temperature": self.temperatures[node] + behaviour.temperature_offset,
            "humidity": self.humidities[node] + behaviour.humidity_offset,
        }
        return [values | behaviour.event_values if behaviour.event_values else values] * int(count)

    def compute_observations(self, senders: list[int]) -> Iterator[tuple[int, int, int]]:
        """Return `(packet index, receiving node, RSSI)` for each reception, as falsified by compromised nodes.

        The packets are one from each of `senders`, followed by `forged_packets`.
        """
        behaviours = self.behaviours
        radios = [behaviours[node].radio for node in senders] + [packet.radio for packet in self.forged_packets]
        gains_db = [behaviours[node].gain_db for node in senders] + [0.0] * len(self.forged_packets)
        packets, receiving_radios, rssi = self.channel.compute_receptions(np.array(radios, np.intp), np.array(gains_db))
        nodes_by_radio = np.full(len(self.channel.positions), NO_NODE)
        active_nodes = [node for node, behaviour in enumerate(behaviours) if not behaviour.is_off]
        nodes_by_radio[[behaviours[node].radio for node in active_nodes]] = active_nodes
        receivers = nodes_by_radio[receiving_radios]
        order = np.flatnonzero(receivers != NO_NODE)
        # Grouping by receiver improves cache locality, and 16-bit keys select NumPy's radix sort.
        order = order[np.argsort(receivers[order].astype(np.uint16), kind="stable")]
        packets = packets[order]
        receivers = receivers[order]
        rssi = rssi[order]
        packet_senders = np.array(senders + [NO_NODE] * len(self.forged_packets), np.intp)
        self._falsify_observations(packet_senders[packets], receivers, rssi)
        return zip(packets.tolist(), receivers.tolist(), rssi.tolist(), strict=True)

    def _falsify_observations(self, senders: IndexArray, receivers: IndexArray, rssi: IndexArray) -> None:
        is_compromised = np.array([behaviour.is_compromised for behaviour in self.behaviours])
        has_victims = np.array([bool(behaviour.false_reports_db) for behaviour in self.behaviours])
        is_candidate = is_compromised[receivers] & (senders != NO_NODE)
        for index in np.flatnonzero(is_candidate & (has_victims[receivers] | is_compromised[senders])).tolist():
            sender = int(senders[index])
            receiver = int(receivers[index])
            false_reports_db = self.behaviours[receiver].false_reports_db
            if sender in false_reports_db:
                rssi[index] += round(false_reports_db[sender])
            elif is_compromised[sender] and (link := self.channel.find_link(sender, receiver)) is not None:
                rssi[index] = round(self.channel.rssi[link])


def wait_rounds(round_count: int) -> Script:
    for _ in range(round_count):
        yield


def repeat_each_round(action: Callable[[], object]) -> Script:
    while True:
        action()
        yield
