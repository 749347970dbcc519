import pytest

from lipgate_gateway.comdet.detectors.packet_drop import detect_packet_drop
from lipgate_link.watcher import DROP, RELAYS
from tests.support.comdet import create_node, create_witness_set


@pytest.mark.parametrize(("delivered_rounds", "is_detected"), [(23, True), (24, False)])
def test_gateway_must_confirm_the_reported_drops(delivered_rounds, is_detected):
    witnesses = create_witness_set([0] * 5, findings=RELAYS | DROP, dropped_origin="origin")
    witnesses.node.activity_bits = (1 << 30) - 1
    origin = create_node("origin")
    origin.activity_bits = (1 << delivered_rounds) - 1
    assert bool(detect_packet_drop(witnesses, {"origin": origin})) == is_detected
