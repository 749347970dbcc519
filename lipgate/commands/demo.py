"""`lipgate demo`: a complete site that plays a scripted attack scenario."""

import argparse
import json
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--headless", action="store_true", help="play the scenario once without a page, and exit")
    parser.add_argument("--json", action="store_true", help="print a JSON report at the end")
    parser.add_argument(
        "--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="the page's address (default: a free local port)"
    )
    parser.add_argument("--avatar", help="a theme name or file, an artwork directory, or a photo")


def run_command(args: argparse.Namespace) -> None:
    import asyncio

    from lipgate.demo.runner import run_demo
    from lipgate_service.logging_setup import configure_logging

    def print_message(message: str) -> None:
        print(message, file=sys.stderr if args.json else sys.stdout, flush=True)

    configure_logging("error")
    listen_address = None if args.headless else args.listen
    report = asyncio.run(run_demo(listen_address, args.avatar, print_message))
    if args.json:
        print(json.dumps(report))
