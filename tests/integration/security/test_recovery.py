"""Recovery from restarts, outages and suspended clocks, and the age of delayed readings."""

import pytest

from lipgate_gateway.comdet import IntruderAlarm
from lipgate_gateway.core.events import ReadingReceived, StreamEnded
from lipgate_link.protocol.header import PacketKind, get_counter
from lipgate_link.protocol.session import REKEY_COUNTER
from tests.support.site import (
    SAMPLE_RATE_HZ,
    VirtualSite,
    deliver_unchanged,
    drop_all_packets,
    generate_tone,
    get_packet_kind,
)

SUSPEND_DURATION_S = 600
ATTACK_DELAY_S = 8


@pytest.fixture
def site():
    return VirtualSite()


def assert_speech_plays(site, duration=0.2):
    assert site.wait_for_outcome(site.start_speech(generate_tone(duration))) == ("played", "")


def restart_gateway_after_outage(site, duration, step):
    site.intercept = drop_all_packets
    site.run_for(duration, step)
    site.restart_gateway()
    site.intercept = deliver_unchanged


def get_reading_indices(site):
    return [event.values["index"] for event in site.get_events(ReadingReceived)]


@pytest.mark.parametrize("outage_duration", [0, 2, 120])
def test_speech_recovers_within_two_seconds_of_gateway_restart(site, outage_duration):
    speech = site.start_speech(generate_tone(200))
    site.run_for(0.5)
    restart_gateway_after_outage(site, outage_duration, step=0.1)
    site.run_for(2)
    result, _ = site.wait_for_outcome(speech)
    assert result == "cut"
    assert_speech_plays(site)
    assert not site.get_events(IntruderAlarm)


@pytest.mark.parametrize("outage_duration", [0, 600])
def test_idle_nodes_rejoin_within_a_minute_of_gateway_restart(site, outage_duration):
    nodes = [site.add_device(f"node-{index}", "node") for index in range(20)]
    site.run_for(1)
    restart_gateway_after_outage(site, outage_duration, step=1)
    site.run_for(35, step=0.5)
    assert {(node.endpoint.channel.join_count, node.is_joined) for node in nodes} == {(2, True)}


@pytest.mark.parametrize(("time_since_restart", "expected_alarm_count"), [(20, 0), (70, 1)])
def test_speech_from_old_session_is_refused_and_alarms_only_after_grace_period(
    site, time_since_restart, expected_alarm_count
):
    node = site.add_device("leak", "node", grants={"lobby": "normal"}, unwitnessed=True)
    site.run_for(0.1)
    site.power_off(node)
    site.restart_gateway()
    site.run_for(time_since_restart, step=0.5)
    node.endpoint.start_stream("lobby", SAMPLE_RATE_HZ, node.now)
    site.inject_packet("up", "leak", *node.endpoint.outgoing())
    site.run_for(0.1)
    assert [event.result for event in site.get_events(StreamEnded)] == ["refused"]
    assert len(site.get_events(IntruderAlarm)) == expected_alarm_count


def test_readings_sent_to_restarted_gateway_are_retransmitted_once(site):
    node = site.add_device("leak", "node")
    node.send_reading(index=0)
    site.run_for(0.1)
    site.restart_gateway()
    node.send_reading(index=1)
    node.send_reading(index=2)
    site.run_for(3)
    assert sorted(get_reading_indices(site)) == [0, 1, 2]


@pytest.mark.parametrize("outage_duration", [2, 20, 300])
def test_readings_sent_during_gateway_outage_are_not_lost(site, outage_duration):
    node = site.add_device("leak", "node")
    node.send_reading(index=0)
    site.run_for(1)
    node.send_reading(index=1)
    restart_gateway_after_outage(site, outage_duration, step=0.5)
    node.send_reading(index=2)
    site.run_for(20, step=0.5)
    assert sorted(get_reading_indices(site)) == [0, 1, 2]


def test_dropped_pongs_do_not_duplicate_readings(site):
    def drop_later_pongs(_direction, _device_name, packet):
        return (
            []
            if get_packet_kind(packet) in (PacketKind.PONG, PacketKind.RECEIPT) and get_counter(packet)
            else [(0, packet)]
        )

    node = site.add_device("leak", "node")
    site.run_for(1)
    site.intercept = drop_later_pongs
    node.send_reading(index=0)
    site.run_for(100, step=0.5)
    assert get_reading_indices(site) == [0]
    assert node.endpoint.channel.join_count == 3


