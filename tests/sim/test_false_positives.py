"""Benign events, restarts, a hostile broker and keyless attackers must flag no honest node."""

import json
import random

import pytest

from lipgate_gateway.comdet import AuthenticatedMessage, BaseStation, PresenceChanged
from lipgate_sim.attacks import Attack, schedule_attack
from lipgate_sim.model.benign_events import close_door, drain_battery, heat_room, reboot_node
from lipgate_sim.model.environment import ForgedPacket, repeat_each_round
from lipgate_sim.runners.virtual_time import ROUND_SECONDS
from tests.support.comdet import CENTRE_NODE, create_simulation


@pytest.fixture
def simulation():
    """25 nodes, all trusted, at 30% loss."""
    simulation = create_simulation()
    simulation.run(50)
    assert {simulation.base_station.get_state(name) for name in simulation.environment.names} == {"trusted"}
    return simulation


@pytest.fixture
def environment(simulation):
    return simulation.environment


def collect_flagged_names(simulation, round_count):
    return {change.node for change in simulation.run(round_count).false_positives}


def get_link_baselines(simulation, name):
    return {witness.name: witness.usual for witness in simulation.base_station.get_details(name).witnesses}


def create_snapshots(simulation):
    return {name: simulation.base_station.create_snapshot(name) for name in simulation.environment.names}


def restart_base_station(simulation, edit_snapshot=lambda snapshot: None):
    snapshots = json.loads(json.dumps(create_snapshots(simulation)))
    base_station = simulation.base_station = BaseStation(ROUND_SECONDS)
    for node, name in enumerate(simulation.environment.names):
        base_station.enrol_node(name, position=simulation.environment.get_position(node))
    for name, snapshot in snapshots.items():
        edit_snapshot(snapshot)
        base_station.restore_snapshot(name, snapshot, simulation.now)
    base_station.poll_events(simulation.now)


def assert_trusted_and_witnessed(simulation, name):
    assert simulation.base_station.get_state(name) == "trusted"
    assert simulation.base_station.is_witnessed(name)


def test_long_obstructions_flag_no_node(simulation, environment):
    for offset in ((1, 0), (-1, 0.5), (0, 1.5)):
        centre = environment.positions[CENTRE_NODE] + offset
        environment.schedule_script(close_door(environment, centre, 70, attenuation_db=12))
    assert not collect_flagged_names(simulation, 110)


@pytest.mark.parametrize(
    ("sensor_count", "degrees", "rise_rounds"),
    [(3, 5, 1), (3, -4, 10), (4, 40, 3), (4, 4, 80), (13, 6, 5), (25, 9, 1)],
)
def test_heating_of_several_sensors_flags_no_node(simulation, environment, sensor_count, degrees, rise_rounds):
    nodes = environment.find_nearest_nodes(environment.positions[CENTRE_NODE] + 2, sensor_count)
    environment.schedule_script(heat_room(environment, nodes, degrees, rise_rounds, 30))
    assert not collect_flagged_names(simulation, 60 + rise_rounds)


def test_heating_that_spreads_slowly_flags_no_node(simulation, environment):
    nodes = environment.find_nearest_nodes(environment.positions[CENTRE_NODE] + 2, 4)
    environment.schedule_script(heat_room(environment, nodes, 5, 8, 20, lag_rounds=4))
    assert not collect_flagged_names(simulation, 45)


@pytest.mark.parametrize(("offset_x", "offset_y"), [(0.1, 0), (0, -0.1), (-0.1, 0.1)])
def test_obstruction_beside_a_node_flags_no_node(simulation, environment, offset_x, offset_y):
    centre = environment.positions[CENTRE_NODE] + (offset_x, offset_y)
    half_width = (5 * offset_y, -5 * offset_x)
    channel = environment.channel
    channel.mean_rssi[channel.find_crossing_paths(centre - half_width, centre + half_width)] -= 8
    assert not collect_flagged_names(simulation, 70)


