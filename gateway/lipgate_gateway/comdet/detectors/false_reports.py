"""Detects witnesses that report false RSSI changes (bad-mouthing), and maintains their reputations.

Input: each link's residual, that of its reverse link, and those of the sender's other witnesses.
Statistic: the number of a witness's links whose change is refuted. A real path change is reciprocal, so a change
is refuted if neither the reverse link nor the other witnesses show it.
Threshold: two refuted links, or one that a flagged witness also reports, for MIN_FALSE_REPORT_ROUNDS rounds.
"""

from collections.abc import Mapping
from math import hypot
from statistics import median
from typing import Any, override

from lipgate_gateway.comdet.detectors.base import Detector, DetectorContext
from lipgate_gateway.comdet.detectors.quorum import WitnessSet
from lipgate_gateway.comdet.link_baselines import MAX_AGE_ROUNDS
from lipgate_gateway.comdet.node_state import MIN_BASELINE_SAMPLES, MIN_WITNESSES, NodeState, RadioLinkState
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode

FALSE_REPORT_EVIDENCE = EvidenceCode("slander")

MIN_FALSE_REPORT_ROUNDS = 16
MAX_FALSE_REPORT_ROUNDS = 32
MIN_FALSE_LINKS = 2
MIN_REFUTED_ROUNDS = 2
MAX_REFUTED_ROUNDS = 6
MAX_LISTED_SENDERS = 5
ONSET_WINDOW_ROUNDS = 16

# Asymmetry is the difference between the changes at the two ends of a path.
ONSET_ASYMMETRY_DB = 3.2
HOLD_ASYMMETRY_DB = 2.2  # for a link that is already refuted
EVIDENCE_ASYMMETRY_DB = 3.0
MAX_NATURAL_ASYMMETRY_DB = 6.2  # the RSSI readings of real radios drift apart by slightly less
ASYMMETRY_NOISE_FACTOR = 5  # times the median asymmetry of the witness's other paths
MIN_CHANGE_DB = 3.0
MIN_EXCESS_DB = 2.0  # by which a link's change must exceed that of its reverse link

MIN_SENDER_WEIGHT = 0.5  # for the sender's reverse link to refute a report
MAX_SENDER_SCORE = 1  # from this consensus score on, the sender may really have changed
REPUTATION_LOSS_PER_LINK = 0.125  # per round
REPUTATION_GAIN_PER_ROUND = 1 / 32
SINGLE_LINK_MIN_REPUTATION = 0.5


class FalseReportDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._nodes = context.nodes
        self._pending_names: set[str] = set()  # witnesses to evaluate when the round closes

    def refute_reports(self, witnesses: WitnessSet) -> None:
        """Update `refuted_rounds` on the links of a node whose witnesses agree on no anomaly."""
        node = witnesses.node
        if node.consensus_score >= MAX_SENDER_SCORE or not node.witness_weight:
            return
        cutoff_round = witnesses.round_index - MAX_AGE_ROUNDS * node.message_period
        disputed_links = [
            link
            for link in node.witness_links.values()
            if link.refuted_rounds or abs(link.residual) >= _get_min_disputed_change(link)
        ]
        for link in disputed_links:
            reverse = link.reverse
            if not reverse or not _is_one_sided_change(link, reverse):
                link.refuted_rounds = max(link.refuted_rounds - 1, 0)
                continue
            is_recent = min(link.packet_round, reverse.packet_round) > max(cutoff_round, link.anomaly_start_round)
            if not is_recent or node.is_unstable_witness:
                continue
            opposing_count = sum(
                other.packet_round > link.anomaly_start_round and other not in disputed_links
                for other in witnesses.unchanged
            )
            # The node's own reverse link is one more opposing witness.
            if opposing_count >= max(MIN_WITNESSES - 1, len(witnesses.anomalous) + len(witnesses.lost)):
                link.refuted_rounds = min(link.refuted_rounds + 1, MAX_REFUTED_ROUNDS)
                self._pending_names.add(link.witness.name)

    @override
    def close_round(self, round_index: int, now: float) -> None:
        names = sorted(self._pending_names)
        self._pending_names.clear()
        for name in names:
            if witness := self._nodes.get(name):
                refuted_links = _list_refuted_links(witness, round_index)
                _update_reputation(witness, len(refuted_links))
                _update_evidence(witness, refuted_links)
                if witness.reputation < 1 or witness.false_report_rounds:
                    self._pending_names.add(name)

    @override
    def reset_node(self, node: NodeState) -> None:
        node.reputation = 1.0
        node.false_report_rounds = 0

    @override
    def restore_snapshot(self, node: NodeState, snapshot: Mapping[str, Any], round_index: int, now: float) -> None:
        if FALSE_REPORT_EVIDENCE in node.evidence:
            node.false_report_rounds = MAX_FALSE_REPORT_ROUNDS
        if node.reputation < 1 or FALSE_REPORT_EVIDENCE in node.evidence:
            self._pending_names.add(node.name)


def _list_refuted_links(witness: NodeState, round_index: int) -> list[RadioLinkState]:
    return [
        link
        for link in witness.observed_links.values()
        if link.refuted_rounds >= MIN_REFUTED_ROUNDS
        and link.packet_round > round_index - 2 * MAX_AGE_ROUNDS
        and link.sender.witness_weight >= MIN_SENDER_WEIGHT
        and link.sender.consensus_score < MAX_SENDER_SCORE
    ]


