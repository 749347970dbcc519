from lipgate_gateway.comdet.detectors.observed_rate import detect_observed_rate
from lipgate_link.watcher import RATE
from tests.support.comdet import create_witness_set


def test_rate_findings_count_only_in_recorded_traces():
    assert detect_observed_rate(create_witness_set([0] * 5, findings=RATE, authenticated=False))
    assert not detect_observed_rate(create_witness_set([0] * 5, findings=RATE))
