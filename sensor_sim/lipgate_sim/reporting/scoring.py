"""Scores the base station's events against the attacks that the simulator ran."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf
from statistics import median
from typing import Any

from lipgate_gateway.comdet import DISTRUSTED_STATES, ComDetEvent, IntruderAlarm, TrustStateChanged
from lipgate_sim.attacks import Attack
from lipgate_sim.scenario import Scenario


@dataclass(frozen=True)
class DetectionResult:
    node: str
    attack: str
    start_round: int
    detection_round: int | None = None  # None if the attack was missed
    reason: str = ""


@dataclass(frozen=True)
class SimulationResult:
    scenario: Scenario
    detections: list[DetectionResult]  # one for each attack
    honest_names: list[str]
    false_positives: list[TrustStateChanged]  # the first loss of trust of each node that was honest at the time
    state_changes: list[TrustStateChanged]
    alarms: list[IntruderAlarm]
    round_seconds: float

    @property
    def detection_delays(self) -> list[int]:
        """In rounds, for the attacks that were detected."""
        return [
            detection.detection_round - detection.start_round
            for detection in self.detections
            if detection.detection_round is not None
        ]

    @property
    def distrusted_fraction(self) -> float:
        """The fraction of the honest nodes' time for which they were suspect or quarantined."""
        honest_names = set(self.honest_names)
        duration_s = self.scenario.rounds * self.round_seconds
        changes = [change for change in self.state_changes if change.node in honest_names]
        return sum_distrusted_seconds(changes, duration_s) / (duration_s * len(honest_names) or 1)

    def to_summary(self) -> dict[str, Any]:
        """Return the output of `lipgate simulate --json`. The keys are documented."""
        delays = self.detection_delays
        return {
            "scenario": asdict(self.scenario),
            "compromised": len(self.detections),
            "detected": len(delays),
            "honest": len(self.honest_names),
            "falsely_accused": len(self.false_positives),
            "delay": median(delays) if delays else None,
            "longest_delay": max(delays, default=None),
            "attacks": [
                {
                    "node": detection.node,
                    "attack": detection.attack,
                    "start": detection.start_round,
                    "caught": detection.detection_round,
                    "reason": detection.reason,
                }
                for detection in self.detections
            ],
            "false_accusations": [
                {"node": change.node, "state": change.state, "t": change.timestamp, "reasons": change.reasons}
                for change in self.false_positives
            ],
            "intruders": sorted({alarm.node for alarm in self.alarms}),
        }

    def format_text(self) -> str:
        lines = []
        for detection in sorted(self.detections, key=lambda detection: detection.start_round):
            if detection.detection_round is None:
                status = "MISSED"
            else:
                status = (
                    f"detected {detection.detection_round - detection.start_round} rounds later: {detection.reason}"
                )
            lines.append(f"{detection.node}  {detection.attack} from round {detection.start_round}, {status}")
        for change in self.false_positives:
            lines.append(f"{change.node}  FALSE POSITIVE, {change.state}: {'; '.join(change.reasons)}")
        return "\n".join([*lines, self.format_headline()])

    def format_headline(self) -> str:
        delays = self.detection_delays
        headline = f"Detected {len(delays)} of {len(self.detections)} attacks" if self.detections else "No attack"
        if delays:
            headline += f", after a median of {median(delays):g} rounds"
        return f"{headline}. False positives: {len(self.false_positives)} of {len(self.honest_names)} honest nodes."


def sum_distrusted_seconds(state_changes: Sequence[TrustStateChanged], end_time: float) -> float:
    """Return the total time, over all nodes, for which they were suspect or quarantined before `end_time`."""
    start_times: dict[str, float] = {}
    total_seconds = 0.0
    for change in state_changes:
        if change.state in DISTRUSTED_STATES:
            start_times.setdefault(change.node, change.timestamp)
        else:
            total_seconds += change.timestamp - start_times.pop(change.node, change.timestamp)
    return total_seconds + sum(end_time - start_time for start_time in start_times.values())


def score_run(
    scenario: Scenario, names: list[str], attacks: list[Attack], events: Sequence[ComDetEvent], round_seconds: float
) -> SimulationResult:
    """Timestamps count from the start of the run. A loss of trust before a node's attack is a false positive."""
    state_changes = [event for event in events if isinstance(event, TrustStateChanged)]
    alarms = [event for event in events if isinstance(event, IntruderAlarm)]
    compromise_rounds = {names[attack.node]: attack.start_round for attack in attacks if not attack.is_keyless}
    # For each name, the round and reason of each event.
    trust_losses: dict[str, list[tuple[float, str]]] = defaultdict(list)
    intrusions: dict[str, list[tuple[float, str]]] = defaultdict(list)
    false_positives: dict[str, TrustStateChanged] = {}
    for change in state_changes:
        if change.state in DISTRUSTED_STATES:
            event_round = change.timestamp / round_seconds
            trust_losses[change.node].append((event_round, "; ".join(change.reasons)))
            if event_round < compromise_rounds.get(change.node, inf):
                false_positives.setdefault(change.node, change)
    for alarm in alarms:
        intrusions[alarm.node].append((alarm.timestamp / round_seconds, alarm.reason))
    detections = []
    for attack in attacks:
        name = names[attack.node]
        detections.append(_find_detection(name, attack, intrusions[name] if attack.is_keyless else trust_losses[name]))
    replaced_nodes = {attack.radio for attack in attacks if attack.is_keyless}
    honest_names = [
        name for index, name in enumerate(names) if name not in compromise_rounds and index not in replaced_nodes
    ]
    return SimulationResult(
        scenario, detections, honest_names, list(false_positives.values()), state_changes, alarms, round_seconds
    )


def _find_detection(name: str, attack: Attack, candidates: list[tuple[float, str]]) -> DetectionResult:
    for event_round, reason in candidates:
        if event_round >= attack.start_round:
            return DetectionResult(name, attack.kind, attack.start_round, round(event_round), reason)
    return DetectionResult(name, attack.kind, attack.start_round)
