"""Maintains each link's RSSI baseline from the packets that witnesses cite and the gateway has authenticated.

This is the base station's hot path, so it prefers conditional expressions to calls of min, max and abs.
"""

from collections.abc import Iterable, Sequence
from math import ceil, floor

from lipgate_gateway.comdet.events import ReportEntry
from lipgate_gateway.comdet.node_state import (
    MARGIN_DEVIATIONS,
    MIN_BASELINE_SAMPLES,
    MIN_MARGIN_DB,
    MIN_WITNESSES,
    NEVER,
    NodeState,
    RadioLinkState,
)
from lipgate_link.watcher import CONTESTED, DROP, IDLE, POWER, RATE

MAX_LINKS_PER_NODE = 48  # in each direction
MAX_AGE_ROUNDS = 12  # for which a packet is evidence; multiplied by the sender's message period
LINK_EXPIRY_ROUNDS = 240
MIN_RSSI_DBM = -200
MAX_RSSI_DBM = 100

SIGNIFICANT_CHANGE_DB = 2.0
SIGNIFICANT_DEVIATIONS = 2
LARGE_CHANGE_DB = 5.0
MAX_AVERAGED_STEP_DB = 4  # the mean of two packets further apart would blur a step into the baseline

WARMUP_SAMPLES = 8  # averaged with equal weights
BASELINE_TIME_CONSTANT_ROUNDS = 48
DEVIATION_TIME_CONSTANT_ROUNDS = 64
MAX_UPDATE_ROUNDS = 8  # limits the weight of a sample after a gap
LONG_TERM_SLEW_DB_PER_ROUND = 1 / 1440
ANOMALY_DEVIATION_STEP_DB = 0.1  # widens the margin of a link that often leaves it
RELEARN_ROUNDS = 40  # after which a change that only a few witnesses observe becomes the baseline
REFUTED_RELEARN_ROUNDS = 3 * RELEARN_ROUNDS
OUTAGE_MIN_ROUNDS = 64  # without a packet on a link
OUTAGE_DEVIATION_DB = 1.8  # the minimum after an outage, during which the link has drifted unobserved

COMMON_SHIFT_MIN_LINKS = 4
SIGNIFICANT_SHIFT_MIN_LINKS = 5
SIGNIFICANT_SHIFT_MIN_FRACTION = 0.8
LONG_TERM_SHIFT_MIN_LINKS = 3  # updated by one report

PACKET_HISTORY_ROUNDS = 120
PACKET_HISTORY_MASK = (1 << PACKET_HISTORY_ROUNDS) - 1
PACKET_MARGIN_DEVIATIONS = 2  # for a packet that is also SIGNIFICANT_CHANGE_DB from its expected RSSI
MAX_PATH_DRIFT_DB = 1.25  # of the reverse link, which is subtracted from each packet's RSSI
MAX_PACKET_MARGIN_DB = 4.5

type CitedPackets = Sequence[tuple[int, int]]  # (round of sending, RSSI)

_CITED_OFFSETS = (0, 2, 4, 6)  # of the digests in ReportEntry.cited
_FULL_CITED_LENGTH = 2 * len(_CITED_OFFSETS)
_NON_RSSI_FINDINGS = DROP | RATE | IDLE | CONTESTED


