"""`Voice`, `lipgate say` and `lipgate node` in real time: a real broker, gateway engine and appliance."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
import time
import tty
from contextlib import ExitStack, closing

import numpy as np
import pytest

from lipgate import Voice
from lipgate.cli import main
from lipgate_edge.appliance import Appliance
from lipgate_edge.devices.pacing import PacedSpeaker
from lipgate_gateway.comdet import IntruderAlarm, TrustStateChanged
from lipgate_gateway.core.engine import GatewayEngine
from lipgate_gateway.core.events import ReadingReceived, StreamEnded
from lipgate_gateway.core.registry import DeviceRecord
from lipgate_link.keys import Bundle, generate_key
from lipgate_link.protocol.header import PacketKind, parse_header
from lipgate_link.protocol.reasons import ReasonCode
from lipgate_link.transports.mqtt import MqttClient, get_downlink_topic, get_uplink_topic
from lipgate_link.transports.serial import SlipDecoder, encode_frame
from tests.support.brokers import EmbeddedTestBroker, RecordingMqttClient, find_free_port
from tests.support.hardware import NullSink
from tests.support.site import SAMPLE_RATE_HZ, generate_tone, get_packet_kind
from tests.support.speech import encode_wav, load_speech
from tests.support.waiting import wait_until

LIPGATE_COMMAND = [sys.executable, "-m", "lipgate"]
TIMEOUT_S = 60
POLL_INTERVAL_S = 0.05
MAX_ATTEMPTS = 3
STALL_REASON_CODES = {
    ReasonCode.DELAYED,
    ReasonCode.LEASE_EXPIRED,
    ReasonCode.CONNECTION_LOST,
    ReasonCode.OFFLINE,
    ReasonCode.AUDIO_LOST,
}


class CountingSpeaker(PacedSpeaker):
    audible_sample_count = 0

    def write_block(self, samples, _start_time):
        self.audible_sample_count += np.count_nonzero(samples)


class RealTimeSite:
    """Runs the appliance `lobby`. The voice service `assistant` and the node `hall` are enrolled."""

    def __init__(self, key_directory, stack):
        self._key_directory = key_directory
        self._events = []
        self._lock = threading.Lock()
        self.broker = stack.enter_context(EmbeddedTestBroker())
        records = [
            DeviceRecord("lobby", "appliance", generate_key()),
            DeviceRecord("assistant", "voice", generate_key(), {"lobby": "normal"}, unwitnessed=True),
            DeviceRecord("hall", "node", generate_key()),
        ]
        for record in records:
            Bundle(record.name, record.kind, record.key, (self.broker.url,)).save(self.get_key_path(record.name))
        self.gateway = GatewayEngine(records)
        self.mqtt_client = MqttClient([self.broker.url], [get_uplink_topic("lipgate")], self._handle_message)
        stack.enter_context(closing(self.mqtt_client)).start()
        assert self.mqtt_client.connected.wait(TIMEOUT_S)
        stop = threading.Event()
        stack.callback(stop.set)
        threading.Thread(target=self._run_poll_loop, args=(stop,), daemon=True).start()
        self.speaker = CountingSpeaker(SAMPLE_RATE_HZ)
        self.lobby = stack.enter_context(Appliance(Bundle.load(self.get_key_path("lobby")), self.speaker))
        wait_until(lambda: self.lobby.is_connected, "the appliance to join")

    def get_key_path(self, name):
        return str(self._key_directory / f"{name}.key")

    def call_gateway(self, method, *arguments):
        """Call `method(*arguments, now)`, record its events and publish its packets."""
        with self._lock:
            events, packets = method(*arguments, time.monotonic())
            self._events += events
            for packet in packets:
                self.mqtt_client.publish(get_downlink_topic("lipgate", packet.device_name), packet.data)

    def get_events(self, event_type):
        return [event for event in list(self._events) if isinstance(event, event_type)]

    def retry_if_stalled(self, speak):
        """Return the result of `speak()`, which sends one stream, in at most `MAX_ATTEMPTS` attempts.

        A test machine that freezes for a second rightly loses its speech. No other failure is retried.
        """
        reasons = []
        for _ in range(MAX_ATTEMPTS):
            previous_count = len(self.get_events(StreamEnded))
            result = speak()
            stream_end = self._wait_for_stream_end(previous_count)
            if STALL_REASON_CODES.isdisjoint({stream_end.reason_code, getattr(result, "reason_code", "")}):
                return result
            reasons.append(stream_end.reason)
        pytest.fail(f"all {MAX_ATTEMPTS} attempts to speak stalled: {reasons}")

    def _wait_for_stream_end(self, previous_count):
        return wait_until(lambda: self.get_events(StreamEnded)[previous_count:], "the gateway to end the stream")[-1]

    def _handle_message(self, _topic, packet):
        self.call_gateway(self.gateway.receive_packet, packet)

    def _run_poll_loop(self, stop):
        while not stop.wait(POLL_INTERVAL_S):
            self.call_gateway(self.gateway.poll)


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield RealTimeSite(tmp_path, stack)


@pytest.fixture
def voice(site):
    with Voice(site.get_key_path("assistant"), timeout=TIMEOUT_S) as voice:
        yield voice


def build_say_command(site, *arguments):
    options = ["--to", "lobby", "--key", site.get_key_path("assistant"), f"--timeout={TIMEOUT_S}"]
    return [*LIPGATE_COMMAND, "say", *arguments, *options]


def test_voice_plays_and_outsider_on_the_same_broker_does_not(site, voice):
    with RecordingMqttClient(site.broker.port, "lipgate/#") as outsider:
        assert str(site.retry_if_stalled(lambda: voice.say(generate_tone(0.3), SAMPLE_RATE_HZ, "lobby"))) == "played"
        wait_until(
            lambda: PacketKind.OUTCOME in map(get_packet_kind, outsider.get_payloads("lipgate/down/assistant")),
            "the outsider to record the outcome",
        )
        played_sample_count = site.speaker.audible_sample_count
        stream_count = len(site.get_events(StreamEnded))
        assert played_sample_count >= 0.3 * SAMPLE_RATE_HZ
        for message in list(outsider.messages):
            modified_payload = message.payload[:-1] + bytes([message.payload[-1] ^ 1])
            for payload in message.payload, modified_payload:
                outsider.publish(message.topic, payload, qos=1)
                outsider.publish("lipgate/down/lobby", payload, qos=1, retain=True)
        wait_until(lambda: len(site.get_events(StreamEnded)) >= stream_count + 2, "both refusals")
    refusals = {(event.result, event.reason_code) for event in site.get_events(StreamEnded)[stream_count:]}
    assert refusals == {("refused", ReasonCode.REPLAYED), ("refused", ReasonCode.FORGED)}
    wait_until(lambda: site.get_events(IntruderAlarm), "an intruder alarm")
    time.sleep(0.3)  # long enough for any accepted audio to start playing
    assert site.speaker.audible_sample_count == played_sample_count
    assert site.get_events(TrustStateChanged) == []
    chunks = [generate_tone(0.05), np.full(800, 0.2)]
    assert site.retry_if_stalled(lambda: voice.say(iter(chunks), SAMPLE_RATE_HZ, "lobby"))


def test_quarantine_ends_an_endless_stream(site, voice):
    def generate_audio_and_quarantine():
        initial_sample_count = site.speaker.audible_sample_count
        while True:
            if site.speaker.audible_sample_count > initial_sample_count:
                site.call_gateway(site.gateway.quarantine_device, "assistant")
            yield generate_tone(0.02)
            time.sleep(0.01)

    outcome = site.retry_if_stalled(lambda: voice.say(generate_audio_and_quarantine(), SAMPLE_RATE_HZ, "lobby"))
    assert not outcome
    assert (outcome.reason, outcome.reason_code) == ("assistant is quarantined", ReasonCode.QUARANTINED)
    wait_until(lambda: not site.lobby.player.pending_streams, "playback to stop")


def test_exception_in_audio_source_cancels_the_stream(site, voice):
    def generate_audio_and_fail():
        yield generate_tone(5)
        raise KeyError("synthesiser")

    def say_failing_audio():
        with pytest.raises(KeyError):
            voice.say(generate_audio_and_fail(), SAMPLE_RATE_HZ, "lobby")

    site.retry_if_stalled(say_failing_audio)
    assert site.get_events(StreamEnded)[-1].reason_code == ReasonCode.CANCELLED


def test_voice_recovers_after_broker_restart(site, voice):
    site.broker.stop()
    site.broker.start()
    with RecordingMqttClient(site.broker.port, "lipgate/down/+") as observer:
        for name in "assistant", "lobby":
            wait_until(
                lambda name=name: (
                    PacketKind.PONG in map(get_packet_kind, observer.get_payloads(f"lipgate/down/{name}"))
                ),
                f"{name} to reach the gateway",
            )
    assert site.retry_if_stalled(lambda: voice.say(generate_tone(0.05), SAMPLE_RATE_HZ, "lobby"))


def test_voice_receives_microphone_audio(site, voice):
    pcm = generate_tone(0.3)
    utterances = voice.listen(timeout=5)
    assert voice._runner.confirm_delivery(TIMEOUT_S)  # the gateway now knows that the voice is listening
    with site.lobby._lock_state_machine() as state_machine:
        state_machine.endpoint.send_microphone_audio("assistant", pcm, SAMPLE_RATE_HZ, time.monotonic(), is_last=True)
    utterance = next(utterances)
    assert (utterance.appliance, utterance.rate, utterance.pcm) == ("lobby", SAMPLE_RATE_HZ, pcm)
    assert utterance.samples.dtype == np.int16


def test_voice_error_distinguishes_unreachable_broker_from_wrong_key(site):
    with pytest.raises(ConnectionError, match="mqtt://127"):
        Voice(Bundle("assistant", "voice", generate_key(), (f"mqtt://127.0.0.1:{find_free_port()}",)), timeout=0.1)

    def is_wrong_key_reported():
        """On a loaded machine, the short timeout can expire before the broker connection is up."""
        with pytest.raises(OSError) as raised:
            Voice(Bundle("assistant", "voice", generate_key(), (site.broker.url,)), timeout=0.3)
        return isinstance(raised.value, TimeoutError) and "assistant's current key" in str(raised.value)

    wait_until(is_wrong_key_reported, "an error that names the key")


def test_say_reports_the_outcome(site, tmp_path, capsys, monkeypatch):
    audio_path = tmp_path / "speech.wav"
    audio_path.write_bytes(encode_wav(load_speech()[:3200]))
    monkeypatch.setenv("LIPGATE_KEY", site.get_key_path("assistant"))

    def run_say(*options):
        exit_code = main(["say", str(audio_path), f"--timeout={TIMEOUT_S}", *options])
        return exit_code, *capsys.readouterr()

    exit_code, stdout, _ = site.retry_if_stalled(lambda: run_say("--to", "lobby", "--caption", "你好", "--json"))
    assert exit_code == 0
    assert json.loads(stdout) == {"to": "lobby", "outcome": "played", "reason": ""}
    assert site.get_events(StreamEnded)[-1].caption == "你好"
    expected_error = "lipgate: refused: no appliance or group is named loby\n"
    assert site.retry_if_stalled(lambda: run_say("--to", "loby")) == (3, "", expected_error)
    _, _, stderr = run_say("--to", "lobby", "--key", site.get_key_path("lobby"))
    assert "needs a key of kind voice" in stderr
    _, _, stderr = run_say("--to", "lobby", "--expression", "hapy")
    assert "unknown expression 'hapy'" in stderr


def test_say_reads_raw_pcm_from_a_pipe(site):
    command = build_say_command(site, "-", "--rate", "8000")
    process = site.retry_if_stalled(lambda: subprocess.run(command, input=generate_tone(0.1), capture_output=True))
    assert (process.returncode, process.stdout, process.stderr) == (0, b"played\n", b"")
    assert site.get_events(StreamEnded)[-1].duration_s == 0.2


def test_say_streams_the_microphone_until_sigint(site):
    command = build_say_command(site, "--microphone")
    player = site.lobby.player

    def run_and_interrupt():
        wait_until(lambda: not player.pending_streams, "the appliance to be idle")
        environment = os.environ | sink.environment
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            wait_until(lambda: player.pending_streams or process.poll() is not None, "the stream to start")
            process.send_signal(signal.SIGINT)
            return process.communicate()

    with NullSink() as sink:
        assert site.retry_if_stalled(run_and_interrupt) == (b"played\n", b"Speak now; Ctrl-C ends it.\n")
    assert site.get_events(StreamEnded)[-1].duration_s > 0


def test_node_sends_valid_lines_and_reports_invalid_ones(site):
    text = '\ufeff{"t": 21.5, "leak": true, "none": null}\r\n\n{"t": "warm"}\n' + "x" * 40_000 + '\n{"t": 22}'
    command = [*LIPGATE_COMMAND, "node", "--key", site.get_key_path("hall"), "--echo"]
    process = subprocess.run(command, input=text.encode(), capture_output=True)
    assert [event.values for event in site.get_events(ReadingReceived)] == [{"t": 21.5, "leak": 1}, {"t": 22}]
    assert process.returncode == 1
    assert b"line 3: 't' is text" in process.stderr
    assert b"line 4: longer" in process.stderr
    headers = [parse_header(bytes.fromhex(json.loads(line)["packet"])) for line in process.stdout.splitlines()]
    assert [(header.device_name, header.kind) for header in headers] == [("hall", PacketKind.READING)] * 2


def test_node_service_reads_a_named_pipe_and_sends_on_a_serial_port(tmp_path):
    record = DeviceRecord("hall", "node", generate_key())
    controller_fd, terminal_fd = pty.openpty()
    tty.setraw(terminal_fd)
    Bundle("hall", "node", record.key).save(tmp_path / "key")
    os.mkfifo(tmp_path / "input")
    (tmp_path / "node.toml").write_text(f'input = "input"\nserial = "{os.ttyname(terminal_fd)}"\n')
    gateway = GatewayEngine([record])
    decoder = SlipDecoder()
    readings = []
    environment = os.environ | {"CREDENTIALS_DIRECTORY": str(tmp_path)}
    with subprocess.Popen([*LIPGATE_COMMAND, "node", "--config", tmp_path / "node.toml"], env=environment) as process:
        try:
            for count in 1, 2:
                (tmp_path / "input").write_text(f'{{"count": {count}}}\n')
                while len(readings) < count:
                    for packet in decoder.feed_bytes(os.read(controller_fd, 4096)):
                        events, replies = gateway.receive_packet(packet, time.monotonic())
                        readings += [event.values for event in events]
                        os.write(controller_fd, b"noise" + b"".join(encode_frame(reply.data) for reply in replies))
        finally:
            process.terminate()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert readings == [{"count": 1}, {"count": 2}]
    assert process.returncode == 0
