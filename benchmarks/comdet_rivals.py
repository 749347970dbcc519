"""Two other detectors, compared with ComDet on the same traces. Used by `comdet.py`."""

from collections import Counter, defaultdict, deque
from dataclasses import replace
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

import numpy as np
from comdet_traces import ROUND_SECONDS, generate_injections

BUFFER_SIZE = 20
WINDOW_SIZE = 10  # packets for findings, rounds for reports
MIN_FINDINGS = 3
MIN_REPORTERS = 3
TREE_HEIGHTS = (4, 8)
TREE_WINDOW_ROUNDS = 50
SCORE_DURATIONS_ROUNDS = (1, 3, 6, 10)  # for which a tree's score must stay above the threshold
READING_FEATURE_RANGES = (10, 20)  # °C and %RH


class MinMaxDetector:
    """ComSen's published rule for one signal. Its parameters are not published, so these are ours.

    A value outside the range of the last BUFFER_SIZE accepted values is a finding, and enters a second buffer that
    replaces the first when full. A rate of two packets per round is a finding too.
    """

    def __init__(self, round_seconds):
        self._round_seconds = round_seconds
        self._accepted = deque(maxlen=BUFFER_SIZE)
        self._rejected = []
        self._findings = deque(maxlen=WINDOW_SIZE)
        self._times = deque(maxlen=WINDOW_SIZE)

    def add_sample(self, timestamp, value):
        """Return True if the window holds enough findings for a report."""
        is_outlier = len(self._accepted) == BUFFER_SIZE and not min(self._accepted) <= value <= max(self._accepted)
        if is_outlier:
            self._rejected.append(value)
        else:
            self._accepted.append(value)
        if len(self._rejected) == BUFFER_SIZE:
            self._accepted.extend(self._rejected)
            self._rejected.clear()
        self._times.append(timestamp)
        is_fast = (
            len(self._times) == WINDOW_SIZE and timestamp - self._times[0] <= WINDOW_SIZE * self._round_seconds / 2
        )
        self._findings.append(is_outlier or is_fast)
        return sum(self._findings) >= MIN_FINDINGS


def run_published_rule(trace, round_seconds):
    """Return `{node: [time flagged]}`. Every reading is assumed to be overheard by MIN_REPORTERS neighbours."""
    flag_times = defaultdict(list)
    report_times = defaultdict(dict)
    link_detectors = defaultdict(lambda: MinMaxDetector(round_seconds))
    reading_detectors = defaultdict(lambda: MinMaxDetector(round_seconds))
    for timestamp, observer, sender, rssi in trace.links.tolist():
        if link_detectors[observer, sender].add_sample(timestamp, rssi):
            report_times[sender][observer] = timestamp
            ages = [timestamp - report_time for report_time in report_times[sender].values()]
            if sum(age <= WINDOW_SIZE * round_seconds for age in ages) >= MIN_REPORTERS:
                flag_times[int(sender)].append(timestamp)
    for timestamp, node, *values in trace.readings.tolist():
        reports = [reading_detectors[node, column].add_sample(timestamp, value) for column, value in enumerate(values)]
        if any(reports):
            flag_times[int(node)].append(timestamp)
    return flag_times


