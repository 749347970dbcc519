"""The state of nodes and radio links that the base station shares with all detectors."""

from dataclasses import dataclass, field

from lipgate_gateway.comdet.events import Position
from lipgate_gateway.comdet.message_delay import DelayEstimator
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode, TrustStateMachine

NEVER = -(1 << 30)  # a round index before all others
MIN_BASELINE_SAMPLES = 3
MIN_WITNESSES = 3
MIN_MARGIN_DB = 2.5
MARGIN_DEVIATIONS = 3
HISTORY_ROUNDS = 32
HISTORY_MASK = (1 << HISTORY_ROUNDS) - 1
MIN_DIGEST_COUNT = 16
MAX_DIGEST_COUNT = 256
DIGEST_RETENTION_ROUNDS = 2  # for digests beyond MIN_DIGEST_COUNT


@dataclass(slots=True, eq=False)
class RadioLinkState:
    """The RSSI at which `witness` receives `sender`, in dBm, from authenticated packets only."""

    witness: NodeState
    sender: NodeState
    created_round: int
    can_vote: bool  # False for a link that appeared after learning, until the reverse link exists

    rssi: float = 0.0
    baseline: float = 0.0  # adapts to the environment
    long_term_baseline: float = 0.0  # almost fixed, to reveal a slow manipulation of `baseline`
    deviation: float = 0.0  # mean absolute deviation
    residual: float = 0.0  # rssi - baseline - the shift common to all of the witness's links
    sample_count: int = 0
    anomaly_start_round: int = 0  # 0 while the residual is within the margin
    refuted_rounds: int = 0  # in which the sender and other witnesses contradicted the residual

    last_digest: int = -1
    packet_round: int = NEVER  # in which the newest cited packet was sent
    report_round: int = NEVER
    findings: int = 0  # from the latest report
    dropped_origin: str = ""

    # Bit n describes the packet sent in round `packet_round - n`.
    normal_bits: int = 0
    high_bits: int = 0
    low_bits: int = 0

    @property
    def margin(self) -> float:
        """The smallest anomalous residual, in dB."""
        return max(MIN_MARGIN_DB, MARGIN_DEVIATIONS * self.deviation)

    @property
    def reverse(self) -> RadioLinkState | None:
        """The link on which `sender` receives `witness`."""
        return self.sender.observed_links.get(self.witness.name)


@dataclass(slots=True, eq=False)
class NodeState:
    name: str
    trust: TrustStateMachine
    has_radio: bool = True
    position: Position | None = None
    room: str = ""
    evidence: dict[EvidenceCode, Evidence] = field(default_factory=dict)

    is_online: bool = False
    last_seen: float | None = None
    last_active_round: int = NEVER
    outage_round: int = NEVER  # in which it last came online
    activity_bits: int = 0  # bit n is set if the node was active in round `last_active_round - n`
    digest_rounds: dict[int, int] = field(default_factory=dict)  # authenticated packet -> round of sending
    delay: DelayEstimator = field(default_factory=DelayEstimator)

    witness_links: dict[str, RadioLinkState] = field(default_factory=dict)  # as sender, by witness name
    observed_links: dict[str, RadioLinkState] = field(default_factory=dict)  # as witness, by sender name
    first_report_round: int = NEVER  # earlier reports may describe its previous position
    is_unstable_witness: bool = False  # most observed links have changed, so the cause is at this node
    long_term_shift: float = 0.0  # dB by which all observed links have moved since they were learnt
    long_term_shift_round: int = NEVER

    # Detector outputs that other modules read. Only the named detector writes each.
    message_period: float = 1.0  # message_rate: rounds between messages, at least 1
    restart_round: float = NEVER  # message_rate: when it booted, unless that was before its first message
    has_just_booted: bool = False  # message_rate: always True for a node that boots from deep sleep for each message
    consensus_score: float = 0.0  # witness_consensus: link baselines are frozen while it is positive
    reputation: float = 1.0  # false_reports: from 0 to 1
    false_report_rounds: int = 0  # false_reports

    @property
    def witness_weight(self) -> float:
        return self.reputation if self.trust.state in ("trusted", "learning") else 0.0

    def mark_active(self, round_index: int) -> None:
        elapsed_rounds = min(round_index - self.last_active_round, HISTORY_ROUNDS)
        self.activity_bits = (self.activity_bits << elapsed_rounds | 1) & HISTORY_MASK
        self.last_active_round = round_index

    def count_active_rounds(self, round_index: int) -> int:
        """Return in how many of the last HISTORY_ROUNDS rounds the gateway received anything from the node."""
        elapsed_rounds = min(round_index - self.last_active_round, HISTORY_ROUNDS)
        return (self.activity_bits << elapsed_rounds & HISTORY_MASK).bit_count()

    def evict_old_digest(self, round_index: int) -> None:
        """Call this when `digest_rounds` has more than MIN_DIGEST_COUNT entries."""
        digest_rounds = self.digest_rounds
        oldest = next(iter(digest_rounds))
        if digest_rounds[oldest] < round_index - DIGEST_RETENTION_ROUNDS or len(digest_rounds) > MAX_DIGEST_COUNT:
            del digest_rounds[oldest]
