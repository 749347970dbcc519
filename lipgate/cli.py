"""The `lipgate` command. Only the selected command's module is imported, which keeps start-up fast."""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn, override

from lipgate.commands._console import print_error, to_sentence
from lipgate_errors import LipgateError

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE

COMMAND_SUMMARIES = {
    "demo": "broker, gateway, fleet and appliance in one command",
    "animate": "turn audio files into video or animation curves",
    "stream": "live lip sync for other programs; no gateway, no keys",
    "say": "speak a file, standard input or a microphone through the gateway",
    "phrases": "encrypt and install recordings that an appliance can play offline",
    "edge": "run an appliance",
    "gateway": "run or manage a gateway",
    "node": "run a sensor node",
    "simulate": "run ComDet on a simulated fleet",
    "replay": "run ComDet on recorded CSV files",
    "lipread": "read words from the lips in videos",
    "emotion": "recognise emotion in audio, videos and photos",
    "train": "train a model",
    "models": "list, fetch and verify weights",
    "doctor": "check devices, keys, broker and speed",
}


class OneLineErrorParser(argparse.ArgumentParser):
    """Reports a usage error as one line, without the usage text."""

    @override
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: {message} (see {self.prog} --help)\n")


class VersionAction(argparse.Action):
    """Like argparse's "version" action, but imports the slow importlib.metadata only when it is invoked."""

    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("lipgate", version("lipgate"))
        parser.exit()


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = OneLineErrorParser(prog="lipgate", description="A face that speaks, driven only by verified audio.")
    parser.add_argument("--version", action=VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMAND_SUMMARIES.items():
        command_parser = subparsers.add_parser(name, help=summary, description=to_sentence(summary))
        if argv[:1] == [name]:
            module = import_module(f"lipgate.commands.{name}")
            module.add_arguments(command_parser)
            command_parser.set_defaults(run_command=module.run_command)
    return parser.parse_args(argv or ["--help"])


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status.

    A `LipgateError` or `OSError` is printed as one line. Any other exception is a bug in lipgate, and propagates.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, so extra BLAS threads only spin
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        return args.run_command(args) or 0
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (LipgateError, OSError) as error:
        print_error(error)
        return EXIT_ERROR
