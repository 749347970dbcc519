"""An attacker without a key cannot get an honest device flagged, end its session or cut its speech."""

import pytest

from lipgate_gateway.comdet import DISTRUSTED_STATES, IntruderAlarm, TrustStateChanged
from lipgate_gateway.core.events import MessageDropped, ReadingReceived
from lipgate_link.protocol.header import ADDRESS_OFFSET, HEADER_PREFIX, PROTOCOL_VERSION, PacketKind, get_counter
from lipgate_link.protocol.messages import SensorReading
from tests.support.site import (
    SAMPLE_RATE_HZ,
    VirtualSite,
    deliver_unchanged,
    drop_all_packets,
    generate_tone,
    get_packet_kind,
)

ROUND_S = 2.0
NODE_NAMES = [f"node-{index}" for index in range(6)]
BASELINE_RSSI_DBM = -70
HANDSHAKE_PACKET_COUNT = 20  # the first packets of a recording, which hold the handshakes
PLAYED = ("played", "")


def rewrite_header(packet, kind, counter):
    return HEADER_PREFIX.pack(PROTOCOL_VERSION, kind, counter) + packet[ADDRESS_OFFSET:]


def flip_random_bit(packet, rng):
    modified = bytearray(packet)
    modified[rng.randrange(len(modified))] ^= 1 << rng.randrange(8)
    return bytes(modified)


def inject_hostile_traffic(site, count):
    """Inject a replay, a modified copy, a reflection and a garbled copy of each of `count` recorded packets."""
    rng = site.random
    for _ in range(count):
        sample_size = rng.choice([HANDSHAKE_PACKET_COUNT, len(site.recorded_packets)])
        direction, device_name, packet = rng.choice(site.recorded_packets[:sample_size])
        site.inject_packet(direction, device_name, packet)
        site.inject_packet(direction, device_name, flip_random_bit(packet, rng))
        site.inject_packet("up" if direction == "down" else "down", device_name, packet)
        site.inject_packet(direction, device_name, packet[: rng.randrange(30)] + rng.randbytes(rng.randrange(60)))


def reboot_lobby(site):
    site.power_off(site.lobby)
    site.lobby = site.boot_device(site.get_bundle("lobby"))


class FullyConnectedFleet:
    """Six trusted nodes, all in radio range of each other and all granted speech on `lobby`."""

    def __init__(self, watch=True):
        self.site = VirtualSite(round_seconds=ROUND_S)
        self.nodes = {
            name: self.site.add_device(name, "node", watch=watch, grants={"lobby": "normal"}) for name in NODE_NAMES
        }
        self.gains_db = dict.fromkeys(NODE_NAMES, 0)
        self.latest_reading_packets = {}
        self.site.intercept = self.deliver_over_radio
        self.site.run_for(0.1)
        self.run_rounds(60)
        assert self.site.gateway.get_denial_reason("node-0") is None

    @property
    def trust_losses(self):
        return [change for change in self.site.get_events(TrustStateChanged) if change.state in DISTRUSTED_STATES]

    def deliver_over_radio(self, direction, device_name, packet):
        if direction == "up" and device_name in self.nodes:
            self.broadcast_packet(packet, self.gains_db[device_name])
            if get_packet_kind(packet) == PacketKind.READING:
                self.latest_reading_packets[device_name] = packet
        return [(0, packet)]

    def broadcast_packet(self, packet, gain_db):
        for node in self.nodes.values():
            node.endpoint.overhear(packet, BASELINE_RSSI_DBM + gain_db + self.site.random.gauss(0, 0.7))

    def run_rounds(self, count, on_mid_round=lambda: None, step=0.5):
        for _ in range(count):
            for node in self.nodes.values():
                node.send_reading(temperature=self.site.random.gauss(21, 0.05))
            self.site.run_for(ROUND_S / 2, step)
            on_mid_round()
            self.site.run_for(ROUND_S / 2, step)

    def start_speech(self, duration):
        return self.site.start_speech(generate_tone(duration), sender=self.nodes["node-0"])


