import re
from statistics import median

import pytest

from lipgate_sim.attacks import ATTACK_TYPES, Attack, schedule_attack
from lipgate_sim.model.benign_events import heat_room
from lipgate_sim.model.environment import repeat_each_round
from tests.support.comdet import CENTRE_NODE, create_simulation, get_trust_losses


def schedule_drift(simulation, node, step, attribute="temperature_offset"):
    behaviour = simulation.environment.behaviours[node]
    script = repeat_each_round(lambda: setattr(behaviour, attribute, getattr(behaviour, attribute) + step))
    simulation.environment.schedule_script(script, 40)


@pytest.mark.parametrize("kind", ATTACK_TYPES)
def test_each_attack_is_detected_without_false_positives(kind):
    round_count = 150 if kind in ("drift", "drop") else 115
    result = create_simulation(round_count, nodes=36, attack=kind, compromised=0.08, loss=0.2, seed=1).run()
    assert [detection.detection_round is not None for detection in result.detections] == [True] * 3
    assert not result.false_positives
    assert len(result.honest_names) == 33
    fabricated_names = {f"ghost-{detection.node}" for detection in result.detections if kind == "sybil"}
    spoofed_names = {detection.node for detection in result.detections if ATTACK_TYPES[kind].is_keyless}
    assert {alarm.node for alarm in result.alarms} == fabricated_names | spoofed_names


def test_power_increase_is_quarantined_with_verifiable_evidence():
    simulation = create_simulation(loss=0.1)
    simulation.run(60)
    simulation.environment.behaviours[CENTRE_NODE].gain_db = 10
    change = get_trust_losses(simulation.run(25))["n13"]
    assert change.state == "quarantined"
    match = re.fullmatch(r"(\d+) of (\d+) neighbours hear it 10 dB louder since 01:0\d", *change.reasons)
    supporting_count, witness_count = map(int, match.groups())
    details = simulation.base_station.get_details("n13")
    witnesses = [witness for witness in details.witnesses if witness.accuses]
    assert len(witnesses) >= supporting_count > witness_count / 2
    assert median(witness.level - witness.usual for witness in witnesses) == pytest.approx(10, abs=1)
    assert {(witness.name, "n13") for witness in witnesses} <= set(simulation.base_station.list_flagged_links())
    assert {"readings", "power", "rate", "rules"} <= set(details.detectors)


def test_anomalous_readings_never_quarantine_and_each_suspicion_lasts_longer():
    simulation = create_simulation(loss=0)
    behaviour = simulation.environment.behaviours[CENTRE_NODE]
    simulation.run(40)
    for _ in range(2):
        behaviour.temperature_offset = 30
        simulation.run(20)
        readings = simulation.base_station.get_details("n13").readings
        (reading,) = [reading for reading in readings if reading.quantity == "temperature"]
        assert reading.value - reading.expected == pytest.approx(30, abs=1)
        behaviour.temperature_offset = 0
        changes = [change for change in simulation.run(40).state_changes if change.node == "n13"]
    assert [change.state for change in changes] == ["trusted", "suspect"] * 2 + ["trusted"]
    assert [change.reasons for change in changes[2::2]] == [("clean for 15 rounds",), ("clean for 30 rounds",)]


@pytest.mark.parametrize(
    ("attribute", "step", "expected_text"), [("gain_db", 0.02, "louder"), ("temperature_offset", 0.008, "higher")]
)
def test_slow_drift_cannot_move_the_baseline_undetected(attribute, step, expected_text):
    simulation = create_simulation(nodes=16, loss=0.1)
    schedule_drift(simulation, 5, step, attribute)
    trust_losses = get_trust_losses(simulation.run(450))
    assert list(trust_losses) == ["n06"]
    assert expected_text in trust_losses["n06"].reasons[0]


def test_false_reporters_lose_their_reputation_and_conceal_no_colluder():
    simulation = create_simulation(loss=0.1)
    environment = simulation.environment
    reporters = [6, 7, 8, 11, 13]
    for reporter in reporters:
        schedule_attack(environment, Attack("slander", reporter, 40, 3, {*reporters, CENTRE_NODE}))
    schedule_attack(environment, Attack("power", CENTRE_NODE, 40, 6))
    trust_losses = get_trust_losses(simulation.run(90))
    assert set(trust_losses) == {environment.names[node] for node in (*reporters, CENTRE_NODE)}
    assert trust_losses["n13"].state == "suspect"
    assert all(simulation.base_station.get_details(environment.names[node]).reputation == 0 for node in reporters)


@pytest.mark.parametrize(("colluder_victims", "expected_names"), [((12, 2), {"n07", "n08"}), ((11, 2), {"n08"})])
def test_single_false_report_is_evidence_only_if_a_flagged_witness_shares_it(colluder_victims, expected_names):
    simulation = create_simulation(loss=0.1)
    simulation.run(40)
    for reporter, victims in ((6, (12,)), (7, colluder_victims)):
        behaviour = simulation.environment.behaviours[reporter]
        behaviour.is_compromised = True
        behaviour.false_reports_db = dict.fromkeys(victims, 8)
    assert set(get_trust_losses(simulation.run(60))) == expected_names


