"""Announcement rules on a running gateway."""

import asyncio
import time
from pathlib import Path

import pytest

from lipgate_edge.avatar import EXPRESSIONS
from lipgate_errors import InputError
from lipgate_gateway.core.alarms import MAX_RETRY_DELAY_S, MIN_RETRY_DELAY_S
from lipgate_gateway.core.events import ReadingReceived
from lipgate_gateway.daemon import POLL_INTERVAL_S, Daemon
from lipgate_gateway.integrations.announcements import find_rule_error
from lipgate_gateway.settings import AnnouncementRule
from lipgate_link.protocol.messages import EXPRESSION_NAMES, StreamCut, StreamStart
from tests.support.gateways import PCM, GatewayHarness
from tests.support.guests import GUEST_TOML, ZIGBEE_SOURCE_TOML, connect_guest
from tests.support.waiting import wait_until

RULE_TOML = """
[[announce]]
node = "*"
reading = "wet"
above = 0.5
to = "washer"
audio = "leak.wav"
caption = "Water in {room}"
quiet_seconds = 0
"""


@pytest.fixture
def gateway(tmp_path):
    with GatewayHarness(tmp_path, GUEST_TOML + ZIGBEE_SOURCE_TOML + RULE_TOML, round_seconds=1) as harness:
        yield harness


def list_records(gateway, kind):
    return gateway.call_operation("log", kinds=[kind])[::-1]


def wait_for_outcomes(gateway, count):
    """Return the node, outcome and node state of each alarm record, once there are `count`."""
    wait_until(lambda: len(list_records(gateway, "alarm")) >= count, f"{count} alarm records")
    return [
        (record["subject"], record["event"], record["detail"]["state"]) for record in list_records(gateway, "alarm")
    ]


def list_problems(gateway):
    return gateway.call_operation("status")["problems"]


def advance_to_retry(gateway, appliance):
    appliance.join_session()
    gateway.advance_clock(MIN_RETRY_DELAY_S)


def edit_settings(gateway, old_text, new_text):
    gateway.stop()
    settings_path = gateway.directory.settings_path
    settings_path.write_text(settings_path.read_text().replace(old_text, new_text))
    gateway.start()


def test_only_a_quarantine_blocks_an_authenticated_node(gateway):
    washer = gateway.add_device("washer", "appliance")
    nodes = {
        name: gateway.add_device(name, room=f"the {name} room") for name in ("unwitnessed", "suspect", "quarantined")
    }
    gateway.finish_learning(*nodes.values())
    gateway.call_operation("quarantine", name="quarantined")
    gateway.runtime.base_station._nodes["suspect"].trust.set_state("suspect", "anomalous readings")
    nodes["learning"] = gateway.add_device("learning", room="the learning room")
    with connect_guest(gateway) as client:
        client.publish("z2m/leak", b'{"wet": 1}')
        wait_until(lambda: "z:leak" in gateway.runtime.devices.latest_samples, "the third-party reading")

    for count, node in enumerate(nodes.values(), 1):
        node.send_reading(wet=1.0)
        outcomes = wait_for_outcomes(gateway, count)
    assert outcomes == [(name, "blocked" if name == "quarantined" else "played", name) for name in nodes]
    assert [record["detail"]["state"] for record in list_records(gateway, "speech")] == list(nodes)
    assert washer.captions == [f"Water in the {name} room" for name in ("unwitnessed", "suspect", "learning")]
    assert washer.received_pcm == PCM * 3
    assert list_problems(gateway) == [
        "alarm of quarantined (quarantined) for wet = 1 is blocked: quarantined is quarantined"
    ]

    gateway.call_operation("remove", name="quarantined")
    assert wait_for_outcomes(gateway, 5)[-1] == ("quarantined", "missed", "removed")
    assert list_problems(gateway) == []


def test_rule_that_requires_trust_waits_for_it(tmp_path):
    with GatewayHarness(tmp_path, RULE_TOML + "trusted = true", round_seconds=1) as gateway:
        bundle = gateway.enrol_device("washer", "appliance")
        node = gateway.add_device("leak", unwitnessed=True)
        node.send_reading(wet=1.0)
        assert wait_for_outcomes(gateway, 1) == [("leak", "blocked", "learning")]
        gateway.finish_learning(node)
        gateway.advance_clock(MIN_RETRY_DELAY_S)
        assert wait_for_outcomes(gateway, 2)[1:] == [("leak", "undelivered", "unwitnessed")]
        advance_to_retry(gateway, gateway.connect_device(bundle))
        assert wait_for_outcomes(gateway, 3)[2:] == [("leak", "played", "unwitnessed")]


def test_quarantine_cuts_an_announcement(gateway):
    washer = gateway.add_device("washer", "appliance")
    washer.is_stalled = True
    gateway.add_device("leak").send_reading(wet=1.0)
    wait_until(lambda: washer.captions, "the announcement")
    gateway.call_operation("quarantine", name="leak")
    wait_until(lambda: washer.get_events(StreamCut), "the cut")
    assert wait_for_outcomes(gateway, 1) == [("leak", "blocked", "quarantined")]


