"""Witness tests for a node, or its key, that is no longer at the position where it was learnt.

Input: the RSSI on each link and its reverse link, and the links that were lost or appeared.
Statistic: the weight of the changed links, in either direction, against that of the unchanged ones.
Threshold: a quorum; or fewer links, in a pattern that an obstruction cannot produce.
"""

from collections import defaultdict
from math import ceil
from statistics import median

from lipgate_gateway.comdet.detectors.lasting_changes import MIN_RECIPROCAL_FRACTION
from lipgate_gateway.comdet.detectors.quorum import (
    UNCHANGED_MAX_DB,
    WEAK_SCORE_INCREMENT,
    Detection,
    WitnessSet,
    compute_quorum,
    sum_weights,
)
from lipgate_gateway.comdet.link_baselines import (
    LARGE_CHANGE_DB,
    MAX_AGE_ROUNDS,
    SIGNIFICANT_CHANGE_DB,
    SIGNIFICANT_DEVIATIONS,
)
from lipgate_gateway.comdet.node_state import MIN_MARGIN_DB, MIN_WITNESSES, NodeState, RadioLinkState
from lipgate_link.watcher import IDLE

MIN_UNOBSTRUCTED_LINKS = 2
MIN_UNOBSTRUCTED_FRACTION = 0.28
MAX_OBSTRUCTION_DB = 16.0  # the largest increase that the removal of an obstruction explains
MAX_DRIFT_DB = 3.0
FULL_SCORE_CHANGE_DB = 4.0  # a smaller path change scores proportionally less than 1
MIN_OPPOSITE_SCORE = 0.6  # in each direction, for a change to count as bidirectional
MIN_CHANGED_LINKS = 2
MIN_CHANGED_FRACTION = 0.25
COLOCATION_MIN_WITNESSES = 5
COLOCATION_MIN_FRACTION = 0.75


def detect_relocation(witnesses: WitnessSet) -> Detection | None:
    """Detect that most witnesses receive the node at another RSSI, have lost it, or are new."""
    anomalous = witnesses.anomalous
    new = witnesses.new
    changed_weight = sum_weights(anomalous + witnesses.lost)
    opposing_weight = sum_weights(witnesses.unchanged + witnesses.missing)
    if changed_weight <= opposing_weight:
        return None
    if not witnesses.authenticated and len(anomalous) < MIN_WITNESSES and len(new) < 2 * MIN_WITNESSES:
        return None  # a mesh trace lists only the links in use, which appear and disappear with the routes
    detection = _build_detection(witnesses, anomalous, witnesses.lost, new)
    supporting_weight = sum_weights(detection.supporting_links)
    has_majority = 2 * changed_weight > witnesses.total_weight
    has_quorum = supporting_weight >= compute_quorum(witnesses.total_weight + sum_weights(new))
    if has_majority and has_quorum and len(anomalous) + len(new) >= MIN_WITNESSES:
        return detection._replace(score_increment=1.0)
    min_weight = max(MIN_WITNESSES + 1, 2 * opposing_weight)
    if witnesses.authenticated and (anomalous or new) and supporting_weight >= min_weight:
        return detection
    return None


def _build_detection(
    witnesses: WitnessSet, anomalous: list[RadioLinkState], lost: list[RadioLinkState], new: list[RadioLinkState]
) -> Detection:
    clauses = []
    if anomalous:
        clauses.append(f"{len(anomalous)} by about {_compute_median_residual(anomalous):.0f} dB")
    if lost:
        clauses.append(f"{len(lost)} no longer")
    if new:
        clauses.append(f"{len(new)} for the first time")
    description = f"hear it differently ({', '.join(clauses)}), as if it had been moved,"
    witness_count = len(witnesses.eligible) + len(new)
    return Detection(anomalous + lost + new, witness_count, description, score_increment=WEAK_SCORE_INCREMENT)


def _compute_median_residual(links: list[RadioLinkState]) -> float:
    return median(abs(link.residual) for link in links) if links else 0


def is_local_obstruction(witnesses: WitnessSet) -> bool:
    """Return True if the RSSI changes are reciprocal, have one sign and affect only some of the links."""
    unobstructed_count = sum(abs(link.residual) < MIN_MARGIN_DB for link in witnesses.reporting)
    if unobstructed_count < max(MIN_UNOBSTRUCTED_LINKS, MIN_UNOBSTRUCTED_FRACTION * len(witnesses.eligible)):
        return False
    reciprocal_changes = [link.residual for link in witnesses.anomalous if _is_reciprocal(link)]
    increase_count = sum(change > 0 for change in reciprocal_changes)
    decrease_count = len(reciprocal_changes) - increase_count + len(witnesses.lost)
    return (
        2 * len(reciprocal_changes) >= len(witnesses.anomalous)
        and min(increase_count, decrease_count) <= 1
        and max(reciprocal_changes, default=0) <= MAX_OBSTRUCTION_DB
    )


def _is_reciprocal(link: RadioLinkState) -> bool:
    reverse = link.reverse
    return reverse is not None and (reverse.rssi - reverse.baseline) / link.residual >= MIN_RECIPROCAL_FRACTION


