"""Measures a `lipgate gateway` process on Mosquitto: CPU per message, memory, rejoin time and floods. Linux only.

The fleet's packets come from real node logic, but share one connection to the broker.
"""

import argparse
import json
import math
import multiprocessing
import os
import queue
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic

import paho.mqtt.client as paho

from lipgate_gateway import setup
from lipgate_gateway.api.control_socket import call_operation
from lipgate_link.endpoints.appliance import ApplianceEndpoint, StreamComplete
from lipgate_link.endpoints.sender import SenderEndpoint
from lipgate_link.keys import Bundle
from lipgate_link.node import Node
from lipgate_link.protocol.messages import BYTES_PER_SAMPLE, AudioChunk, StreamOutcome
from lipgate_link.transports.mqtt import DeviceMqttTransport, MqttClient, get_downlink_topic, get_uplink_topic

TOPIC_PREFIX = "lipgate"
SAMPLE_RATE_HZ = 16000
CHUNK_S = 0.02
JITTER_BUFFER_S = 0.2
GRID_SPACING_M = 5
NEIGHBOUR_OFFSETS = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1) if dx or dy]
FLOOD_BATCH_PACKETS = 100
HONEST_NODE_COUNT = 200
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def get_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def get_peak_rss_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def wait_until(condition, description, timeout=120):
    deadline = monotonic() + timeout
    while not condition():
        if monotonic() > deadline:
            sys.exit(f"timed out after {timeout} s waiting for {description}")
        time.sleep(0.05)


class BenchmarkSite(ExitStack):
    """Mosquitto and a gateway process, with `devices` enrolled."""

    def __init__(self, devices, round_seconds):
        super().__init__()
        temporary_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        config_path = temporary_directory / "mosquitto.conf"
        config_path.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\nmax_queued_messages 50000\n"
        )
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit("install mosquitto")
        self.start_program(program, "-c", config_path)
        self.directory = setup.create(
            temporary_directory / "site", brokers=[self.url], web="127.0.0.1:0", round_seconds=round_seconds
        )
        started_at = monotonic()
        key_paths = self.call_operation("enrol", devices=devices)["files"]
        self.enrol_seconds = monotonic() - started_at
        self.bundles = {bundle.name: bundle for bundle in map(Bundle.load, key_paths)}
        self.start_gateway()

    def start_program(self, *command):
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.callback(process.communicate)
        self.callback(process.kill)
        return process

    def spawn_function(self, function, *arguments):
        process = SPAWN_CONTEXT.Process(target=function, args=arguments)
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        return process

    def start_gateway(self):
        self.gateway = self.start_program(sys.executable, "-m", "lipgate", "gateway", "--dir", self.directory.path)
        self.gateway.stdout.readline()
        wait_until(lambda: not self.call_operation("status")["problems"], "the gateway to connect")

    def call_operation(self, operation, **arguments):
        return call_operation(self.directory, operation, **arguments)


class MultiplexedFleet:
    """Nodes that share one MQTT connection."""

    def __init__(self, site, names, round_seconds):
        self.nodes = {name: Node(site.bundles[name], monotonic(), round_seconds=round_seconds) for name in names}
        self.sent_count = 0
        self._inbound = deque()
        topics = [get_downlink_topic(TOPIC_PREFIX, "+")]
        self._client = MqttClient([site.url], topics, lambda *message: self._inbound.append(message), keepalive=60)
        self._client.start()
        self._client.connected.wait(60)

    def close(self):
        self._client.close()

    def send_packets(self, name, packets):
        for packet in packets:
            self._client.publish(get_uplink_topic(TOPIC_PREFIX, name), packet)
        self.sent_count += len(packets)

    def receive_packets(self):
        while self._inbound:
            topic, packet = self._inbound.popleft()
            name = topic.rpartition("/")[2]
            if node := self.nodes.get(name):
                node.receive(packet, monotonic())
                self.send_packets(name, node.outgoing())

    def join_all(self):
        """Return once every node has established a new session."""
        initial_counts = {name: node.channel.join_count for name, node in self.nodes.items()}

        def poll_nodes():
            for name, node in self.nodes.items():
                node.poll(monotonic())
                self.send_packets(name, node.outgoing())
                self.receive_packets()
            time.sleep(0.2)
            self.receive_packets()
            return all(node.channel.join_count > initial_counts[name] for name, node in self.nodes.items())

        wait_until(poll_nodes, "the fleet to join", timeout=300)

    def run_round(self, neighbours, rng):
        """Each node sends a reading, which its neighbours overhear, and any report that its watcher produces."""
        self.receive_packets()
        packets_by_name = {}
        for name, node in self.nodes.items():
            node.read({"temperature": round(rng.gauss(21, 0.1), 2), "humidity": round(rng.gauss(45, 1))}, monotonic())
            node.poll(monotonic())
            packets_by_name[name] = node.outgoing()
            if packets_by_name[name]:
                for neighbour in neighbours[name]:
                    self.nodes[neighbour].overhear(packets_by_name[name][0], rng.gauss(-70, 1))
        for name, packets in packets_by_name.items():
            self.send_packets(name, packets)


