"""A site in memory and in virtual time: the real gateway engine, endpoints and playback, on a simulated broker.

    site = VirtualSite()
    result, reason = site.wait_for_outcome(site.start_speech(pcm))

`site.intercept(direction, device_name, packet)` is the broker. It returns a `(delay, packet)` for each copy to deliver.
`direction` is "up" towards the gateway or "down" from it. Times are in seconds.
"""

import heapq
import itertools
import random
from typing import NamedTuple

import numpy as np

from lipgate_edge.playback import Player
from lipgate_edge.runtime.state_machine import ApplianceStateMachine
from lipgate_gateway.comdet import BaseStation
from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.endpoints.sender import SenderEndpoint
from lipgate_link.keys import KEY_BYTES, Bundle
from lipgate_link.node import Node
from lipgate_link.protocol.header import KIND_OFFSET
from lipgate_link.protocol.messages import StreamOutcome

SAMPLE_RATE_HZ = 16000
STEP_S = 0.02
SPEAKER_LATENCY_S = 0.06
MAX_INITIAL_UPTIME_S = 1e5
MIN_AUDIBLE_AMPLITUDE = 0.01


def generate_tone(duration, frequency=220):
    """Return PCM with a DC offset, so that every played sample is distinguishable from silence."""
    times = np.arange(round(duration * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    return (8000 + 4000 * np.sin(2 * np.pi * frequency * times)).astype("<i2").tobytes()


def get_packet_kind(packet):
    return packet[KIND_OFFSET]


def deliver_unchanged(_direction, _device_name, packet):
    return [(0.0, packet)]


def drop_all_packets(_direction, _device_name, _packet):
    return []


class RecordedPacket(NamedTuple):
    direction: str
    device_name: str
    data: bytes


class VirtualAppliance:
    """An appliance with a clock of its own, and a record of its audio and mouth motion."""

    def __init__(self, site, bundle, lip_animator=None):
        boot_time = site.now - site.random.uniform(0, MAX_INITIAL_UPTIME_S)
        self.player = Player(clock=lambda: site.now - boot_time)
        self.state_machine = ApplianceStateMachine(bundle, self.player)
        self.lip_animator = lip_animator
        self.audio_blocks = []
        self.reports = []
        self.last_audio_time = None
        self.last_motion_time = None
        self.max_motion = 0.0
        self._site = site

    @property
    def endpoint(self):
        return self.state_machine.endpoint

    @property
    def now(self):
        return self.player.clock()

    @property
    def played_audio(self):
        return np.concatenate(self.audio_blocks) if self.audio_blocks else np.zeros(0)

    @property
    def audible_seconds(self):
        return np.count_nonzero(np.abs(self.played_audio) > MIN_AUDIBLE_AMPLITUDE) / SAMPLE_RATE_HZ

    def receive_packet(self, packet):
        self.state_machine.receive_packet(packet)

    def run_step(self):
        self.reports += self.state_machine.poll_events()
        block = self.player.pull_samples(round(STEP_S * SAMPLE_RATE_HZ), SAMPLE_RATE_HZ, SPEAKER_LATENCY_S)
        if block.any():
            self.last_audio_time = self._site.now + SPEAKER_LATENCY_S + STEP_S
        if self.last_audio_time:
            self.audio_blocks.append(block)
        if position := self.player.get_position():
            self.last_motion_time = self._site.now
        if self.lip_animator:
            self.max_motion = max(self.max_motion, np.abs(self.lip_animator.get_motion(position)).max())


class VirtualSender:
    """A voice service or a node, with a clock of its own."""

    def __init__(self, site, bundle, **node_options):
        self._site = site
        self.boot_time = site.now - site.random.uniform(0, MAX_INITIAL_UPTIME_S)
        self.events = []
        if bundle.kind == "node":
            self.endpoint = Node(bundle, self.now, random_bytes=site.random.randbytes, **node_options)
        else:
            self.endpoint = SenderEndpoint(bundle, random_bytes=site.random.randbytes)

    @property
    def now(self):
        return self._site.now - self.boot_time

    @property
    def is_joined(self):
        return self.endpoint.is_joined(self.now)

    def send_reading(self, **values):
        self.endpoint.read(values, self.now)

    def receive_packet(self, packet):
        self.events += self.endpoint.receive(packet, self.now)

    def run_step(self):
        self.events += self.endpoint.poll(self.now)


class VirtualSpeech(NamedTuple):
    sender: VirtualSender
    stream_id: int


class VirtualSite:
    """Starts with the appliance `lobby`, and the voice service `assistant`, which may speak there."""

    def __init__(self, lip_animator=None, round_seconds=60.0, seed=0):
        self.now = 1000.0
        self.random = random.Random(seed)
        self.round_seconds = round_seconds
        self.intercept = deliver_unchanged
        self.events = []
        self.recorded_packets = []
        self.devices = []  # (name, device) pairs; one name may have several sessions
        self._in_flight = []  # a heap, ordered by delivery time and then by sequence number
        self._sequence_numbers = itertools.count()
        base_station = BaseStation(round_seconds=round_seconds)
        self.gateway = GatewayEngine(base_station=base_station, random_bytes=self.random.randbytes)
        self.lobby = self.add_device("lobby", "appliance", lip_animator=lip_animator, groups=("lifts",))
        self.assistant = self.add_device("assistant", "voice", grants={"lobby": "normal"}, unwitnessed=True)
        self.run_for(0.1)

    def add_device(self, name, kind, lip_animator=None, watch=True, **device_fields):
        """Enrol and boot a device."""
        record = DeviceRecord(name, kind, self.random.randbytes(KEY_BYTES), **device_fields)
        self.apply_step(self.gateway.enrol_device(record))
        return self.boot_device(self.get_bundle(name), lip_animator, watch)

    def get_bundle(self, name):
        record = self.gateway.registry[name]
        return Bundle(name, record.kind, record.key)

    def boot_device(self, bundle, lip_animator=None, watch=True):
        if bundle.kind == "appliance":
            device = VirtualAppliance(self, bundle, lip_animator)
        else:
            device = VirtualSender(self, bundle, round_seconds=self.round_seconds, watch=watch)
        self.devices.append((bundle.name, device))
        return device

    def power_off(self, device):
        self.devices = [(name, other) for name, other in self.devices if other is not device]

    def restart_gateway(self):
        """Keep what the daemon stores, and discard the sessions."""
        records = list(self.gateway.registry)
        self.gateway = GatewayEngine(
            records, self.gateway.base_station, receipts=self.gateway.receipts, random_bytes=self.random.randbytes
        )

    def apply_step(self, engine_output):
        """Record the events and publish the packets that a call on the gateway returned."""
        events, packets = engine_output
        self.events += events
        for packet in packets:
            self._publish_packet("down", packet.device_name, packet.data)

    def inject_packet(self, direction, device_name, packet, delay=0.0):
        """Deliver `packet` without recording or intercepting it."""
        entry = (self.now + delay, next(self._sequence_numbers), direction, device_name, packet)
        heapq.heappush(self._in_flight, entry)

    def run_for(self, duration, step=STEP_S):
        for _ in range(round(duration / step)):
            self._deliver_packets()
            self.now += step
            self.apply_step(self.gateway.poll(self.now))
            for _name, device in self.devices:
                device.run_step()
            self._deliver_packets()

    def run_until(self, condition, description, timeout=30):
        """Return the first true value of `condition()`. After `timeout` seconds, fail and name `description`."""
        deadline = self.now + timeout
        while not (value := condition()):
            assert self.now < deadline, f"timed out after {timeout} virtual s waiting for {description}"
            self.run_for(STEP_S)
        return value

    def start_speech(self, pcm, target="lobby", sender=None, is_last=True, **options):
        sender = sender or self.assistant
        stream_id = sender.endpoint.start_stream(target, SAMPLE_RATE_HZ, sender.now, **options)
        sender.endpoint.write_audio(stream_id, pcm, sender.now, is_last=is_last)
        return VirtualSpeech(sender, stream_id)

    def wait_for_outcome(self, speech, timeout=30):
        """Return the result and the reason text."""
        outcome = self._run_until_outcome(speech, timeout)
        return outcome.result, outcome.reason

    def wait_for_outcome_code(self, speech, timeout=30):
        """Return the result and the reason code."""
        outcome = self._run_until_outcome(speech, timeout)
        return outcome.result, outcome.reason_code

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def get_recorded_packets(self, direction, device_name=None, kind=None):
        """Return the packets published in `direction`, optionally only those of one device and of one kind."""
        return [
            packet.data
            for packet in self.recorded_packets
            if packet.direction == direction
            and device_name in (None, packet.device_name)
            and kind in (None, get_packet_kind(packet.data))
        ]

    def _run_until_outcome(self, speech, timeout):
        sender, stream_id = speech

        def get_outcomes():
            return [
                event for event in sender.events if isinstance(event, StreamOutcome) and event.stream_id == stream_id
            ]

        (outcome,) = self.run_until(get_outcomes, f"the outcome of stream {stream_id}", timeout)
        return outcome

    def _publish_packet(self, direction, device_name, packet):
        self.recorded_packets.append(RecordedPacket(direction, device_name, packet))
        for delay, delivered_packet in self.intercept(direction, device_name, packet):
            self.inject_packet(direction, device_name, delivered_packet, delay)

    def _has_due_packet(self):
        return bool(self._in_flight) and self._in_flight[0][0] <= self.now

    def _deliver_packets(self):
        """Exchange packets until none is due."""
        while True:
            for name, device in self.devices:
                for packet in device.endpoint.outgoing():
                    self._publish_packet("up", name, packet)
            if not self._has_due_packet():
                return
            while self._has_due_packet():
                _, _, direction, device_name, packet = heapq.heappop(self._in_flight)
                if direction == "up":
                    self.apply_step(self.gateway.receive_packet(packet, self.now))
                    continue
                for name, device in self.devices:
                    if name == device_name:
                        device.receive_packet(packet)
