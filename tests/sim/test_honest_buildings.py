"""Everyday events quarantine no node, and end with the node trusted without an operator."""

import pytest

from lipgate_sim.model import benign_events
from tests.support.comdet import CENTRE_NODE, create_simulation, get_trust_losses

EVENTS = {
    "brief obstruction": lambda environment: benign_events.obstruct_node(environment, CENTRE_NODE, 6, 30),
    "permanent obstruction": lambda environment: benign_events.obstruct_node(environment, CENTRE_NODE, 6),
    "new battery": lambda environment: benign_events.replace_battery(environment, CENTRE_NODE, 5),
    "repeated alarm": lambda environment: benign_events.repeat_event(environment, CENTRE_NODE, "smoke", 3, 60),
    "deep sleep": lambda environment: benign_events.sleep_between_readings(environment, CENTRE_NODE, 3),
}


@pytest.mark.parametrize("event", EVENTS)
def test_event_raises_no_suspicion_and_silences_no_node(event):
    simulation = create_simulation(loss=0.2)
    simulation.environment.schedule_script(EVENTS[event](simulation.environment), 50)
    result = simulation.run(150)
    assert not result.false_positives
    assert not result.alarms
    assert simulation.base_station.is_witnessed("n13")


def test_independent_sensors_raise_no_suspicion_and_are_not_covered():
    simulation = create_simulation()
    environment = simulation.environment
    scripts = {6: benign_events.run_freezer, 12: benign_events.run_boiler, 18: benign_events.run_outdoor_climate}
    for node, create_script in scripts.items():
        environment.schedule_script(create_script(environment, node))
    assert not simulation.run(250).false_positives
    details = map(simulation.base_station.get_details, environment.names)
    assert [node.name for node in details if "readings" not in node.detectors] == ["n07", "n13", "n19"]


def test_gain_without_a_restart_is_suspect_and_then_becomes_the_baseline():
    simulation = create_simulation()
    simulation.run(50)
    simulation.environment.behaviours[CENTRE_NODE].gain_db = 4
    changes = simulation.run(130).state_changes
    assert [change.state for change in changes if change.node == "n13"] == ["trusted", "suspect", "trusted"]


def test_links_that_drifted_during_an_outage_are_learnt_again():
    simulation = create_simulation(nodes=16)
    environment = simulation.environment
    simulation.run(50)
    environment.schedule_script(benign_events.stop_gateway(environment, 5))
    environment.channel.mean_rssi += environment.rng.normal(0, 4, len(environment.channel.mean_rssi))
    trust_losses = get_trust_losses(simulation.run(150))
    assert "quarantined" not in {change.state for change in trust_losses.values()}
    assert set(map(simulation.base_station.get_state, environment.names)) == {"trusted"}


def test_one_flat_battery_of_four_silences_no_other_node_but_two_do():
    simulation = create_simulation(nodes=4, neighbours=32, loss=0.1)
    simulation.environment.channel.mean_rssi += 20
    behaviours = simulation.environment.behaviours
    simulation.run(50)
    behaviours[0].is_off = True
    simulation.run(350)  # longer than a link's expiry
    assert all(map(simulation.base_station.is_witnessed, ["n2", "n3", "n4"]))
    behaviours[1].is_off = True
    simulation.run(30)
    assert not simulation.base_station.is_witnessed("n3")
