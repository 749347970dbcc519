"""Soak test: Mosquitto, the gateway, a fleet and two appliances, of which one process is killed every minute.

A verified voice speaks throughout. So do quarantined senders, and an intruder with full access to the broker.
Verified audio has a positive DC offset and all other audio a negative one, so a single unverified sample shows in the
appliances' recordings. The exit status is 1 if a check fails. It needs Linux and the `mosquitto` program.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from soak_support import (
    APPLIANCE_NAMES,
    SoakObservations,
    count_samples_by_sender,
    create_fleet,
    generate_marker_tone,
    replace_file,
    run_fleet_process,
)

from lipgate import Voice
from lipgate.demo.intruder import Intruder, NoRecordedStreamError
from lipgate.demo.recordings import SAMPLE_RATE_HZ, Announcement
from lipgate_gateway import setup
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.comdet import DISTRUSTED_STATES
from tests.support.brokers import MosquittoBroker
from tests.support.installation import ServiceProcess
from tests.support.waiting import wait_until

PROCESS_WARM_UP_S = 45  # memory is sampled only after this
FLEET_WARM_UP_ROUNDS = 64  # and only after the gateway has learnt the fleet
KILLS_PER_COMPROMISE = 3
FINAL_KILLS_WITHOUT_COMPROMISE = 2  # leaves time to detect the last compromised node
MAX_DOWNTIME_S = 10
FINAL_RECOVERY_S = 15
INSPECTION_INTERVAL_S = 5
WAV_HEADER_BYTES = 44


def assert_running(service):
    assert service.process.poll() is None, f"{service.process.args} exited unexpectedly"


def stop_if_running(service):
    if service.process and service.process.poll() is None:
        service.stop()


def read_anonymous_rss_mb(service):
    """File-backed pages are excluded, because the kernel evicts and reloads them at any time."""
    assert_running(service)
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


class SoakTest:
    def __init__(self, args, stack):
        self.args = args
        self.stack = stack
        self.rng = random.Random(args.seed)
        self.observations = SoakObservations()
        self.stop_event = threading.Event()
        self.start_time = time.monotonic()
        self.service_start_times = {}
        self.control_sample_counts = {}  # by appliance: the prefix of its first recording that holds the control
        self.kill_count = int(args.minutes * 60 / args.every)
        self.node_positions = create_fleet(args).positions
        self.broker = MosquittoBroker()
        self.gateway_directory = setup.create(
            args.dir / "gateway", brokers=[self.broker.url], web="127.0.0.1:0", round_seconds=args.round
        )
        self.enrol_devices()
        self.write_attacks()
        fleet_options = ("--dir", args.dir, "--nodes", args.nodes, "--round", args.round, "--seed", args.seed)
        self.services = {
            "broker": self.broker,
            "gateway": ServiceProcess("gateway", "--dir", self.gateway_directory.path),
            "fleet": ServiceProcess("--fleet", *fleet_options, python_arguments=[__file__]),
            **{name: self.create_appliance(name) for name in APPLIANCE_NAMES},
        }

    def enrol_devices(self):
        grants = {"all": "urgent"}
        voice_names = ["announcer", "rogue", *(f"spare{index}" for index in range(self.kill_count))]
        devices = [{"name": name, "kind": "appliance", "groups": ["all"]} for name in APPLIANCE_NAMES]
        devices += [{"name": name, "kind": "voice", "grants": grants} for name in voice_names]
        devices += [
            {"name": name, "kind": "node", "place": position, "grants": grants}
            for name, position in self.node_positions.items()
        ]
        call_operation(self.gateway_directory, "enrol", devices=devices)

    def create_appliance(self, name):
        config_path = self.args.dir / f"{name}.toml"
        config_path.write_text(
            f'key = "gateway/keys/{name}.key"\nlog = "error"\nspeaker = {{kind = "file", file = "{name}.wav"}}\n'
            f'screen = {{kind = "file", file = "{name}.bmp", size = [320, 240], fps = 5}}'
        )
        return ServiceProcess("edge", "--config", config_path)

    def write_attacks(self):
        """A quarantined node returns to normal power, so that only the stored quarantine blocks its speech."""
        compromised = self.observations.compromised_nodes
        quarantined = self.observations.quarantined_devices
        attacks = {"raise_power": sorted(compromised - quarantined), "speak": sorted(compromised & quarantined)}
        replace_file(self.args.dir / "attacks.json", json.dumps(attacks).encode())

    def start_service(self, name):
        self.services[name].start()
        self.service_start_times[name] = time.monotonic()
        self.observations.memory_mb[name].append([])

    def kill_service(self, name):
        service = self.services[name]
        assert_running(service)
        service.stop()
        if name in APPLIANCE_NAMES:
            samples = self.read_recording(name)[self.control_sample_counts.pop(name, 0) :]
            self.observations.played_samples += count_samples_by_sender(samples)
            start_events = [event for event in service.lines if event["event"] == "started"]
            self.observations.start_counts.update((name, event["caption"]) for event in start_events)
        elif name == "fleet":
            self.observations.stream_counts.update(f"quarantined node {line['result']}" for line in service.lines)

    def read_recording(self, appliance_name):
        path = self.args.dir / f"{appliance_name}.wav"
        return np.fromfile(path, "<i2", offset=WAV_HEADER_BYTES) / np.float32(32768)

    def start_periodic_thread(self, action, interval_s):
        def run_loop():
            try:
                while not self.stop_event.wait(interval_s):
                    with suppress(ConnectionError, TimeoutError):
                        action()
            except Exception as error:
                self.observations.thread_errors.append(repr(error))
                raise

        thread = threading.Thread(target=run_loop)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(self.stop_event.set)

    def connect_voice(self, name):
        return self.stack.enter_context(Voice(self.gateway_directory.get_key_path(name), timeout=2))

    def connect_intruders(self):
        """Return an intruder for each hop that the announcer's speech takes."""
        topics = ["lipgate/up/announcer", *(f"lipgate/down/{name}" for name in APPLIANCE_NAMES)]
        intruders = [Intruder(self.broker.url, topic, "") for topic in topics]
        for intruder in intruders:
            self.stack.enter_context(closing(intruder.client)).start()
            assert intruder.client.connected.wait(60)
        return intruders

    def run_positive_control(self, announcer, compromised_voice, intruders):
        """Play the attackers' tones while they are still authorised, to prove that the recordings would show them."""

        def play_tone(voice, sender):
            pcm = generate_marker_tone(sender)
            wait_until(lambda: voice.say(pcm, SAMPLE_RATE_HZ, "all", caption=f"control {time.time()}"), "the control")

        play_tone(compromised_voice, "quarantined voice")
        with ExitStack() as recordings:
            for intruder in intruders:
                recordings.enter_context(intruder.record_stream())
            play_tone(announcer, "replayed")
        for name in APPLIANCE_NAMES:
            samples = self.read_recording(name)
            self.observations.control_samples += count_samples_by_sender(samples)
            self.control_sample_counts[name] = len(samples)

    def start_traffic(self):
        announcer = self.connect_voice("announcer")
        compromised_voice = self.connect_voice("rogue")
        control_intruders = self.connect_intruders()
        live_intruders = self.connect_intruders()
        self.run_positive_control(announcer, compromised_voice, control_intruders)
        self.quarantine_device("rogue")
        for intruder in live_intruders:
            self.stack.enter_context(intruder.record_stream())
        stream_counts = self.observations.stream_counts
        announcement_indices = count()

        def send_verified_speech():
            index = next(announcement_indices)
            target = APPLIANCE_NAMES[index % len(APPLIANCE_NAMES)]
            outcome = announcer.say(generate_marker_tone("verified"), SAMPLE_RATE_HZ, target, caption=f"Floor {index}")
            stream_counts[f"verified {outcome.result}"] += 1
            if outcome:
                self.observations.playback_times[target].append(time.monotonic())

        def send_quarantined_speech():
            outcome = compromised_voice.say(
                generate_marker_tone("quarantined voice"), SAMPLE_RATE_HZ, "all", priority="urgent"
            )
            stream_counts[f"quarantined voice {outcome.result}"] += 1

        def send_intruder_streams():
            for control_intruder, live_intruder in zip(control_intruders, live_intruders, strict=True):
                with suppress(NoRecordedStreamError):
                    live_intruder.replay_stream()
                    live_intruder.forge_stream(Announcement(generate_marker_tone("forged"), "forged"), "all")
                    control_intruder.replay_stream()
                    stream_counts["intruder's streams"] += 3

        self.start_periodic_thread(send_verified_speech, interval_s=1)
        self.start_periodic_thread(send_quarantined_speech, interval_s=3)
        self.start_periodic_thread(send_intruder_streams, interval_s=5)

    def quarantine_device(self, name):
        call_operation(self.gateway_directory, "quarantine", name=name)
        self.observations.quarantined_devices.add(name)

    def inspect_site(self):
        """Record quarantines and memory use, and return the gateway's row for each node."""
        rows = call_operation(self.gateway_directory, "nodes")["nodes"]
        quarantined = {row["name"] for row in rows if row["state"] == "quarantined"}
        self.observations.lost_quarantines |= self.observations.quarantined_devices - quarantined
        self.observations.quarantined_devices |= quarantined
        self.write_attacks()
        fleet_ready_time = self.start_time + FLEET_WARM_UP_ROUNDS * self.args.round
        for name, service in self.services.items():
            if time.monotonic() > max(self.service_start_times[name] + PROCESS_WARM_UP_S, fleet_ready_time):
                self.observations.memory_mb[name][-1].append(read_anonymous_rss_mb(service))
        return [row for row in rows if row["kind"] == "node"]

    def inspect_until(self, deadline):
        while (remaining_s := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining_s, INSPECTION_INTERVAL_S))
            self.inspect_site()

    def compromise_node_if_due(self, kill_index):
        trusted_names = [row["name"] for row in self.inspect_site() if row["doubt"] is None]
        compromised = self.observations.compromised_nodes
        is_due = len(compromised) * KILLS_PER_COMPROMISE < kill_index < self.kill_count - FINAL_KILLS_WITHOUT_COMPROMISE
        if trusted_names and is_due:
            compromised.add(self.rng.choice(trusted_names))

    def restart_service(self, name):
        """Kill a service, start it after a random downtime, and return that downtime in seconds."""
        self.kill_service(name)
        downtime_s = self.rng.uniform(0, min(MAX_DOWNTIME_S, self.args.every / 4))
        time.sleep(downtime_s)
        self.start_service(name)
        if name == "gateway":
            gateway = self.services[name]
            gateway.wait_until(lambda: gateway.lines, "the gateway to start")
        self.observations.restarts.append((name, self.service_start_times[name]))
        return downtime_s

    def record_false_positives(self):
        uncompromised_names = self.node_positions.keys() - self.observations.compromised_nodes
        for record in call_operation(self.gateway_directory, "log", kinds=["verdict"], limit=100_000):
            if record["subject"] in uncompromised_names and record["event"] in DISTRUSTED_STATES:
                self.observations.false_positives[record["subject"]] = record["summary"]

    def run_test(self):
        """Return the report."""
        for name, service in self.services.items():
            self.start_service(name)
            self.stack.callback(stop_if_running, service)
        for name in APPLIANCE_NAMES:
            self.services[name].wait_for_event("gateway", present=True)
        self.start_traffic()
        traffic_start = time.monotonic()
        kill_order = []
        for kill_index in range(self.kill_count):
            self.inspect_until(traffic_start + (kill_index + 0.5) * self.args.every + self.rng.uniform(0, 2))
            self.compromise_node_if_due(kill_index)
            kill_order = kill_order or self.rng.sample(list(self.services), len(self.services))
            name = kill_order.pop()
            self.quarantine_device(f"spare{kill_index}")  # confirmed just before the kill, so it must survive it
            downtime_s = self.restart_service(name)
            print(f"{time.monotonic() - traffic_start:5.0f} s: {name} was down for {downtime_s:.1f} s", file=sys.stderr)
        duration_s = max(self.args.minutes * 60, self.kill_count * self.args.every + FINAL_RECOVERY_S)
        self.inspect_until(traffic_start + duration_s)
        node_rows = self.inspect_site()
        self.record_false_positives()
        self.stop_event.set()
        for name in ("fleet", *APPLIANCE_NAMES):
            self.kill_service(name)
        return self.observations.build_report(node_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="at least 5, to detect a compromised node")
    parser.add_argument("--every", type=float, default=60, help="seconds between kills")
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--round", type=float, default=3, help="seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dir", type=Path, help="a new working directory, which is kept")
    parser.add_argument("--fleet", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.fleet:
        return run_fleet_process(args)
    with ExitStack() as stack:
        args.dir = args.dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        report = SoakTest(args, stack).run_test()
    checks = report["checks"]
    if args.json:
        print(json.dumps(report))
    else:
        print(*(f"{name:32} {value}" for name, value in report.items() if name != "checks"), sep="\n")
        print(*(f"{'ok' if has_passed else 'FAILED':8}{name}" for name, has_passed in checks.items()), sep="\n")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