def test_reboots_flag_no_node(simulation, environment):
    for start_round, downtime_rounds in ((50, 2), (60, 2), (64, 2), (90, 25)):
        environment.schedule_script(reboot_node(environment, CENTRE_NODE, downtime_rounds), start_round)
    assert not collect_flagged_names(simulation, 100)
    assert simulation.base_station.is_online("n13")


def test_flat_battery_makes_a_node_offline(simulation, environment):
    environment.schedule_script(drain_battery(environment, CENTRE_NODE))
    assert not collect_flagged_names(simulation, 60)
    presence_events = [event for event in simulation.events if isinstance(event, PresenceChanged)]
    assert [event.online for event in presence_events if event.node == "n13"] == [True, False]
    assert simulation.base_station.get_state("n13") == "trusted"


def test_outage_freezes_the_baselines(simulation, environment):
    snapshots = create_snapshots(simulation)
    simulation.broker = lambda messages: []
    assert not collect_flagged_names(simulation, 300)
    assert create_snapshots(simulation) == snapshots
    assert not any(map(simulation.base_station.is_online, environment.names))
    simulation.broker = lambda messages: messages
    assert not collect_flagged_names(simulation, 60)
    assert all(map(simulation.base_station.is_online, environment.names))


def test_restarted_base_station_detects_changes_made_during_its_downtime(simulation, environment):
    restart_base_station(simulation)
    assert_trusted_and_witnessed(simulation, "n13")
    environment.behaviours[CENTRE_NODE].gain_db = 6
    environment.behaviours[6].temperature_offset = 2
    environment.behaviours[18].message_rate = 2
    assert collect_flagged_names(simulation, 25) == {"n13", "n07", "n19"}
    restart_base_station(simulation)
    simulation.run(20)
    states = [simulation.base_station.get_state(name) for name in ("n13", "n07", "n19")]
    assert states == ["suspect", "suspect", "suspect"]


def test_restart_does_not_clear_a_false_reporter(simulation, environment):
    schedule_attack(environment, Attack("slander", CENTRE_NODE, 50, 3))
    assert collect_flagged_names(simulation, 40) == {"n13"}
    restart_base_station(simulation)
    changes = simulation.run(60).state_changes
    assert [change.state for change in changes if change.node == "n13"] == ["trusted", "suspect"]


def test_snapshot_without_optional_keys_still_detects_an_offset(simulation, environment):
    def remove_optional_keys(snapshot):
        for baselines in snapshot["readings"].values():
            for key in baselines.keys() - {"own", "peers"}:
                del baselines[key]

    restart_base_station(simulation, remove_optional_keys)
    environment.behaviours[6].temperature_offset = 2
    assert collect_flagged_names(simulation, 20) == {"n07"}


def test_only_the_operator_ends_a_quarantine(simulation, environment):
    base_station = simulation.base_station
    old_snapshot = base_station.create_snapshot("n13")
    base_station.quarantine_node("n13", simulation.now)
    environment.schedule_script(reboot_node(environment, CENTRE_NODE, 2))
    base_station.restore_snapshot("n13", old_snapshot)
    base_station.enrol_node("n13", position=environment.get_position(CENTRE_NODE))
    base_station.relocate_node("n13", simulation.now)
    simulation.run(60)
    assert base_station.get_state("n13") == "quarantined"
    assert [change.state for change in base_station.release_node("n13", simulation.now)] == ["learning"]
    simulation.run(60)
    assert_trusted_and_witnessed(simulation, "n13")


def test_relocation_by_the_operator_flags_no_node(simulation, environment):
    radio = environment.add_radio_near(environment.positions[CENTRE_NODE], 9)
    environment.behaviours[CENTRE_NODE].radio = radio
    environment.heating_offsets[CENTRE_NODE] = 4
    simulation.run(2)
    simulation.base_station.relocate_node("n13", simulation.now, (*environment.channel.positions[radio].tolist(), 0.0))
    assert simulation.base_station.get_state("n13") == "learning"
    assert not collect_flagged_names(simulation, 90)
    assert_trusted_and_witnessed(simulation, "n13")


