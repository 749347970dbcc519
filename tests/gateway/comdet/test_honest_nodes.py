"""One real node against the gateway's engine, in virtual time. It may speak throughout."""

import pytest

from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.node import Node

ROUTINE_VALUES = {"temperature": 21.0}
LEARNT_MINUTE = 60


class NodeAndGateway:
    def __init__(self):
        self.bundle = Bundle("sensor", "node", generate_key())
        self.engine = GatewayEngine([DeviceRecord("sensor", "node", self.bundle.key, unwitnessed=True)])
        self.node = Node(self.bundle, 0.0)
        self.denial_reasons = set()

    def run_step(self, now, node_time, values=None):
        if values:
            self.node.read(values, node_time)
        self.node.poll(node_time)
        self.engine.poll(now)
        while packets := self.node.outgoing():
            for packet in packets:
                for reply in self.engine.receive_packet(packet, now)[1]:
                    self.node.receive(reply.data, node_time)
        if now > 60 * LEARNT_MINUTE:
            self.denial_reasons.add(self.engine.get_denial_reason("sensor"))


@pytest.fixture
def site():
    return NodeAndGateway()


@pytest.mark.parametrize("clock_rate", [0.99, 1.01])
def test_clock_error_of_one_percent(site, clock_rate):
    for now in range(60, 10 * 3600, 60):
        site.run_step(now, now * clock_rate, ROUTINE_VALUES)
    assert site.denial_reasons == {None}


def test_idle_event_sensor_that_becomes_busy_and_is_idle_after_a_restart(site):
    for now in range(5, 4 * 3600, 5):
        if now == 3 * 3600:
            site.node = Node(site.bundle, now)
        site.run_step(now, now, {"motion": 1.0} if 2 * 3600 < now < 3 * 3600 else None)
    assert site.denial_reasons == {None}


@pytest.mark.parametrize("sleep_mode", ["restart", "running clock", "stopped clock"])
def test_deep_sleep(site, sleep_mode):
    for now in range(60, 3600, 60):
        site.run_step(now, now, ROUTINE_VALUES)
    for wake_count, now in enumerate(range(3600, 12 * 3600, 600)):
        if sleep_mode == "restart":
            site.node = Node(site.bundle, now)
        site.run_step(now, 3600 + 5 * wake_count if sleep_mode == "stopped clock" else now, ROUTINE_VALUES)
    assert site.denial_reasons == {None}
