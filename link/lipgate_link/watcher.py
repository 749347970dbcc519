"""ComDet's watcher: detects anomalies in the neighbours that one radio overhears.

This file stands alone and runs unchanged under MicroPython. It uses no clock, floating point or imports, and keeps
a fixed-size record for each of at most `capacity` neighbours. It holds no keys, so it cannot distinguish a neighbour
from a forger: a report cites packets by digest, and the base station counts only those that it authenticated.

A report is a list of `(sender, findings, cited, origin)`. `findings` is a bit mask of the flags below, `cited` is
`(digest, rssi, digest, rssi, ...)`, newest first, and `origin` names a node whose packet the sender did not forward.
"""

READING = 1  # a cleartext reading left its baseline
POWER = 2  # the RSSI left its baseline
RATE = 4  # the packet rate is above its baseline
IDLE = 8  # no packets are received any more
DROP = 16  # the neighbour accepts packets and does not forward them
NEW = 32  # the neighbour appeared after SETUP_ROUNDS
ECHO = 64  # a header was repeated, or a counter decreased
CONTESTED = 128  # informational: some packets under this name may be forged or replayed
RELAYS = 256  # informational: the neighbour is observed to relay

FULL_REPORT_ROUNDS = 4  # interval between reports that list every neighbour
SETUP_ROUNDS = 20
SCALE = 256  # fixed-point representation of 1

_ANOMALY_FLAGS = READING | POWER | RATE | DROP | ECHO
_REPORT_REPEAT_COUNT = 3
_LEARNING_SAMPLES = 8
_RELEARN_SAMPLES = 40  # consecutive anomalous samples that replace the baseline
_MARGIN_DEVIATIONS = 3
_SMOOTHING_SAMPLES = 5
_MIN_RSSI_MARGIN = 5 * SCALE // 2  # 2.5 dB
_POWER_MIN_SAMPLES = 2
_READING_MIN_SAMPLES = 3
_RETRY_TOLERANCE_DB = 3
_CONTESTED_ROUNDS = 16  # duration of CONTESTED after a header conflict
_ECHO_MIN_SCORE = 5 * SCALE // 2
_MAX_CONFLICT_SCORE = 8 * SCALE
_IDLE_MIN_ROUNDS = 6
_IDLE_MIN_MISSED_PACKETS = 4
_RELAY_LEARNING_PACKETS = 16
_RELAY_BASELINE_PACKETS = 64  # averaged with equal weights
_RELAY_WINDOW_PACKETS = 24
_RELAY_TIMEOUT_ROUNDS = 9
_MAX_PENDING_PACKETS = 16
_MAX_INTERVAL_WEIGHT = 8  # packets; limits the effect of one interval on the forwarding ratio
_RATIO_SCALE = 16 * SCALE  # fixed-point representation of a forwarding ratio of 1
_EXPIRY_ROUNDS = 240
_TRANSIENT_MAX_SAMPLES = 2  # a neighbour with no more samples than this expires early


