import pytest

from tests.support.comdet import create_trusted_fleet

# Each gives a round's messages as (session_start, serial, uptime).
FLOODS = {
    "undisguised": lambda now: [(0, 3 * now - 80 + index, now + index / 3) for index in range(3)],
    "two in three lost": lambda now: [(0, 3 * now - 80, now)],
    "constant serial": lambda now: [(0, 40, now + index / 3) for index in range(3)],
    "accelerated uptime": lambda now: [(0, 3 * now - 80 + index, 3 * now - 80 + index) for index in range(3)],
    "new session for each message": lambda now: [(now - 1 + index / 3, 0, 0) for index in range(3)],
}


@pytest.fixture
def fleet():
    return create_trusted_fleet()


@pytest.mark.parametrize("variant", FLOODS)
def test_flood_is_detected(fleet, variant):
    assert fleet.run_rounds(60, FLOODS[variant]) == "suspect"
    assert "against every 1 s before" in fleet.base_station.get_reasons("n0")[0]


@pytest.mark.parametrize("rate", [1.25, 20])
def test_sustained_flood_is_suspect_until_it_ends(fleet, rate):
    assert fleet.run_rounds(44, lambda now: [(0, 40 + int(rate * (now - 40)), now)]) == "suspect"
    assert fleet.run_rounds(40, lambda now: [(0, int(44 * rate) + now - 44, now)]) == "trusted"


@pytest.mark.parametrize(
    ("values", "is_event"),
    [
        ({"temperature": 20.5}, False),
        ({"temperature": 28}, True),
        ({"temperature": 20, "smoke": 1}, True),
        ({"presses": 7}, True),
    ],
)
def test_only_routine_readings_have_a_maximum_rate(fleet, values, is_event):
    fleet.run_rounds(40, get_values=lambda name, now: {"temperature": 20} if name == "n0" else None)
    fleet.run_rounds(40, lambda now: [(0, 3 * now - 160, now)], lambda name, now: values if name == "n0" else None)
    assert fleet.had_suspect != is_event


def test_short_burst_is_not_a_flood(fleet):
    fleet.run_rounds(5, lambda now: [(0, 20 * now - 760, now)])
    fleet.run_rounds(30, lambda now: [(0, now + 95, now)])
    assert not fleet.had_suspect


def test_backlog_delivered_at_twice_the_rate_is_not_a_flood(fleet):
    def get_backlog(now):
        return [(100, serial, serial) for serial in (2 * now - 161, 2 * now - 160)]

    fleet.run_rounds(60, lambda now: [])
    assert fleet.run_rounds(60, get_backlog) == "trusted"


def test_clock_rollback_is_evidence(fleet):
    assert fleet.run_rounds(10, lambda now: [(0, now, now - 20)]) == "suspect"
    assert "clock went back" in fleet.base_station.get_reasons("n0")[0]


def test_cloned_key_is_quarantined(fleet):
    fleet.run_rounds(100)
    assert fleet.run_rounds(12, lambda now: [(now, now, now if now % 2 else now - 140)]) == "quarantined"
    assert "two devices" in fleet.base_station.get_reasons("n0")[0]
