"""Drives a watcher through every finding and prints its reports. Runs under CPython and MicroPython."""

import sys

sys.path.insert(0, sys.argv[1])
from watcher import Watcher

ONSET_ROUND = 60
NAMES = ["normal", "amplified", "flooding", "silent", "replayed", "relay", "heated"]
PACKETS_AFTER_ONSET = {"flooding": 3, "silent": 0}

rng_state = 1


def draw_integer(limit):
    """A linear congruential generator, since the two interpreters' `random` modules differ."""
    global rng_state
    rng_state = (rng_state * 1103515245 + 12345) % (1 << 31)
    return (rng_state >> 8) % limit


watcher = Watcher("me", capacity=12)
counters = {}
for round_index in range(400):
    is_anomalous = round_index >= ONSET_ROUND
    if round_index == ONSET_ROUND:
        NAMES.append("unknown")
    for name in NAMES:
        gain_db = 7 if is_anomalous and name == "amplified" else 0
        reading_offset = 40 if is_anomalous and name == "heated" else 0
        for _ in range(PACKETS_AFTER_ONSET.get(name, 1) if is_anomalous else 1):
            counters[name] = counters.get(name, 0) + 1
            digest = 512 * draw_integer(1 << 23) + draw_integer(512)
            if draw_integer(10) >= 3:
                watcher.hear(name, -70 + draw_integer(3) + gain_db, digest, counters[name])
                watcher.read(name, 210 + draw_integer(3) + reading_offset, 10)
            if is_anomalous and name == "replayed":
                watcher.hear(name, -50, digest, counters[name])
    watcher.handed("relay", "normal", round_index)
    if draw_integer(10) >= (8 if is_anomalous else 2):
        watcher.passed("relay", round_index)
    for name, findings, cited, origin in watcher.close_round():
        print(round_index, name, findings, origin or "-", *cited)
