"""Reads a recorded trace in time order, and refuses times that would give wrong verdicts."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from math import inf
from statistics import median
from typing import Any

from lipgate_errors import InputError

MAX_LOOKAHEAD_ROWS = 500_000  # buffered to estimate the round length
MIN_PERIOD_SAMPLES = 2000
MAX_ROWS_PER_TIMESTAMP = 20  # on average, for one link
SLOTS_PER_ROUND = 60  # rows of one link within one slot are duplicates
MIN_UNIX_TIME = 1e8
MAX_UNIX_TIME = 1e10

# Unix time from 2001 to 2049 is recognised in these units. A date such as 202401311200 is outside their ranges.
UNITS_PER_SECOND = (1e3, 1e6, 1e9)
MIN_SCALED_UNIX_TIME = 1e9
MAX_SCALED_UNIX_TIME = 2.5e9

# A spreadsheet stores a date as days since 1900. These are 1970 and 2100.
MIN_SERIAL_DATE = 25_569
MAX_SERIAL_DATE = 73_051
MAX_SERIAL_PERIOD_DAYS = 0.5

SECONDS_PER_MINUTE = 60
MAX_CONFLICTING_ROW_FRACTION = 0.25  # among times in whole minutes

ZONE_STEP_S = 1800
MAX_ZONE_OFFSET_S = 14 * 3600

type TraceColumns = Sequence[Sequence[Any]]  # the first column is the time
type TraceBlock = tuple[Sequence[int], TraceColumns]  # line numbers, columns


def _make_line_error(line_number: int, message: str) -> Exception:
    return InputError(f"line {line_number}: {message}")


class TraceReader:
    """Yields the rows of `blocks` in time order. `make_error(line_number, message)` creates the error for a row."""

    def __init__(
        self, blocks: Iterable[TraceBlock], make_error: Callable[[int, str], Exception] = _make_line_error
    ) -> None:
        self._blocks = _convert_to_seconds(blocks)
        self._make_error = make_error
        self._columns: TraceColumns = [()]
        self._row_index = 0
        self.first_time = inf
        self.last_time = -inf
        self.period: float | None = None  # the median interval between rows with the same key, once inspected
        self.row_count = 0

    def inspect_times(self, key_column_count: int, round_seconds: float | None) -> None:
        """Set `period` from the first rows. Raises the row error if a spreadsheet has truncated or converted the times.

        A `round_seconds` under one second declares that times which resemble a spreadsheet's dates are seconds.
        """
        buffered_blocks: list[TraceBlock] = []
        last_rows: dict[tuple[str, ...], tuple[Any, ...]] = {}
        intervals: list[float] = []
        row_count = 0
        conflict_count = 0
        for line_numbers, columns in self._blocks:
            buffered_blocks.append((line_numbers, columns))
            row_count += len(line_numbers)
            for row in zip(*columns, strict=True):
                key = row[1 : 1 + key_column_count]
                last_row = last_rows.get(key, row)
                if row[0] != last_row[0]:
                    intervals.append(abs(row[0] - last_row[0]))
                elif row != last_row:
                    conflict_count += _has_conflicting_values(row, last_row)
                last_rows[key] = row
            if len(intervals) > max(MIN_PERIOD_SAMPLES, 2 * len(last_rows)) or row_count > MAX_LOOKAHEAD_ROWS:
                break
        if not buffered_blocks:
            return
        self._blocks = chain(buffered_blocks, self._blocks)
        if intervals:
            upper_quartile = sorted(intervals)[3 * len(intervals) // 4]
            self.period = median(interval for interval in intervals if interval > upper_quartile / SLOTS_PER_ROUND)

        first_line = buffered_blocks[0][0][0]
        times = [time for _, columns in buffered_blocks for time in columns[0]]
        is_serial_date = MIN_SERIAL_DATE <= times[0] < MAX_SERIAL_DATE and (self.period or inf) < MAX_SERIAL_PERIOD_DAYS
        if is_serial_date and (round_seconds is None or round_seconds >= 1):
            raise self._make_error(
                first_line,
                f"t = {times[0]:g} looks like a spreadsheet's count of days; save t written as a date with seconds, "
                f"or pass --round {self.period:.3g} if it is in seconds",
            )
        has_lost_seconds = conflict_count > MAX_CONFLICTING_ROW_FRACTION * row_count and not any(
            time % SECONDS_PER_MINUTE for time in times
        )
        if has_lost_seconds or row_count > MAX_ROWS_PER_TIMESTAMP * (len(intervals) + len(last_rows)):
            raise self._make_error(first_line, "most rows repeat a time; give t to the second, or closer")

    def describe_range(self) -> str:
        """Return the times of the first and the last row that have been read."""
        return f"{format_trace_time(self.first_time)} to {format_trace_time(self.last_time)}"

    def peek_time(self, tolerance_s: float) -> float | None:
        """Return the time of the next row, or None at the end. Rows may be out of order by `tolerance_s`."""
        if self._row_index == len(self._columns[0]):
            block = next(self._blocks, None)
            if block is None:
                return None
            line_numbers, columns = block
            self._columns = self._sort_rows(line_numbers, columns, tolerance_s)
            self._row_index = 0
            self.row_count += len(line_numbers)
            self.first_time = min(self.first_time, self._columns[0][0])
            if self.last_time >= MAX_UNIX_TIME:
                line_number = line_numbers[columns[0].index(self.last_time)]
                message = f"t = {self.last_time:g} is too large; is t in seconds? Write a date as 2024-01-31 12:00:00"
                raise self._make_error(line_number, message)
        return float(self._columns[0][self._row_index])

    def _sort_rows(self, line_numbers: Sequence[int], columns: TraceColumns, tolerance_s: float) -> TraceColumns:
        times = columns[0]
        if times[0] >= self.last_time and sorted(times) == times:
            self.last_time = times[-1]
            return columns
        for line_number, timestamp in zip(line_numbers, times, strict=True):
            if timestamp < self.last_time - tolerance_s:
                message = f"time goes back by {self.last_time - timestamp:g} s; sort the rows by time, oldest first"
                raise self._make_error(line_number, message)
            self.last_time = max(self.last_time, timestamp)
        order = sorted(range(len(times)), key=times.__getitem__)
        return [[column[row] for row in order] for column in columns]

    def read_until(self, end_time: float, tolerance_s: float) -> Iterator[TraceColumns]:
        while (timestamp := self.peek_time(tolerance_s)) is not None and timestamp < end_time:
            start_index = self._row_index
            self._row_index = bisect_left(self._columns[0], end_time, start_index)
            yield [column[start_index : self._row_index] for column in self._columns]


def format_trace_time(timestamp: float) -> str:
    if MIN_UNIX_TIME < timestamp < MAX_UNIX_TIME:
        return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"
    return f"t = {timestamp:.0f} s"


def check_time_bases(links: TraceReader, readings: TraceReader, round_seconds: float) -> None:
    """Raise `InputError` unless two traces that have been read to their ends appear to share a clock."""
    if not links.row_count or not readings.row_count:
        return
    ranges = f"the links cover {links.describe_range()}, and the readings {readings.describe_range()}"
    tolerance_s = max(round_seconds, links.period or 0, readings.period or 0)
    if max(links.first_time, readings.first_time) > min(links.last_time, readings.last_time) + round_seconds:
        raise InputError(f"{ranges}; give both files the same time base and zone")
    shifts_s = (readings.first_time - links.first_time, readings.last_time - links.last_time)
    zone_offset_s = ZONE_STEP_S * round(sum(shifts_s) / 2 / ZONE_STEP_S)
    is_uniform_shift = all(abs(shift_s - zone_offset_s) <= tolerance_s for shift_s in shifts_s)
    if is_uniform_shift and 2 * tolerance_s < abs(zone_offset_s) <= MAX_ZONE_OFFSET_S:
        raise InputError(
            f"{ranges}, which looks like a time zone of {zone_offset_s / 3600:+g} h; a date without a zone is UTC, "
            "so add its offset, or cut both files to the same period"
        )


def _convert_to_seconds(blocks: Iterable[TraceBlock]) -> Iterator[TraceBlock]:
    """Yield the non-empty blocks. If the first time is Unix time in a smaller unit, convert all times."""
    divisor = None
    for line_numbers, columns in blocks:
        if not line_numbers:
            continue
        times = columns[0]
        divisor = divisor or next(
            (units for units in UNITS_PER_SECOND if MIN_SCALED_UNIX_TIME <= times[0] / units < MAX_SCALED_UNIX_TIME), 1
        )
        yield line_numbers, columns if divisor == 1 else [[time / divisor for time in times], *columns[1:]]


def _has_conflicting_values(values: Sequence[Any], other_values: Sequence[Any]) -> bool:
    return any(None not in pair and pair[0] != pair[1] for pair in zip(values, other_values, strict=True))
