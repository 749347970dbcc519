"""`lipgate doctor`: check an installation, and say how to fix each failure."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lipgate.commands._appliance_options import add_appliance_arguments, load_edge_settings
from lipgate.commands._argument_types import make_float_parser
from lipgate_errors import InputError, LipgateError

if TYPE_CHECKING:
    from lipgate_edge.doctor import CheckResult

CONFIG_DIRECTORY = Path("/etc/lipgate")
SERVICE_USER = "lipgate-edge"
MIN_TIMEOUT_S = 0.1
MAX_TIMEOUT_S = 600
DESKTOP_SESSION_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "PULSE_SERVER")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"With neither --config nor --key, it checks the appliance or node installed in {CONFIG_DIRECTORY}."
    add_appliance_arguments(parser)
    parser.add_argument("--user", metavar="NAME", help="as root: read the key, then run the checks as this user")
    parser.add_argument(
        "--timeout",
        type=make_float_parser(MIN_TIMEOUT_S, MAX_TIMEOUT_S),
        default=5.0,
        metavar="S",
        help="for each check (default: 5)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run_command(args: argparse.Namespace) -> int:
    import logging

    for package in ("lipgate_edge", "lipgate_link"):
        logging.getLogger(package).addHandler(logging.NullHandler())  # their warnings would duplicate the results
    if not args.config and not args.key:
        _select_installed_device(args)
    results = []
    for result in _run_checks(args):
        results.append(result)
        if not args.json:
            print(f"{'ok' if result.ok else 'FAIL':5}{result.check:11}{result.detail}", flush=True)
    all_passed = all(result.ok for result in results)
    if args.json:
        checks = [{"check": result.check, "ok": result.ok, "detail": result.detail} for result in results]
        print(json.dumps({"ok": all_passed, "checks": checks}))
    return 0 if all_passed else 1


def _select_installed_device(args: argparse.Namespace) -> None:
    """Set --config, --key and --user to those of the installed service, if there is one."""
    if (CONFIG_DIRECTORY / "edge.key").exists():
        args.config = CONFIG_DIRECTORY / "edge.toml"
        args.key = CONFIG_DIRECTORY / "edge.key"
        if not args.user and os.geteuid() == 0:
            args.user = SERVICE_USER
    elif (CONFIG_DIRECTORY / "node.key").exists():
        args.key = CONFIG_DIRECTORY / "node.key"


def _run_checks(args: argparse.Namespace) -> Iterator[CheckResult]:
    from lipgate_edge.doctor import Diagnostics, check_key, check_link, run_check
    from lipgate_edge.runtime.device_factory import DeviceFactory
    from lipgate_link.keys import Bundle

    settings = load_edge_settings(args)
    yield run_check("key", lambda: check_key(settings.key_file))
    bundle = None
    with suppress(LipgateError, OSError):  # the "key" check has reported it
        bundle = Bundle.load(settings.key_file)
    if args.user:
        _switch_user(args.user)
    if bundle:
        yield from check_link(bundle, args.timeout)
    if not bundle or bundle.kind == "appliance":
        yield from Diagnostics(DeviceFactory(settings), bundle, args.timeout).run_checks()


def _switch_user(user_name: str) -> None:
    """Assume the user's IDs and groups and leave the desktop session, as a systemd service would run."""
    import pwd

    try:
        user = pwd.getpwnam(user_name)
    except KeyError:
        raise InputError(f"there is no user {user_name!r}; the installer creates {SERVICE_USER}") from None
    if user.pw_uid != os.geteuid():
        try:
            os.initgroups(user_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
        except PermissionError:
            raise PermissionError("--user needs root: run it with sudo") from None
    for variable in DESKTOP_SESSION_VARIABLES:
        os.environ.pop(variable, None)
    os.environ["HOME"] = user.pw_dir
