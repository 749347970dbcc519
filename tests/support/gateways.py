"""A real gateway on a real broker, and device clients for it. All share a clock that only the test advances."""

import subprocess
import sys
import threading
from contextlib import ExitStack

import msgspec

from lipgate_gateway import setup
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.daemon import Daemon
from lipgate_link.endpoints.appliance import ApplianceEndpoint, StreamComplete
from lipgate_link.endpoints.sender import SenderEndpoint
from lipgate_link.keys import Bundle
from lipgate_link.node import Node
from lipgate_link.protocol.messages import AudioChunk, StreamOutcome, StreamStart
from lipgate_link.transports.mqtt import DeviceMqttTransport
from tests.support.brokers import EventLoopThread, find_free_port
from tests.support.waiting import wait_until

PCM = bytes(range(256)) * 20
SAMPLE_RATE_HZ = 16000


def create_gateway_directory(path, extra_toml="", **options):
    """Call `setup.create` with `options` and the dashboard off, then merge `extra_toml` into the settings."""
    if "brokers" not in options:
        options.setdefault("listen", f"127.0.0.1:{find_free_port()}")
    directory = setup.create(path, web="127.0.0.1:0", **options)
    settings = msgspec.toml.decode(directory.settings_path.read_text())
    settings["web"]["enabled"] = False
    for key, value in msgspec.toml.decode(extra_toml).items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    directory.settings_path.write_bytes(msgspec.toml.encode(settings))
    return directory


def enrol_nodes(directory, *names):
    call_operation(directory, "enrol", devices=[{"name": name} for name in names])


def get_states(directory):
    return {row["name"]: row["state"] for row in call_operation(directory, "nodes")["nodes"]}