def detect_bidirectional_change(witnesses: WitnessSet) -> Detection | None:
    """Detect path changes that no obstruction causes: of both signs, or an increase above MAX_OBSTRUCTION_DB.

    The node's own reports must confirm each change, so false reports cannot trigger this test.
    """
    if witnesses.changed_count < MIN_CHANGED_LINKS:
        return None
    changes = {link: _estimate_path_change(link, reverse) for link in witnesses.reporting if (reverse := link.reverse)}
    measured = list(changes)
    lost = [link for link in witnesses.lost if (reverse := link.reverse) and reverse.findings & IDLE]
    new = [link for link in witnesses.new if (reverse := link.reverse) and not reverse.can_vote]
    changes |= {link: _estimate_sensitivity(link.witness) - link.baseline for link in lost}
    changes |= {link: link.rssi - _estimate_sensitivity(link.witness) for link in new}
    changes = {
        link: change
        for link, change in changes.items()
        if abs(change) >= SIGNIFICANT_CHANGE_DB and not link.witness.consensus_score
    }
    if len(changes) < max(MIN_WITNESSES, MIN_CHANGED_FRACTION * len(witnesses.reporting)):
        return None
    increase_score = sum(min(max(change / FULL_SCORE_CHANGE_DB, 0), 1) for change in changes.values())
    decrease_score = sum(min(max(-change / FULL_SCORE_CHANGE_DB, 0), 1) for change in changes.values())
    if min(increase_score, decrease_score) < MIN_OPPOSITE_SCORE and max(changes.values()) <= MAX_OBSTRUCTION_DB:
        return None
    unchanged_count = sum(
        link.baseline >= _estimate_sensitivity(link.witness) + MAX_DRIFT_DB for link in witnesses.unchanged
    )
    if increase_score + decrease_score < max(MIN_WITNESSES, unchanged_count):
        return None
    return _build_detection(
        witnesses,
        [link for link in measured if link in changes],
        [link for link in lost if link in changes],
        [link for link in new if link in changes],
    )


def _estimate_path_change(link: RadioLinkState, reverse: RadioLinkState) -> float:
    """Return the change in dB that both ends measure. A return to the long-term baseline counts as 0."""
    if abs(link.residual) < SIGNIFICANT_DEVIATIONS * link.deviation:
        return 0
    forward_change = median([link.residual, link.rssi - link.long_term_baseline, 0])
    reverse_change = median([reverse.rssi - reverse.baseline, reverse.rssi - reverse.long_term_baseline, 0])
    if forward_change * reverse_change > 0 and abs(forward_change - reverse_change) < LARGE_CHANGE_DB:
        return (forward_change + reverse_change) / 2
    return 0


def _estimate_sensitivity(witness: NodeState) -> float:
    """Return its weakest baseline, in dBm. A link that appears or disappears has changed by its distance from this."""
    return min(link.baseline for link in witness.observed_links.values())


def detect_colocation(witnesses: WitnessSet) -> Detection | None:
    """Detect a changed RSSI fingerprint that now matches that of a node from which it used to differ."""
    if witnesses.changed_count < MIN_WITNESSES:
        return None
    for other_name, links in find_colocated_nodes(witnesses.node, witnesses.round_index).items():
        if sum(_had_different_baseline(link, other_name) for link in links) >= MIN_WITNESSES:
            witness_count = max(len(links), len(witnesses.eligible) + len(witnesses.new))
            description = f"can no longer tell its signal from that of {other_name}"
            return Detection(links, witness_count, description, score_increment=WEAK_SCORE_INCREMENT)
    return None


def _had_different_baseline(link: RadioLinkState, other_name: str) -> bool:
    other = link.witness.observed_links[other_name]
    return abs(link.long_term_baseline - other.long_term_baseline) >= MAX_DRIFT_DB or link.can_vote != other.can_vote


def find_colocated_nodes(node: NodeState, round_index: int) -> dict[str, list[RadioLinkState]]:
    """Return the nodes that most witnesses receive at the same RSSI as `node`, each with the matching links."""
    cutoff_round = round_index - 2 * MAX_AGE_ROUNDS
    links = [
        link for link in node.witness_links.values() if link.packet_round > cutoff_round and link.witness.witness_weight
    ]
    matches: dict[str, list[RadioLinkState]] = defaultdict(list)
    required_count = max(COLOCATION_MIN_WITNESSES, ceil(COLOCATION_MIN_FRACTION * len(links)))
    for index, link in enumerate(links):
        observed_links = link.witness.observed_links
        min_matches = required_count - len(links) + index  # a candidate with fewer cannot reach `required_count`
        if min_matches <= 0:
            candidates = list(observed_links)
        else:
            candidates = [name for name in matches if len(matches[name]) >= min_matches and name in observed_links]
        for name in candidates:
            other = observed_links[name]
            is_match = -UNCHANGED_MAX_DB <= other.rssi - link.rssi <= UNCHANGED_MAX_DB
            if is_match and other.packet_round > cutoff_round and other is not link:
                matches[name].append(link)
    return {name: matching_links for name, matching_links in matches.items() if len(matching_links) >= required_count}