def _update_reputation(witness: NodeState, refuted_count: int) -> None:
    if refuted_count:
        min_reputation = SINGLE_LINK_MIN_REPUTATION if refuted_count == 1 else 0.0
        witness.reputation = max(witness.reputation - REPUTATION_LOSS_PER_LINK * refuted_count, min_reputation)
    else:
        witness.reputation = min(witness.reputation + REPUTATION_GAIN_PER_ROUND, 1.0)


def _update_evidence(witness: NodeState, refuted_links: list[RadioLinkState]) -> None:
    false_links = _select_false_links(witness, refuted_links) if refuted_links else []
    is_false_reporter = len(false_links) >= MIN_FALSE_LINKS or any(map(_is_collusive, false_links))
    if is_false_reporter:
        witness.false_report_rounds = min(witness.false_report_rounds + 1, MAX_FALSE_REPORT_ROUNDS)
    else:
        witness.false_report_rounds = max(witness.false_report_rounds - 1, 0)
    if witness.false_report_rounds < MIN_FALSE_REPORT_ROUNDS:
        witness.evidence.pop(FALSE_REPORT_EVIDENCE, None)
    elif is_false_reporter:
        sender_names = ", ".join(link.sender.name for link in false_links[:MAX_LISTED_SENDERS])
        change_db = median(abs(link.residual) for link in false_links)
        witness.evidence[FALSE_REPORT_EVIDENCE] = Evidence(
            f"it reports changes of {change_db:.0f} dB in {sender_names},"
            " which neither they nor their other neighbours hear"
        )


def _select_false_links(witness: NodeState, refuted_links: list[RadioLinkState]) -> list[RadioLinkState]:
    """Return the links whose asymmetry is beyond a real radio's, alone or pooled with those that began with it."""
    asymmetries = {link: _compute_asymmetry(link, reverse) for link in refuted_links if (reverse := link.reverse)}
    min_asymmetry = _compute_min_asymmetry(witness)
    candidates = [link for link, asymmetry in asymmetries.items() if asymmetry >= min_asymmetry]

    def pool_asymmetry(onset_round: int) -> float:
        simultaneous = (
            link for link in candidates if abs(link.anomaly_start_round - onset_round) <= ONSET_WINDOW_ROUNDS
        )
        return hypot(*(asymmetries[link] for link in simultaneous))

    return [link for link in candidates if pool_asymmetry(link.anomaly_start_round) >= MAX_NATURAL_ASYMMETRY_DB]


def _compute_min_asymmetry(witness: NodeState) -> float:
    """Return the smallest asymmetry in dB that is evidence, given the noise on the witness's unrefuted paths."""
    asymmetries = [
        _compute_asymmetry(link, reverse)
        for link in witness.observed_links.values()
        if (reverse := link.reverse) and not (link.refuted_rounds or reverse.refuted_rounds)
    ]
    noise_limit = ASYMMETRY_NOISE_FACTOR * median(asymmetries or [0.0])
    return min(max(noise_limit, EVIDENCE_ASYMMETRY_DB), MAX_NATURAL_ASYMMETRY_DB)


def _is_collusive(link: RadioLinkState) -> bool:
    """Return True if `link` is fully refuted, and a flagged witness reports a refuted change of the same sign."""
    return link.refuted_rounds == MAX_REFUTED_ROUNDS and any(
        other is not link
        and FALSE_REPORT_EVIDENCE in other.witness.evidence
        and other.refuted_rounds >= MIN_REFUTED_ROUNDS
        and other.residual * link.residual > 0
        for other in link.sender.witness_links.values()
    )


def _get_min_disputed_change(link: RadioLinkState) -> float:
    """Halve the threshold for a witness with a reduced reputation, since path drift may cancel half a false report."""
    return MIN_CHANGE_DB if link.witness.reputation == 1 else MIN_CHANGE_DB / 2


def _compute_asymmetry(link: RadioLinkState, reverse: RadioLinkState) -> float:
    """Return by how many dB the two ends of a path have diverged since they were learnt."""
    return abs((link.rssi - link.long_term_baseline) - (reverse.rssi - reverse.long_term_baseline))


def _is_one_sided_change(link: RadioLinkState, reverse: RadioLinkState) -> bool:
    """Return True if the two ends of a path disagree about its change, and the cause is at `link.witness`."""
    asymmetry = min(abs(link.residual - reverse.residual), _compute_asymmetry(link, reverse))
    if link.refuted_rounds:
        return asymmetry >= HOLD_ASYMMETRY_DB
    if reverse.refuted_rounds or reverse.sample_count <= MIN_BASELINE_SAMPLES:
        return False
    min_change = max(MIN_CHANGE_DB, abs(reverse.residual) + MIN_EXCESS_DB)
    if asymmetry >= ONSET_ASYMMETRY_DB and abs(link.residual) >= min_change:
        return True
    # If the magnitudes do not identify the end, choose the one whose reputation is already reduced.
    return asymmetry >= EVIDENCE_ASYMMETRY_DB and link.witness.reputation < 1 <= link.sender.reputation
