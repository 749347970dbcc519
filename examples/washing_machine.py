"""A washing machine that reports its cycle on a panel in another room.

python examples/washing_machine.py washer.key kitchen --minute 0.1
"""

import argparse
import time

from espeak import synthesise_speech

from lipgate import Voice

CYCLE_STAGES = [  # duration in minutes, announcement at its start, expression, priority
    (40, "Washing.", "neutral", "low"),
    (10, "Spinning. Ten minutes to go.", "calm", "low"),
    (0, "Your laundry is done!", "happy", "normal"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("key", help="a voice key that may speak on the panel")
parser.add_argument("panel", help="an appliance or a group")
parser.add_argument("--minute", type=float, default=60, help="seconds in a minute, to speed up the cycle")
args = parser.parse_args()

with Voice(args.key, timeout=30) as voice:
    for minutes, text, expression, priority in CYCLE_STAGES:
        pcm, sample_rate = synthesise_speech(text)
        outcome = voice.say(pcm, sample_rate, args.panel, caption=text, expression=expression, priority=priority)
        print(f"{text} ({outcome})")
        time.sleep(minutes * args.minute)
