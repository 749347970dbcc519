"""Formats the gateway's JSON replies for a terminal."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lipgate.commands._console import to_sentence
from lipgate_service.logging_setup import escape_unprintable

MAX_LISTED_FILES = 5
ABBREVIATED_FILE_COUNT = 3

type JsonObject = dict[str, Any]


def print_reply(action: str, reply: Any) -> None:
    formatters: dict[str, Callable[[Any], Iterator[str]]] = {
        "status": _format_status,
        "nodes": _format_device_list,
        "node": _format_device_details,
        "readings": _format_readings,
        "log": _format_audit_records,
        "token": _format_token,
    }
    format_reply = formatters.get(action, _format_command_result)
    for line in format_reply(reply):
        print(escape_unprintable(line).rstrip())


def _format_command_result(result: JsonObject) -> Iterator[str]:
    yield to_sentence(result["summary"])
    files = result["files"]
    if len(files) > MAX_LISTED_FILES:
        files = [*files[:ABBREVIATED_FILE_COUNT], f"and {len(files) - ABBREVIATED_FILE_COUNT} more"]
    yield from (f"  {file}" for file in files)
    yield from (f"Note: {note}." for note in result["notes"])
    if next_commands := result.get("next"):
        yield from ("", "Next:")
        yield from (f"  {command}" for command in next_commands)


def _format_token(reply: JsonObject) -> Iterator[str]:
    yield reply["token"]


def _format_status(status: JsonObject) -> Iterator[str]:
    yield f"Running for {status['uptime']:.0f} s." if status["running"] else "Not running."
    yield from (f"Problem: {problem}" for problem in status["problems"])
    yield f"Broker: {', '.join(status['brokers'])}, prefix {status['prefix']}"
    state_counts = "".join(f", {count} {state}" for state, count in sorted(status["states"].items()))
    yield f"Devices: {status['devices']}, {status['online']} online{state_counts}"
    yield f"Stored: {status['stored_bytes'] / 1e6:.1f} MB"
    if counters := [f"{name.replace('_', ' ')} {count}" for name, count in status["counts"].items() if count]:
        yield f"Since the start: {', '.join(counters)}"


def _format_device_list(reply: JsonObject) -> Iterator[str]:
    if not reply["nodes"]:
        yield "No devices."
    rows = [
        (
            device["name"],
            device["kind"],
            device["state"],
            "yes" if device["online"] else "no",
            device["floor"],
            device["room"],
            _format_grants(device["grants"]),
            "; ".join(device["reasons"]) or _format_values(device["readings"]),
        )
        for device in reply["nodes"]
    ]
    yield from _format_table(("NAME", "KIND", "STATE", "ONLINE", "FLOOR", "ROOM", "SPEAKS ON", "DETAILS"), rows)


def _format_device_details(details: JsonObject) -> Iterator[str]:
    device = details["node"]
    comdet = details["comdet"]
    yield f"{device['name']}: {device['kind']}, {device['state']}, {'online' if device['online'] else 'offline'}"
    fields = {
        "Label": device["label"],
        "Reasons": "; ".join(device["reasons"]),
        "Floor": device["floor"],
        "Room": device["room"],
        "Position": ", ".join(f"{coordinate:g}" for coordinate in device["place"] or ()),
        "Groups": ", ".join(device["groups"]),
        "Speaks on": _format_grants(device["grants"]),
        "May not speak": device["doubt"],
        "Readings": _format_values(device["readings"]),
        "Health": ", ".join(f"{name}={value}" for name, value in (device["health"] or {}).items()),
        "Detectors": ", ".join(comdet["detectors"]) if device["kind"] in ("node", "stock") else "",
    }
    yield from (f"{name}: {value}" for name, value in fields.items() if value)
    yield from _format_witnesses(comdet["witnesses"])
    if (evidence := details["evidence"]) and evidence["detail"].get("witnesses"):
        yield f"Evidence at {_format_timestamp(evidence['at'])}:"
        yield from _format_witnesses(evidence["detail"]["witnesses"])
    yield from _format_audit_records(details["verdicts"])


def _format_witnesses(witnesses: list[JsonObject]) -> Iterator[str]:
    """An RSSI that equals its baseline is omitted, because a restored link has that value until it is measured."""
    rows = [
        (
            witness["name"],
            "-" if witness["level"] == witness["usual"] else f"{witness['level']:.0f}",
            f"{witness['usual']:.0f} ± {witness['margin']:.0f}",
            "yes" if witness["accuses"] else "no",
        )
        for witness in witnesses
    ]
    return _format_table(("WITNESS", "RSSI (DBM)", "BASELINE", "ACCUSES"), rows)


def _format_readings(readings: list[JsonObject]) -> Iterator[str]:
    for reading in readings:
        yield f"{_format_timestamp(reading['at'])}  {reading['state']:11} {_format_values(reading['values'])}"


def _format_audit_records(records: list[JsonObject]) -> Iterator[str]:
    for record in reversed(records):
        yield f"{_format_timestamp(record['at'])}  {record['kind']:8} {record['summary']}"


def _format_grants(grants: dict[str, str]) -> str:
    return ", ".join(f"{target} ({priority})" for target, priority in grants.items())


def _format_values(values: dict[str, float]) -> str:
    return " ".join(f"{name}={value:.10g}" for name, value in values.items())


def _format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def _format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield aligned lines, omitting each column that has only a heading."""
    padded_columns = []
    for heading, *cells in zip(headings, *rows, strict=True):
        if any(cells):
            width = max(map(len, (heading, *cells)))
            padded_columns.append([cell.ljust(width) for cell in (heading, *cells)])
    return map("  ".join, zip(*padded_columns, strict=True))