def start_gateway_process(directory):
    """Start `lipgate gateway`, and return the process once it is serving."""
    command = [sys.executable, "-m", "lipgate", "gateway", "--dir", directory.path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "running" in process.stdout.readline(), process.communicate()[1]
    return process


class GatewayHarness(ExitStack):
    """A context manager that runs a `Daemon` on another thread."""

    def __init__(self, path, extra_toml="", **options):
        super().__init__()
        self.directory = create_gateway_directory(path, extra_toml, **options)
        self.now = 1000.0
        self.devices = []
        self.service_thread = None

    def __enter__(self):
        super().__enter__()
        self.callback(self.stop)
        return self.start()

    def start(self):
        self.daemon = Daemon(self.directory, read_audio=lambda _path: (PCM, SAMPLE_RATE_HZ), clock=lambda: self.now)
        self.service_thread = EventLoopThread(self.daemon).__enter__()
        self.runtime = self.daemon.runtime
        self.broker_port = self.runtime.credentials.broker_port
        wait_until(
            lambda: all(connection.connected.is_set() for connection in self.daemon.transports.mqtt_connections),
            "the gateway to connect to its brokers",
            timeout=120,
        )
        return self

    def stop(self):
        if self.service_thread:
            self.service_thread.__exit__()
            self.service_thread = None

    def call_operation(self, operation, **arguments):
        return call_operation(self.directory, operation, **arguments)

    def enrol_device(self, name, kind="node", **fields):
        """Enrol a device and return its bundle."""
        self.call_operation("enrol", devices=[{"name": name, "kind": kind, **fields}])
        return Bundle.load(self.directory.get_key_path(name))

    def add_device(self, name, kind="node", **fields):
        """Enrol a device, and return its client once that has joined."""
        return self.connect_device(self.enrol_device(name, kind, **fields)).join_session()

    def connect_device(self, bundle, create_transport=DeviceMqttTransport):
        device = DeviceClient(self, bundle, create_transport)
        self.devices.append(device)
        self.callback(device.close)
        return device

    def get_row(self, name):
        return self.call_operation("node", name=name)["node"]

    def advance_clock(self, seconds):
        """Advance the clock and poll the gateway. Devices see the new time only when they are polled."""
        self.now += seconds
        self.service_thread.call_function(self.runtime.poll)

    def retry_join(self, device):
        """Advance the clock slightly, so that a lost handshake is retried. Return whether `device` has joined."""
        self.advance_clock(0.1)
        device.poll()
        return device.is_joined()

    def finish_learning(self, *nodes):
        """Run rounds until none of `nodes` is learning."""
        base_station = self.runtime.base_station
        while any(base_station.get_state(node.name) == "learning" for node in nodes):
            for node in nodes:
                node.send_reading(heat=20.0)
            self.advance_clock(base_station.round_seconds)
            for device in self.devices:
                device.join_session()


class DeviceClient:
    """A node, a voice service or an appliance. Unless `is_stalled`, an appliance plays each stream instantly."""

    def __init__(self, gateway, bundle, create_transport):
        self.name = bundle.name
        self.events = []
        self.is_stalled = False
        self._gateway = gateway
        self._lock = threading.RLock()
        match bundle.kind:
            case "appliance":
                self.endpoint = ApplianceEndpoint(bundle)
            case "voice":
                self.endpoint = SenderEndpoint(bundle)
            case "node":
                self.endpoint = Node(bundle, gateway.now)
        self.transport = create_transport(bundle, self._receive_packet)
        self.transport.start()

    @property
    def captions(self):
        return [start.caption for start in self.get_events(StreamStart)]

    @property
    def received_pcm(self):
        return b"".join(chunk.pcm for chunk in self.get_events(AudioChunk))

    def close(self):
        self.transport.close()

    def run_action(self, action):
        """Call `action(endpoint, now)` under the lock, send the resulting packets, and return its result."""
        with self._lock:
            result = action(self.endpoint, self._gateway.now)
            for packet in self.endpoint.outgoing():
                self.transport.send(packet)
            return result

    def poll(self):
        self.run_action(lambda endpoint, now: self.events.extend(endpoint.poll(now)))

    def join_session(self):
        wait_until(self.transport.connected.is_set, f"{self.name} to connect")
        self.poll()
        wait_until(self.is_joined, f"{self.name} to join")
        return self

    def is_joined(self):
        is_joined = self.run_action(
            lambda endpoint, now: (
                endpoint.is_connected if isinstance(endpoint, ApplianceEndpoint) else endpoint.is_joined(now)
            )
        )
        return is_joined and (isinstance(self.endpoint, Node) or self._gateway.runtime.devices.is_online(self.name))

    def send_reading(self, **values):
        """Send a reading, and return once the gateway has received it."""
        latest_samples = self._gateway.runtime.devices.latest_samples
        previous_sample = latest_samples.get(self.name)
        self.run_action(lambda node, now: node.read(values, now))
        wait_until(lambda: latest_samples.get(self.name) is not previous_sample, f"a reading from {self.name}")

    def start_speech(self, target, **options):
        """Send `PCM` as one complete stream, and return the stream's ID."""
        stream_id = self.run_action(lambda sender, now: sender.start_stream(target, SAMPLE_RATE_HZ, now, **options))
        self.run_action(lambda sender, now: sender.write_audio(stream_id, PCM, now, is_last=True))
        return stream_id

    def wait_for_outcome(self, stream_id):
        return wait_until(
            lambda: next((event for event in self.get_events(StreamOutcome) if event.stream_id == stream_id), None),
            f"the outcome of stream {stream_id}",
        )

    def play_speech(self, target, **options):
        return self.wait_for_outcome(self.start_speech(target, **options))

    def get_events(self, event_type):
        return [event for event in list(self.events) if isinstance(event, event_type)]

    def _receive_packet(self, packet):
        def handle_events(endpoint, now):
            for event in endpoint.receive(packet, now):
                self.events.append(event)
                if isinstance(event, StreamComplete) and not self.is_stalled:
                    endpoint.report_outcome(event.stream_id, "played")

        self.run_action(handle_events)