def test_lone_reading_is_announced_once_through_an_outage_and_restarts(gateway):
    bundle = gateway.enrol_device("panel", "appliance")
    gateway.add_device("leak").send_reading(wet=1.0)
    assert wait_for_outcomes(gateway, 1) == [("leak", "undelivered", "learning")]

    edit_settings(gateway, '"washer"', '"panel"')
    expected_problems = ["alarm of leak (learning) for wet = 1 is undelivered: panel is offline"]
    wait_until(lambda: list_problems(gateway) == expected_problems, "the restored alarm")
    for _ in range(3):
        gateway.advance_clock(MAX_RETRY_DELAY_S)
        time.sleep(2 * POLL_INTERVAL_S)
    assert len(list_records(gateway, "speech")) == 2  # one for each start
    panel = gateway.connect_device(bundle)
    advance_to_retry(gateway, panel)
    assert wait_for_outcomes(gateway, 2)[1:] == [("leak", "played", "learning")]
    assert (panel.received_pcm, list_problems(gateway)) == (PCM, [])

    gateway.stop()
    gateway.start()
    gateway.add_device("other").send_reading(wet=1.0)
    assert wait_for_outcomes(gateway, 3)[2:] == [("other", "undelivered", "learning")]
    edit_settings(gateway, "above = 0.5", "above = 5.0")
    assert wait_for_outcomes(gateway, 4)[3:] == [("other", "missed", "learning")]


def test_announcement_that_expired_in_the_queue_is_retried(gateway):
    washer = gateway.add_device("washer", "appliance")
    washer.is_stalled = True
    gateway.add_device("leak").send_reading(wet=1.0)
    [start] = wait_until(lambda: washer.get_events(StreamStart), "the first announcement")
    washer.is_stalled = False
    washer.run_action(lambda endpoint, _: endpoint.report_outcome(start.stream_id, "refused", "expired in the queue"))
    wait_for_outcomes(gateway, 1)
    advance_to_retry(gateway, washer)
    assert [outcome for _, outcome, _ in wait_for_outcomes(gateway, 2)] == ["undelivered", "played"]


def test_delayed_reading_keeps_its_timestamp_and_is_announced_unless_superseded(gateway):
    washer = gateway.add_device("washer", "appliance")
    latest_samples = gateway.runtime.devices.latest_samples

    def intercept_reading(endpoint, now):
        endpoint.read({"wet": 1.0}, now)
        return endpoint.outgoing()

    nodes = [gateway.add_device(name) for name in ("wet", "dried")]
    packets = [packet for node in nodes for packet in node.run_action(intercept_reading)]
    gateway.advance_clock(8)
    nodes[1].send_reading(wet=0.0)
    gateway.service_thread.call_function(gateway.runtime.receive_packets, packets)
    assert time.time() - latest_samples["wet"][0] > 6
    assert latest_samples["dried"][2] == {"wet": 0.0}
    washer.join_session()
    gateway.advance_clock(1)
    assert wait_for_outcomes(gateway, 2) == [("dried", "missed", "learning"), ("wet", "played", "learning")]
    assert [row["values"]["wet"] for row in gateway.call_operation("readings", name="dried")] == [1, 0]


def test_rule_that_matches_nothing_is_a_problem(gateway):
    assert list_problems(gateway) == [
        "[[announce]] rule 1: no appliance or group is named 'washer'",
        "[[announce]] rule 1: no enrolled node matches '*'",
    ]
    gateway.enrol_device("panel", "appliance", groups=["washer"])
    node = gateway.add_device("leak")
    assert list_problems(gateway) == []
    node.send_reading(Wet=0.0)
    assert list_problems(gateway) == ["[[announce]] rule 1: no node matching '*' has sent 'wet', only 'Wet'"]
    node.send_reading(wet=0.0)
    node.send_reading(battery=90.0)
    wait_until(lambda: not list_problems(gateway), "the problem to clear")
    gateway.stop()
    assert list_problems(gateway.start()) == []


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"expression": "conserned"}, "unknown expression 'conserned'"),
        ({"caption": "{room} {Room}"}, "unknown caption field 'Room'"),
        ({"caption": "{value:.1f}"}, "unknown caption field 'value:.1f'"),
        ({"below": float("nan")}, "must be finite"),
    ],
)
def test_invalid_rule_has_an_error(fields, expected_error):
    assert expected_error in find_rule_error(AnnouncementRule("leak", "wet", "washer", Path(), above=0.5, **fields))


def test_invalid_rule_prevents_the_start_but_not_commands(tmp_path):
    gateway = GatewayHarness(tmp_path, RULE_TOML + 'expression = "conserned"')
    gateway.enrol_device("leak")
    with pytest.raises(InputError, match=r"gateway.toml: \[\[announce]] rule 1: unknown expression"):
        asyncio.run(Daemon(gateway.directory).__aenter__())


def test_rules_accept_the_expressions_of_the_avatar():
    assert set(EXPRESSION_NAMES) == set(EXPRESSIONS)


def test_node_that_is_replaced_on_a_stopped_gateway_raises_an_alarm_of_its_own(gateway):
    old_node = gateway.add_device("leak")
    old_node.send_reading(wet=1.0)
    wait_for_outcomes(gateway, 1)
    old_node.close()
    gateway.stop()
    gateway.call_operation("remove", name="leak")
    gateway.call_operation("enrol", devices=[{"name": "leak"}])
    gateway.start()
    assert [outcome for _, outcome, _ in wait_for_outcomes(gateway, 2)] == ["undelivered", "missed"]
    gateway.service_thread.call_function(
        gateway.runtime.handle_events, [ReadingReceived("leak", "learning", {"wet": 1.0})]
    )
    wait_for_outcomes(gateway, 3)
    gateway.stop()
    gateway.start()
    wait_until(lambda: any("alarm of leak" in problem for problem in list_problems(gateway)), "the restored alarm")
