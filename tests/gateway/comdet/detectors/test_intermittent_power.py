from lipgate_gateway.comdet.detectors.intermittent_power import detect_intermittent_power
from tests.support.comdet import create_witness_set

SIX_PACKETS = 0b111000111


def test_six_packets_that_all_witnesses_flag_are_detected():
    assert (
        "6 of its packets" in detect_intermittent_power(create_witness_set([0] * 5, high_bits=SIX_PACKETS)).description
    )
    assert not detect_intermittent_power(create_witness_set([0] * 5, high_bits=SIX_PACKETS >> 1))


def test_changes_that_the_reverse_links_share_are_ignored():
    witnesses = create_witness_set([0] * 5, high_bits=SIX_PACKETS)
    for link in witnesses.reporting:
        link.reverse.high_bits = SIX_PACKETS
    assert not detect_intermittent_power(witnesses)
