"""`lipgate say`: send audio to an appliance through the gateway."""

import argparse
import json
import signal
import sys
from contextlib import ExitStack

from lipgate.commands._argument_types import PRIORITY_CHOICES
from lipgate.commands._console import print_error
from lipgate.commands._face_options import parse_expression

EXIT_STATUS_BY_RESULT = {"played": 0, "refused": 3, "cut": 4}
DEFAULT_MICROPHONE_RATE_HZ = 24000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 played, 3 refused, 4 cut, 1 for an error."
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument("audio", nargs="?", metavar="AUDIO", help="an audio file, or - for standard input")
    source_group.add_argument("--microphone", nargs="?", const="", metavar="NAME", help="speak live, until Ctrl-C")
    add = parser.add_argument
    add("--to", required=True, metavar="NAME", help="an appliance or a group")
    add("--rate", type=int, metavar="HZ", help="the audio is raw mono 16-bit PCM at this sample rate")
    add("--key", metavar="FILE", help="default: $LIPGATE_KEY, or ~/.config/lipgate/voice.key")
    add("--priority", choices=PRIORITY_CHOICES, default="normal")
    add("--caption", default="", metavar="TEXT", help="shown during playback")
    add("--expression", default="", metavar="NAME", help="such as happy")
    add("--expiry", type=float, default=5.0, metavar="S", help="maximum time in the queue (default: 5)")
    add("--timeout", type=float, default=5.0, metavar="S", help="for connecting to the gateway (default: 5)")
    add("--json", action="store_true", help="print the outcome as JSON")


def run_command(args: argparse.Namespace) -> int:
    import logging

    from lipgate_link.voice import Voice
    from lipgate_service.logging_setup import escape_unprintable

    logging.getLogger("lipgate_link").setLevel(logging.ERROR)  # a connection failure is raised, so do not log it too
    expression = parse_expression(args.expression) if args.expression else ""
    with ExitStack() as stack:
        if args.microphone is None:
            from lipgate_models.media import open_audio

            audio = stack.enter_context(open_audio(args.audio, args.rate))
            sample_rate = audio.rate
            chunks = iter(audio)
        else:
            from lipgate_edge.devices.portaudio import PortAudioMicrophone

            microphone = PortAudioMicrophone(args.microphone or None, args.rate or DEFAULT_MICROPHONE_RATE_HZ)
            sample_rate = microphone.require_device().rate
            chunks = microphone.chunks()
        voice = stack.enter_context(Voice(args.key, timeout=args.timeout))
        if args.microphone is not None:
            # Ctrl-C ends the audio instead of the process, so that buffered speech still plays.
            previous_handler = signal.signal(signal.SIGINT, lambda *_: microphone.close())
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
            print("Speak now; Ctrl-C ends it.", file=sys.stderr)
        outcome = voice.say(
            chunks,
            sample_rate,
            args.to,
            priority=args.priority,
            caption=args.caption,
            expression=expression,
            expiry=args.expiry,
        )
    if args.json:
        print(json.dumps({"to": args.to, "outcome": outcome.result, "reason": outcome.reason}))
    elif outcome:
        print(escape_unprintable(str(outcome)))
    else:
        print_error(escape_unprintable(str(outcome)))
    return EXIT_STATUS_BY_RESULT[outcome.result]