class SpeechPair(ExitStack):
    """The connected endpoints of the devices `voice` and `panel`."""

    def __init__(self, site):
        super().__init__()
        self.voice = SenderEndpoint(site.bundles["voice"])
        self.panel = ApplianceEndpoint(site.bundles["panel"])
        self._inbound = deque()
        self._transports = {}
        self._connect_endpoint(self.voice, site.bundles["voice"])
        self._connect_endpoint(self.panel, site.bundles["panel"])
        self.poll_until(lambda: self.voice.is_joined(monotonic()) and self.panel.is_connected, "both to join")

    def poll_events(self):
        events = []
        while self._inbound:
            endpoint, packet = self._inbound.popleft()
            events += endpoint.receive(packet, monotonic())
        for endpoint, transport in self._transports.items():
            events += endpoint.poll(monotonic())
            for packet in endpoint.outgoing():
                transport.send(packet)
        return events

    def poll_until(self, condition, description):
        def poll_and_check():
            self.poll_events()
            return condition()

        wait_until(poll_and_check, description)

    def _connect_endpoint(self, endpoint, bundle):
        transport = DeviceMqttTransport(bundle, lambda packet: self._inbound.append((endpoint, packet)))
        self._transports[endpoint] = self.enter_context(closing(transport))
        transport.start()


def run_reference_subscriber(port, shared_count):
    """Count messages with plain paho. `shared_count` becomes 0 on subscribing, and the total on an empty message."""
    message_count = 0

    def on_message(_client, _userdata, message):
        nonlocal message_count
        message_count += 1
        if not message.payload:
            shared_count.value = message_count

    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_message = on_message
    client.on_subscribe = lambda *_: setattr(shared_count, "value", 0)
    client.connect("127.0.0.1", port)
    client.subscribe(get_uplink_topic(TOPIC_PREFIX))
    client.loop_forever()


def measure_throughput(site, neighbours, round_count, round_seconds):
    rng = random.Random(1)
    with closing(MultiplexedFleet(site, neighbours, round_seconds)) as fleet:
        fleet.join_all()
        reference_count = SPAWN_CONTEXT.Value("q", -1, lock=False)
        reference = site.spawn_function(run_reference_subscriber, site.port, reference_count)
        wait_until(lambda: reference_count.value == 0, "the reference subscriber to subscribe")
        initial_message_count = site.call_operation("status")["counts"]["messages"]
        fleet.sent_count = 0
        initial_gateway_cpu_s = get_cpu_seconds(site.gateway.pid)
        initial_reference_cpu_s = get_cpu_seconds(reference.pid)
        started_at = monotonic()
        for round_index in range(round_count):
            time.sleep(max(0, started_at + round_index * round_seconds - monotonic()))
            fleet.run_round(neighbours, rng)
        fleet.send_packets("end", [b""])
        wait_until(lambda: reference_count.value > 0, "the reference subscriber to finish")
        time.sleep(1)
        site.call_operation("save")
        gateway_cpu_s = get_cpu_seconds(site.gateway.pid) - initial_gateway_cpu_s
        reference_cpu_s = get_cpu_seconds(reference.pid) - initial_reference_cpu_s
        reference.kill()
    status = site.call_operation("status")
    gateway_rate = (status["counts"]["messages"] - initial_message_count) / gateway_cpu_s
    reference_rate = reference_count.value / reference_cpu_s
    return {
        "messages": fleet.sent_count,
        "readings_sent": len(neighbours) * round_count,
        "readings_stored": status["counts"]["readings_stored"],
        "states": status["states"],
        "messages_per_cpu_s": round(gateway_rate),
        "bare_paho_per_cpu_s": round(reference_rate),
        "ratio_to_bare_paho": round(gateway_rate / reference_rate, 3),
    }