def update_links(
    witness: NodeState, entries: Iterable[tuple[NodeState, ReportEntry]], round_index: int, authenticated: bool
) -> list[NodeState]:
    """Apply one report. Return the senders with a significant change; one with a large change is listed twice."""
    updates = []
    changed_senders = []
    links = witness.observed_links
    for sender, entry in entries:
        findings = entry.findings
        link = links.get(sender.name)
        if link:
            link.findings = findings
            link.report_round = round_index
            link.dropped_origin = entry.origin
        if findings & _NON_RSSI_FINDINGS:
            if link and (
                findings & (DROP | RATE) or (findings & IDLE and round_index - link.packet_round < 2 * MAX_AGE_ROUNDS)
            ):
                changed_senders.append(sender)
            if findings & (CONTESTED | POWER) == CONTESTED:
                continue
        if authenticated:
            packet_round, packets = _select_authenticated_packets(sender, entry.cited, link, round_index)
        else:
            packet_round = round_index
            packets = _select_logged_packets(entry.cited, link, round_index)
        if not packets:
            continue
        if not link:
            if len(links) >= MAX_LINKS_PER_NODE or len(sender.witness_links) >= MAX_LINKS_PER_NODE:
                continue
            can_vote = "learning" in (sender.trust.state, witness.trust.state)
            link = RadioLinkState(witness, sender, round_index, can_vote, report_round=round_index)
            add_link(link)
        if findings & CONTESTED:
            packets = [_find_closest_packet(packets, link.baseline)]  # the others may be an attacker's replays
        newest = packets[0][1]
        if len(packets) <= 2:
            oldest = packets[-1][1]
            is_small_step = -MAX_AVERAGED_STEP_DB < newest - oldest < MAX_AVERAGED_STEP_DB
            link.rssi = (newest + oldest) / 2 if is_small_step else float(newest)
        else:  # the median of the newest three
            middle = packets[1][1]
            oldest = packets[2][1]
            if (newest - middle) * (middle - oldest) >= 0:
                link.rssi = float(middle)
            else:
                link.rssi = float(newest if (middle - newest) * (newest - oldest) >= 0 else oldest)
        updates.append((link, packet_round - link.packet_round, packets))
        link.packet_round = packet_round
        link.last_digest = entry.cited[0]
    if updates:
        changed_senders += _update_baselines(witness, updates, round_index, authenticated)
    return changed_senders


def _select_authenticated_packets(
    sender: NodeState, cited: tuple[int, ...], link: RadioLinkState | None, round_index: int
) -> tuple[int, CitedPackets]:
    """Return the newest round of sending, and the cited packets that are authentic, recent and not yet counted."""
    cutoff_round = round_index - ceil(MAX_AGE_ROUNDS * sender.message_period)
    if link and link.packet_round > cutoff_round:
        cutoff_round = link.packet_round
    digest_rounds = sender.digest_rounds
    newest_round = 0
    packets = []
    for offset in _CITED_OFFSETS[: len(cited) >> 1]:
        send_round = digest_rounds.get(cited[offset], NEVER)
        if send_round > cutoff_round and MIN_RSSI_DBM < cited[offset + 1] < MAX_RSSI_DBM:
            packets.append((send_round, cited[offset + 1]))
            if send_round > newest_round:
                newest_round = send_round
    return newest_round, packets


def _select_logged_packets(cited: tuple[int, ...], link: RadioLinkState | None, round_index: int) -> CitedPackets:
    """Return the cited packets that are not yet counted, assuming that they were sent one round apart."""
    last_digest = link.last_digest if link else None
    if len(cited) == _FULL_CITED_LENGTH and last_digest not in cited:  # the common case, unrolled
        return [
            (round_index, cited[1]),
            (round_index - 1, cited[3]),
            (round_index - 2, cited[5]),
            (round_index - 3, cited[7]),
        ]
    packets = []
    for offset in _CITED_OFFSETS[: len(cited) >> 1]:
        if cited[offset] == last_digest:
            break
        packets.append((round_index - (offset >> 1), cited[offset + 1]))
    return packets


def _find_closest_packet(packets: CitedPackets, baseline: float) -> tuple[int, int]:
    return min(packets, key=lambda packet: (abs(packet[1] - baseline), packet))