def test_enrolment_and_removal_flag_no_node():
    simulation = create_simulation()
    environment = simulation.environment
    environment.behaviours[CENTRE_NODE].is_off = True
    simulation.base_station.remove_node("n13")
    simulation.run(60)
    simulation.base_station.enrol_node("n13", position=environment.get_position(CENTRE_NODE))
    environment.schedule_script(reboot_node(environment, CENTRE_NODE, 0))
    assert not simulation.run(10).alarms
    environment.behaviours[6].is_off = True
    simulation.base_station.remove_node("n07")
    assert not collect_flagged_names(simulation, 70)
    assert_trusted_and_witnessed(simulation, "n13")


class DelayingBroker:
    """Delays each message by `get_delay(rng, round_index, name, is_reading)` rounds; None drops it."""

    def __init__(self, get_delay):
        self._get_delay = get_delay
        self._rng = random.Random(0)
        self._round_index = 0
        self._messages_by_due_round = {}

    def __call__(self, messages):
        self._round_index += 1
        for name, payload in messages:
            delay = self._get_delay(self._rng, self._round_index, name, isinstance(payload, AuthenticatedMessage))
            if delay is not None:
                self._messages_by_due_round.setdefault(self._round_index + delay, []).append((name, payload))
        return self._messages_by_due_round.pop(self._round_index, [])


DELAY_POLICIES = {
    "drops most": lambda rng, round_index, name, is_reading: None if rng.random() < 0.8 else 0,
    "drops all but one node": lambda rng, round_index, name, is_reading: 0 if name == "n13" else None,
    "drops the readings of every second node": lambda rng, round_index, name, is_reading: (
        None if int(name[1:]) % 2 and is_reading else 0
    ),
    "reorders": lambda rng, round_index, name, is_reading: rng.randrange(12),
    "batches": lambda rng, round_index, name, is_reading: -round_index % 15,
    "delays one node": lambda rng, round_index, name, is_reading: min(round_index, 20) if name == "n13" else 0,
    "delays one node, then doubles its rate": lambda rng, round_index, name, is_reading: (
        max(40 - round_index // 2, 0) if name == "n13" else 0
    ),
}


@pytest.mark.parametrize("policy", DELAY_POLICIES)
def test_hostile_broker_flags_no_node(simulation, environment, policy):
    simulation.broker = DelayingBroker(DELAY_POLICIES[policy])
    environment.schedule_script(heat_room(environment, list(range(25)), 3, 20, 20), 70)
    assert not collect_flagged_names(simulation, 100)


@pytest.mark.parametrize("is_replay", [False, True], ids=["forgery", "replay"])
@pytest.mark.parametrize("victim_downtime_rounds", [0, 60, 1000])
def test_keyless_attacker_raises_an_alarm_and_moves_no_baseline(
    simulation, environment, is_replay, victim_downtime_rounds
):
    initial_baselines = get_link_baselines(simulation, "n13")
    packet = ForgedPacket(environment.add_radio_near(environment.positions[CENTRE_NODE], 5), "n13", is_replay)
    environment.schedule_script(repeat_each_round(lambda: environment.forged_packets.extend([packet] * 4)))
    if victim_downtime_rounds:
        environment.schedule_script(reboot_node(environment, CENTRE_NODE, victim_downtime_rounds))
    result = simulation.run(100)
    assert not result.false_positives
    assert {alarm.node for alarm in result.alarms} == {"n13"}
    final_baselines = get_link_baselines(simulation, "n13")
    assert all(abs(final_baselines[name] - baseline) < 1.5 for name, baseline in initial_baselines.items())


def test_moved_node_cannot_evade_detection_by_replaying_itself(simulation, environment):
    radio = environment.add_radio_near(environment.positions[CENTRE_NODE], 10)
    environment.behaviours[CENTRE_NODE].radio = radio
    packet = ForgedPacket(radio, "n13", is_replay=True)
    environment.schedule_script(repeat_each_round(lambda: environment.forged_packets.append(packet)))
    assert collect_flagged_names(simulation, 60) == {"n13"}
