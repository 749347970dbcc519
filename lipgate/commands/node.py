"""`lipgate node`: run a sensor node."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Each line of input is {"temperature": 21.5, ...} or {"packet": "<hex>", "rssi": -70}.'
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a TOML file with any of the settings below")
    add("--key", type=Path, metavar="FILE", help="the node's key file, from `lipgate gateway enrol`")
    add("--input", type=Path, metavar="FILE", help="a named pipe or file (default: standard input)")
    add(
        "--state",
        type=Path,
        metavar="DIR",
        help="where undelivered readings are kept (default: ~/.local/state/lipgate)",
    )
    add("--round-seconds", type=float, metavar="S", help="must match the gateway's (default: 60)")
    add("--watcher", choices=["node", "gateway"], help="where overheard packets are analysed (default: node)")
    add("--serial", metavar="PORT", help="connect to the gateway through a serial port instead of MQTT")
    add("--baud", type=int, help="default: 115200")
    add("--echo", action="store_true", default=None, help="print each encrypted reading and beacon")


def run_command(args: argparse.Namespace) -> None:
    from lipgate.node.service import NodeSettings, run_node
    from lipgate_service.config import load_settings

    defaults = load_settings(args.config, NodeSettings) if args.config else NodeSettings()
    settings = NodeSettings(
        key_path=_get_override(args.key, defaults.key_path),
        input_path=_get_override(args.input, defaults.input_path),
        state_directory=_get_override(args.state, defaults.state_directory),
        round_seconds=_get_override(args.round_seconds, defaults.round_seconds),
        watcher_location=_get_override(args.watcher, defaults.watcher_location),
        serial_port=_get_override(args.serial, defaults.serial_port),
        baud_rate=_get_override(args.baud, defaults.baud_rate),
        echo_packets=_get_override(args.echo, defaults.echo_packets),
        log_level=defaults.log_level,
    )
    run_node(settings)


def _get_override[T](option_value: T | None, default: T) -> T:
    return default if option_value is None else option_value
