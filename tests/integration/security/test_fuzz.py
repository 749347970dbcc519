"""The gateway and the endpoints under mutated packets, and under arbitrary values from compromised keys."""

import random

import msgspec

from lipgate_gateway.comdet import IntruderAlarm, TrustStateChanged
from lipgate_gateway.core.events import StreamEnded
from lipgate_link.endpoints.appliance import StreamRefused
from lipgate_link.protocol.clock import to_tick
from lipgate_link.protocol.header import PacketKind, get_counter
from tests.support.mutation import APPLICATION_SAMPLES, FUZZ_ITERATIONS, generate_mutations
from tests.support.site import VirtualSite, drop_all_packets, generate_tone, get_packet_kind

MAX_SMALL_PACKET_BYTES = 200
MAX_LARGE_PACKET_COUNTER = 8  # keeps the many audio packets from dominating the seeds
REPLACEMENT_PROBABILITY = 0.2
EDGE_VALUES = [
    0,
    1,
    2,
    16000,
    1 << 29,
    1 << 53,
    -70,
    1e12,
    1e-300,
    -1e30,
    True,
    "",
    "washer",
    "other",
    "announcer",
    [],
    {},
]


def replace_random_values(value, rng):
    if isinstance(value, list | tuple):
        return [replace_random_values(item, rng) for item in value]
    if isinstance(value, dict):
        return {name: replace_random_values(item, rng) for name, item in value.items()}
    return rng.choice(EDGE_VALUES) if rng.random() < REPLACEMENT_PROBABILITY else value


def test_no_endpoint_accepts_a_mutation_of_an_undelivered_packet():
    site = VirtualSite()
    node = site.add_device("door", "node")
    site.start_speech(generate_tone(3))
    site.run_for(0.1)
    site.intercept = drop_all_packets
    node.send_reading(open=1)
    site.run_for(0.3)
    seeds = [
        packet
        for _, _, packet in site.recorded_packets
        if len(packet) < MAX_SMALL_PACKET_BYTES or get_counter(packet) <= MAX_LARGE_PACKET_COUNTER
    ]
    for packet in generate_mutations(seeds):
        events, replies = site.gateway.receive_packet(packet, site.now)
        assert all(isinstance(event, StreamEnded) and not event.is_authentic for event in events)
        assert all(get_packet_kind(reply.data) == PacketKind.RESET for reply in replies)
        assert all(isinstance(event, StreamRefused) for event in site.lobby.endpoint.receive(packet, site.lobby.now))
        for sender in site.assistant, node:
            assert sender.endpoint.receive(packet, sender.now) == []
            assert sender.endpoint.outgoing() == []
        node.endpoint.overhear(packet, -70)
    events, _ = site.gateway.poll(site.now)
    assert {type(event) for event in events} == {IntruderAlarm}


def test_arbitrary_values_from_compromised_keys_affect_no_other_device():
    site = VirtualSite(round_seconds=1)
    rng = random.Random(0)
    channels = [
        site.add_device("door", "node", grants={"washer": "urgent"}, unwitnessed=True).endpoint.channel,
        site.add_device("announcer", "voice", grants={"washer": "urgent"}, unwitnessed=True).endpoint.channel,
        site.add_device("washer", "appliance").endpoint._channel,
    ]
    site.add_device("other", "node")
    site.run_for(0.1)
    for iteration in range(FUZZ_ITERATIONS):
        channel = rng.choice(channels)
        message = rng.choice(APPLICATION_SAMPLES)
        # Plausible values, so that the message passes the first checks.
        overrides = {
            "echo": to_tick(site.now),
            "peer": "washer",
            "stream_id": iteration // 100,
            "sequence_number": iteration,
        }
        fields = [overrides.get(name, getattr(message, name)) for name in message.__struct_fields__]
        payload = msgspec.msgpack.encode(replace_random_values(fields, rng))
        site.inject_packet("up", "", channel._cipher.encrypt_packet(message.kind, payload))
        if iteration % 5 == 0:
            site.run_for(0.1, step=0.1)
    assert {change.node for change in site.get_events(TrustStateChanged) if change.state != "trusted"} <= {"door"}
    assert site.lobby.last_audio_time is None
    assert site.wait_for_outcome(site.start_speech(generate_tone(0.2))) == ("played", "")
