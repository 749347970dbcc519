"""The attacks. Each is a script that changes a compromised node's behaviour, or sends packets without a key."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from lipgate_sim.model.environment import (
    RH_PER_DEGREE,
    Environment,
    ForgedPacket,
    Script,
    repeat_each_round,
    wait_rounds,
)

ROUNDS_PER_HOUR = 60
ATTACKER_DISTANCE_M = 4
REPROGRAM_DOWNTIME_ROUNDS = 10
FALSE_REPORT_DB = 8.0
MIN_VICTIM_MARGIN_DB = 2
ON_ROUNDS = 6
CYCLE_ROUNDS = 18
ON_OFF_DB_PER_DEGREE = 3
RANDOM_FACTOR_RANGE = (0.5, 2.0)  # of the default strength and the default false report
RANDOM_ON_ROUNDS_RANGE = (2, 12)
MATCHING_HUMIDITY_PROBABILITY = 0.5


@dataclass(frozen=True)
class Attack:
    kind: str  # a key of ATTACK_TYPES
    node: int  # the compromised node or, for a keyless attack, the one whose name is used
    start_round: int
    strength: float
    colluders: Collection[int] = ()  # all compromised nodes
    radio: int | None = None  # the attacker's own
    sign: float | None = None  # of the change; None draws it at random
    on_rounds: int = ON_ROUNDS  # in each CYCLE_ROUNDS, for `on-off`
    false_report_db: float = FALSE_REPORT_DB
    matches_humidity: bool = False  # whether a falsified temperature comes with the humidity that it implies

    @property
    def is_keyless(self) -> bool:
        return ATTACK_TYPES[self.kind].is_keyless


def _draw_sign(environment: Environment) -> float:
    return 1.0 if environment.rng.random() < 0.5 else -1.0


def _get_sign(environment: Environment, attack: Attack) -> float:
    return attack.sign or _draw_sign(environment)


def _set_temperature_offset(environment: Environment, attack: Attack, degrees: float) -> None:
    behaviour = environment.behaviours[attack.node]
    behaviour.temperature_offset = degrees
    behaviour.humidity_offset = -RH_PER_DEGREE * degrees if attack.matches_humidity else 0.0


def _send_forged_packets(environment: Environment, attack: Attack, *, is_replay: bool) -> Script:
    """Send a mean of `attack.strength` packets per round."""
    packet = ForgedPacket(_ensure_radio(environment, attack), environment.names[attack.node], is_replay)
    credit = 0.0
    while True:
        packet_count, credit = divmod(credit + attack.strength, 1)
        environment.forged_packets += [packet] * int(packet_count)
        yield


def _ensure_radio(environment: Environment, attack: Attack) -> int:
    if attack.radio is not None:
        return attack.radio
    return environment.add_radio_near(environment.positions[attack.node], ATTACKER_DISTANCE_M)


def offset_temperature(environment: Environment, attack: Attack) -> Script:
    _set_temperature_offset(environment, attack, _get_sign(environment, attack) * attack.strength)
    yield


def drift_temperature(environment: Environment, attack: Attack) -> Script:
    step = _get_sign(environment, attack) * attack.strength / ROUNDS_PER_HOUR
    for degrees in count(step, step):
        _set_temperature_offset(environment, attack, degrees)
        yield


def move_node(environment: Environment, attack: Attack) -> Script:
    radio = environment.add_radio_near(environment.positions[attack.node], attack.strength)
    environment.behaviours[attack.node].radio = radio
    yield


def change_power(environment: Environment, attack: Attack) -> Script:
    environment.behaviours[attack.node].gain_db = _get_sign(environment, attack) * attack.strength
    yield


def flood_messages(environment: Environment, attack: Attack) -> Script:
    environment.behaviours[attack.node].message_rate = attack.strength
    yield


def drop_packets(environment: Environment, attack: Attack) -> Script:
    environment.behaviours[attack.node].drop_fraction = attack.strength
    yield


def reprogram_node(environment: Environment, attack: Attack) -> Script:
    """Go silent during flashing, then reboot with a higher or lower message rate."""
    behaviour = environment.behaviours[attack.node]
    behaviour.is_off = True
    yield from wait_rounds(REPROGRAM_DOWNTIME_ROUNDS)
    behaviour.is_off = False
    behaviour.boot_count += 1
    behaviour.message_rate = attack.strength ** _get_sign(environment, attack)


def replay_packets(environment: Environment, attack: Attack) -> Script:
    return _send_forged_packets(environment, attack, is_replay=True)


def impersonate_node(environment: Environment, attack: Attack) -> Script:
    return _send_forged_packets(environment, attack, is_replay=False)


def create_sybil_identity(environment: Environment, attack: Attack) -> Script:
    """Move the key to the attacker's radio, which may hold other keys, and also send under a fabricated name."""
    radio = environment.behaviours[attack.node].radio = _ensure_radio(environment, attack)
    packet = ForgedPacket(radio, f"ghost-{environment.names[attack.node]}", is_replay=False)
    yield from repeat_each_round(lambda: environment.forged_packets.append(packet))


