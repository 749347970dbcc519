from math import ceil

import pytest

from lipgate_gateway.comdet.detectors.quorum import compute_quorum
from tests.support.comdet import create_witness_set


@pytest.mark.parametrize(("witness_count", "expected"), [(1, 3), (3, 3), (5, 5), (12, 8), (18, 10), (48, 24)])
def test_quorum_size(witness_count, expected):
    assert ceil(compute_quorum(witness_count)) == expected


def test_witness_without_a_recent_report_is_missing_but_counts_towards_the_total():
    witnesses = create_witness_set([6] * 5, packet_round=50, report_round=50)
    assert len(witnesses.missing) == witnesses.total_weight == 5
    assert not witnesses.reporting
