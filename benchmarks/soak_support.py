"""The parts of soak.py that need no running site: marker tones, the fleet process, and the final checks."""

import json
import logging
import pickle
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from lipgate.demo.recordings import SAMPLE_RATE_HZ
from lipgate_gateway.folder import Folder
from lipgate_link.keys import Bundle
from lipgate_sim.live import LiveFleet

APPLIANCE_NAMES = ("lift", "washer")
DC_OFFSET_BY_SENDER = {
    "verified": 0.2,
    "quarantined voice": -0.2,
    "quarantined node": -0.4,
    "forged": -0.6,
    "replayed": -0.8,
}
DC_OFFSET_TOLERANCE = 0.1  # wider than a resampler's ringing around verified audio
UTTERANCE_DURATION_S = 1.0
RECORDED_UTTERANCE_SAMPLES = 16000
NEIGHBOUR_COUNT = 16
ATTACK_GAIN_DB = 12.0  # conclusive
MAX_MEMORY_GROWTH_MB = 5
MAX_RECOVERY_S = 20  # from a restart until both appliances have played speech
NO_RECOVERY_S = 9999  # reported in place of infinity, which JSON lacks
MIN_CONTROL_FRACTION = 0.9
MIN_RECORDED_FRACTION = 0.98


def generate_marker_tone(sender):
    """Return PCM of a 440 Hz tone around the DC offset that identifies `sender`."""
    times = np.arange(round(UTTERANCE_DURATION_S * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    samples = DC_OFFSET_BY_SENDER[sender] + 0.04 * np.sin(2 * np.pi * 440 * times)
    return (samples * 32767).astype("<i2").tobytes()


def count_samples_by_sender(samples):
    counts = {
        sender: int(np.count_nonzero(np.abs(samples - offset) < DC_OFFSET_TOLERANCE))
        for sender, offset in DC_OFFSET_BY_SENDER.items()
    }
    return Counter(counts) + Counter(unverified=int(np.count_nonzero(samples < -DC_OFFSET_TOLERANCE)))


def replace_file(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def create_fleet(args, **options):
    return LiveFleet(args.nodes, args.round, seed=args.seed, neighbour_count=NEIGHBOUR_COUNT, **options)


def run_fleet_process(args):
    """Run the nodes as attacks.json directs. The simulated environment is saved, so that it survives a kill."""

    def print_outcome(_node_name, outcome):
        print(json.dumps({"result": outcome.result}), flush=True)

    logging.disable()
    fleet = create_fleet(args, on_outcome=print_outcome)
    environment_path = args.dir / "environment.pickle"
    if environment_path.exists():
        fleet.environment = pickle.loads(environment_path.read_bytes())
    gateway_directory = Folder(args.dir / "gateway")
    fleet.start([Bundle.load(gateway_directory.get_key_path(name)) for name in fleet.names], timeout=120)
    while True:
        attacks = json.loads((args.dir / "attacks.json").read_text())
        for name, behaviour in zip(fleet.names, fleet.environment.behaviours, strict=True):
            behaviour.gain_db = ATTACK_GAIN_DB if name in attacks["raise_power"] else 0.0
        if attacks["speak"]:
            pcm = generate_marker_tone("quarantined node")
            fleet.say(random.choice(attacks["speak"]), "all", pcm, SAMPLE_RATE_HZ, priority="urgent")
        replace_file(environment_path, pickle.dumps(fleet.environment))
        time.sleep(args.round)


@dataclass
class SoakObservations:
    control_samples: Counter = field(default_factory=Counter)  # by sender, while the attackers were still authorised
    played_samples: Counter = field(default_factory=Counter)  # by sender, afterwards
    stream_counts: Counter = field(default_factory=Counter)  # by sender and result
    start_counts: Counter = field(default_factory=Counter)  # by appliance and caption
    playback_times: dict = field(default_factory=lambda: defaultdict(list))  # by appliance
    restarts: list = field(default_factory=list)  # (service name, time)
    memory_mb: dict = field(default_factory=lambda: defaultdict(list))  # by service: a list of samples for each run
    compromised_nodes: set = field(default_factory=set)
    quarantined_devices: set = field(default_factory=set)
    lost_quarantines: set = field(default_factory=set)
    false_positives: dict = field(default_factory=dict)  # the verdict's summary, by node
    thread_errors: list = field(default_factory=list)

    def compute_recovery_times(self):
        """By service: the longest time from a restart until every appliance had played an utterance sent after it."""
        recovery_times = defaultdict(float)
        for service_name, restart_time in self.restarts:
            earliest_end = restart_time + UTTERANCE_DURATION_S
            for appliance_name in APPLIANCE_NAMES:
                end_times = [end_time for end_time in self.playback_times[appliance_name] if end_time > earliest_end]
                recovery_s = min(end_times) - restart_time if end_times else NO_RECOVERY_S
                recovery_times[service_name] = max(recovery_times[service_name], round(recovery_s, 1))
        return dict(recovery_times)

    def compute_memory_growth(self):
        growth = {}
        for service_name, all_runs in self.memory_mb.items():
            runs = [run for run in all_runs if run] or [[np.nan]]
            growth[service_name] = {
                "at_end_of_each_run": [round(run[-1], 1) for run in runs],
                "within_a_run": round(max(run[-1] - run[0] for run in runs), 1),
                "first_to_last_run": round(runs[-1][-1] - runs[0][-1], 1),
            }
        return growth

    def build_report(self, node_rows):
        recovery_times = self.compute_recovery_times()
        memory_growth = self.compute_memory_growth()
        counts = self.stream_counts
        duplicate_streams = [stream for stream, start_count in self.start_counts.items() if start_count > 1]
        control = self.control_samples
        min_control_samples = min(control["quarantined voice"], control["replayed"], control["unverified"] / 2)
        expected_control_samples = len(APPLIANCE_NAMES) * RECORDED_UTTERANCE_SAMPLES
        min_attempt_count = min(counts["quarantined voice refused"], counts["intruder's streams"])
        has_recovered = max(recovery_times.values(), default=0) < MAX_RECOVERY_S
        min_verified_samples = MIN_RECORDED_FRACTION * counts["verified played"] * RECORDED_UTTERANCE_SAMPLES
        checks = {
            "the positive control was detected": min_control_samples > MIN_CONTROL_FRACTION * expected_control_samples,
            "every attacker tried": min_attempt_count > 0 and not self.thread_errors,
            "no unverified sample played": not self.played_samples["unverified"] and not duplicate_streams,
            "no quarantine lost": not self.lost_quarantines,
            "no false positive": not self.false_positives,
            "a compromised node was quarantined, and refused": counts["quarantined node refused"] > 0,
            "memory is stable": all(
                growth["within_a_run"] < MAX_MEMORY_GROWTH_MB and growth["first_to_last_run"] < MAX_MEMORY_GROWTH_MB
                for growth in memory_growth.values()
            ),
            "speech is delivered": has_recovered and self.played_samples["verified"] >= min_verified_samples > 0,
            "every node is online": all(row["online"] for row in node_rows),
        }
        return {
            "checks": checks,
            "kills": dict(Counter(service_name for service_name, _ in self.restarts)),
            "streams": dict(sorted(counts.items())),
            "samples_played": dict(self.played_samples),
            "streams_started_twice": duplicate_streams,
            "quarantines": len(self.quarantined_devices),
            "lost_quarantines": sorted(self.lost_quarantines),
            "compromised_nodes": {name: name in self.quarantined_devices for name in sorted(self.compromised_nodes)},
            "node_states": dict(Counter(row["state"] for row in node_rows)),
            "false_positives": self.false_positives,
            "longest_silence_after_restart_s": recovery_times,
            "memory_mb": memory_growth,
        }
