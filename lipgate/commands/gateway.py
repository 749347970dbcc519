"""`lipgate gateway`: run the service, or manage it."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lipgate.commands._argument_types import PRIORITY_CHOICES, parse_position
from lipgate.commands._console import to_sentence

DEVICE_KINDS = ("node", "voice", "appliance")
AUDIT_KINDS = ("action", "verdict", "alarm", "speech", "forgery", "intruder", "presence", "notice", "limit", "storage")
TRUST_STATES = ("learning", "trusted", "unwitnessed", "suspect", "quarantined", "unverified")

type AddAction = Callable[..., argparse.ArgumentParser]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without an action, it runs the service. The other actions work whether or not that is running."
    _add_common_arguments(parser, default=None)
    add_action = partial(_add_action, parser.add_subparsers(dest="action", metavar="ACTION").add_parser)
    _add_init_arguments(add_action("init", "create a gateway directory, ready to run"))
    add_action("run", "run the service until Ctrl-C")
    _add_enrol_arguments(add_action("enrol", "register devices and write their key files"))
    _add_device_actions(add_action)
    _add_query_actions(add_action)
    _add_maintenance_actions(add_action)


def run_command(args: argparse.Namespace) -> int:
    from lipgate_gateway.folder import Folder

    directory = Folder(args.dir)
    if args.action in (None, "run"):
        from lipgate.commands._gateway_service import run_gateway

        run_gateway(directory, print_json=args.json)
        return 0

    from lipgate.commands._gateway_actions import execute_action
    from lipgate.commands._gateway_output import print_reply

    reply = execute_action(directory, args)
    if args.json:
        print(json.dumps(reply))
    else:
        print_reply(args.action, reply)
    is_unhealthy = args.action == "status" and (reply["problems"] or not reply["running"])
    return 1 if is_unhealthy else 0


def _add_action(
    add_parser: Callable[..., argparse.ArgumentParser], name: str, summary: str, *, takes_device: bool = False
) -> argparse.ArgumentParser:
    parser = add_parser(name, help=summary, description=to_sentence(summary))
    if takes_device:
        parser.add_argument("name", metavar="NAME")
    _add_common_arguments(parser, default=argparse.SUPPRESS)  # a default would overwrite a value before the action
    return parser


def _add_common_arguments(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--dir",
        default=default,
        metavar="DIRECTORY",
        help="the gateway's directory (default: $LIPGATE_GATEWAY, or ./lipgate-gateway)",
    )
    parser.add_argument("--json", action="store_true", default=default, help="print JSON")


def _add_init_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", nargs="?", const="0.0.0.0", metavar="HOST[:PORT]", help="open the broker to the LAN")
    add("--address", action="append", default=[], metavar="HOST", help="the address by which devices reach this host")
    add("--mosquitto", action="store_true", help="for deploy/install.sh: Mosquitto replaces the embedded broker")
    add("--broker", action="append", default=[], metavar="URL", help="use an external broker; repeat for failover")
    ca_group = parser.add_mutually_exclusive_group()
    ca_group.add_argument("--ca", type=Path, metavar="FILE", help="the CA that signed that broker's certificate")
    ca_group.add_argument("--own-ca", action="store_true", help="generate that broker's certificate here")
    add("--no-tls", action="store_true", help="listen on the LAN without TLS")
    add("--web", default="127.0.0.1", metavar="HOST[:PORT]", help="the dashboard's address (default: loopback, 8470)")
    add("--prefix", default="lipgate", help="this site's topic prefix (default: lipgate)")
    add("--round-seconds", type=float, default=60, metavar="S", help="the nodes' reporting interval (default: 60)")


def _add_enrol_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME", help="a device name, or a .csv file of devices")
    add("--kind", choices=DEVICE_KINDS, help="default: node")
    add("--speak-on", action="append", metavar="APPLIANCE", help="an appliance, a group or '*'; may be repeated")
    add("--priority", choices=PRIORITY_CHOICES, help="the maximum priority there (default: normal)")
    add("--group", action="append", metavar="NAME", help="an appliance's group; may be repeated")
    add("--unwitnessed", action=argparse.BooleanOptionalAction, help="may speak with fewer than three witnesses")
    add("--update", action="store_true", help="update devices that are already enrolled, keeping their keys")
    _add_location_arguments(parser)


def _add_device_actions(add_action: AddAction) -> None:
    add_action("remove", "remove a device, and revoke its key permanently", takes_device=True)
    add_action("rotate", "give a device a new key", takes_device=True)
    bundles_parser = add_action("bundles", "rewrite key files, with the same keys")
    bundles_parser.add_argument("names", nargs="*", metavar="NAME")
    grant_parser = add_action("grant", "let a device speak on an appliance, a group or '*'", takes_device=True)
    grant_parser.add_argument("target", metavar="APPLIANCE")
    grant_parser.add_argument("--priority", choices=PRIORITY_CHOICES, default="normal", help="the maximum priority")
    revoke_parser = add_action("revoke", "revoke a grant", takes_device=True)
    revoke_parser.add_argument("target", metavar="APPLIANCE")
    quarantine_parser = add_action("quarantine", "distrust a device, and cut its speech", takes_device=True)
    quarantine_parser.add_argument("--reason", default="")
    add_action("release", "release a quarantined or suspect device", takes_device=True)
    moved_parser = add_action("moved", "record that you moved a node, and reset its baselines", takes_device=True)
    _add_location_arguments(moved_parser)


def _add_query_actions(add_action: AddAction) -> None:
    add_action("status", "show the gateway's health; exit status 1 if it is stopped or unhealthy")
    nodes_parser = add_action("nodes", "list the devices and their states")
    nodes_parser.add_argument("--state", choices=TRUST_STATES)
    nodes_parser.add_argument("--kind", choices=[*DEVICE_KINDS, "stock"])
    add_action("node", "show one device, with the evidence", takes_device=True)
    readings_parser = add_action("readings", "show a node's latest readings", takes_device=True)
    range_group = readings_parser.add_mutually_exclusive_group()
    range_group.add_argument("--limit", type=int, default=20, help="at most 100000 (default: 20)")
    range_group.add_argument("--all", action="store_true", help="every stored reading, also of a removed device")
    log_parser = add_action("log", "show the audit log")
    log_parser.add_argument("name", nargs="?", metavar="NAME")
    log_parser.add_argument("--kind", action="append", default=[], dest="kinds", choices=AUDIT_KINDS)
    log_parser.add_argument("--limit", type=int, default=50)


def _add_maintenance_actions(add_action: AddAction) -> None:
    token_parser = add_action("token", "print the dashboard's token")
    token_parser.add_argument("--new", action="store_true", help="replace it")
    token_parser.add_argument("--read-only", action="store_true", help="the token for Prometheus and wall displays")
    backup_parser = add_action("backup", "write all data, including keys, to one private file")
    backup_parser.add_argument("file", metavar="FILE")
    restore_parser = add_action("restore", "restore a backup, keeping later quarantines and removals")
    restore_parser.add_argument("file", metavar="FILE")
    restore_parser.add_argument("--new-machine", action="store_true", help="proceed without a record of later changes")


def _add_location_arguments(parser: argparse.ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # otherwise argparse parses "-3,4" as an option
    parser.add_argument("--room")
    parser.add_argument("--floor")
    parser.add_argument("--position", type=parse_position, metavar="X,Y[,Z]", help="in metres")