def test_device_rejoins_before_its_counter_wraps(site):
    channel = site.assistant.endpoint.channel
    channel._cipher.send_counter = REKEY_COUNTER
    site.run_for(2)
    assert channel.join_count == 2
    assert_speech_plays(site)


@pytest.mark.parametrize("latency", [0.06, 0.25, 0.5])
def test_high_latency_speaker_plays_fully_and_stops_within_a_second_of_a_dropped_cut(site, monkeypatch, latency):
    def drop_cuts(_direction, _device_name, packet):
        return [] if get_packet_kind(packet) == PacketKind.CUT else [(0, packet)]

    def is_lease_just_renewed():
        return get_packet_kind(site.recorded_packets[-1].data) in (PacketKind.LEASE_RENEWAL, PacketKind.AUDIO)

    monkeypatch.setattr("tests.support.site.SPEAKER_LATENCY_S", latency)
    assert_speech_plays(site, duration=3)
    site.start_speech(generate_tone(5))
    site.run_for(1)
    site.run_until(is_lease_just_renewed, "a lease renewal")
    site.intercept = drop_cuts
    quarantine_time = site.now
    site.apply_step(site.gateway.quarantine_device("assistant", site.now))
    site.run_for(2)
    assert 0.5 < site.lobby.last_audio_time - quarantine_time <= 1


def test_speech_recovers_after_appliance_suspend(site):
    """A monotonic clock stops during a suspend, while the sessions remain."""
    original_clock = site.lobby.player.clock
    site.now += SUSPEND_DURATION_S
    site.lobby.player.clock = lambda: original_clock() - SUSPEND_DURATION_S
    site.run_for(3)
    assert_speech_plays(site)


def test_speech_recovers_after_gateway_suspend(site):
    site.assistant.boot_time -= SUSPEND_DURATION_S
    site.assistant.endpoint.channel.send_ping(site.assistant.now)  # as if it had been queued at the broker
    site.run_for(0.5)
    site.run_until(lambda: site.assistant.is_joined, "the assistant to rejoin", timeout=2)
    site.run_for(2)
    assert_speech_plays(site)


def test_reading_age_includes_queue_time_and_network_delay(site):
    def delay_second_reading(_direction, _device_name, packet):
        is_second_reading = get_packet_kind(packet) == PacketKind.READING and get_counter(packet) > 1
        return [(20.5 if is_second_reading else 0, packet)]

    node = site.add_device("leak", "node")
    site.intercept = drop_all_packets
    first_reading_time = site.now
    node.send_reading(index=0)
    site.run_for(5.2, step=0.1)
    site.intercept = delay_second_reading
    site.run_until(lambda: site.get_events(ReadingReceived), "the first reading")
    queue_time = site.now - first_reading_time
    node.send_reading(index=1)
    site.run_for(21, step=0.1)
    assert [event.age_s for event in site.get_events(ReadingReceived)] == pytest.approx([queue_time, 20.5], abs=0.15)


@pytest.mark.parametrize(("delay_profile", "attack_duration"), [("constant from the join", 10), ("ramp", 9000)])
def test_broker_that_delays_all_packets_cannot_hide_reading_age(site, delay_profile, attack_duration):
    start_time = site.now

    def delay_uplink(direction, device_name, packet):
        if direction == "down" or device_name != "leak":
            return [(0, packet)]
        if delay_profile == "ramp":  # just below the clock drift that the gateway tolerates
            return [(min(ATTACK_DELAY_S, (site.now - start_time) / 1100), packet)]
        if get_packet_kind(packet) != PacketKind.HELLO:
            return [(ATTACK_DELAY_S, packet)]
        return [(0, packet)] if site.now < start_time + 0.4 else []  # only the first hello is delivered

    site.power_off(site.lobby)
    site.power_off(site.assistant)
    site.intercept = delay_uplink
    node = site.add_device("leak", "node")
    site.run_for(0.1)
    site.run_for(attack_duration, step=2)
    node.send_reading(wet=1)
    site.run_for(12, step=0.5)
    (reading,) = site.get_events(ReadingReceived)
    assert ATTACK_DELAY_S - 1 <= reading.age_s <= ATTACK_DELAY_S + 3
