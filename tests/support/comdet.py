"""Small fleets for ComDet's tests: simulated, scripted, or built link by link."""

from lipgate_gateway.comdet import DISTRUSTED_STATES, AuthenticatedMessage, BaseStation, IntruderAlarm
from lipgate_gateway.comdet.detectors.base import DetectorContext
from lipgate_gateway.comdet.detectors.quorum import WitnessSet
from lipgate_gateway.comdet.link_baselines import add_link
from lipgate_gateway.comdet.node_state import NodeState, RadioLinkState
from lipgate_gateway.comdet.trust_state import TrustStateMachine
from lipgate_sim.runners.virtual_time import Simulation
from lipgate_sim.scenario import Scenario

CENTRE_NODE = 12  # of 25, named n13
NODE_NAMES = [f"n{number}" for number in range(8)]
CURRENT_ROUND = 100
BASELINE_DBM = -60.0


def create_simulation(rounds=130, **options):
    """Return a simulation that defaults to 25 nodes, with no attack and no benign events."""
    return Simulation(Scenario(**{"nodes": 25, "attack": "none", "rounds": rounds, "everyday": False} | options))


def get_trust_losses(result):
    """Return each node's last change into a distrusted state."""
    return {change.node: change for change in result.state_changes if change.state in DISTRUSTED_STATES}


def send_regularly(round_index):
    return [(0, round_index, round_index)]


class ScriptedFleet:
    """Eight nodes without witness reports, in rounds of one second. Only n0 deviates."""

    def __init__(self):
        self.base_station = BaseStation(1.0)
        self.events = []
        self._round_index = 0
        self._counter = 0
        for name in NODE_NAMES:
            self.base_station.enrol_node(name)
        self.base_station.poll_events(0)

    def run_rounds(self, round_count, get_messages=send_regularly, get_values=lambda name, round_index: None):
        """Return n0's final state. `get_messages(round_index)` lists its `(session_start, serial, uptime)`."""
        for _ in range(round_count):
            self._round_index += 1
            now = self._round_index
            for name in NODE_NAMES:
                for session_start, serial, uptime in get_messages(now) if name == "n0" else send_regularly(now):
                    self._counter += 1
                    values = get_values(name, now)
                    message = AuthenticatedMessage(self._counter, session_start, self._counter, serial, uptime, values)
                    self.base_station.receive_message(name, now, message)
            self.events += self.base_station.poll_events(now)
        assert {self.base_station.get_state(name) for name in NODE_NAMES[1:]} <= {"trusted", "learning"}
        return self.base_station.get_state("n0")

    @property
    def had_suspect(self):
        return any(getattr(event, "state", "") == "suspect" for event in self.events)

    @property
    def alarm_names(self):
        return {event.node for event in self.events if isinstance(event, IntruderAlarm)}


def create_trusted_fleet():
    fleet = ScriptedFleet()
    assert fleet.run_rounds(23) == "learning"
    assert fleet.run_rounds(17) == "trusted"
    return fleet


def create_node(name):
    return NodeState(name, TrustStateMachine("trusted"), last_active_round=CURRENT_ROUND)


def connect_nodes(witness, sender, residual, **fields):
    """Add a learnt link whose RSSI in CURRENT_ROUND is `residual` dB from its baseline."""
    defaults = {
        "rssi": BASELINE_DBM + residual,
        "baseline": BASELINE_DBM,
        "long_term_baseline": BASELINE_DBM,
        "residual": residual,
        "sample_count": 9,
        "packet_round": CURRENT_ROUND,
        "report_round": CURRENT_ROUND,
    }
    link = RadioLinkState(witness, sender, 0, True, **defaults | fields)
    add_link(link)
    return link


def create_witness_set(residuals, *, is_reciprocal=False, authenticated=True, **link_fields):
    """Return the witnesses of a node, one for each residual. Reverse links are unchanged unless `is_reciprocal`."""
    node = create_node("subject")
    for index, residual in enumerate(residuals):
        witness = create_node(f"witness{index}")
        connect_nodes(witness, node, residual, **link_fields)
        connect_nodes(node, witness, residual if is_reciprocal else 0)
    return WitnessSet(node, CURRENT_ROUND, CURRENT_ROUND, authenticated)


def create_context(nodes):
    return DetectorContext({node.name: node for node in nodes}, 60.0, str, authenticated=True)
