"""Witness test for a relay that drops packets.

Input: the watchers' DROP findings, and the rounds in which each node reached the gateway.
Statistic: the weight of the witnesses that report DROP, and the delivery ratio of the dropped packets' origin.
Threshold: a majority of those who observe the relay, and an origin that delivers under four fifths of the expected.
"""

from collections.abc import Mapping
from statistics import median

from lipgate_gateway.comdet.detectors.quorum import (
    WEAK_SCORE_INCREMENT,
    Detection,
    WitnessSet,
    compute_quorum,
    sum_weights,
)
from lipgate_gateway.comdet.link_baselines import MAX_AGE_ROUNDS
from lipgate_gateway.comdet.node_state import HISTORY_ROUNDS, MIN_WITNESSES, NodeState
from lipgate_link.watcher import DROP, RELAYS

MAX_DELIVERY_RATIO = 0.8


def detect_packet_drop(witnesses: WitnessSet, nodes: Mapping[str, NodeState]) -> Detection | None:
    """Dropped packets cannot be authenticated, so the gateway must confirm the loss."""
    round_index = witnesses.round_index
    cutoff_round = round_index - MAX_AGE_ROUNDS
    relay_links = [link for link in witnesses.eligible if link.findings & RELAYS and link.report_round > cutoff_round]
    supporting_links = [link for link in relay_links if link.findings & DROP]
    if len(supporting_links) < MIN_WITNESSES or 2 * sum_weights(supporting_links) <= sum_weights(relay_links):
        return None
    # The relay's own count is not enough: its packets may pass through another relay that drops them.
    neighbour_count = median(link.witness.count_active_rounds(round_index) for link in witnesses.eligible)
    expected_count = max(witnesses.node.count_active_rounds(round_index), neighbour_count)
    for origin_name in sorted({link.dropped_origin for link in supporting_links}):
        origin = nodes.get(origin_name)
        if origin is None:
            continue
        delivered_count = origin.count_active_rounds(round_index)
        if delivered_count * origin.message_period < MAX_DELIVERY_RATIO * expected_count:
            description = (
                f"see it drop packets ({origin_name} got through in {delivered_count} of {HISTORY_ROUNDS} rounds,"
                f" others here in {expected_count:.0f})"
            )
            has_quorum = sum_weights(supporting_links) >= compute_quorum(sum_weights(relay_links))
            score_increment = 1.0 if has_quorum else WEAK_SCORE_INCREMENT
            return Detection(supporting_links, len(relay_links), description, score_increment, is_level_change=False)
    return None
