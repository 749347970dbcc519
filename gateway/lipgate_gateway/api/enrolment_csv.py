"""Reads a CSV file of devices to enrol."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from lipgate_errors import InputError
from lipgate_gateway.api.models import MAX_DEVICES_PER_ENROLMENT, MAX_LABEL_CHARS
from lipgate_link.keys import DEVICE_KINDS
from lipgate_service.csv_reader import CsvColumn, CsvTable

COLUMNS = [
    CsvColumn("name", aliases=("node", "device", "id", "device name", "node name")),
    CsvColumn("kind", aliases=("type",), optional=True),
    CsvColumn("room", optional=True),
    CsvColumn("floor", aliases=("level", "storey"), optional=True),
    CsvColumn("x", "number", ("x m",), optional=True),
    CsvColumn("y", "number", ("y m",), optional=True),
    CsvColumn("z", "number", ("z m", "height"), optional=True),
    CsvColumn("groups", aliases=("group",), optional=True),
    CsvColumn("speak_on", aliases=("grants", "speaks on"), optional=True),
    CsvColumn("priority", optional=True),
    CsvColumn("unwitnessed", "flag", optional=True),
]
MAX_TOTAL_TEXT_CHARS = 10_000_000

_TOTALS_ROW_NAMES = ("total", "totals", "sum", "subtotal")


def read_enrolment_csv(path: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the `devices` argument of the operation `enrol`, and the headings that were ignored.

    Raise `InputError`, naming the line, for an invalid row.
    """
    table = CsvTable(path, COLUMNS)
    devices: list[dict[str, Any]] = []
    text_chars = 0
    for line_number, row in table.iter_numbered_rows():
        text_chars += sum(len(cell) for cell in row if isinstance(cell, str))
        if len(devices) == MAX_DEVICES_PER_ENROLMENT or text_chars > MAX_TOTAL_TEXT_CHARS:
            limits = f"{MAX_DEVICES_PER_ENROLMENT:,} devices and {MAX_TOTAL_TEXT_CHARS:,} characters"
            raise table.create_row_error(line_number, f"an enrolment has at most {limits}; split the file")
        name, kind, room, floor, x, y, z, groups, speak_on, priority, unwitnessed = row
        if name.lower() in _TOTALS_ROW_NAMES and not kind:
            message = f"{name} looks like a row of totals; remove it, or give the device a kind"
            raise table.create_row_error(line_number, message)
        if kind and kind.lower() not in DEVICE_KINDS:
            raise table.create_row_error(line_number, f"kind {kind[:40]!r} is not one of {', '.join(DEVICE_KINDS)}")
        if (x is None) != (y is None) or (x is None and z is not None):
            raise table.create_row_error(line_number, "a position needs both x and y")
        if priority and not speak_on:
            raise table.create_row_error(line_number, "a priority needs speak_on")
        if max(len(room or ""), len(floor or "")) > MAX_LABEL_CHARS:
            message = f"a room or floor has at most {MAX_LABEL_CHARS} characters; is a quote left open?"
            raise table.create_row_error(line_number, message)
        devices.append(
            {
                "name": name,
                "kind": kind and kind.lower(),
                "room": room and unicodedata.normalize("NFC", room),
                "floor": floor and _normalise_floor(floor),
                "place": None if x is None else (x, y, z or 0.0),
                "groups": groups and _split_names(groups),
                "grants": speak_on and dict.fromkeys(_split_names(speak_on), (priority or "normal").lower()),
                "unwitnessed": unwitnessed,
                "origin": f"{path}, line {line_number}",
            }
        )
    if not devices:
        raise InputError(f"{path} lists no device")
    return devices, table.extra_headings


def _normalise_floor(floor: str) -> str:
    """Undo a spreadsheet's number formatting, so that "−1,0" becomes "-1"."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", floor).replace("−", "-"))


def _split_names(cell: str) -> list[str]:
    return [name for part in re.split(r"[,;|\n]", cell) if (name := part.strip())]