def _update_baselines(
    witness: NodeState, updates: list[tuple[RadioLinkState, int, CitedPackets]], round_index: int, authenticated: bool
) -> list[NodeState]:
    cutoff_round = round_index - 2 * MAX_AGE_ROUNDS
    active_links = [
        link
        for link in witness.observed_links.values()
        if link.packet_round > cutoff_round and link.sample_count >= MIN_BASELINE_SAMPLES
    ]
    has_enough_links = len(active_links) >= COMMON_SHIFT_MIN_LINKS
    common_shift = 0.0
    if has_enough_links:  # a change on all of a witness's links originates at the witness
        common_shift = _estimate_common_shift([link.rssi - link.baseline for link in active_links])
        if len(updates) >= LONG_TERM_SHIFT_MIN_LINKS and round_index - witness.long_term_shift_round >= MAX_AGE_ROUNDS:
            drifts = [link.baseline - link.long_term_baseline for link in active_links]
            witness.long_term_shift = _estimate_common_shift(drifts)
            witness.long_term_shift_round = round_index
    changed_senders = []
    for link, elapsed_rounds, packets in updates:
        link.sample_count += 1
        if link.sample_count <= MIN_BASELINE_SAMPLES:
            _average_sample(link)
            continue
        sender = link.sender
        if elapsed_rounds >= OUTAGE_MIN_ROUNDS and link.deviation < OUTAGE_DEVIATION_DB:
            link.deviation = OUTAGE_DEVIATION_DB
        expected_rssi = link.baseline + common_shift
        reverse = sender.observed_links.get(witness.name)
        path_drift = reverse.rssi - reverse.baseline if reverse else 0.0
        if not -MAX_PATH_DRIFT_DB < path_drift < MAX_PATH_DRIFT_DB:
            path_drift = MAX_PATH_DRIFT_DB if path_drift > 0 else -MAX_PATH_DRIFT_DB
        _record_packet_history(link, packets, expected_rssi + path_drift, elapsed_rounds)
        residual = link.residual = link.rssi - expected_rssi
        magnitude = residual if residual > 0 else -residual
        if magnitude >= SIGNIFICANT_CHANGE_DB and magnitude >= SIGNIFICANT_DEVIATIONS * link.deviation:
            changed_senders += [sender, sender] if magnitude >= LARGE_CHANGE_DB else [sender]
        is_frozen = sender.consensus_score or sender.trust.state == "quarantined"
        if magnitude < MIN_MARGIN_DB or (magnitude < MARGIN_DEVIATIONS * link.deviation and not link.refuted_rounds):
            link.anomaly_start_round = 0
            link.refuted_rounds = 0
            # A frozen baseline still tracks small residuals, or ordinary drift would accumulate into a detection.
            if not is_frozen or (magnitude < SIGNIFICANT_CHANGE_DB and sender.witness_weight):
                _track_drift(link, magnitude, elapsed_rounds)
                if not (link.can_vote or is_frozen) and round_index - link.created_round > RELEARN_ROUNDS:
                    link.can_vote = not authenticated or reverse is not None
        elif not is_frozen:
            _track_anomaly(link, round_index)
    changed_links = [link for link in active_links if link.anomaly_start_round or link.findings & RATE]
    witness.is_unstable_witness = has_enough_links and 2 * len(changed_links) > len(active_links)
    return changed_senders


def _record_packet_history(
    link: RadioLinkState, packets: CitedPackets, expected_rssi: float, elapsed_rounds: int
) -> None:
    """Classify each packet as normal, high or low. One between the two margins is left unclassified."""
    shift = elapsed_rounds if elapsed_rounds < PACKET_HISTORY_ROUNDS else PACKET_HISTORY_ROUNDS
    if link.high_bits or link.low_bits:
        link.high_bits = link.high_bits << shift & PACKET_HISTORY_MASK
        link.low_bits = link.low_bits << shift & PACKET_HISTORY_MASK
    lower_bound = floor(expected_rssi - SIGNIFICANT_CHANGE_DB)  # integers compare faster with the integer RSSI
    upper_bound = ceil(expected_rssi + SIGNIFICANT_CHANGE_DB)
    newest_round = link.packet_round
    normal_bits = 0
    for send_round, rssi in packets:
        if lower_bound < rssi < upper_bound:
            normal_bits |= 1 << newest_round - send_round
            continue
        margin = min(PACKET_MARGIN_DEVIATIONS * link.deviation, MAX_PACKET_MARGIN_DB)
        if rssi - expected_rssi >= margin:
            link.high_bits |= 1 << newest_round - send_round
        elif expected_rssi - rssi >= margin:
            link.low_bits |= 1 << newest_round - send_round
    link.normal_bits = link.normal_bits << shift & PACKET_HISTORY_MASK | normal_bits


