import pytest

from lipgate_gateway.comdet.detectors.rssi_shift import detect_rssi_drift, detect_rssi_step, detect_small_shift
from tests.support.comdet import BASELINE_DBM, create_witness_set


@pytest.mark.parametrize("residual", [2, -2, -6])
def test_step_observed_by_a_quorum_is_detected(residual):
    assert len(detect_rssi_step(create_witness_set([residual] * 8 + [0] * 4)).supporting_links) == 8


def test_small_shift_must_be_one_sided_and_beyond_the_noise():
    assert detect_small_shift(create_witness_set([1.6] * 12, deviation=1))
    assert not detect_small_shift(create_witness_set([1.6] * 12, deviation=2))
    assert not detect_small_shift(create_witness_set([1.6] * 12, is_reciprocal=True))


@pytest.mark.parametrize("residuals", [[6] * 7 + [0] * 5, [1.9] * 12, [6, -6] * 6])
def test_step_needs_a_quorum_a_minimum_size_and_one_direction(residuals):
    assert detect_rssi_step(create_witness_set(residuals)) is None


def test_drift_is_measured_from_the_long_term_baseline():
    assert detect_rssi_drift(create_witness_set([0] * 5, long_term_baseline=BASELINE_DBM - 3))
    assert not detect_rssi_drift(create_witness_set([0] * 5, long_term_baseline=BASELINE_DBM - 2.9))
