from lipgate_gateway.comdet.detectors.lasting_changes import may_be_benign
from tests.support.comdet import create_witness_set


def test_obstruction_may_be_benign_after_the_reverse_baselines_have_absorbed_it():
    witnesses = create_witness_set([-9] * 4, is_reciprocal=True)
    for link in witnesses.reporting:
        link.reverse.baseline = link.reverse.rssi
    assert may_be_benign(witnesses)
    assert not may_be_benign(create_witness_set([-9] * 4))
