import pytest

from lipgate_gateway.comdet.detectors.witness_consensus import CONSENSUS_EVIDENCE, WitnessConsensusDetector
from tests.support.comdet import CURRENT_ROUND, create_context, create_witness_set


@pytest.mark.parametrize(
    ("residual", "round_count", "expected"),
    [
        (9, 5, None),
        (9, 6, "ambiguous"),
        (9, 11, "ambiguous"),
        (9, 12, "conclusive"),
        (6, 60, "ambiguous"),
        (-20, 60, "ambiguous"),
        (4, 30, "ambiguous"),
        (4, 40, None),
    ],
)
def test_evidence_depends_on_the_duration_and_size_of_the_change(residual, round_count, expected):
    node = create_witness_set([residual] * 5).node
    detector = WitnessConsensusDetector(create_context([node]), on_no_detection=lambda witnesses: None)
    detector.observe_link_changes([node, node])
    for _ in range(round_count):
        detector.close_round(CURRENT_ROUND, 0.0)
    evidence = node.evidence.get(CONSENSUS_EVIDENCE)
    assert (evidence and ("conclusive" if evidence.is_conclusive else "ambiguous")) == expected
