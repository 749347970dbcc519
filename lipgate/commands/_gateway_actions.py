"""Executes the management actions of `lipgate gateway`. Each returns the reply that --json prints."""

import argparse
import sys
from pathlib import Path
from typing import Any

from lipgate_errors import InputError
from lipgate_gateway.api.control_socket import call_operation
from lipgate_gateway.folder import Folder


def execute_action(directory: Folder, args: argparse.Namespace) -> Any:
    match args.action:
        case "init":
            return _initialise_gateway(directory, args)
        case "enrol":
            return _enrol_devices(directory, args)
        case "token":
            return _get_token(directory, renew=args.new, read_only=args.read_only)
        case "readings" if args.all:
            return _list_all_readings(directory, args.name)
        case "backup":
            return _create_backup(directory, args.file)
        case "restore":
            return _restore_backup(directory, args.file, args.new_machine)
        case _:
            return call_operation(directory, args.action, **_build_request(args))


def _build_request(args: argparse.Namespace) -> dict[str, Any]:
    """Return the request of the API operation that has the same name as `args.action`."""
    match args.action:
        case "status":
            return {}
        case "node" | "remove" | "rotate" | "release":
            return {"name": args.name}
        case "bundles":
            return {"names": args.names}
        case "grant":
            return {"name": args.name, "to": args.target, "priority": args.priority}
        case "revoke":
            return {"name": args.name, "to": args.target}
        case "quarantine":
            return {"name": args.name, "reason": args.reason}
        case "moved":
            return {"name": args.name, "room": args.room, "floor": args.floor, "place": args.position}
        case "nodes":
            return {"state": args.state, "kind": args.kind}
        case "readings":
            return {"name": args.name, "limit": args.limit}
        case "log":
            return {"device": args.name, "kinds": args.kinds, "limit": args.limit}
    raise ValueError(f"no request is defined for action {args.action!r}")


def _initialise_gateway(directory: Folder, args: argparse.Namespace) -> dict[str, Any]:
    from lipgate_gateway import setup

    setup.create(
        directory,
        brokers=args.broker,
        listen=args.listen,
        addresses=args.address,
        tls=not args.no_tls,
        ca=args.ca,
        own_ca=args.own_ca,
        mosquitto=args.mosquitto,
        web=args.web,
        prefix=args.prefix,
        round_seconds=args.round_seconds,
    )
    command = f"lipgate gateway --dir {args.dir}" if args.dir else "lipgate gateway"
    return {
        "summary": f"created a gateway in {directory.path}",
        "files": [str(directory.settings_path)],
        "notes": [f"Mosquitto's passwords and ACL are kept in {directory.mosquitto_directory}"] if args.broker else [],
        "next": [
            f"{command} enrol panel --kind appliance",
            f"{command} enrol announcer --kind voice --speak-on panel",
            command,
            f"lipgate edge --key {directory.get_key_path('panel')}",
            f"lipgate say hello.wav --to panel --key {directory.get_key_path('announcer')}",
        ],
    }


def _enrol_devices(directory: Folder, args: argparse.Namespace) -> Any:
    if args.priority and not args.speak_on:
        raise InputError(f"--priority {args.priority} needs --speak-on")
    defaults = {
        "kind": args.kind,
        "room": args.room,
        "floor": args.floor,
        "place": args.position,
        "unwitnessed": args.unwitnessed,
        "groups": args.group,
        "grants": dict.fromkeys(args.speak_on, args.priority or "normal") if args.speak_on else None,
    }
    devices = []
    notes = []
    for name in args.names:
        if "." in name or "/" in name:  # neither is valid in a device name, so this is a file
            from lipgate_gateway.api.enrolment_csv import read_enrolment_csv

            rows, ignored_columns = read_enrolment_csv(Path(name))
            devices += [defaults | {key: value for key, value in row.items() if value is not None} for row in rows]
            if ignored_columns:
                notes.append(f"{name}: these columns were not used: {', '.join(ignored_columns)}")
        else:
            devices.append(defaults | {"name": name})
    reply = call_operation(directory, "enrol", devices=devices, update=args.update)
    return reply | {"notes": notes + reply["notes"]}


def _list_all_readings(directory: Folder, name: str) -> list[dict[str, Any]]:
    """Return every stored reading of `name`, oldest first. Requesting pages bounds the gateway's memory."""
    from lipgate_gateway.api.models import MAX_QUERY_ROWS

    readings: list[dict[str, Any]] = []
    max_timestamp = sys.float_info.max
    while True:
        page = call_operation(directory, "readings", name=name, limit=MAX_QUERY_ROWS, until=max_timestamp, removed=True)
        if len(page) < MAX_QUERY_ROWS:
            return [*page, *readings]
        if page[0]["at"] == max_timestamp:
            raise InputError(f"{MAX_QUERY_ROWS:,} readings of {name} have one timestamp; use the SQL view `readings`")
        max_timestamp = page[0]["at"]  # the page may have cut the readings with this timestamp, so the next has them
        readings[:0] = [reading for reading in page if reading["at"] > max_timestamp]


def _get_token(directory: Folder, *, renew: bool, read_only: bool) -> dict[str, Any]:
    from lipgate_gateway.setup import load_token

    with directory.require_initialised().run_as_owner():
        return {"token": load_token(directory, renew=renew, read_only=read_only)}


def _create_backup(directory: Folder, file_name: str) -> dict[str, Any]:
    from lipgate_gateway.storage.backup import create_backup

    create_backup(directory.require_initialised(), Path(file_name))
    return {"summary": "created a backup; it contains every key, so keep it private", "files": [file_name], "notes": []}


def _restore_backup(directory: Folder, file_name: str, is_new_machine: bool) -> dict[str, Any]:
    from lipgate_gateway.storage.backup import restore_backup

    notes = restore_backup(directory, Path(file_name), is_new_machine)
    return {"summary": f"restored {file_name}", "files": [], "notes": notes}