def extract_features(trace, round_seconds):
    """Yield `(time, node, features)` for each round, with the inputs of ComDet's detectors scaled to 0..1.

    The features are the median signed and absolute RSSI change since each link's first BUFFER_SIZE packets, the
    packets per witness, and each reading minus the fleet's median.
    """
    start_time = trace.times[0] - round_seconds / 2
    rssi_changes = defaultdict(lambda: defaultdict(list))
    readings = defaultdict(dict)
    initial_rssi = defaultdict(list)
    for timestamp, observer, sender, rssi in trace.links.tolist():
        samples = initial_rssi[observer, sender]
        if len(samples) < BUFFER_SIZE:
            samples.append(rssi)
        round_index = int((timestamp - start_time) // round_seconds)
        rssi_changes[round_index][int(sender)].append((observer, rssi - sum(samples) / len(samples)))
    for timestamp, node, *values in trace.readings.tolist():
        readings[int((timestamp - start_time) // round_seconds)][int(node)] = values
    latest_features = defaultdict(dict)
    for round_index in sorted({*rssi_changes, *readings}):
        round_readings = readings[round_index]
        fleet_medians = np.median(list(round_readings.values()), axis=0).tolist() if round_readings else []
        for node in {*rssi_changes[round_index], *round_readings}:
            features = latest_features[node]
            if packets := rssi_changes[round_index].get(node):
                features["shift"] = 0.5 + median(change for _, change in packets) / 20
                features["scatter"] = median(abs(change) for _, change in packets) / 10
                features["rate"] = len(packets) / len({observer for observer, _ in packets}) / 3
            for column, value in enumerate(round_readings.get(node, ())):
                features[trace.quantities[column]] = (
                    0.5 + (value - fleet_medians[column]) / READING_FEATURE_RANGES[column]
                )
            clipped_features = {name: min(max(value, 0), 1) for name, value in features.items()}
            yield start_time + round_seconds * (round_index + 1), node, clipped_features


def run_half_space_trees(trace, round_seconds, height, only_node=None):
    """Return `{node: [(time, score)]}` from one of River's HalfSpaceTrees for each node."""
    from river.anomaly import HalfSpaceTrees

    models = {}
    scores = defaultdict(list)
    feature_count = len(trace.quantities) + (3 if len(trace.links) else 0)
    for timestamp, node, features in extract_features(trace, round_seconds):
        if len(features) == feature_count and only_node in (None, node):
            if node not in models:
                models[node] = HalfSpaceTrees(height=height, window_size=TREE_WINDOW_ROUNDS, seed=node)
            scores[node].append((timestamp, models[node].score_one(features)))
            models[node].learn_one(features)
    return scores


class DetectorTrial(NamedTuple):
    """One node of one trace, which a detector should flag if and only if it attacks."""

    group: str
    is_attacker: bool
    is_flagged_by_comdet: bool
    is_flagged_by_rule: bool
    peak_tree_scores: dict  # the highest sustained score, by (height, duration)


def evaluate_trial(group, is_attacker, node, start_time, trust_losses, rule_flag_times, tree_scores):
    peak_scores = {}
    for height, duration in product(TREE_HEIGHTS, SCORE_DURATIONS_ROUNDS):
        scores = [score for timestamp, score in tree_scores[height][node] if timestamp > start_time]
        sustained_scores = (min(scores[end - duration : end]) for end in range(duration, len(scores) + 1))
        peak_scores[height, duration] = max(sustained_scores, default=0)
    is_flagged_by_comdet = any(change.node == str(node) and change.timestamp > start_time for change in trust_losses)
    is_flagged_by_rule = any(timestamp > start_time for timestamp in rule_flag_times[node])
    return DetectorTrial(group, is_attacker, is_flagged_by_comdet, is_flagged_by_rule, peak_scores)


def generate_trials(clean_traces, start_fraction, end_fraction):
    for name, full_trace in clean_traces.items():
        is_indivisible = name == "library by day"  # too short to halve, so it is only used for testing
        if name == "intel-lab, no positions" or (is_indivisible and not start_fraction):
            continue
        trace = full_trace if is_indivisible else full_trace.slice_time(start_fraction, end_fraction)
        result = trace.run_comdet()
        flag_times = run_published_rule(trace, result.round_seconds)
        scores = {height: run_half_space_trees(trace, result.round_seconds, height) for height in TREE_HEIGHTS}
        for node in trace.nodes:
            yield evaluate_trial(name, False, node, -np.inf, result.trust_losses, flag_times, scores)
    library = clean_traces["library"].slice_time(start_fraction, end_fraction)
    for kind, node, start_time, trace in generate_injections(library):
        node_trace = replace(trace, links=trace.links[trace.links[:, 2] == node])
        flag_times = run_published_rule(node_trace, ROUND_SECONDS)
        scores = {height: run_half_space_trees(node_trace, ROUND_SECONDS, height, node) for height in TREE_HEIGHTS}
        trust_losses = trace.run_comdet().trust_losses
        yield evaluate_trial(kind, kind != "slander", node, start_time, trust_losses, flag_times, scores)


def tune_trees(trials):
    """Return the `(height, duration)` and threshold with the fewest errors, and then the widest margin."""
    candidates = []
    for setting in product(TREE_HEIGHTS, SCORE_DURATIONS_ROUNDS):
        for low, high in pairwise(sorted({trial.peak_tree_scores[setting] for trial in trials})):
            error_count = sum(trial.is_attacker != (trial.peak_tree_scores[setting] > low) for trial in trials)
            candidates.append((error_count, low - high, setting, (low + high) / 2))
    _, _, setting, threshold = min(candidates)
    return setting, threshold


def compare_detectors(clean_traces):
    """Count errors on the second halves: attacks not flagged by their deadline, and honest nodes ever flagged.

    The trees are tuned twice: on the first halves and, in hindsight, on the test trials themselves.
    """
    test_trials = list(generate_trials(clean_traces, 0.5, 1))
    settings = {
        "trees": tune_trees(list(generate_trials(clean_traces, 0, 0.5))),
        "trees in hindsight": tune_trees(test_trials),
    }
    error_counts = defaultdict(Counter)
    for trial in test_trials:
        flags = {"ours": trial.is_flagged_by_comdet, "published": trial.is_flagged_by_rule}
        flags |= {name: trial.peak_tree_scores[setting] > threshold for name, (setting, threshold) in settings.items()}
        errors = {name: int(is_flagged != trial.is_attacker) for name, is_flagged in flags.items()}
        for group in (trial.group, "all"):
            error_counts[group].update({"cases": 1} | errors)
    return {**error_counts, "height, duration and threshold": settings}