def measure_restart(site):
    """Kill the gateway at the worst time: just after every node was answered, so that its next ping is far off."""
    with closing(MultiplexedFleet(site, site.bundles, round_seconds=60)) as fleet:
        fleet.join_all()
        peak_rss_mb = get_peak_rss_mb(site.gateway.pid)
        site.gateway.kill()
        killed_at = monotonic()
        site.start_gateway()
        restart_s = monotonic() - killed_at
        fleet.join_all()
        return {
            "restart_seconds": round(restart_s, 1),
            "rejoin_seconds": round(monotonic() - killed_at, 1),
            "rss_mb": round(max(peak_rss_mb, get_peak_rss_mb(site.gateway.pid))),
        }


def measure_fleet(node_count, round_count, round_seconds):
    """Measure a square grid of nodes, each of which overhears the eight around it."""
    row_length = math.ceil(math.sqrt(node_count))
    names_by_cell = {divmod(index, row_length): f"node-{index}" for index in range(node_count)}
    neighbours = {
        name: [names_by_cell[cell] for dx, dy in NEIGHBOUR_OFFSETS if (cell := (x + dx, y + dy)) in names_by_cell]
        for (x, y), name in names_by_cell.items()
    }
    devices = [
        {"name": name, "place": (GRID_SPACING_M * x, GRID_SPACING_M * y, 0)} for (x, y), name in names_by_cell.items()
    ]
    with BenchmarkSite(devices, round_seconds) as site:
        result = {"nodes": node_count, "enrol_seconds": round(site.enrol_seconds, 1)}
        result |= measure_throughput(site, neighbours, round_count, round_seconds)
        site.call_operation("nodes")  # the largest reply, so that it counts towards the peak memory
        return result | measure_restart(site)


def send_at_rate(transport, send_next, rate, sent_count):
    """Call `send_next`, which returns how many packets it sent, at `rate` packets a second until killed."""
    transport.start()
    transport.connected.wait(60)
    started_at = monotonic()
    while True:
        time.sleep(max(0.001, started_at + sent_count.value / rate - monotonic()))
        for _ in range(FLOOD_BATCH_PACKETS):
            sent_count.value += send_next()


def flood_with_readings(bundle, rate, sent_count):
    def send_reading():
        while not inbound.empty():
            node.receive(inbound.get(), monotonic())
        node.poll(monotonic())
        node.read({"flood": 1.0}, monotonic())
        return sum(map(transport.send, node.outgoing()))

    inbound = queue.SimpleQueue()
    node = Node(bundle, monotonic())
    transport = DeviceMqttTransport(bundle, inbound.put)
    send_at_rate(transport, send_reading, rate, sent_count)


def flood_with_forgeries(url, victim_names, rate, sent_count):
    """Publish random bytes on honest devices' topics, half of them behind the voice service's latest header."""

    def send_forgery():
        packet = rng.randbytes(rng.randrange(1, 200))
        if overheard and rng.random() < 0.5:
            packet = overheard[0][:16] + packet
        return client.publish(get_uplink_topic(TOPIC_PREFIX, rng.choice(victim_names)), packet)

    rng = random.Random(2)
    overheard = deque(maxlen=1)
    client = MqttClient([url], [get_uplink_topic(TOPIC_PREFIX, "voice")], lambda _, packet: overheard.append(packet))
    send_at_rate(client, send_forgery, rate, sent_count)