class SignalBaseline:
    """The mean and mean absolute deviation of a signal, in fixed point, with a candidate mean for a lasting change.

    Values strictly between `lower_bound` and `upper_bound` are normal. Nearly all values are, so only a subsample of
    them is passed to `track_drift`.
    """

    __slots__ = (
        "anomaly_count", "candidate_mean", "deviation", "lower_bound", "mean", "min_margin", "sample_count",
        "upper_bound",
    )  # fmt: skip

    def __init__(self, min_margin: int) -> None:
        self.min_margin = min_margin
        self.mean = 0
        self.deviation = 0
        self.sample_count = 0
        self.candidate_mean = 0
        self.anomaly_count = 0
        self.lower_bound = 0
        self.upper_bound = 0

    def add_sample(self, value: int, frozen: int) -> int:
        """Return the number of consecutive anomalous samples. A learnt baseline does not adapt while `frozen`."""
        if self.lower_bound < value < self.upper_bound:
            self.anomaly_count = 0
        elif self.sample_count < _LEARNING_SAMPLES:
            self.sample_count += 1
            self._update_statistics(value, self.sample_count, self.sample_count - 1)
        else:
            self.anomaly_count += 1
            self.candidate_mean += (value * SCALE - self.candidate_mean) // self.anomaly_count
            if self.anomaly_count == 1 and not frozen:
                self.deviation += self.min_margin >> 4
            elif self.anomaly_count >= _RELEARN_SAMPLES and not frozen:
                self.mean = self.candidate_mean
                self.anomaly_count = 0
                self._update_statistics(value, _RELEARN_SAMPLES, 0)
        return self.anomaly_count

    def track_drift(self, value: int) -> None:
        if self.lower_bound < value < self.upper_bound:
            self._update_statistics(value, _SMOOTHING_SAMPLES, _SMOOTHING_SAMPLES)

    def _update_statistics(self, value: int, mean_window: int, deviation_window: int) -> None:
        residual = value * SCALE - self.mean
        self.mean += residual // mean_window
        if deviation_window:
            self.deviation += (abs(residual) - self.deviation) // deviation_window
        if self.sample_count == _LEARNING_SAMPLES:
            margin = _MARGIN_DEVIATIONS * self.deviation
            if margin < self.min_margin:
                margin = self.min_margin
            self.lower_bound = (self.mean - margin) // SCALE
            self.upper_bound = (self.mean + margin + SCALE - 1) // SCALE