@pytest.mark.parametrize("watch", [True, False])
def test_compromised_node_is_detected_and_its_speech_is_cut(watch):
    fleet = FullyConnectedFleet(watch)
    assert fleet.site.wait_for_outcome(fleet.start_speech(0.5)) == PLAYED
    fleet.gains_db["node-0"] = 12
    speech = fleet.start_speech(60)
    for _ in range(20):
        fleet.run_rounds(1, step=0.02)
        if fleet.trust_losses:
            break
    assert {change.node for change in fleet.trust_losses} == {"node-0"}
    result, _ = fleet.site.wait_for_outcome(speech)
    assert result == "cut"
    assert fleet.site.lobby.last_audio_time - fleet.trust_losses[0].timestamp <= 0.2


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("counter_offsets", [(1, 2, 3), (0, 0, 0)], ids=["spoofed headers", "replays"])
def test_high_power_outsider_causes_no_false_positive(watch, counter_offsets):
    fleet = FullyConnectedFleet(watch)

    def transmit_copies():
        original = fleet.latest_reading_packets["node-0"]
        for counter_offset in counter_offsets:
            packet = rewrite_header(original, PacketKind.READING, get_counter(original) + counter_offset)
            fleet.broadcast_packet(packet, gain_db=15)
            fleet.site.inject_packet("up", "node-0", packet)

    fleet.run_rounds(60, transmit_copies)
    assert not fleet.trust_losses
    assert "node-0" in {alarm.node for alarm in fleet.site.get_events(IntruderAlarm)}
    assert fleet.site.wait_for_outcome(fleet.start_speech(0.5)) == PLAYED


def test_hostile_traffic_loses_no_reading_ends_no_session_and_flags_no_node():
    round_count = 40
    fleet = FullyConnectedFleet()
    site = fleet.site
    initial_reading_count = len(site.get_events(ReadingReceived))
    fleet.run_rounds(round_count, lambda: inject_hostile_traffic(site, 60))
    assert len(site.get_events(ReadingReceived)) - initial_reading_count == round_count * len(NODE_NAMES)
    assert {sender.endpoint.channel.join_count for sender in [site.assistant, *fleet.nodes.values()]} == {1}
    assert site.get_events(IntruderAlarm)
    assert not fleet.trust_losses


def test_broker_that_drops_delays_and_batches_causes_no_false_positive():
    loss_probability = 0.3
    batch_interval = 9
    fleet = FullyConnectedFleet()
    site = fleet.site

    def drop_or_batch(direction, device_name, packet):
        fleet.deliver_over_radio(direction, device_name, packet)
        if site.random.random() < loss_probability:
            return []
        time_to_next_batch = -site.now % batch_interval
        return [(time_to_next_batch + site.random.random(), packet)]

    site.intercept = drop_or_batch
    fleet.run_rounds(80)
    assert not fleet.trust_losses


def test_speech_has_no_gap_under_hostile_traffic_and_a_flooding_node():
    site = VirtualSite()
    flooder = site.add_device("flooder", "node")
    speech = site.start_speech(generate_tone(3))
    for _ in range(170):
        inject_hostile_traffic(site, 10)
        for _ in range(20):
            flooder.endpoint.channel.send_message(SensorReading(0, 0, {"x": 1}))
        site.run_for(0.02)
    assert site.wait_for_outcome(speech) == PLAYED
    (audible_indices,) = site.lobby.played_audio.nonzero()
    assert audible_indices[-1] - audible_indices[0] + 1 == len(audible_indices)
    assert len(audible_indices) == pytest.approx(3 * SAMPLE_RATE_HZ, rel=0.002)
    # The default rate limits for 3.5 s: 1000 messages and 50 a second; 10 log events and 1 a second.
    assert 1000 <= len(site.get_events(ReadingReceived)) <= 1000 + 50 * 3.5
    assert 1 <= len(site.get_events(MessageDropped)) <= 14


