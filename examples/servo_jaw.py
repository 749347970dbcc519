"""Moves a hobby servo as a jaw. It needs gpiozero, which Raspberry Pi OS includes.

    lipgate stream speech.wav --play --json --fields jaw --ahead 0.06 | python examples/servo_jaw.py --pin 18

Find the angles with the jaw unhooked, and give the servo its own 5 V supply.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterable

from gpiozero import AngularServo

CLOSE_DURATION_S = 0.2  # the time that the servo needs to close the jaw


def drive_servo(lines: Iterable[str], servo: AngularServo, closed_angle: float, open_angle: float) -> None:
    try:
        for line in lines:
            servo.angle = closed_angle + (open_angle - closed_angle) * json.loads(line)["jaw"]
    finally:
        servo.angle = closed_angle
        time.sleep(CLOSE_DURATION_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pin", type=int, default=18, help="the GPIO number of the signal wire")
    parser.add_argument("--shut", type=float, default=0, help="the angle of the closed jaw, from -90 to 90")
    parser.add_argument("--wide", type=float, default=35, help="the angle of the fully open jaw")
    args = parser.parse_args()
    with AngularServo(args.pin, initial_angle=args.shut) as servo:
        drive_servo(sys.stdin, servo, args.shut, args.wide)


if __name__ == "__main__":
    main()
