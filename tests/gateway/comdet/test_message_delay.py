import pytest

from tests.support.comdet import create_trusted_fleet


@pytest.mark.parametrize(
    "get_uptime",
    [lambda now: 40, lambda now: 20 + now / 2, lambda now: now - now % 20],
    ids=["stopped", "slow", "stepping"],
)
def test_false_uptime_makes_messages_late_and_raises_an_alarm(get_uptime):
    fleet = create_trusted_fleet()
    fleet.run_rounds(55, lambda now: [(0, now, get_uptime(now))])
    assert fleet.alarm_names == {"n0"}
    assert not fleet.base_station.is_timely("n0")


def test_constant_delay_keeps_its_alarm_and_is_never_evidence():
    def get_values(name, now):
        send_time = now - 8 if name == "n0" else now
        return {"temperature": 25 if send_time > 880 else 20}

    fleet = create_trusted_fleet()
    fleet.run_rounds(8, lambda now: [])
    assert fleet.run_rounds(850, lambda now: [(0, now - 8, now - 8)], get_values) == "trusted"
    assert not fleet.had_suspect
    assert fleet.alarm_names == {"n0"}
    assert not fleet.base_station.is_timely("n0")