def send_honest_traffic(speech, fleet, duration_s):
    """Stream speech in real time while each node sends one reading a second."""
    names = list(fleet.nodes)
    started_at = monotonic()
    stream_id = speech.voice.start_stream("panel", SAMPLE_RATE_HZ, started_at)
    chunk_count = round(duration_s / CHUNK_S)
    silence = bytes(round(BYTES_PER_SAMPLE * SAMPLE_RATE_HZ * CHUNK_S))
    written_count = 0
    reading_count = 0
    delays_s = []
    outcome = None
    while outcome is None or reading_count < duration_s * len(names):
        while written_count < min(chunk_count, (monotonic() - started_at) / CHUNK_S):
            written_count += 1
            speech.voice.write_audio(stream_id, silence, monotonic(), is_last=written_count == chunk_count)
        while reading_count < min(duration_s, monotonic() - started_at) * len(names):
            name = names[reading_count % len(names)]
            fleet.nodes[name].read({"number": reading_count}, monotonic())
            fleet.send_packets(name, fleet.nodes[name].outgoing())
            reading_count += 1
        for event in speech.poll_events():
            if isinstance(event, AudioChunk):
                delays_s.append(monotonic() - started_at - event.sample_offset / SAMPLE_RATE_HZ)
                speech.panel.update_progress(event.stream_id, event.end_offset)
            elif isinstance(event, StreamComplete):
                speech.panel.report_outcome(event.stream_id, "played")
            elif isinstance(event, StreamOutcome):
                outcome = event
        time.sleep(0.005)
    return {
        "speech": f"{outcome.result} {outcome.reason}".strip(),
        "speech_gaps": sum(delay > JITTER_BUFFER_S for delay in delays_s) + max(0, chunk_count - written_count),
        "speech_worst_delay_ms": round(1000 * max(delays_s)) if delays_s else None,
        "honest_readings": reading_count,
    }


def measure_flood(duration_s, flood_rate):
    names = [f"node-{index}" for index in range(HONEST_NODE_COUNT)]
    devices = [
        *({"name": name} for name in (*names, "flooder")),
        {"name": "panel", "kind": "appliance"},
        {"name": "voice", "kind": "voice", "grants": {"panel": "normal"}},
    ]
    with BenchmarkSite(devices, round_seconds=1) as site:
        fleet = site.enter_context(closing(MultiplexedFleet(site, names, round_seconds=60)))
        fleet.join_all()
        speech = site.enter_context(SpeechPair(site))
        reading_count = SPAWN_CONTEXT.Value("q", 0, lock=False)
        forgery_count = SPAWN_CONTEXT.Value("q", 0, lock=False)
        flooders = [
            site.spawn_function(flood_with_readings, site.bundles["flooder"], flood_rate / 2, reading_count),
            site.spawn_function(flood_with_forgeries, site.url, [*names, "panel"], flood_rate / 2, forgery_count),
        ]
        speech.poll_until(lambda: min(reading_count.value, forgery_count.value) > FLOOD_BATCH_PACKETS, "the floods")
        started_at = monotonic()
        initial_flood_count = reading_count.value + forgery_count.value
        result = send_honest_traffic(speech, fleet, duration_s)
        achieved_rate = (reading_count.value + forgery_count.value - initial_flood_count) / (monotonic() - started_at)
        for process in flooders:
            process.kill()
        time.sleep(3)  # for the gateway to drain the broker's queue
        site.call_operation("save")
        stored_count = sum(len(site.call_operation("readings", name=name, limit=9999)) for name in names)
        distrusted_names = {row["name"] for row in site.call_operation("nodes")["nodes"] if row["reasons"]}
        return {
            "flood_per_s": round(achieved_rate),
            **result,
            "lost": result["honest_readings"] - stored_count,
            "honest_distrusted": sorted(distrusted_names - {"flooder"}),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="0 skips the fleet measurement")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--round-seconds", type=float, default=3)
    parser.add_argument("--flood-seconds", type=int, default=10, help="0 skips the flood measurement")
    parser.add_argument("--flood-rate", type=float, default=20_000, help="messages a second, half from each source")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result = {}
    if args.nodes:
        result |= measure_fleet(args.nodes, args.rounds, args.round_seconds)
    if args.flood_seconds:
        result |= measure_flood(args.flood_seconds, args.flood_rate)
    print(json.dumps(result, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
