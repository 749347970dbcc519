"""Read-only views of a node. The class and field names are part of the HTTP API and of the audit log."""

from dataclasses import dataclass

from lipgate_gateway.comdet.node_state import RadioLinkState
from lipgate_gateway.comdet.trust_state import TrustState
from lipgate_link import watcher

FINDING_NAMES = {
    watcher.READING: "reading",
    watcher.POWER: "power",
    watcher.RATE: "rate",
    watcher.IDLE: "idle",
    watcher.DROP: "drop",
    watcher.NEW: "new",
    watcher.ECHO: "echo",
}


@dataclass(frozen=True, slots=True)
class WitnessView:
    """`level` is the RSSI and `usual` its baseline, in dBm. A difference of `margin` dB or more is anomalous."""

    name: str
    level: float
    usual: float
    margin: float
    accuses: bool  # the witness currently reports an anomaly, whether or not it is correct
    weight: float
    findings: tuple[str, ...] = ()  # of the witness's own watcher


@dataclass(frozen=True, slots=True)
class ReadingView:
    quantity: str
    value: float
    expected: float | None  # predicted from the peers; None with fewer than three
    peers: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Details:
    name: str
    state: TrustState
    online: bool
    witnessed: bool
    reasons: tuple[str, ...]
    reputation: float
    last_seen: float | None
    detectors: tuple[str, ...]  # those that cover the node now: readings, power, rate, forwarding, rules
    witnesses: tuple[WitnessView, ...]
    readings: tuple[ReadingView, ...]


def build_witness_view(link: RadioLinkState, is_flagged: bool) -> WitnessView:
    findings = tuple(name for bit, name in FINDING_NAMES.items() if link.findings & bit)
    weight = link.witness.witness_weight if link.can_vote else 0.0
    return WitnessView(link.witness.name, link.rssi, link.baseline, link.margin, is_flagged, weight, findings)
