"""Turns lasting agreement among a node's witnesses into evidence.

Input: the strongest `Detection` of the witness tests in each round.
Statistic: `NodeState.consensus_score`, which each detection raises by up to 1, and which decays without one.
Threshold: SUSPECT_SCORE; QUARANTINE_SCORE for a conclusive power increase.
A change that an obstruction or a new battery explains becomes the baseline at once, and one that may be benign does
so after REBASE_ROUNDS.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, override

from lipgate_gateway.comdet.detectors import lasting_changes, relocation
from lipgate_gateway.comdet.detectors.base import Detector, DetectorContext
from lipgate_gateway.comdet.detectors.intermittent_power import detect_intermittent_power
from lipgate_gateway.comdet.detectors.observed_rate import detect_observed_rate
from lipgate_gateway.comdet.detectors.packet_drop import detect_packet_drop
from lipgate_gateway.comdet.detectors.quorum import (
    Detection,
    WitnessSet,
    has_enough_witnesses,
    is_eligible,
)
from lipgate_gateway.comdet.detectors.rssi_shift import detect_rssi_drift, detect_rssi_step, detect_small_shift
from lipgate_gateway.comdet.link_baselines import MAX_AGE_ROUNDS, expire_links, rebase_links
from lipgate_gateway.comdet.node_state import MIN_WITNESSES, NEVER, NodeState
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode
from lipgate_link.watcher import RELAYS

CONSENSUS_EVIDENCE = EvidenceCode("witnesses")

SUSPECT_SCORE = 6
QUARANTINE_SCORE = 12
RECOVERY_SCORE = 5  # below which the evidence is withdrawn
SCORE_DECAY_PER_ROUND = 0.125  # halved while there is no evidence yet
MIN_LINK_CHANGES = 2  # reported in one round, to trigger an evaluation
EVALUATION_INTERVAL_ROUNDS = 16  # for a node without such a trigger
SETTLED_INTERVAL_ROUNDS = 8  # for a suspect node whose evidence is not changing
SETTLING_ROUNDS = 16  # after the onset
LINK_EXPIRY_INTERVAL_ROUNDS = 64
MIN_LINKS_PER_DIRECTION = 2  # to describe an RSSI step as a relocation
MIN_DIRECTED_CHANGE_DB = 3.5
EXPLANATION_SCORE = 4  # by which most witnesses have reported the change
REBASE_ROUNDS = 30
MIN_BATTERY_LIFE_ROUNDS = 10_000  # so that repeated restarts cannot raise the power step by step


@dataclass(slots=True)
class Anomaly:
    onset_time: float
    onset_round: int
    benign_rounds: int = 0  # with evidence that may be benign, minus those with other evidence


class WitnessConsensusDetector(Detector):
    """`on_no_detection` receives each evaluated witness set that does not agree on an anomaly."""

    def __init__(self, context: DetectorContext, on_no_detection: Callable[[WitnessSet], None]) -> None:
        self._context = context
        self._on_no_detection = on_no_detection
        self._link_change_counts: dict[NodeState, int] = {}
        self._anomalies: dict[NodeState, Anomaly] = {}  # valid while the node's score is positive
        self._battery_rounds: dict[NodeState, int] = {}
        self._supporting_names: dict[NodeState, list[str]] = {}

    @override
    def observe_link_changes(self, senders: Sequence[NodeState]) -> None:
        for sender in senders:
            self._link_change_counts[sender] = self._link_change_counts.get(sender, 0) + 1

    @override
    def close_round(self, round_index: int, now: float) -> None:
        change_counts = self._link_change_counts
        self._link_change_counts = {}
        # `phase` staggers the periodic work across nodes and rounds.
        for phase, node in enumerate(self._context.nodes.values(), round_index):
            if node.last_active_round != round_index:
                if node in change_counts:  # deferred until the node is active
                    self._link_change_counts[node] = change_counts[node]
            elif node.witness_links and node.trust.state != "quarantined":
                is_triggered = node.consensus_score or change_counts.get(node, 0) >= MIN_LINK_CHANGES
                if is_triggered and self._is_settled(node, round_index):
                    is_triggered = phase % SETTLED_INTERVAL_ROUNDS == 0
                if is_triggered or phase % EVALUATION_INTERVAL_ROUNDS == 0:
                    self._evaluate_node(node, round_index, now)
                if phase % LINK_EXPIRY_INTERVAL_ROUNDS == 0 and not node.consensus_score:
                    expire_links(node, round_index)

    def _is_settled(self, node: NodeState, round_index: int) -> bool:
        if node.consensus_score != SUSPECT_SCORE or CONSENSUS_EVIDENCE not in node.evidence:
            return False
        anomaly = self._anomalies[node]
        return not anomaly.benign_rounds and round_index - anomaly.onset_round > SETTLING_ROUNDS

    def _evaluate_node(self, node: NodeState, round_index: int, now: float) -> None:
        anomaly = self._anomalies[node] if node.consensus_score else Anomaly(now, round_index)
        witnesses = WitnessSet(node, round_index, anomaly.onset_round, self._context.authenticated)
        detection = find_strongest_detection(witnesses, self._context.nodes)
        if detection is None:
            self._on_no_detection(witnesses)
            if 2 * len(witnesses.missing) <= len(witnesses.eligible):  # so that dropping reports clears no node
                self._decay_score(node)
            return
        is_conclusive = detection.score_increment == 1 and lasting_changes.is_conclusive_gain(witnesses)
        max_score = QUARANTINE_SCORE if is_conclusive else SUSPECT_SCORE
        node.consensus_score = min(node.consensus_score + detection.score_increment, max_score)
        self._anomalies[node] = anomaly
        self._supporting_names[node] = [link.witness.name for link in detection.supporting_links]
        if self._accept_change(witnesses, detection, anomaly):
            rebase_links(node, max(anomaly.onset_round - 1, round_index - MAX_AGE_ROUNDS * ceil(node.message_period)))
            node.evidence.pop(CONSENSUS_EVIDENCE, None)
            self._clear_anomaly(node)
        elif node.consensus_score >= SUSPECT_SCORE:
            node.evidence[CONSENSUS_EVIDENCE] = self._build_evidence(witnesses, detection, anomaly)

    def _accept_change(self, witnesses: WitnessSet, detection: Detection, anomaly: Anomaly) -> bool:
        """Return True if the change should now become the baseline. Updates the counts that decide this."""
        node = witnesses.node
        if node.consensus_score < EXPLANATION_SCORE:
            return False
        if CONSENSUS_EVIDENCE in node.evidence:
            may_be_benign = detection.is_level_change and lasting_changes.may_be_benign(witnesses)
            anomaly.benign_rounds = max(anomaly.benign_rounds + (1 if may_be_benign else -1), 0)
            return anomaly.benign_rounds >= REBASE_ROUNDS
        battery_age = witnesses.round_index - self._battery_rounds.get(node, NEVER)
        if battery_age >= MIN_BATTERY_LIFE_ROUNDS and lasting_changes.is_new_battery(witnesses):
            self._battery_rounds[node] = witnesses.round_index
            return True
        return lasting_changes.is_enclosing_obstruction(witnesses)

    def _decay_score(self, node: NodeState) -> None:
        decay = SCORE_DECAY_PER_ROUND if CONSENSUS_EVIDENCE in node.evidence else SCORE_DECAY_PER_ROUND / 2
        node.consensus_score = max(min(node.consensus_score, SUSPECT_SCORE) - decay, 0)
        if node.consensus_score < RECOVERY_SCORE:
            node.evidence.pop(CONSENSUS_EVIDENCE, None)
            self._supporting_names.pop(node, None)

    def _build_evidence(self, witnesses: WitnessSet, detection: Detection, anomaly: Anomaly) -> Evidence:
        node = witnesses.node
        supporting_count = len(detection.supporting_links)
        text = (
            f"{supporting_count} of {detection.witness_count} neighbours {detection.description}"
            f" since {self._context.format_time(anomaly.onset_time)}"
        )
        colocated = relocation.find_colocated_nodes(node, witnesses.round_index) if witnesses.anomalous else {}
        if colocated_names := [name for name in colocated if self._context.nodes[name].consensus_score]:
            text += f"; it seems to share one radio with {', '.join(colocated_names)}"
        return Evidence(text, node.consensus_score >= QUARANTINE_SCORE and supporting_count > MIN_WITNESSES)

    def get_supporting_witnesses(self, node: NodeState) -> Sequence[str]:
        """Return the names of the witnesses that supported the latest detection against `node`."""
        return self._supporting_names.get(node, ())

    @override
    def reset_node(self, node: NodeState) -> None:
        self._clear_anomaly(node)
        self._battery_rounds.pop(node, None)

    def _clear_anomaly(self, node: NodeState) -> None:
        node.consensus_score = 0.0
        self._anomalies.pop(node, None)
        self._supporting_names.pop(node, None)

    @override
    def get_coverage(self, node: NodeState) -> dict[str, bool]:
        relay_witness_count = sum(
            1 for link in node.witness_links.values() if link.findings & RELAYS and is_eligible(link)
        )
        return {
            "power": node.delay.is_timely and has_enough_witnesses(node),
            "forwarding": relay_witness_count >= MIN_WITNESSES,
        }

    @override
    def restore_snapshot(self, node: NodeState, snapshot: Mapping[str, Any], round_index: int, now: float) -> None:
        if CONSENSUS_EVIDENCE in node.evidence:
            node.consensus_score = SUSPECT_SCORE
            self._anomalies[node] = Anomaly(now, round_index)


def find_strongest_detection(witnesses: WitnessSet, nodes: Mapping[str, NodeState]) -> Detection | None:
    """Run the witness tests. Prefer the largest score increment, and then the earliest test."""
    if len(witnesses.eligible) + len(witnesses.new) < MIN_WITNESSES:
        return None
    step = detect_rssi_step(witnesses)
    move = relocation.detect_relocation(witnesses)
    if (step or move) and relocation.is_local_obstruction(witnesses):
        detections = []
    elif step and _has_changes_of_both_signs(witnesses):
        detections = [move, step]
    else:
        detections = [step, move]
    if full_detection := next((item for item in detections if item and item.score_increment == 1), None):
        return full_detection
    detections += [
        detect_small_shift(witnesses),
        detect_intermittent_power(witnesses),
        detect_rssi_drift(witnesses),
        detect_observed_rate(witnesses),
        detect_packet_drop(witnesses, nodes),
    ]
    strongest = max(filter(None, detections), key=lambda detection: detection.score_increment, default=None)
    return strongest or relocation.detect_bidirectional_change(witnesses) or relocation.detect_colocation(witnesses)


def _has_changes_of_both_signs(witnesses: WitnessSet) -> bool:
    increase_count = sum(link.residual >= MIN_DIRECTED_CHANGE_DB for link in witnesses.anomalous)
    decrease_count = sum(link.residual <= -MIN_DIRECTED_CHANGE_DB for link in witnesses.anomalous)
    return min(increase_count, decrease_count) >= MIN_LINKS_PER_DIRECTION