def _average_sample(link: RadioLinkState) -> None:
    if link.sample_count > 1:
        link.deviation += (abs(link.rssi - link.baseline) - link.deviation) / link.sample_count
    link.baseline += (link.rssi - link.baseline) / link.sample_count
    link.long_term_baseline = link.baseline


def _track_drift(link: RadioLinkState, magnitude: float, elapsed_rounds: int) -> None:
    if link.sample_count <= WARMUP_SAMPLES:
        _average_sample(link)
        return
    weight = elapsed_rounds if elapsed_rounds < MAX_UPDATE_ROUNDS else MAX_UPDATE_ROUNDS
    link.baseline += (link.rssi - link.baseline) * weight / BASELINE_TIME_CONSTANT_ROUNDS
    link.deviation += (magnitude - link.deviation) * weight / DEVIATION_TIME_CONSTANT_ROUNDS
    slew = LONG_TERM_SLEW_DB_PER_ROUND * weight
    link.long_term_baseline += slew if link.baseline > link.long_term_baseline else -slew


def _track_anomaly(link: RadioLinkState, round_index: int) -> None:
    """Accept a lasting change as the new baseline, unless it is a false report."""
    if not link.anomaly_start_round:
        link.anomaly_start_round = round_index
        link.deviation += ANOMALY_DEVIATION_STEP_DB
        return
    if link.refuted_rounds and link.witness.false_report_rounds:
        return
    if round_index - link.anomaly_start_round > (REFUTED_RELEARN_ROUNDS if link.refuted_rounds else RELEARN_ROUNDS):
        link.baseline = link.rssi
        link.residual = 0.0
        link.anomaly_start_round = 0
        link.refuted_rounds = 0


def _estimate_common_shift(changes: list[float]) -> float:
    """Return the median of `changes`, which is sorted in place.

    A significant median counts only if nearly all links show half of it, or false reports could pass as a shift.
    """
    changes.sort()
    middle = len(changes) >> 1
    shift = (changes[middle] + changes[~middle]) / 2
    if abs(shift) < SIGNIFICANT_CHANGE_DB:
        return shift
    shifted_count = sum(change / shift >= 1 / 2 for change in changes)
    min_count = max(SIGNIFICANT_SHIFT_MIN_FRACTION * len(changes), SIGNIFICANT_SHIFT_MIN_LINKS)
    return shift if shifted_count >= min_count else 0.0


def add_link(link: RadioLinkState) -> None:
    link.witness.observed_links[link.sender.name] = link
    link.sender.witness_links[link.witness.name] = link


def _remove_link(link: RadioLinkState) -> None:
    del link.witness.observed_links[link.sender.name]
    del link.sender.witness_links[link.witness.name]


def reset_links(node: NodeState) -> None:
    """Remove all links to and from `node`."""
    for link in [*node.witness_links.values(), *node.observed_links.values()]:
        _remove_link(link)
    node.long_term_shift = 0.0
    node.is_unstable_witness = False


def expire_links(node: NodeState, round_index: int) -> None:
    """Remove the witnesses that have not cited the active `node` for LINK_EXPIRY_ROUNDS message periods.

    An offline witness is kept if the node needs it to remain witnessed.
    """
    for link in list(node.witness_links.values()):
        is_expired = round_index - link.packet_round > LINK_EXPIRY_ROUNDS * node.message_period
        if is_expired and (link.witness.is_online or not _is_needed(link)):
            _remove_link(link)


def _is_needed(link: RadioLinkState) -> bool:
    return sum(other.can_vote for other in link.sender.witness_links.values()) <= MIN_WITNESSES


def rebase_links(node: NodeState, min_packet_round: int) -> None:
    """Accept the current RSSI on all links to and from `node`. One without a packet since then is learnt again."""
    for link in [*node.witness_links.values(), *node.observed_links.values()]:
        is_current = link.packet_round >= min_packet_round
        link.sample_count = min(link.sample_count, MIN_BASELINE_SAMPLES) if is_current else 0
        link.baseline = link.rssi
        link.long_term_baseline = link.rssi
        link.residual = 0.0
        link.anomaly_start_round = 0
        link.refuted_rounds = 0
        link.high_bits = 0
        link.low_bits = 0
    node.long_term_shift = 0.0
