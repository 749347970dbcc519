"""The third-party detectors on real ChirpStack events: false positives, and detection of injected attacks."""

import argparse
import gzip
import json
import random
import time
from collections import defaultdict
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from lipgate_gateway.comdet import TrustStateChanged
from lipgate_gateway.integrations.third_party.formats import Uplink, parse_chirpstack_event
from lipgate_gateway.integrations.third_party.monitor import ThirdPartyMonitor

MIN_BASELINE_MESSAGES = 30
MAX_BASELINE_MESSAGES = 200
ATTACKED_MESSAGES = 30
FLOOD_MESSAGES = 300
FLOOD_INTERVAL_S = 2


class TimedUplink(NamedTuple):
    timestamp: float
    uplink: Uplink


class RaisedFlag(NamedTuple):
    timestamp: float
    device_id: str
    flag: str
    evidence: str


def sort_by_time(trace):
    return sorted(trace, key=attrgetter("timestamp"))


def read_trace(path):
    trace = []
    for line in gzip.decompress(path.read_bytes()).splitlines():
        if uplink := parse_chirpstack_event(line):
            event = json.loads(line)
            time_text = event.get("_date") or event["time"]
            whole_seconds = datetime.fromisoformat(time_text[:19]).replace(tzinfo=UTC)
            trace.append(TimedUplink(whole_seconds.timestamp(), uplink))
    return sort_by_time(trace)


def inject_clone(counter_offset, trace, rng):
    """Add a second sender whose counter starts `counter_offset` ahead of the device's, or at zero for None."""
    first_counter = 0 if counter_offset is None else trace[0].uplink.counter + counter_offset
    clone_trace = [
        TimedUplink(
            timestamp + rng.uniform(1, 60),
            replace(uplink, counter=first_counter + index, payload_digest=rng.getrandbits(32)),
        )
        for index, (timestamp, uplink) in enumerate(trace)
    ]
    return trace + clone_trace


def inject_flood(trace, rng):
    """Replace the trace with a burst whose counter continues in order."""
    start_time, uplink = trace[0]
    return [
        TimedUplink(start_time + FLOOD_INTERVAL_S * index, replace(uplink, counter=uplink.counter + index))
        for index in range(FLOOD_MESSAGES)
    ]


def inject_move(shift_db, trace, rng):
    """Shift the RSSI by `shift_db`, in a random direction at each receiver."""
    shifts = defaultdict(lambda: rng.choice((-shift_db, shift_db)))

    def shift_uplink(uplink):
        shifted_rssi = {receiver: rssi + shifts[receiver] for receiver, rssi in uplink.rssi_by_receiver.items()}
        return replace(uplink, rssi_by_receiver=shifted_rssi)

    return [TimedUplink(timestamp, shift_uplink(uplink)) for timestamp, uplink in trace]


ATTACKS = {  # the expected flag, and the function that injects the attack
    "clone_from_zero": ("clone", partial(inject_clone, None)),
    "clone_in_step": ("clone", partial(inject_clone, 0)),
    "clone_ahead": ("clone", partial(inject_clone, 1000)),
    "flood": ("flood", inject_flood),
    "move_10_db": ("move", partial(inject_move, 10)),
    "move_15_db": ("move", partial(inject_move, 15)),
    "move_20_db": ("move", partial(inject_move, 20)),
    "move_30_db": ("move", partial(inject_move, 30)),
}


def collect_flags(trace):
    monitor = ThirdPartyMonitor()
    return [
        RaisedFlag(timestamp, event.node, flag, evidence)
        for timestamp, uplink in trace
        for event in monitor.receive_uplink(uplink.device_id, uplink, timestamp)
        if isinstance(event, TrustStateChanged)
        for flag, (evidence, _) in monitor.devices[event.node].flags.items()
    ]


def run_trial(trace, device_trace, expected_flag, inject_attack, rng):
    """Attack one device from a random message on. Return the number of messages until detection, or None."""
    device_id = device_trace[0].uplink.device_id
    attack_index = rng.randrange(MIN_BASELINE_MESSAGES, len(device_trace) - ATTACKED_MESSAGES + 1)
    attack_trace = sort_by_time(inject_attack(device_trace[attack_index : attack_index + ATTACKED_MESSAGES], rng))
    start_time = device_trace[max(attack_index - MAX_BASELINE_MESSAGES, 0)].timestamp
    attack_time = device_trace[attack_index].timestamp
    end_time = attack_trace[-1].timestamp
    background_trace = [
        message
        for message in trace
        if start_time <= message.timestamp <= end_time
        and (message.uplink.device_id != device_id or message.timestamp < attack_time)
    ]
    for raised in collect_flags(sort_by_time(background_trace + attack_trace)):
        if raised.device_id == device_id and raised.flag == expected_flag and raised.timestamp >= attack_time:
            return sum(message.timestamp <= raised.timestamp for message in attack_trace)
    return None


def measure_trace(trace, trial_count, rng):
    start_cpu_s = time.process_time()
    false_flags = collect_flags(trace)
    cpu_s = time.process_time() - start_cpu_s

    traces_by_device = defaultdict(list)
    for message in trace:
        traces_by_device[message.uplink.device_id].append(message)
    min_messages = MIN_BASELINE_MESSAGES + ATTACKED_MESSAGES
    target_traces = [messages for messages in traces_by_device.values() if len(messages) >= min_messages]
    attack_results = {}
    for name, (expected_flag, inject_attack) in ATTACKS.items():
        trial_results = [
            run_trial(trace, target_traces[index % len(target_traces)], expected_flag, inject_attack, rng)
            for index in range(trial_count)
        ]
        delays = [delay for delay in trial_results if delay is not None]
        median_delay = median(delays) if delays else None
        attack_results[name] = {"flagged": len(delays), "of": trial_count, "after_messages": median_delay}
    return {
        "uplinks": len(trace),
        "uplinks_per_cpu_s": round(len(trace) / cpu_s),
        "devices": len(traces_by_device),
        "false_flags": [[raised.device_id, raised.flag, raised.evidence] for raised in false_flags],
        "devices_attacked": len(target_traces),
        "attacks": attack_results,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains v3.ndjson.gz and v4.ndjson.gz")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rng = random.Random(1)
    results = {
        version: measure_trace(read_trace(args.directory / f"{version}.ndjson.gz"), args.trials, rng)
        for version in ("v3", "v4")
    }
    print(json.dumps(results, indent=None if args.json else 2))


if __name__ == "__main__":
    main()
