"""Reads the rows of a CSV file in blocks, and converts each block column by column."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lipgate_errors import InputError
from lipgate_service.csv_reader import cells
from lipgate_service.csv_reader.header import ColumnKind, CsvColumn, create_line_error, find_column_index, find_header

MAX_TITLE_ROWS = 50
MAX_LINE_CHARS = 1 << 16
MAX_NUMERIC_CELL_CHARS = 64
READ_BUFFER_CHARS = 1 << 14
BLOCK_ROWS = 512
DECIMAL_DETECTION_BLOCKS = 4

_DATE_LIKE_PATTERN = re.compile(r"[:/]|\d-\d|[a-zA-Z]{3}|\.\d\d?\.")


class CsvBlock(NamedTuple):
    """Consecutive rows: `columns[column_index][row_index]`, and the line on which each row starts."""

    line_numbers: Sequence[int]
    columns: Sequence[Sequence[Any]]


class CsvTable:
    """A UTF-8 CSV file, plain or `.gz`. Iterating yields one tuple for each row, in the order of `columns`.

    Headings match in any order, letter case and spacing. Other columns are listed in `extra_headings`, and are appended
    to `columns` if `extra_column_kind` is given. Blank rows and repeats of the heading row are skipped. An invalid
    file raises `InputError`, with the line number of an invalid row.
    """

    def __init__(self, path: Path, columns: Sequence[CsvColumn], extra_column_kind: ColumnKind | None = None) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file; save the table in one")
        self.path = path
        with self._open_file() as file:
            first_lines = list(islice(iter(partial(file.readline, MAX_LINE_CHARS), ""), MAX_TITLE_ROWS))
        self._header = find_header(path, first_lines, columns)
        self._indices = [find_column_index(path, self._header, column) for column in columns]
        headings = self._header.headings
        extra_indices = [index for index, heading in enumerate(headings) if heading and index not in self._indices]
        self.extra_headings = [headings[index] for index in extra_indices]
        self.columns = list(columns)
        if extra_column_kind:
            self.columns += [CsvColumn(heading, extra_column_kind, optional=True) for heading in self.extra_headings]
            self._indices += extra_indices

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return chain.from_iterable(zip(*block.columns, strict=True) for block in self.iter_blocks())

    def iter_numbered_rows(self) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Yield the line number and the values of each row."""
        for block in self.iter_blocks():
            yield from zip(block.line_numbers, zip(*block.columns, strict=True), strict=True)

    def iter_blocks(self) -> Iterator[CsvBlock]:
        """Yield non-empty blocks of up to `BLOCK_ROWS` rows. This is the fastest way to read the table."""
        for raw_block in self._iter_raw_blocks():
            block = self._drop_skipped_rows(raw_block)
            if block.line_numbers:
                column_indices = zip(self.columns, self._indices, strict=True)
                values = [self._convert_column(block, column, index) for column, index in column_indices]
                yield CsvBlock(block.line_numbers, values)

    def create_row_error(self, line_number: int, message: str) -> InputError:
        return create_line_error(self.path, line_number, message)

    @cached_property
    def _uses_decimal_comma(self) -> bool:
        texts = self._iter_cells("number", "time", max_blocks=DECIMAL_DETECTION_BLOCKS)
        return cells.detect_decimal_comma(texts, self._header.separator)

    @cached_property
    def _is_day_first(self) -> bool | None:
        return cells.detect_day_first(self._iter_cells("time"))

    @contextmanager
    def _open_file(self) -> Generator[TextIO]:
        open_text = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with open_text(self.path, "rt", encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.path} is a damaged gzip file ({error}); copy it again") from None

    def _iter_raw_blocks(self) -> Iterator[CsvBlock]:
        """Yield the unconverted cells below the heading row, with one column for each heading."""
        header = self._header
        with self._open_file() as file:
            lines = islice(chain.from_iterable(_iter_line_buffers(self.path, file)), header.line_number, None)
            first_line = header.line_number + 1
            while block_lines := list(islice(lines, BLOCK_ROWS)):
                line_count = len(block_lines)
                if columns := _split_unquoted_lines(block_lines, header.separator, len(header.headings)):
                    yield CsvBlock(range(first_line, first_line + line_count), columns)
                else:  # a quoted cell may continue beyond `block_lines`
                    block, line_count = self._parse_block(chain(block_lines, lines), first_line)
                    yield block
                first_line += line_count

    def _parse_block(self, lines: Iterator[str], first_line: int) -> tuple[CsvBlock, int]:
        """Return the next `BLOCK_ROWS` rows, and the number of lines consumed."""
        reader = csv.reader(lines, delimiter=self._header.separator, skipinitialspace=True)
        try:
            rows = list(islice(reader, BLOCK_ROWS))
        except csv.Error as error:
            raise self.create_row_error(first_line + reader.line_num - 1, f"{error}; is a quote left open?") from None
        line_numbers: Sequence[int] = range(first_line, first_line + reader.line_num)
        if reader.line_num != len(rows):
            line_numbers = _find_row_start_lines(first_line, rows)
        return CsvBlock(line_numbers, self._transpose_rows(line_numbers, rows)), reader.line_num

    def _transpose_rows(self, line_numbers: Sequence[int], rows: list[list[str]]) -> Sequence[Sequence[str]]:
        """Return the columns, padding short rows with empty cells. A value beyond the last heading is an error."""
        width = len(self._header.headings)
        if set(map(len, rows)) != {width}:
            for line_number, row in zip(line_numbers, rows, strict=True):
                if any(map(str.strip, row[width:])):
                    message = f"{len(row)} cells under {width} headings; quote a cell that holds a separator"
                    raise self.create_row_error(line_number, message)
            rows = [row[:width] + [""] * (width - len(row)) for row in rows]
        return list(zip(*rows, strict=True))

    def _drop_skipped_rows(self, block: CsvBlock) -> CsvBlock:
        """Remove blank rows and repeats of the heading row."""
        headings = self._header.headings
        # Such a row shows in every column, so one column is enough to rule it out.
        if not headings or {"", headings[-1]}.isdisjoint(map(str.strip, set(block.columns[-1]))):
            return block
        rows = ([cell.strip() for cell in row] for row in zip(*block.columns, strict=True))
        keep_mask = [any(row) and row != headings for row in rows]
        columns = [list(compress(column, keep_mask)) for column in block.columns]
        return CsvBlock(list(compress(block.line_numbers, keep_mask)), columns)

    def _convert_column(self, block: CsvBlock, column: CsvColumn, index: int | None) -> list[Any]:
        if index is None:
            return [None] * len(block.line_numbers)
        texts = block.columns[index]
        # A time with an exponent may have been rounded, which only `_convert_cell` detects.
        if column.kind == "number" or (column.kind == "time" and "E" not in "".join(texts)):
            uses_decimal_comma = self._uses_decimal_comma
            with suppress(ValueError):
                return cells.parse_plain_numbers(texts, uses_decimal_comma)
        values: dict[str, object] = dict.fromkeys(texts)  # each distinct cell is converted once
        for text in values:
            try:
                values[text] = self._convert_cell(column, text.strip())
            except InputError:  # from format detection, and already has a location
                raise
            except ValueError as error:
                subject = f"{column.name} {text.strip()[:40]!r}" if text.strip() else column.name
                raise self.create_row_error(block.line_numbers[texts.index(text)], f"{subject} {error}") from None
        return list(map(values.__getitem__, texts))

    def _convert_cell(self, column: CsvColumn, text: str) -> object:
        if not text:
            if not column.optional:
                raise ValueError("is empty")
            return None
        if column.kind == "text":
            return text
        if column.kind == "flag":
            return cells.parse_flag(text)
        if len(text) > MAX_NUMERIC_CELL_CHARS:
            raise ValueError("is too long")
        if column.kind == "number":
            if column.optional and text.casefold() in cells.MISSING_VALUE_MARKERS:
                return None
        elif cells.is_rounded_number(text):
            raise ValueError("was rounded by a spreadsheet; format its column as a number, and save it again")
        elif _DATE_LIKE_PATTERN.search(text):
            # Detecting the order may scan the whole file, so it is done only for a date that needs it.
            return cells.parse_timestamp(text, self._is_day_first if cells.DAY_MONTH_PATTERN.match(text) else None)
        return cells.parse_number(text, self._uses_decimal_comma)

    def _iter_cells(self, *kinds: ColumnKind, max_blocks: int | None = None) -> Iterator[str]:
        """Yield the stripped cells of the columns of `kinds`, row by row."""
        column_indices = zip(self.columns, self._indices, strict=True)
        indices = [index for column, index in column_indices if column.kind in kinds and index is not None]
        for block in islice(self._iter_raw_blocks(), max_blocks):
            rows = zip(*(block.columns[index] for index in indices), strict=True)
            yield from map(str.strip, chain.from_iterable(rows))


