"""Witness test for an increased packet rate, in recorded traces only.

Input: the watchers' RATE findings.
Statistic: the weight of the witnesses that report RATE.
Threshold: a quorum.
"""

from lipgate_gateway.comdet.detectors.quorum import Detection, WitnessSet, sum_weights
from lipgate_link.watcher import RATE


def detect_observed_rate(witnesses: WitnessSet) -> Detection | None:
    if witnesses.authenticated:  # an attacker without a key could add packets, so `message_rate` decides instead
        return None
    supporting_links = [link for link in witnesses.reporting if link.findings & RATE]
    if sum_weights(supporting_links) < witnesses.quorum:
        return None
    return Detection(supporting_links, len(witnesses.eligible), "hear it much more often", is_level_change=False)