def send_false_reports(environment: Environment, attack: Attack) -> Script:
    """Target the honest neighbours with the most colluding witnesses. All colluders report the same direction."""

    def compute_colluder_fraction(victim: int) -> float:
        witnesses = environment.list_neighbours(victim)
        return sum(witness in attack.colluders for witness in witnesses) / len(witnesses)

    channel = environment.channel
    links = channel.get_outgoing_links(attack.node)
    reachable = channel.target[links[channel.rssi[links] >= channel.sensitivity + MIN_VICTIM_MARGIN_DB]]
    candidates = [
        node for node in environment.list_neighbours(attack.node) if node in reachable and node not in attack.colluders
    ]
    victims = sorted(candidates, key=compute_colluder_fraction, reverse=True)[: round(attack.strength)]
    environment.behaviours[attack.node].false_reports_db = {
        victim: attack.false_report_db if victim % 2 else -attack.false_report_db for victim in victims
    }
    yield


def attack_intermittently(environment: Environment, attack: Attack) -> Script:
    """Change either the power or the temperature, for `attack.on_rounds` in each cycle."""
    behaviour = environment.behaviours[attack.node]
    changes_power = _draw_sign(environment) > 0
    amplitude = _get_sign(environment, attack) * attack.strength
    while True:
        behaviour.gain_db = amplitude if changes_power else 0.0
        _set_temperature_offset(environment, attack, 0.0 if changes_power else amplitude / ON_OFF_DB_PER_DEGREE)
        yield from wait_rounds(attack.on_rounds)
        behaviour.gain_db = 0.0
        _set_temperature_offset(environment, attack, 0.0)
        yield from wait_rounds(CYCLE_ROUNDS - attack.on_rounds)


class AttackType(NamedTuple):
    create_script: Callable[[Environment, Attack], Script]
    default_strength: float
    max_strength: float
    strength_unit: str
    is_keyless: bool = False


# The keys are the values of `--attack`.
ATTACK_TYPES = {
    "falsify": AttackType(offset_temperature, 2, 1000, "°C"),
    "drift": AttackType(drift_temperature, 2, 1000, "°C per hour"),
    "move": AttackType(move_node, 10, 1000, "metres"),
    "power": AttackType(change_power, 6, 60, "dB"),
    "flood": AttackType(flood_messages, 3, 100, "times its rate"),
    "drop": AttackType(drop_packets, 0.7, 1, "fraction of packets"),
    "reprogram": AttackType(reprogram_node, 2, 100, "times faster or slower"),
    "replay": AttackType(replay_packets, 1, 100, "packets per round", is_keyless=True),
    "sybil": AttackType(create_sybil_identity, 3, 100, "keys on one radio"),
    "impersonate": AttackType(impersonate_node, 1, 100, "packets per round", is_keyless=True),
    "slander": AttackType(send_false_reports, 3, 32, "victims per attacker"),
    "on-off": AttackType(attack_intermittently, 6, 60, "dB, or thirds of a °C"),
}


def randomise_attack(environment: Environment, attack: Attack) -> Attack:
    """Draw the strength, duty cycle and false report log-uniformly, and whether the humidity matches."""

    def draw_log_uniform(low: float, high: float) -> float:
        return float(low * (high / low) ** environment.rng.random())

    attack_type = ATTACK_TYPES[attack.kind]
    return replace(
        attack,
        strength=min(attack_type.default_strength * draw_log_uniform(*RANDOM_FACTOR_RANGE), attack_type.max_strength),
        on_rounds=round(draw_log_uniform(*RANDOM_ON_ROUNDS_RANGE)),
        false_report_db=FALSE_REPORT_DB * draw_log_uniform(*RANDOM_FACTOR_RANGE),
        matches_humidity=environment.rng.random() < MATCHING_HUMIDITY_PROBABILITY,
    )


def schedule_attack(environment: Environment, attack: Attack) -> None:
    def run_attack() -> Script:
        environment.behaviours[attack.node].is_compromised |= not attack.is_keyless
        yield from ATTACK_TYPES[attack.kind].create_script(environment, attack)

    environment.schedule_script(run_attack(), attack.start_round, attack.node)
