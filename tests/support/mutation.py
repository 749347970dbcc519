"""Mutation fuzzing. The environment variable `LIPGATE_FUZZ` multiplies the number of iterations."""

import os
import random

from lipgate_link.protocol import messages

FUZZ_ITERATIONS = 3000 * int(os.environ.get("LIPGATE_FUZZ", 1))

SESSION_CONTROL_SAMPLES = [
    messages.Join(1),
    messages.Ping(1, True),
    messages.Pong(1),
    messages.Bye(),
    messages.Receipt(1, ((7, 3, 1),)),
]
APPLICATION_SAMPLES = [
    messages.SensorReading(1, 2.5, {"t": 21.5}, 7, 1500),
    messages.Beacon(2, 3.5),
    messages.WitnessReport([("other", 2, (7, -70, 8, -71), "other")]),
    messages.PacketObservations([("other", -70, 7, 3)]),
    messages.StreamStart(1, 2, "lobby", 16000, 1, "欢迎", "happy", 5.0),
    messages.AudioChunk(1, 2, 0, b"\1\2"),
    messages.LeaseRenewal(1, 2, 1, True),
    messages.StreamCut(1, "why", "cancelled"),
    messages.StreamProgress(1, 2),
    messages.StreamOutcome(1, "cut", "why", "cancelled"),
    messages.SetFaceState(2, "lobby", "thinking", "sad"),
    messages.MicrophoneChunk(1, 2, "assistant", 16000, 0, b"\1\2", True),
    messages.ApplianceHealth({"a": None, "b": True, "c": 1, "d": 1.5, "e": "x"}),
    messages.ApplianceNotice("spoke", {"phrase": "x"}),
]
MESSAGE_SAMPLES = SESSION_CONTROL_SAMPLES + APPLICATION_SAMPLES


def generate_mutations(seeds, count=FUZZ_ITERATIONS):
    """Yield `count` reproducible mutations of `seeds`, none of which equals a seed."""
    rng = random.Random(0)
    while count:
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 2, 5])):
            offset = rng.randrange(len(data) + 1)
            splice = rng.choice(seeds)[offset:]
            # 0x91 and "[" open nested arrays in MessagePack and in JSON.
            replacement = rng.choice([rng.randbytes(1), b"", b"\xff" * 9, b"\x91" * 2000, b"[" * 2000, splice])
            data[offset : offset + rng.choice([0, 1, 1, 1, 8, len(data)])] = replacement
        if data not in seeds:
            count -= 1
            yield bytes(data)
