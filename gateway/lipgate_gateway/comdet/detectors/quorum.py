"""Classifies a node's witnesses in one round, and defines how many of them must agree."""

from collections.abc import Iterable
from itertools import islice
from math import sqrt
from typing import NamedTuple

from lipgate_gateway.comdet.link_baselines import MAX_AGE_ROUNDS, RELEARN_ROUNDS
from lipgate_gateway.comdet.node_state import (
    HISTORY_ROUNDS,
    MARGIN_DEVIATIONS,
    MIN_BASELINE_SAMPLES,
    MIN_MARGIN_DB,
    MIN_WITNESSES,
    NodeState,
    RadioLinkState,
)
from lipgate_link.watcher import CONTESTED, IDLE

MAX_COLLUDER_FRACTION = 0.2
QUORUM_STANDARD_DEVIATIONS = 3.3
QUORUM_TOLERANCE = 0.01  # absorbs rounding in sums of reputations
UNCHANGED_MAX_DB = 1.5
WEAK_SCORE_INCREMENT = 0.4  # for a detection without a quorum
LOST_MIN_UNCITED_ROUNDS = 4
MAX_UNCITED_ROUNDS = 20  # after which a witness no longer counts towards `has_enough_witnesses`
LOST_MAX_AGE_ROUNDS = 3 * MAX_AGE_ROUNDS
DIRECTIONS = ((1, "louder"), (-1, "quieter"))  # the sign of an RSSI change, and its word in evidence texts


class Detection(NamedTuple):
    """The result of one witness test in one round."""

    supporting_links: list[RadioLinkState]
    witness_count: int
    description: str  # completes "9 of 11 neighbours ..."
    score_increment: float = 1.0
    is_level_change: bool = True  # of the RSSI, which new baselines would absorb


def compute_quorum(total_weight: float) -> float:
    """Return the weight that must agree: at least half, and more than randomly placed colluders plausibly hold."""
    binomial_deviation = sqrt(MAX_COLLUDER_FRACTION * (1 - MAX_COLLUDER_FRACTION) * total_weight)
    colluder_bound = MAX_COLLUDER_FRACTION * total_weight + QUORUM_STANDARD_DEVIATIONS * binomial_deviation + 0.5
    return max(MIN_WITNESSES, min(total_weight, max(total_weight / 2, colluder_bound))) - QUORUM_TOLERANCE


def sum_weights(links: Iterable[RadioLinkState]) -> float:
    return sum([link.witness.reputation for link in links])


def is_eligible(link: RadioLinkState) -> bool:
    return link.can_vote and link.sample_count >= MIN_BASELINE_SAMPLES and link.witness.witness_weight > 0


def count_uncited_rounds(link: RadioLinkState) -> int:
    """Return in how many recent rounds the sender reached the gateway since this witness last cited it."""
    elapsed_rounds = max(min(link.sender.last_active_round - link.packet_round, HISTORY_ROUNDS), 0)
    return (link.sender.activity_bits & ((1 << elapsed_rounds) - 1)).bit_count()


def is_lost(link: RadioLinkState) -> bool:
    """Return True if the witness reports the sender idle although its packets still reach the gateway."""
    return bool(link.findings & IDLE) and count_uncited_rounds(link) >= LOST_MIN_UNCITED_ROUNDS


def _is_receiving(link: RadioLinkState) -> bool:
    # A contested link counts, or forged packets that displace the cited ones could silence the node.
    is_cited = count_uncited_rounds(link) < MAX_UNCITED_ROUNDS or bool(link.findings & CONTESTED)
    return is_cited and is_eligible(link) and not is_lost(link)


def has_enough_witnesses(node: NodeState, min_count: int = MIN_WITNESSES) -> bool:
    """Return True if `min_count` eligible witnesses still receive the node."""
    return len(list(islice(filter(_is_receiving, node.witness_links.values()), min_count))) == min_count


def is_witnessed(node: NodeState) -> bool:
    """Like `has_enough_witnesses`, but one witness may be silent or distrusted, so that it silences no other node."""
    if has_enough_witnesses(node):
        return True
    learnt_count = sum(
        link.can_vote and link.sample_count >= MIN_BASELINE_SAMPLES and not (is_lost(link) and link.witness.is_online)
        for link in node.witness_links.values()
    )
    return learnt_count >= MIN_WITNESSES and has_enough_witnesses(node, MIN_WITNESSES - 1)


class WitnessSet:
    """The links from `node` to its witnesses, classified for one round.

    Each link in `eligible` is in one of `reporting` (has a recent RSSI), `lost` (no longer receives the node) and
    `missing` (has no usable report, which counts as disagreement). `unchanged` and `anomalous` are subsets of
    `reporting`. `new` holds the links that are not yet eligible because they appeared recently.
    `onset_round` is the first round of the anomaly under evaluation, or the current round.
    """

    def __init__(self, node: NodeState, round_index: int, onset_round: int, authenticated: bool) -> None:
        self.node = node
        self.round_index = round_index
        self.onset_round = onset_round
        self.authenticated = authenticated
        self.eligible: list[RadioLinkState] = []
        self.reporting: list[RadioLinkState] = []
        self.lost: list[RadioLinkState] = []
        self.missing: list[RadioLinkState] = []
        self.new: list[RadioLinkState] = []
        cutoff_round = round_index - MAX_AGE_ROUNDS * node.message_period
        for link in node.witness_links.values():
            if not is_eligible(link):
                is_new = not link.can_vote and link.created_round > onset_round - RELEARN_ROUNDS
                is_recent = link.packet_round > round_index - MAX_AGE_ROUNDS
                if is_new and is_recent and link.sample_count > 1 and link.witness.witness_weight:
                    self.new.append(link)
                continue
            if link.packet_round > cutoff_round:
                if link.witness.is_unstable_witness:
                    self.missing.append(link)
                else:
                    self.reporting.append(link)
            elif link.report_round <= round_index - MAX_AGE_ROUNDS or link.findings & CONTESTED:
                self.missing.append(link)
            elif link.packet_round > onset_round - LOST_MAX_AGE_ROUNDS and is_lost(link):
                self.lost.append(link)
            else:
                continue  # the witness reports, but has long had no packet to cite
            self.eligible.append(link)
        self.total_weight = sum_weights(self.eligible)
        self.quorum = compute_quorum(self.total_weight)
        self.unchanged = [link for link in self.reporting if -UNCHANGED_MAX_DB < link.residual < UNCHANGED_MAX_DB]
        self.anomalous = [
            link
            for link in self.reporting
            if abs(link.residual) >= MIN_MARGIN_DB and abs(link.residual) >= MARGIN_DEVIATIONS * link.deviation
        ]

    @property
    def changed_count(self) -> int:
        return len(self.anomalous) + len(self.lost) + len(self.new)
