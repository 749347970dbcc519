from lipgate_gateway.comdet.detectors import relocation
from tests.support.comdet import connect_nodes, create_node, create_witness_set


def test_changes_at_most_witnesses_are_a_relocation():
    assert relocation.detect_relocation(create_witness_set([8, -8] * 4 + [0] * 4)).score_increment == 1
    assert not relocation.detect_relocation(create_witness_set([8, -8] * 3 + [0] * 6))


def test_obstruction_is_reciprocal_partial_and_of_one_sign():
    residuals = [-8] * 8 + [0] * 4
    assert relocation.is_local_obstruction(create_witness_set(residuals, is_reciprocal=True))
    assert not relocation.is_local_obstruction(create_witness_set(residuals))
    assert not relocation.is_local_obstruction(create_witness_set([-8] * 12, is_reciprocal=True))
    assert not relocation.is_local_obstruction(create_witness_set([8, -8] * 4 + [0] * 4, is_reciprocal=True))


def test_bidirectional_change_must_be_confirmed_by_the_node():
    residuals = [8, 8, -8, -8] + [0] * 6
    assert relocation.detect_bidirectional_change(create_witness_set(residuals, is_reciprocal=True))
    assert not relocation.detect_bidirectional_change(create_witness_set(residuals))


def test_fingerprint_that_now_matches_another_node_is_a_colocation():
    witnesses = create_witness_set([8] * 5)
    other = create_node("other")
    for link in witnesses.reporting:
        connect_nodes(link.witness, other, 0, rssi=link.rssi, long_term_baseline=link.rssi)
    assert relocation.detect_colocation(witnesses).description.endswith("that of other")
