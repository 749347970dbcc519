"""Classifies a lasting change of a node's links by the causes that could explain it."""

from statistics import median

from lipgate_gateway.comdet.detectors.quorum import UNCHANGED_MAX_DB, WitnessSet
from lipgate_gateway.comdet.link_baselines import MAX_AGE_ROUNDS
from lipgate_gateway.comdet.node_state import MIN_WITNESSES, RadioLinkState

MAX_BATTERY_GAIN_DB = 5.0
CONCLUSIVE_GAIN_DB = 8.0  # twice what a new battery adds
RESTART_WINDOW_ROUNDS = 64  # before the onset; witnesses contest a restarted counter for part of this time
OUTAGE_WINDOW_ROUNDS = 120
MIN_RECIPROCAL_FRACTION = 0.5  # of a link's residual that its reverse link must show
MIN_UNIFORM_FRACTION = 0.65  # of the links
MAX_UNIFORM_SCATTER_DB = 3.5  # from the median change
MAX_CONTRARY_LINKS = 1
MAX_CONTRARY_FRACTION = 0.15  # of the links, if that is more; the witnesses have changes of their own
RELOCATION_CHANGE_DB = 6.0
MIN_RELOCATED_LINKS = 2  # in each direction


def get_reverse_change(link: RadioLinkState, round_index: int) -> float | None:
    """Return the change in dB that the sender recently measured on the same path, if it has."""
    reverse = link.reverse
    if reverse is None or reverse.packet_round <= round_index - 2 * MAX_AGE_ROUNDS:
        return None
    return reverse.rssi - reverse.baseline


def compute_one_sided_changes(witnesses: WitnessSet) -> list[float]:
    """Return, for each reporting link, the part of its residual that the path's other direction does not show."""
    round_index = witnesses.round_index
    return [link.residual - (get_reverse_change(link, round_index) or 0.0) for link in witnesses.reporting]


def _follows_restart(witnesses: WitnessSet) -> bool:
    return witnesses.node.restart_round > witnesses.onset_round - RESTART_WINDOW_ROUNDS


def _select_uniform_links(witnesses: WitnessSet) -> list[RadioLinkState]:
    """Return the links that changed by about the median, if most did and hardly any changed the other way."""
    if not witnesses.reporting:
        return []
    change = median(link.residual for link in witnesses.reporting)
    contrary_links = [link for link in witnesses.anomalous if link.residual * change < 0]
    contrary_links += witnesses.lost if change > 0 else witnesses.new
    max_contrary_count = max(MAX_CONTRARY_LINKS, MAX_CONTRARY_FRACTION * (len(witnesses.eligible) + len(witnesses.new)))
    if abs(change) < UNCHANGED_MAX_DB or len(contrary_links) > max_contrary_count:
        return []
    links = [link for link in witnesses.reporting if abs(link.residual - change) <= MAX_UNIFORM_SCATTER_DB]
    return links if len(links) >= MIN_UNIFORM_FRACTION * len(witnesses.reporting) else []


def is_enclosing_obstruction(witnesses: WitnessSet) -> bool:
    """Return True if all paths changed alike and in both directions, as when an obstruction appears or is removed."""
    links = _select_uniform_links(witnesses)
    reverse_changes = [change for link in links if (change := get_reverse_change(link, witnesses.round_index))]
    if not reverse_changes:
        return False
    change = median(link.residual for link in witnesses.reporting)
    return median(reverse_changes) / change >= MIN_RECIPROCAL_FRACTION


def is_new_battery(witnesses: WitnessSet) -> bool:
    """Return True if the node restarted, and has since been received up to MAX_BATTERY_GAIN_DB higher."""
    links = _select_uniform_links(witnesses) if _follows_restart(witnesses) else []
    return bool(links) and 0 < median(link.residual for link in links) <= MAX_BATTERY_GAIN_DB


def is_conclusive_gain(witnesses: WitnessSet) -> bool:
    """Return True for an increase of the transmit power that neither a path change nor a battery explains."""
    if len(witnesses.reporting) <= MIN_WITNESSES or _follows_restart(witnesses):
        return False
    residual = median(link.residual for link in witnesses.reporting)
    return min(residual, median(compute_one_sided_changes(witnesses))) >= CONCLUSIVE_GAIN_DB


def may_be_benign(witnesses: WitnessSet) -> bool:
    """Return False if the change is a power step beyond a battery's, or a relocation beyond the drift of an outage."""
    max_gain_db = CONCLUSIVE_GAIN_DB if _follows_restart(witnesses) else MAX_BATTERY_GAIN_DB
    # The node's own baselines absorb a change on all of its links, which then shows only against the long-term ones.
    long_term_changes = [
        link.residual - (reverse.rssi - reverse.long_term_baseline)
        for link in witnesses.reporting
        if (reverse := link.reverse)
    ]
    one_sided_changes = compute_one_sided_changes(witnesses) or [0.0]
    if min(abs(median(one_sided_changes)), abs(median(long_term_changes or one_sided_changes))) > max_gain_db:
        return False
    if witnesses.node.outage_round > witnesses.onset_round - OUTAGE_WINDOW_ROUNDS:
        return True
    increase_count = len(witnesses.new) + sum(link.residual >= RELOCATION_CHANGE_DB for link in witnesses.reporting)
    decrease_count = len(witnesses.lost) + sum(link.residual <= -RELOCATION_CHANGE_DB for link in witnesses.reporting)
    return min(increase_count, decrease_count) < MIN_RELOCATED_LINKS
