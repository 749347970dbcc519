"""Witness test for a transmit power that changes for only some packets.

Input: for each link, bit masks of the recent rounds whose packet had a normal, high or low RSSI.
Statistic: the weight of the witnesses that found the same packets anomalous, among those that could receive them.
Threshold: MIN_ANOMALOUS_PACKETS packets, and a quorum or MIN_SUPPORT_RATIO times the opposing weight.
"""

from lipgate_gateway.comdet.detectors.quorum import (
    DIRECTIONS,
    WEAK_SCORE_INCREMENT,
    Detection,
    WitnessSet,
    compute_quorum,
    sum_weights,
)
from lipgate_gateway.comdet.link_baselines import PACKET_HISTORY_MASK, PACKET_HISTORY_ROUNDS
from lipgate_gateway.comdet.node_state import MIN_WITNESSES, RadioLinkState

MIN_ANOMALOUS_PACKETS = 6
MIN_PACKETS_PER_WITNESS = 2
MIN_SUPPORT_RATIO = 2.5
MIN_EXPECTED_PACKETS = 3.0  # that a witness should have received, for their absence to support a decrease
QUORUM_SCORE_INCREMENT = 0.6

type PacketMasks = dict[RadioLinkState, tuple[int, int]]  # the result of `_get_packet_masks`


def detect_intermittent_power(witnesses: WitnessSet) -> Detection | None:
    round_index = witnesses.round_index
    for sign, direction in DIRECTIONS:
        counts = [(link.high_bits if sign > 0 else link.low_bits).bit_count() for link in witnesses.eligible]
        if sum(counts) < MIN_ANOMALOUS_PACKETS:
            continue
        masks = {link: _get_packet_masks(link, sign, round_index) for link in witnesses.eligible}
        link_masks = [
            mask
            for link, (mask, _) in masks.items()
            if mask.bit_count() >= MIN_PACKETS_PER_WITNESS and not _is_path_change(link, sign, mask, round_index)
        ]
        for link in witnesses.missing:
            del masks[link]
        for candidate_mask in _list_candidate_masks(link_masks, may_be_silent=sign < 0 and witnesses.authenticated):
            if _is_plausible(masks, candidate_mask) and (
                detection := _test_packets(witnesses, masks, candidate_mask, sign, direction)
            ):
                return detection
    return None


def _is_plausible(masks: PacketMasks, packet_mask: int) -> bool:
    """Return False, quickly, if there are few packets or the witnesses mostly received them as normal."""
    if packet_mask.bit_count() < MIN_ANOMALOUS_PACKETS:
        return False
    balance = 0
    for anomalous_mask, other_mask in masks.values():
        balance += (anomalous_mask & packet_mask).bit_count() - (other_mask & packet_mask).bit_count()
    return balance > 0


def _list_candidate_masks(link_masks: list[int], may_be_silent: bool) -> list[int]:
    """Return the packets flagged by at least three and two witnesses.

    If the other witnesses `may_be_silent`, add those flagged by one, and each witness's own, since one link's fading
    may have added unrelated packets to the combined mask.
    """
    flagged_once = 0
    flagged_twice = 0
    flagged_thrice = 0
    for mask in link_masks:
        flagged_thrice |= flagged_twice & mask
        flagged_twice |= flagged_once & mask
        flagged_once |= mask
    single_masks = [flagged_once, *link_masks] if may_be_silent else []
    return list(dict.fromkeys([flagged_thrice, flagged_twice, *single_masks]))


def _get_packet_masks(link: RadioLinkState, sign: int, round_index: int) -> tuple[int, int]:
    """Return masks of the packets received with, and without, a change of `sign`. Bit n means n rounds ago."""
    age = min(round_index - link.packet_round, PACKET_HISTORY_ROUNDS)
    anomalous_bits = link.high_bits if sign > 0 else link.low_bits
    other_bits = link.normal_bits | (link.low_bits if sign > 0 else link.high_bits)
    return anomalous_bits << age & PACKET_HISTORY_MASK, other_bits << age & PACKET_HISTORY_MASK


def _is_path_change(link: RadioLinkState, sign: int, packet_mask: int, round_index: int) -> bool:
    """Return True if the reverse link changed in the same rounds, as it does for an obstruction."""
    reverse = link.reverse
    if reverse is None:
        return False
    anomalous_mask, other_mask = _get_packet_masks(reverse, sign, round_index)
    return (anomalous_mask & packet_mask).bit_count() > (other_mask & packet_mask).bit_count()


def _test_packets(
    witnesses: WitnessSet, masks: PacketMasks, packet_mask: int, sign: int, direction: str
) -> Detection | None:
    packet_count = packet_mask.bit_count()
    control_mask = 0  # the other packets since the first anomalous one, which give each link's reception ratio
    for _, other_mask in masks.values():
        control_mask |= other_mask & ~packet_mask & (1 << packet_mask.bit_length()) - 1
    control_count = max(control_mask.bit_count(), MIN_ANOMALOUS_PACKETS)
    receiving_links = []
    silent_links = []
    opposing_links = list(witnesses.missing)
    for link, (anomalous_mask, other_mask) in masks.items():
        agreeing_count = (anomalous_mask & packet_mask).bit_count()
        opposing_count = (other_mask & packet_mask).bit_count()
        expected_count = packet_count * (other_mask & control_mask).bit_count() / control_count
        if agreeing_count >= max(MIN_PACKETS_PER_WITNESS, 2 * opposing_count):
            if not _is_path_change(link, sign, packet_mask, witnesses.round_index):
                receiving_links.append(link)
        elif sign < 0 and witnesses.authenticated and expected_count >= MIN_EXPECTED_PACKETS * (1 + 2 * opposing_count):
            silent_links.append(link)
        elif opposing_count > agreeing_count / 2 and (opposing_count > 1 or not agreeing_count):
            opposing_links.append(link)
    supporting_links = receiving_links + silent_links
    supporting_weight = sum_weights(supporting_links)
    opposing_weight = sum_weights(opposing_links)
    has_quorum = supporting_weight >= compute_quorum(supporting_weight + opposing_weight)
    has_majority = supporting_weight >= max(MIN_WITNESSES, MIN_SUPPORT_RATIO * opposing_weight)
    if not receiving_links or not (has_quorum or has_majority):
        return None
    description = f"heard the same {packet_count} of its packets 2 dB or more {direction}"
    if silent_links:
        description += f" ({len(silent_links)} of them not at all)"
    score_increment = QUORUM_SCORE_INCREMENT if has_quorum else WEAK_SCORE_INCREMENT
    witness_count = len(supporting_links) + len(opposing_links)
    return Detection(supporting_links, witness_count, description, score_increment, is_level_change=False)
