"""The parameters of a simulation, and the attacks that they imply."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Literal

from lipgate_errors import InputError
from lipgate_sim.attacks import ATTACK_TYPES, Attack, randomise_attack
from lipgate_sim.model.environment import DEFAULT_NEIGHBOUR_COUNT, Environment

ATTACK_CHOICES = (*ATTACK_TYPES, "mixed", "none")
MAX_NODES = 100_000
MAX_ROUNDS = 1_000_000
MIN_STRENGTH = 0.01
MIN_ATTACK_ROUNDS = 20
MIN_FIRST_ATTACK_ROUND = 40  # after learning has finished
MAX_FIRST_ATTACK_ROUND = 60
NEARBY_NODE_COUNT = 24
SYBIL_RADIO_OFFSET_M = 1


@dataclass(frozen=True)
class Scenario:
    """The field names are the options of `lipgate simulate`, and keys of its JSON output.

    Raises InputError for a value out of range.
    """

    nodes: int = 100
    loss: float = 0.3
    attack: str = "mixed"
    compromised: float = 0.1  # fraction of the radios
    seed: int = 0
    rounds: int = 200
    strength: float | Literal["random"] | None = None  # in the attack's `strength_unit`
    neighbours: float = DEFAULT_NEIGHBOUR_COUNT
    everyday: bool = True  # whether to schedule benign events

    def __post_init__(self) -> None:
        if self.attack not in ATTACK_CHOICES:
            raise InputError(f"attack {self.attack!r} is not one of {', '.join(ATTACK_CHOICES)}")
        ranges: dict[str, tuple[float, float]] = {
            "nodes": (2, MAX_NODES),
            "loss": (0, 0.95),
            "compromised": (0, 0.9),
            "seed": (0, 1 << 63),
            "rounds": (1 if self.attack == "none" else MIN_FIRST_ATTACK_ROUND + MIN_ATTACK_ROUNDS, MAX_ROUNDS),
            "neighbours": (1, 32),
        }
        if self.strength not in (None, "random"):
            if self.attack not in ATTACK_TYPES:
                raise InputError(f"attack {self.attack} has no strength; name one attack, or give the strength random")
            ranges["strength"] = (MIN_STRENGTH, ATTACK_TYPES[self.attack].max_strength)
        for name, (min_value, max_value) in ranges.items():
            if not min_value <= getattr(self, name) <= max_value:
                raise InputError(f"{name} must be from {min_value} to {max_value}, not {getattr(self, name)}")


def plan_attacks(scenario: Scenario, environment: Environment, relays: Collection[int]) -> list[Attack]:
    """Return one attack for each hostile radio. `drop` compromises only `relays`.

    A keyless attacker replaces a node, which is switched off here, and uses the name of the nearest remaining one.
    """
    rng = environment.rng
    attack_count = 0 if scenario.attack == "none" else round(scenario.compromised * scenario.nodes)
    kinds = cycle(rng.permutation(list(ATTACK_TYPES)).tolist() if scenario.attack == "mixed" else [scenario.attack])
    # With 200 rounds, attacks start in rounds 60 to 89.
    first_round = max(MIN_FIRST_ATTACK_ROUND, min(3 * scenario.rounds // 10, MAX_FIRST_ATTACK_ROUND))
    start_window_rounds = max(3 * (scenario.rounds - first_round) // 14, 1)
    available = dict.fromkeys(rng.permutation(scenario.nodes).tolist())  # an ordered set
    attacks: list[Attack] = []
    while len(attacks) < attack_count and available:
        kind = next(kinds)
        attack_type = ATTACK_TYPES[kind]
        node = next((node for node in available if kind != "drop" or node in relays), None)
        if node is None:
            if scenario.attack == "drop":
                break
            continue
        del available[node]
        start_round = first_round + int(rng.integers(0, start_window_rounds))
        attack = Attack(kind, node, start_round, attack_type.default_strength)
        if scenario.strength == "random":
            attack = randomise_attack(environment, attack)
        elif scenario.strength:
            attack = replace(attack, strength=scenario.strength)
        nearest_nodes = environment.find_nearest_nodes(environment.positions[node], NEARBY_NODE_COUNT)
        nearby = [other for other in nearest_nodes if other in available]
        if attack_type.is_keyless:
            if nearby:
                del available[nearby[0]]
                environment.behaviours[node].is_off = True
                attacks.append(replace(attack, node=nearby[0], radio=node))
        elif kind == "sybil":
            group = [node, *nearby][: max(1, min(round(attack.strength), attack_count - len(attacks)))]
            radio = environment.add_radio_near(environment.positions[group].mean(axis=0), SYBIL_RADIO_OFFSET_M)
            for member in group:
                available.pop(member, None)
                attacks.append(replace(attack, node=member, radio=radio))
        else:
            attacks.append(attack)
    colluders = frozenset(attack.node for attack in attacks if not attack.is_keyless)
    return [replace(attack, colluders=colluders) for attack in attacks]
