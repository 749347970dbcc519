"""Finds the heading row of a CSV file, its separator, and the index of each requested column."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from lipgate_errors import InputError

SEPARATORS = ",;\t|"
MAX_QUOTED_HEADER_CHARS = 200

type ColumnKind = Literal["text", "number", "time", "flag"]


class CsvColumn(NamedTuple):
    """A `time` cell holds seconds or a date, and is read as seconds. An empty or absent optional cell is None."""

    name: str
    kind: ColumnKind = "text"
    aliases: tuple[str, ...] = ()
    optional: bool = False


class CsvHeader(NamedTuple):
    line_number: int
    separator: str
    headings: list[str]


def create_line_error(path: Path, line_number: int, message: str) -> InputError:
    return InputError(f"{path}, line {line_number}: {message}")


def find_header(path: Path, lines: Sequence[str], columns: Sequence[CsvColumn]) -> CsvHeader:
    """Return the first of `lines` that names the most `columns`; earlier lines are titles. Raises `InputError`."""
    candidates = [
        _split_line(line_number, line, separator)
        for line_number, line in enumerate(lines, 1)
        for separator in SEPARATORS
    ]
    empty_header = CsvHeader(0, ",", [])
    header = max([empty_header, *candidates], key=lambda candidate: len(_match_columns(candidate, columns)))
    matched_columns = _match_columns(header, columns)
    if missing := [column.name for column in columns if not column.optional and column not in matched_columns]:
        found = ", ".join(header.headings)[:MAX_QUOTED_HEADER_CHARS]
        detail = f"; line {header.line_number} has {found}" if matched_columns else ""
        raise InputError(f"{path} needs a heading row with {', '.join(missing)}{detail}")
    later_rows = [
        row
        for row in candidates
        if row.line_number > header.line_number and row.separator == header.separator and any(row.headings)
    ]
    return _skip_matching_title(path, header, later_rows, columns)


def find_column_index(path: Path, header: CsvHeader, column: CsvColumn) -> int | None:
    """Return None if `column` is absent. Its name takes precedence over its aliases. Raises `InputError` on a tie."""
    keys = [_normalise_heading(heading) for heading in header.headings]
    indices = [index for index, key in enumerate(keys) if key == _normalise_heading(column.name)]
    indices = indices or [index for index, key in enumerate(keys) if key in _get_accepted_keys(column)]
    if len(indices) > 1:
        raise create_line_error(path, header.line_number, f"two columns could be {column.name}; rename or remove one")
    return indices[0] if indices else None


def _skip_matching_title(
    path: Path, header: CsvHeader, later_rows: Sequence[CsvHeader], columns: Sequence[CsvColumn]
) -> CsvHeader:
    """Handle a title that matches a column, such as "Device" above the heading "name".

    The real heading row is then a later row whose required cells hold their own column names. It replaces `header`
    only if no data can be lost: if it follows directly, and names as many columns.
    """
    required_keys = {
        index: _normalise_heading(column.name)
        for column in columns
        if not column.optional and (index := find_column_index(path, header, column)) is not None
    }
    for row in later_rows if required_keys else ():
        keys = dict(enumerate(map(_normalise_heading, row.headings)))
        if row.headings == header.headings or not required_keys.items() <= keys.items():
            continue
        if row is later_rows[0] and len(_match_columns(row, columns)) == len(_match_columns(header, columns)):
            return row
        raise create_line_error(path, row.line_number, "this looks like the heading row; remove the rows above it")
    return header


def _split_line(line_number: int, line: str, separator: str) -> CsvHeader:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = []
    return CsvHeader(line_number, separator, [cell.strip() for cell in cells])


def _match_columns(header: CsvHeader, columns: Sequence[CsvColumn]) -> list[CsvColumn]:
    keys = set(map(_normalise_heading, header.headings))
    return [column for column in columns if keys & _get_accepted_keys(column)]


def _get_accepted_keys(column: CsvColumn) -> set[str]:
    return {_normalise_heading(name) for name in (column.name, *column.aliases)}


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())