def _iter_line_buffers(path: Path, file: TextIO) -> Iterator[TextIO]:
    """Yield buffers of whole lines, which bounds line length and is much faster than reading gzip line by line."""
    while text := file.read(READ_BUFFER_CHARS):
        line_end = file.readline(MAX_LINE_CHARS)
        if len(line_end) == MAX_LINE_CHARS:
            raise InputError(f"{path} has a line of over {MAX_LINE_CHARS:,} characters; is it a CSV file?")
        yield io.StringIO(text + line_end, newline="")


def _split_unquoted_lines(lines: list[str], separator: str, width: int) -> list[list[str]] | None:
    """Return the columns if no line has a quote and each has `width` cells, or else None.

    This is three times as fast as `csv.reader`, which would make `lipgate replay` over 5% slower.
    """
    text = separator.join(lines)
    if not width or len(text) > csv.field_size_limit() or '"' in text:
        return None
    all_cells = text.split(separator)
    columns = [all_cells[index::width] for index in range(width)]
    is_rectangular = len(all_cells) == width * len(lines) and "".join(columns[-1]).count("\n") == len(lines)
    return columns if is_rectangular else None


def _find_row_start_lines(first_line: int, rows: list[list[str]]) -> list[int]:
    """Return the line on which each row starts, when quoted cells span several lines."""
    line_numbers = []
    line_number = first_line
    for row in rows:
        line_numbers.append(line_number)
        line_number += 1 + len(re.findall(r"\r\n?|\n", ",".join(row)))
    return line_numbers
