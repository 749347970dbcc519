"""The stored form of a node's shared state. Detectors add their own keys.

The keys and the order of the lists are the storage format. No times are stored, so the clock may restart.
"""

from collections.abc import Mapping
from typing import Any

from lipgate_errors import InputError
from lipgate_gateway.comdet.link_baselines import add_link
from lipgate_gateway.comdet.node_state import MIN_BASELINE_SAMPLES, NodeState, RadioLinkState
from lipgate_gateway.comdet.trust_state import Evidence, EvidenceCode

FORMAT_VERSION = 1
MAX_STORED_SAMPLE_COUNT = 9  # past the warm-up; a cap keeps the snapshot of a stable link constant
RESTORED_LINK_AGE_ROUNDS = 64  # so that a restored link is stale until its witness reports again


def serialise_node(node: NodeState) -> dict[str, Any]:
    trust = node.trust
    return {
        "format": FORMAT_VERSION,
        "state": trust.state,
        "reasons": list(trust.reasons),
        "charges": {code: evidence.text for code, evidence in node.evidence.items()},
        "standing": [
            trust.learning_rounds,
            trust.clean_rounds,
            trust.suspicion_count,
            round(node.reputation, 2),
            round(node.long_term_shift, 2),
        ],
        "links": {
            witness_name: _serialise_link(link)
            for witness_name, link in node.witness_links.items()
            if link.sample_count >= MIN_BASELINE_SAMPLES
        },
    }


def _serialise_link(link: RadioLinkState) -> list[float]:
    return [
        round(link.baseline, 2),
        round(link.long_term_baseline, 2),
        round(link.deviation, 2),
        min(link.sample_count, MAX_STORED_SAMPLE_COUNT),
        link.can_vote,
    ]


def restore_node(
    node: NodeState, snapshot: Mapping[str, Any], nodes: Mapping[str, NodeState], round_index: int
) -> None:
    """Apply `snapshot` to `node`, without ending a quarantine. Raises InputError for an unknown format."""
    if snapshot.get("format") != FORMAT_VERSION:
        raise InputError(f"the baselines of {node.name} have format {snapshot.get('format')}; upgrade lipgate")
    trust = node.trust
    if trust.state != "quarantined":
        reasons = tuple(snapshot["reasons"])
        trust.state = snapshot["state"]
        trust.reasons = reasons
    node.evidence = {EvidenceCode(code): Evidence(text) for code, text in snapshot["charges"].items()}
    counters = snapshot["standing"]
    trust.learning_rounds, trust.clean_rounds, trust.suspicion_count, node.reputation, node.long_term_shift = counters
    for witness_name, (baseline, long_term_baseline, deviation, sample_count, can_vote) in snapshot["links"].items():
        if witness := nodes.get(witness_name):
            link = RadioLinkState(
                witness,
                node,
                round_index,
                can_vote,
                rssi=baseline,
                baseline=baseline,
                long_term_baseline=long_term_baseline,
                deviation=deviation,
                sample_count=sample_count,
                packet_round=round_index - RESTORED_LINK_AGE_ROUNDS,
            )
            add_link(link)