@pytest.mark.parametrize("byte_index", [ADDRESS_OFFSET, -1], ids=["session ID", "tag"])
def test_reset_provoked_by_forged_packet_is_ignored(byte_index):
    site = VirtualSite()
    site.run_for(1)
    original_gateway = site.gateway
    site.restart_gateway()  # represents any moment at which the session was unknown
    forged_ping = bytearray(site.get_recorded_packets("up", "assistant")[-1])
    forged_ping[byte_index] ^= 1
    _, (reset,) = site.gateway.receive_packet(bytes(forged_ping), site.now)
    site.gateway = original_gateway
    site.inject_packet("down", "assistant", reset.data)
    assert site.wait_for_outcome(site.start_speech(generate_tone(0.2))) == PLAYED
    assert site.assistant.endpoint.channel.join_count == 1


def test_delayed_join_does_not_replace_a_later_session():
    withheld_joins = []

    def withhold_first_join(_direction, _device_name, packet):
        if get_packet_kind(packet) == PacketKind.JOIN and not withheld_joins:
            withheld_joins.append(packet)
            return []
        return [(0, packet)]

    site = VirtualSite()
    site.intercept = withhold_first_join
    node = site.add_device("door", "node")
    site.run_until(lambda: node.is_joined, "the node to join")
    site.inject_packet("up", "door", withheld_joins[0])
    site.run_for(0.1)
    node.send_reading(open=1)
    site.run_for(0.1)
    assert len(site.get_events(ReadingReceived)) == 1
    assert node.endpoint.channel.join_count == 1


def test_old_join_stays_invalid_after_its_key_is_enrolled_again():
    site = VirtualSite()
    site.wait_for_outcome(site.start_speech(generate_tone(0.2)))
    recorded_packets = list(site.recorded_packets)
    record = site.gateway.registry["assistant"]
    site.power_off(site.assistant)
    site.apply_step(site.gateway.remove_device("assistant"))
    site.apply_step(site.gateway.enrol_device(record))
    for packet in recorded_packets:
        site.inject_packet(*packet)
    site.run_for(1)
    assert not site.gateway.is_connected("assistant", site.now)
    assert site.lobby.audible_seconds == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("flood_type", ["forged packets", "old hellos"])
def test_flood_under_a_device_name_does_not_prevent_its_join(flood_type):
    site = VirtualSite()
    for _ in range(40):
        reboot_lobby(site)
        site.run_for(0.02)
    if flood_type == "old hellos":
        flood_packets = site.get_recorded_packets("up", "lobby", PacketKind.HELLO)
    else:
        old_joins = site.get_recorded_packets("up", "lobby", PacketKind.JOIN)[:-1]
        flood_packets = [rewrite_header(packet, PacketKind.PING, get_counter(packet)) for packet in old_joins]

    def flood_before_hello(_direction, _device_name, packet):
        flood = flood_packets * 10 if get_packet_kind(packet) == PacketKind.HELLO else []
        return [(0, delivered_packet) for delivered_packet in [*flood, packet]]

    site.intercept = flood_before_hello
    reboot_lobby(site)
    site.run_for(1.5)
    assert site.lobby.endpoint.is_connected


def test_broker_outages_do_not_make_a_node_look_cloned():
    """A reading that was queued for a long time has an uptime far behind the node's current one."""
    long_outage = 1200
    site = VirtualSite(round_seconds=10)
    node = site.add_device("door", "node")
    site.run_for(400, step=2)
    for outage_duration in [long_outage, 60] * 5:
        site.intercept = drop_all_packets
        site.run_for(50, step=2)
        if outage_duration == long_outage:
            node.send_reading(open=1)
        site.run_for(outage_duration, step=10)
        site.intercept = deliver_unchanged
        site.run_for(40, step=2)
    assert len(site.get_events(ReadingReceived)) == 5
    assert [change.state for change in site.get_events(TrustStateChanged)] == ["trusted"]