def test_drift_that_cancels_real_heating_is_detected():
    simulation = create_simulation(loss=0.1)
    simulation.environment.schedule_script(heat_room(simulation.environment, [6, 7, 11, 12], 3, 10, 100), 50)
    schedule_drift(simulation, CENTRE_NODE, -0.033)
    assert list(get_trust_losses(simulation.run(135))) == ["n13"]


def test_joint_drift_of_three_neighbours_without_a_humidity_change_is_detected():
    simulation = create_simulation(loss=0.1)
    for node in (0, 1, 5):
        schedule_drift(simulation, node, 0.03)
    assert set(get_trust_losses(simulation.run(135))) == {"n01", "n02", "n06"}


def test_offset_is_detected_in_a_heated_room_with_two_honest_sensors():
    simulation = create_simulation(nodes=16, loss=0.1)
    simulation.environment.schedule_script(heat_room(simulation.environment, [5, 6, 9], 5, 20, 40), 35)
    schedule_attack(simulation.environment, Attack("falsify", 5, 42, 2))
    trust_losses = get_trust_losses(simulation.run(70))
    assert list(trust_losses) == ["n06"]
    assert trust_losses["n06"].timestamp < 56 * 60


def test_intermittent_power_reduction_is_detected_from_packets_that_weak_links_miss():
    simulation = create_simulation(nodes=9, loss=0.1)
    environment = simulation.environment
    channel = environment.channel
    channel.mean_rssi[channel.get_outgoing_links(0) >> 1] = channel.sensitivity + 3
    channel.mean_rssi[channel.find_link(0, 1) >> 1] += 15

    def modulate_power():
        environment.behaviours[0].gain_db = -9 if environment.round_index % 18 < 5 else 0

    environment.schedule_script(repeat_each_round(modulate_power), 40)
    trust_losses = get_trust_losses(simulation.run(110))
    assert list(trust_losses) == ["n1"]
    assert "of them not at all" in trust_losses["n1"].reasons[0]


@pytest.mark.parametrize(("changes_db", "expected_names"), [((8, 8, -8, -8), ["n06"]), ((-8, -8, -8, -8), [])])
def test_few_path_changes_are_a_relocation_only_with_both_signs(changes_db, expected_names):
    simulation = create_simulation(nodes=16, loss=0.1)
    simulation.run(45)
    channel = simulation.environment.channel
    paths = [channel.find_link(5, neighbour) >> 1 for neighbour in simulation.environment.list_neighbours(5)[:4]]
    channel.mean_rssi[paths] += changes_db
    assert list(get_trust_losses(simulation.run(35))) == expected_names


HIDDEN_ATTACKS = {
    "3 dB": {"kind": "power", "strength": 3},
    "4 dB for 2 rounds in 18": {"kind": "on-off", "strength": 4, "on_rounds": 2},
    "1 °C with matching humidity": {"kind": "falsify", "strength": 1, "matches_humidity": True},
    "false reports of 5 dB": {"kind": "slander", "strength": 3, "false_report_db": 5},
    "1.5 times the rate": {"kind": "flood", "strength": 1.5},
}


@pytest.mark.parametrize("attack", HIDDEN_ATTACKS)
def test_weak_attack_is_detected(attack):
    simulation = create_simulation()
    schedule_attack(simulation.environment, Attack(node=CENTRE_NODE, start_round=50, **HIDDEN_ATTACKS[attack]))
    assert list(get_trust_losses(simulation.run(150))) == ["n13"]


@pytest.mark.parametrize("attack", [{"kind": "power", "strength": 7}, {"kind": "move", "strength": 10}])
def test_change_that_nothing_benign_explains_remains_suspect(attack):
    simulation = create_simulation()
    schedule_attack(simulation.environment, Attack(node=CENTRE_NODE, start_round=50, **attack))
    changes = simulation.run(160).state_changes
    assert [change.state for change in changes if change.node == "n13"] == ["trusted", "suspect"]


def test_random_strengths_span_half_to_twice_the_default():
    attacks = create_simulation(nodes=100, attack="power", compromised=0.9, strength="random").attacks
    strengths = sorted(attack.strength for attack in attacks)
    assert 3 <= strengths[0] < 3.5
    assert 11 < strengths[-1] <= 12
    assert {attack.matches_humidity for attack in attacks} == {False, True}
    assert min(attack.on_rounds for attack in attacks) == 2


def test_all_attacks_can_start_in_the_same_round():
    simulation = create_simulation()
    for node, (kind, attack_type) in enumerate(ATTACK_TYPES.items()):
        schedule_attack(simulation.environment, Attack(kind, node, 2, attack_type.default_strength))
    simulation.run(3)
    assert len(simulation.environment.behaviours[list(ATTACK_TYPES).index("slander")].false_reports_db) == 3


def test_evidence_names_the_keys_that_share_one_radio():
    result = create_simulation(nodes=36, attack="sybil", compromised=0.08, seed=2).run()
    assert any("share one radio" in reason for change in result.state_changes for reason in change.reasons)
