"""Witness tests for a change of transmit power.

Input: the RSSI on each link to a witness.
Statistic: the weight of the witnesses whose RSSI differs from its baseline in the same direction.
Threshold: a quorum.
"""

from math import sqrt
from statistics import median

from lipgate_gateway.comdet.detectors.lasting_changes import MIN_RECIPROCAL_FRACTION, compute_one_sided_changes
from lipgate_gateway.comdet.detectors.quorum import (
    DIRECTIONS,
    Detection,
    WitnessSet,
    sum_weights,
)
from lipgate_gateway.comdet.link_baselines import SIGNIFICANT_CHANGE_DB, SIGNIFICANT_DEVIATIONS
from lipgate_gateway.comdet.node_state import MIN_WITNESSES, RadioLinkState

MIN_DRIFT_DB = 3.0  # added to the link's deviation
MIN_SHIFT_DB = 1.4
MIN_SHIFT_STANDARD_ERRORS = 3.5
MIN_SUPPORTING_SHIFT_DB = 0.8


def detect_rssi_step(witnesses: WitnessSet) -> Detection | None:
    """Compare with the adaptive baseline. Witnesses that have lost the node support a decrease."""
    changed_links = [
        link
        for link in witnesses.reporting
        if abs(link.residual) >= SIGNIFICANT_CHANGE_DB and abs(link.residual) >= SIGNIFICANT_DEVIATIONS * link.deviation
    ]
    if len(changed_links) < MIN_WITNESSES:
        return None
    for sign, direction in DIRECTIONS:
        shifted_links = [link for link in changed_links if sign * link.residual > 0]
        lost_links = witnesses.lost if sign < 0 and witnesses.authenticated else []
        supporting_links = shifted_links + lost_links
        if len(shifted_links) >= MIN_WITNESSES and sum_weights(supporting_links) >= witnesses.quorum:
            shift_db = median(abs(link.residual) for link in shifted_links)
            description = f"hear it {shift_db:.0f} dB {direction}"
            if lost_links:
                description += f" ({len(lost_links)} of them no longer at all)"
            return Detection(supporting_links, len(witnesses.eligible), description)
    return None


def detect_small_shift(witnesses: WitnessSet) -> Detection | None:
    """Pool the witnesses, for a step within each link's own margin. The reverse links cancel the paths' drift."""
    if len(witnesses.reporting) < witnesses.quorum:
        return None
    residual = median(link.residual for link in witnesses.reporting)
    if abs(residual) < MIN_SHIFT_DB:
        return None
    sign, direction = DIRECTIONS[residual < 0]
    changes = [sign * change for change in compute_one_sided_changes(witnesses)]
    shift_db = median(changes)
    standard_error = median(link.deviation for link in witnesses.reporting) / sqrt(len(changes))
    supporting_links = [
        link for link, change in zip(witnesses.reporting, changes, strict=True) if change >= MIN_SUPPORTING_SHIFT_DB
    ]
    is_significant = shift_db >= max(MIN_SHIFT_DB, MIN_SHIFT_STANDARD_ERRORS * standard_error)
    if not is_significant or sum_weights(supporting_links) < witnesses.quorum:
        return None
    return Detection(supporting_links, len(witnesses.eligible), f"hear it {shift_db:.0f} dB {direction}")


def detect_rssi_drift(witnesses: WitnessSet) -> Detection | None:
    """Compare with the long-term baseline, which a change too slow for `detect_rssi_step` does not move."""
    drifts = {}
    for link in witnesses.reporting:
        drift = link.baseline + link.residual - link.long_term_baseline - link.witness.long_term_shift
        if abs(drift) >= MIN_DRIFT_DB + link.deviation and not _is_reciprocal_drift(link, drift):
            drifts[link] = drift
    if len(drifts) < witnesses.quorum:
        return None
    for sign, direction in DIRECTIONS:
        supporting_links = [link for link, drift in drifts.items() if sign * drift > 0]
        if sum_weights(supporting_links) >= witnesses.quorum:
            drift_db = median(abs(drifts[link]) for link in supporting_links)
            description = f"hear it {drift_db:.0f} dB {direction} than when it was learnt,"
            return Detection(supporting_links, len(witnesses.eligible), description)
    return None


def _is_reciprocal_drift(link: RadioLinkState, drift: float) -> bool:
    reverse = link.reverse
    return reverse is not None and (reverse.rssi - reverse.long_term_baseline) / drift >= MIN_RECIPROCAL_FRACTION
