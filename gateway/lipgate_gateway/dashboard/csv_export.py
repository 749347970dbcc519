"""Query results as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from lipgate_gateway.api.models import DeviceList, StoredReading
from lipgate_gateway.storage.audit_log import AuditRecord

type CsvCell = str | float | None
type CsvRow = tuple[CsvCell, ...]


def encode_csv(rows: Iterable[CsvRow]) -> bytes:
    """Return UTF-8 with a byte order mark, without which Excel assumes another encoding."""
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue().encode("utf-8-sig")


def _escape_formula(cell: CsvCell) -> CsvCell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\ufffd")
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def _format_timestamp(timestamp: float | None) -> str:
    return "" if timestamp is None else datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")


def _generate_device_rows(device_list: DeviceList) -> Iterator[CsvRow]:
    yield "name", "label", "kind", "state", "online", "room", "floor", "x", "y", "z", "last_reading", "reasons"
    for device in device_list.nodes:
        yield (
            device.name,
            device.label,
            device.kind,
            device.state,
            "yes" if device.online else "no",
            device.room,
            device.floor,
            *(device.position or (None, None, None)),
            _format_timestamp(device.last_reading),
            "; ".join(device.reasons),
        )


def _generate_audit_rows(records: list[AuditRecord]) -> Iterator[CsvRow]:
    yield "id", "time", "kind", "subject", "event", "summary", "caption", "appliance", "reason"
    for record in records:
        time = _format_timestamp(record.timestamp)
        details = (record.detail.get(key) for key in ("caption", "appliance", "reason"))
        yield record.id, time, record.kind, record.subject, record.event, record.summary, *details


def _generate_reading_rows(readings: list[StoredReading]) -> Iterator[CsvRow]:
    yield "time", "state", "quantity", "value"
    for reading in readings:
        for quantity, value in reading.values.items():
            yield _format_timestamp(reading.timestamp), reading.state, quantity, value


# By operation name. Each converts the operation's result to a header and data rows.
ROW_GENERATORS: dict[str, Callable[[Any], Iterator[CsvRow]]] = {
    "nodes": _generate_device_rows,
    "log": _generate_audit_rows,
    "readings": _generate_reading_rows,
}
