"""Parses numbers, dates and booleans in the formats that spreadsheets use in different locales.

An invalid cell raises `ValueError` with a predicate, such as "is not a number", which the caller prefixes with the
location and the cell.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone

MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "none", "-"}
DAY_MONTH_PATTERN = re.compile(
    r"\s*(?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)(?P=separator)(?P<year>\d{4}|\d\d)(?!\d)"
)

_TRUE_WORDS = {"yes", "y", "true", "1", "x", "on", "ja", "oui", "sí", "si", "wahr", "vrai"}
_FALSE_WORDS = {"no", "n", "false", "0", "off", "nein", "non", "falsch", "faux"}
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MAX_MONTH = len(_MONTH_NAMES)
_CENTURY_PIVOT_YEAR = 69  # as in POSIX, a two-digit year from 69 is in the 1900s
_ASCII_PUNCTUATION = str.maketrans({"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "’": "'"})

_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([,.' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_SCIENTIFIC_PATTERN = re.compile(r"\s*\d[.,]?(?P<decimals>\d*)E\+(?P<exponent>\d\d)\s*")
_ISO_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(\.\d+)?(?:Z|([-+]\d\d:\d\d))?")
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?:[T ,]+(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([AP]M)? ?(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?)?$"
)


def parse_flag(text: str) -> bool:
    word = text.casefold()
    if word not in _TRUE_WORDS and word not in _FALSE_WORDS:
        raise ValueError("is neither yes nor no")
    return word in _TRUE_WORDS


def parse_number(text: str, uses_decimal_comma: bool = False) -> float:
    """`1,234` is accepted only if `uses_decimal_comma`, and `1.234` only if not; both are then decimals."""
    text = text.translate(_ASCII_PUNCTUATION)
    if grouped_match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        separator = grouped_match[1]
        ungrouped = text.replace(separator, "")
        if separator not in ".," or text.count(".") + text.count(",") > 1:
            text = ungrouped
        elif uses_decimal_comma != (separator == ","):
            raise ValueError(f"may be thousands or a decimal; write {ungrouped} or add a decimal place")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number") from None
    if not math.isfinite(value):
        raise ValueError("is not a finite number")
    return value


def parse_plain_numbers(texts: Sequence[str], uses_decimal_comma: bool) -> list[float]:
    """Convert a whole column with `float`. Raises `ValueError` if any cell needs `parse_number` instead."""
    # With decimal commas a point is a group separator, so it is replaced by a character that `float` rejects.
    normalised = "\0".join(texts).replace(".", "?").replace(",", ".").split("\0") if uses_decimal_comma else texts
    values = list(map(float, normalised))
    if len(values) != len(texts) or not math.isfinite(sum(values)):
        raise ValueError("is not a column of plain, finite numbers")
    return values


def is_rounded_number(text: str) -> bool:
    """Return whether a spreadsheet saved a large number without its last digits, as in `1.16E+09`."""
    match = _SCIENTIFIC_PATTERN.fullmatch(text)
    return match is not None and len(match["decimals"]) + 1 < int(match["exponent"])  # one final zero may be omitted


def detect_decimal_comma(texts: Iterable[str], separator: str) -> bool:
    """Decide by the first unambiguous number. With none, `1,234` is a decimal only in a semicolon-separated file."""
    has_ambiguous_comma = False
    for text in texts:
        if decimal_match := re.fullmatch(r"[^.,]*([.,])\d+", text):
            is_comma = decimal_match[1] == ","
            if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
                return is_comma
            has_ambiguous_comma |= is_comma
    return has_ambiguous_comma and separator == ";"


def detect_day_first(texts: Iterable[str]) -> bool | None:
    """Return whether the first unambiguous date has the day before the month, or None if there is no such date."""
    for text in texts:
        match = DAY_MONTH_PATTERN.match(text)
        if match and max(int(match["first"]), int(match["second"])) > _MAX_MONTH:
            return int(match["first"]) > _MAX_MONTH
    return None


def parse_timestamp(text: str, is_day_first: bool | None = None) -> float:
    """Return Unix time in seconds. The default zone is UTC. `is_day_first` disambiguates `01/02/2024`."""
    if iso_match := _ISO_PATTERN.fullmatch(text):
        whole_seconds, fraction, zone = iso_match.groups()
        with suppress(ValueError):
            return datetime.fromisoformat(whole_seconds + (zone or "+00:00")).timestamp() + float(fraction or 0)
    text = text.translate(_ASCII_PUNCTUATION).upper()
    time_match = _TIME_OF_DAY_PATTERN.search(text)
    assert time_match  # the pattern also matches the empty string
    year, month, day = _parse_date(text[: time_match.start()], is_day_first)
    hour_text, minute, second, meridiem, zone_sign, zone_hours, zone_minutes = time_match.groups("0")
    hour = int(hour_text)
    if meridiem == "AM":
        hour %= 12
    elif meridiem == "PM":
        hour = hour % 12 + 12
    utc_offset = timedelta(hours=int(zone_hours), minutes=int(zone_minutes))
    if zone_sign == "-":
        utc_offset = -utc_offset
    try:
        start_of_minute = datetime(year, month, day, hour, int(minute), tzinfo=timezone(utc_offset))
    except ValueError:
        raise ValueError("is not a date that exists") from None
    return start_of_minute.timestamp() + float(second.replace(",", "."))


def _parse_date(text: str, is_day_first: bool | None) -> tuple[int, int, int]:
    """Return the year, month and day."""
    if match := re.fullmatch(r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)", text):
        return int(match["year"]), int(match["month"]), int(match["day"])
    if match := DAY_MONTH_PATTERN.fullmatch(text):
        year = _parse_year(match["year"])
        first = int(match["first"])
        second = int(match["second"])
        if is_day_first is None:
            is_dotted = match["separator"] == "."
            if not is_dotted and first != second and max(first, second) <= _MAX_MONTH:
                raise ValueError("may have the day or the month first; write dates as YYYY-MM-DD")
            is_day_first = is_dotted or first > _MAX_MONTH
        return (year, second, first) if is_day_first else (year, first, second)
    words = re.findall(r"\b([a-z]{3})[a-z]*", text.lower())
    months = [_MONTH_NAMES.index(word) + 1 for word in words if word in _MONTH_NAMES]
    match = re.fullmatch(r"\D*(?P<day>\d\d?)\D+(?P<year>\d{4}|\d\d)\D*", text)
    if match and len(months) == 1:
        return _parse_year(match["year"]), months[0], int(match["day"])
    raise ValueError("is neither seconds nor a date such as 2024-01-31 12:00:00")


def _parse_year(digits: str) -> int:
    year = int(digits)
    if len(digits) == len("YYYY"):
        return year
    return year + (2000 if year < _CENTURY_PIVOT_YEAR else 1900)
