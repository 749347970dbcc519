"""`lipgate models`: list, fetch and verify weights."""

import argparse
import json
from pathlib import Path

from lipgate_errors import ResourceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "fetch", "verify"], default="list")
    parser.add_argument(
        "--folder",
        type=Path,
        dest="directory",
        help="the directory of downloaded weights (default: $LIPGATE_MODELS or the cache)",
    )
    parser.add_argument("--wheel", type=Path, help="extract from this mediapipe 0.10.21 wheel, without a network")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_command(args: argparse.Namespace) -> None:
    from lipgate_models.io.downloads import fetch_weights, get_default_directory, list_weights

    directory = args.directory or get_default_directory()
    if args.action == "fetch":
        fetch_weights(directory, args.wheel)
    entries = list_weights(directory)
    if args.json:
        print(json.dumps([entry.to_json_dict() for entry in entries], indent=2))
    else:
        name_width = max(len(entry.name) for entry in entries)
        for entry in entries:
            print(f"{entry.name:{name_width}}  {entry.state:8} {entry.size_bytes / 1000:6.0f} kB  {entry.path}")
    errors = [f"{entry.name} is {entry.state}" for entry in entries if not entry.is_usable]
    if args.action == "verify" and errors:
        directory_option = f" --folder {args.directory}" if args.directory else ""
        raise ResourceError(f"{', '.join(errors)}; run `lipgate models fetch{directory_option}`")
