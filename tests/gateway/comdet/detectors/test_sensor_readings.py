import pytest

from lipgate_gateway.comdet import BaseStation
from tests.support.comdet import NODE_NAMES, ScriptedFleet, create_trusted_fleet


@pytest.mark.parametrize(
    ("quantity", "get_normal_value", "changed_value", "expected_state"),
    [
        ("Temperature (C)", lambda now: 20, 22, "suspect"),
        ("Temperature (C)", lambda now: 20, 20.5, "trusted"),
        ("humidity", lambda now: 50, 62, "suspect"),
        ("co2", lambda now: 600 + now % 7, 1500, "suspect"),
        ("co2", lambda now: 600 + now % 7, 630, "trusted"),
        ("closetTempK", lambda now: 293, 295, "suspect"),
        ("tx_attempts", lambda now: 1, 3, "trusted"),
        ("frames", lambda now: 9000 + now, 0, "trusted"),
        ("leak", lambda now: 0, 1, "trusted"),
        ("battery", lambda now: 3 - now / 1e4, 2.1, "trusted"),
        ("temperature", lambda now: 20, float("nan"), "trusted"),
    ],
)
def test_threshold_depends_on_the_quantity(quantity, get_normal_value, changed_value, expected_state):
    def get_values(name, now):
        return {quantity: changed_value if name == "n0" and now > 40 else get_normal_value(now)}

    assert ScriptedFleet().run_rounds(55, get_values=get_values) == expected_state


def test_return_to_the_long_term_baseline_is_not_anomalous():
    def get_values(name, now):
        offset = min(max(now - 100, 0) / 300, 3.5) if name == "n0" and now < 1500 else 0
        return {"temperature": 20 + offset}

    fleet = create_trusted_fleet()
    fleet.run_rounds(1480, get_values=get_values)
    assert not fleet.had_suspect


def test_temperature_is_evaluated_after_any_number_of_other_quantities():
    def get_values(name, now):
        return dict.fromkeys("abcdefghijkl", now % 3) | {"temp": 22 if name == "n0" and now > 40 else 20}

    assert ScriptedFleet().run_rounds(55, get_values=get_values) == "suspect"


def test_snapshot_keeps_the_observed_range_of_a_quantity():
    def get_ramp_values(name, now):
        return {"co2": 400 + now % 3 + (10 * now if now < 40 else 0)}

    def get_step_values(name, now):
        return {"co2": 400 + now % 3 + (240 if name == "n0" and now > 70 else 0)}

    fleet = ScriptedFleet()
    fleet.run_rounds(60, get_values=get_ramp_values)
    snapshots = {name: fleet.base_station.create_snapshot(name) for name in NODE_NAMES}
    fleet.base_station = BaseStation(1.0)
    for name in NODE_NAMES:
        fleet.base_station.enrol_node(name)
    for name, snapshot in snapshots.items():
        fleet.base_station.restore_snapshot(name, snapshot)
    assert fleet.run_rounds(20, get_values=get_step_values) == "trusted"