class NeighbourState:
    """Rates are fixed-point packets per interval, and an interval is FULL_REPORT_ROUNDS rounds."""

    __slots__ = (
        "accepted_count", "baseline_forward_ratio", "baseline_rate", "cited", "conflict_score",
        "contested_anomaly_rounds", "contested_rounds", "findings", "forward_ratio", "forwarded_count",
        "interval_count", "last_counter", "last_round", "needs_evaluation", "origin", "packet_count",
        "pending_digests", "rate", "rate_finding", "reading", "relay_expiry_round", "relay_sample_count",
        "repeats_left", "rssi", "was_active",
    )  # fmt: skip

    def __init__(self, is_new: bool) -> None:
        self.rssi = SignalBaseline(_MIN_RSSI_MARGIN)
        self.reading: SignalBaseline | None = None
        self.cited: tuple[int, ...] = ()
        self.last_counter = -1
        self.last_round = -1
        self.needs_evaluation = is_new  # before the next full report
        self.findings = NEW if is_new else 0
        self.repeats_left = _REPORT_REPEAT_COUNT if is_new else 0

        self.conflict_score = 0
        self.contested_rounds = 0
        self.contested_anomaly_rounds = 0

        self.was_active = False
        self.interval_count = 0
        self.packet_count = 0
        self.rate = 0
        self.baseline_rate = 0
        self.rate_finding = 0

        self.origin = ""
        self.pending_digests: tuple[int, ...] = ()  # accepted for forwarding in this interval
        self.accepted_count = 0
        self.forwarded_count = 0
        self.relay_sample_count = 0
        self.relay_expiry_round = 0
        self.forward_ratio = 0
        self.baseline_forward_ratio = 0

    def evaluate_round(self, round_index: int) -> int:
        """Return the findings of the round that has just ended, except RATE and IDLE."""
        findings = 0
        anomaly_count = self.rssi.anomaly_count
        if self.contested_rounds:
            self.contested_rounds -= 1
            self.conflict_score -= self.conflict_score >> 4
            findings = CONTESTED | (ECHO if self.conflict_score >= _ECHO_MIN_SCORE else 0)
            self.contested_anomaly_rounds = self.contested_anomaly_rounds + 1 if anomaly_count else 0
            # By now the genuine sender would have been received at its baseline RSSI.
            if self.contested_anomaly_rounds >= _CONTESTED_ROUNDS and anomaly_count >= _CONTESTED_ROUNDS:
                findings |= POWER
        elif anomaly_count >= _POWER_MIN_SAMPLES and round_index - self.last_round < FULL_REPORT_ROUNDS:
            findings = POWER
        if self.reading and self.reading.anomaly_count >= _READING_MIN_SAMPLES:
            findings |= READING
        if self.relay_expiry_round > round_index and self.relay_sample_count > _RELAY_LEARNING_PACKETS:
            # The baseline may include drops, so expect at least 3/4 of the reception ratio of its own packets.
            own_rate = min(self.baseline_rate, FULL_REPORT_ROUNDS * SCALE)
            min_ratio = own_rate * (3 * _RATIO_SCALE // (4 * SCALE)) // FULL_REPORT_ROUNDS
            expected_ratio = max(self.baseline_forward_ratio, min_ratio)
            findings |= RELAYS | (DROP if 9 * self.forward_ratio < 7 * expected_ratio else 0)
        return findings

    def close_interval(self, round_index: int) -> None:
        """Update the baselines, and set `rate_finding` to RATE, IDLE or 0."""
        if self.packet_count and round_index & FULL_REPORT_ROUNDS and not self.contested_rounds:
            self.rssi.track_drift(self.cited[1])  # in every second interval
        if self.accepted_count:
            self._update_forward_ratio(round_index)
        interval_rate = self.packet_count * SCALE
        self.packet_count = 0
        self.rate += (interval_rate - self.rate) * 3 >> 3
        baseline_rate = self.baseline_rate
        idle_rounds = round_index - self.last_round
        self.rate_finding = 0
        if self.interval_count < SETUP_ROUNDS // FULL_REPORT_ROUNDS:
            if interval_rate and self.was_active:  # the first interval after a silence is partial
                self.interval_count += 1
                self.baseline_rate += (interval_rate - baseline_rate) // self.interval_count
                self.rate = self.baseline_rate
            self.was_active = interval_rate > 0
        elif 2 * self.rate > 3 * baseline_rate and self.rate > baseline_rate + 2 * SCALE:
            self.baseline_rate += 2
            self.rate_finding = RATE
        elif (
            idle_rounds >= _IDLE_MIN_ROUNDS
            and idle_rounds * baseline_rate >= _IDLE_MIN_MISSED_PACKETS * FULL_REPORT_ROUNDS * SCALE
        ):
            self.rate_finding = IDLE
        else:
            self.baseline_rate += (interval_rate - baseline_rate + 16) >> 5  # rounded 1/32 step

    def _update_forward_ratio(self, round_index: int) -> None:
        weight = min(self.accepted_count, _MAX_INTERVAL_WEIGHT)
        ratio = self.forwarded_count * _RATIO_SCALE // self.accepted_count
        self.accepted_count = 0
        self.forwarded_count = 0
        self.pending_digests = ()
        self.relay_expiry_round = round_index + _RELAY_TIMEOUT_ROUNDS
        if self.relay_sample_count < _RELAY_BASELINE_PACKETS:
            self.relay_sample_count += weight
            self.baseline_forward_ratio += (ratio - self.baseline_forward_ratio) * weight // self.relay_sample_count
        elif 9 * self.forward_ratio >= 7 * self.baseline_forward_ratio:
            self.baseline_forward_ratio += (ratio - self.baseline_forward_ratio) * weight >> 8
        window = min(self.relay_sample_count, _RELAY_WINDOW_PACKETS)
        self.forward_ratio += (ratio - self.forward_ratio) * weight // window


class Watcher:
    """Call `hear` for each overheard reading or beacon, and `close_round` once per round.

    The parameter `mark` is a packet's digest.
    """

    def __init__(self, name: str, capacity: int = 32) -> None:
        self.name = name
        self.capacity = capacity
        self.neighbours: dict[str, NeighbourState] = {}
        self.round_index = 0
        self._report_phase = sum(name.encode()) % FULL_REPORT_ROUNDS  # staggers a fleet's full reports

    def hear(self, sender: str, rssi: int, mark: int, counter: int) -> None:
        """Record a packet whose cleartext header names `sender`, received at `rssi` dBm."""
        neighbour = self.neighbours.get(sender)
        if neighbour is None:
            if len(self.neighbours) >= self.capacity or sender == self.name:
                return
            neighbour = self.neighbours[sender] = NeighbourState(self.round_index > SETUP_ROUNDS)
        cited = neighbour.cited
        if counter <= neighbour.last_counter:
            is_duplicate = counter == neighbour.last_counter and mark == cited[0]
            is_same_round = neighbour.last_round == self.round_index
            if is_duplicate and is_same_round and abs(rssi - cited[1]) <= _RETRY_TOLERANCE_DB:
                return  # a link-layer retransmission
            neighbour.contested_rounds = _CONTESTED_ROUNDS
            neighbour.needs_evaluation = True
            neighbour.conflict_score = min(neighbour.conflict_score + SCALE, _MAX_CONFLICT_SCORE)
            if is_duplicate:
                return
        neighbour.last_counter = counter
        neighbour.last_round = self.round_index
        neighbour.packet_count += 1
        neighbour.cited = (mark, rssi) + cited[:6]  # noqa: RUF005 (MicroPython cannot unpack in a tuple)
        baseline = neighbour.rssi
        if not baseline.anomaly_count and baseline.lower_bound < rssi < baseline.upper_bound:
            return
        if baseline.add_sample(rssi, neighbour.contested_rounds) >= _POWER_MIN_SAMPLES:
            neighbour.needs_evaluation = True

    def read(self, sender: str, value: int, floor: int) -> None:
        """Record a cleartext reading, in integer sensor steps. A change smaller than `floor` is never anomalous."""
        neighbour = self.neighbours.get(sender)
        if neighbour:
            neighbour.reading = neighbour.reading or SignalBaseline(floor * SCALE)
            if neighbour.reading.add_sample(value, neighbour.contested_rounds):
                neighbour.needs_evaluation = True
            elif not neighbour.contested_rounds and self.round_index % FULL_REPORT_ROUNDS == self._report_phase:
                neighbour.reading.track_drift(value)

    def handed(self, relay: str, origin: str, mark: int) -> None:
        """Record that `relay` acknowledged a packet from `origin`, which it should forward within the round."""
        neighbour = self.neighbours.get(relay)
        if neighbour and neighbour.accepted_count < _MAX_PENDING_PACKETS:
            neighbour.accepted_count += 1
            neighbour.pending_digests += (mark,)
            neighbour.origin = origin

    def passed(self, relay: str, mark: int) -> None:
        """Record that `relay` forwarded a packet."""
        neighbour = self.neighbours.get(relay)
        if neighbour and neighbour.forwarded_count < neighbour.accepted_count and mark in neighbour.pending_digests:
            neighbour.forwarded_count += 1

    def close_round(self) -> "list[tuple[str, int, tuple[int, ...], str]]":
        """Return the report, to be sent unless empty. A finding is reported while it lasts, and at least 3 times."""
        self.round_index += 1
        round_index = self.round_index
        is_full_report = round_index % FULL_REPORT_ROUNDS == self._report_phase
        report = []
        expired_names = []
        for name, neighbour in self.neighbours.items():
            if is_full_report:
                neighbour.close_interval(round_index)
                timeout = _EXPIRY_ROUNDS if neighbour.rssi.sample_count > _TRANSIENT_MAX_SAMPLES else 2 * SETUP_ROUNDS
                if round_index - neighbour.last_round > timeout:
                    expired_names.append(name)
            elif not neighbour.needs_evaluation:
                continue
            if not (neighbour.needs_evaluation or neighbour.rate_finding or neighbour.relay_expiry_round > round_index):
                report.append((name, 0, neighbour.cited, ""))
                continue
            findings = neighbour.evaluate_round(round_index) | neighbour.rate_finding
            if findings & _ANOMALY_FLAGS:
                neighbour.findings = findings & _ANOMALY_FLAGS
                neighbour.repeats_left = _REPORT_REPEAT_COUNT
            repeats_left = neighbour.repeats_left
            if repeats_left:
                neighbour.repeats_left = repeats_left - 1
                findings |= neighbour.findings & ~POWER if findings & CONTESTED else neighbour.findings
            neighbour.needs_evaluation = repeats_left > 1 or neighbour.contested_rounds > 0
            if repeats_left or is_full_report:
                report.append((name, findings, neighbour.cited, neighbour.origin if findings & DROP else ""))
        for name in expired_names:
            del self.neighbours[name]
        report.sort()  # MicroPython's dictionaries are unordered
        return report
