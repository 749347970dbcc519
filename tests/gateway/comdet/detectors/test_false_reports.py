import pytest

from lipgate_gateway.comdet.detectors.false_reports import FALSE_REPORT_EVIDENCE, FalseReportDetector
from lipgate_gateway.comdet.detectors.quorum import WitnessSet
from tests.support.comdet import CURRENT_ROUND, connect_nodes, create_context, create_node, create_witness_set


@pytest.mark.parametrize(
    ("sender_count", "reverse_residual", "expected_reputation", "is_flagged"),
    [(1, 0, 0.5, False), (2, 0, 0.0, True), (2, 8, 1.0, False)],
    ids=["one false report", "two false reports", "reciprocal changes"],
)
def test_refuted_reports_reduce_the_reputation(sender_count, reverse_residual, expected_reputation, is_flagged):
    witness = create_node("reporter")
    senders = [create_witness_set([0] * 4).node for _ in range(sender_count)]
    for index, sender in enumerate(senders):
        sender.name = f"sender{index}"
        connect_nodes(witness, sender, 8)
        connect_nodes(sender, witness, reverse_residual)
    detector = FalseReportDetector(create_context([witness, *senders]))
    for _ in range(20):
        for sender in senders:
            detector.refute_reports(WitnessSet(sender, CURRENT_ROUND, CURRENT_ROUND, authenticated=True))
        detector.close_round(CURRENT_ROUND, 0.0)
    assert witness.reputation == expected_reputation
    assert (FALSE_REPORT_EVIDENCE in witness.evidence) == is_flagged
