import pytest
from hypothesis import given
from hypothesis import strategies as st

from lipgate_errors import InputError
from lipgate_gateway.comdet import BaseStation, IntruderAlarm
from tests.support.comdet import NODE_NAMES, ScriptedFleet, create_trusted_fleet

NAMES = st.sampled_from([*NODE_NAMES, "unknown", ""])
INTEGERS = st.integers(-250, 500) | st.integers(-(1 << 63), 1 << 63)
REPORT_ENTRIES = st.tuples(NAMES, st.integers(0, 511), st.lists(INTEGERS, max_size=10).map(tuple), NAMES)


def test_sender_without_a_radio_is_trusted_at_once_but_unwitnessed():
    base_station = BaseStation()
    base_station.enrol_node("voice", has_radio=False)
    assert base_station.get_state("voice") == "trusted"
    assert not base_station.is_witnessed("voice")


def test_alarms_are_rate_limited():
    base_station = create_trusted_fleet().base_station
    for number in range(10_000):
        base_station.report_intruder("n0", "forged")
        base_station.report_intruder(f"unknown{number}", "forged")
    names = [event.node for event in base_station.poll_events(40.5) if isinstance(event, IntruderAlarm)]
    assert names.count("n0") == 1
    assert len(names) <= 256
    assert base_station.get_state("n0") == "trusted"


def test_snapshot_of_a_later_format_is_refused():
    base_station = create_trusted_fleet().base_station
    with pytest.raises(InputError, match="upgrade lipgate"):
        base_station.restore_snapshot("n0", base_station.create_snapshot("n0") | {"format": 2})


def test_snapshot_of_format_1_survives_a_round_trip():
    snapshot = {
        "format": 1,
        "state": "suspect",
        "reasons": ["a"],
        "charges": {"rate": "a", "slander": "b", "witnesses": "c", "reading temperature": "d"},
        "standing": [24, 3, 2, 0.5, 1.25],
        "pace": [5, 0.25, 0.5, 2.0, 3.0, True],
        "links": {"n1": [-60.5, -61.5, 0.75, 9, True]},
        "readings": {"temperature": {"own": [20.0, 21.0, 22.0], "peers": {}, "range": []}},
    }
    base_station = ScriptedFleet().base_station
    base_station.restore_snapshot("n0", snapshot)
    assert base_station.create_snapshot("n0") == snapshot


@given(st.lists(st.lists(REPORT_ENTRIES, max_size=6), max_size=12))
def test_arbitrary_reports_from_two_witnesses_raise_nothing_and_flag_no_node(reports):
    fleet = ScriptedFleet()
    fleet.run_rounds(15)
    for report in reports:
        fleet.base_station.receive_report("n0", report)
        fleet.base_station.receive_report("n1", report)
        fleet.run_rounds(2)
    assert not any(fleet.base_station.get_details(name).reasons for name in NODE_NAMES[2:])
