"""Finds the columns that hold a table's time, and reads them."""

import calendar
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.series.table.cells import MONTH_NAME, TIME_NAME, Cells, Column, fold, is_missing_mark
from tfdist_rnn.tasks.series.table.options import TableOptions

_PARTS = {
    "year": ("year", "yr", "yyyy", "jahr"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "mon", "mo", "mm", "monat"),
    "day": ("day", "dy", "dd", "tag"),
    "hour": ("hour", "hr", "hh", "stunde"),
    "minute": ("minute",),
    "second": ("second",),
}
_PART_OF = {name: part for part, names in _PARTS.items() for name in names}
_COUNTERS = ("t", "step", "timestep", "timeidx", "timeindex", "time", "period", "timestamp", "epoch", "ts", "ds")
_MONTHS = {
    name.lower(): index for names in (calendar.month_abbr, calendar.month_name) for index, name in enumerate(names)
}
_NUMERIC_DATE = re.compile(r"(\d{1,2})([-./])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d),?(.*)")
_CLOCK = re.compile(r"(\d{1,2})[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?", re.I)
_OFFSET = re.compile(r"\d:\d\d.*(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$")
_DATE = re.compile(
    rf"\d{{4}}[-/]\d\d?\b|\d{{4}}\.\d\d?\.\d|\d\d?([-./])\s?\d\d?\1\s?\d\d|\d\d?/\d{{4}}$|\d{{8}}T\d|"
    rf"\d{{4}}[- ]?[QMW]\d|Q[1-4][- /]?\d{{4}}|(?=.*\d).*\b{MONTH_NAME}\b[-., ]+\d|\d{{4}}[- ]{MONTH_NAME}$",
    re.I,
)
_REWRITES = [
    (r"^(\d{4})[- ]?Q([1-4])$", lambda match: f"{match[1]}-{3 * int(match[2]) - 2:02}-01"),
    (r"^Q([1-4])[- /]?(\d{4})$", lambda match: f"{match[2]}-{3 * int(match[1]) - 2:02}-01"),
    (r"^(\d{4})[- ]?M(\d\d?)$", r"\1-\2-01"),
    (r"^(\d\d?)[/.](\d{4})$", r"\2-\1-01"),
    (r"^(\d{4})-?W(\d\d)$", lambda match: str(pd.to_datetime(f"{match[1]} {match[2]} 1", format="%G %V %u"))),
    (rf"^({MONTH_NAME})[- ](\d\d)$", lambda match: f"1 {match[1]} {_full_year(match[2])}"),
]
_MICROSECONDS = "datetime64[us]"


class Times(NamedTuple):
    values: np.ndarray  # datetime64[us], or float64 where time is a plain number
    utc: bool = False  # The file gave offsets, and the values are in UTC.
    date_order: str | None = None


def find_time_columns(columns: Sequence[Column]) -> list[Column]:
    """A date, with any time of day beside it; or else year, month and so on; or else a counter named as a time."""
    dates = [column for column in columns if _mostly(_DATE, column, whole=False)]
    dates = dates or [column for column in columns if _is_numeric_date(column)]
    parts = {_PART_OF[fold(column.name)]: column for column in columns if fold(column.name) in _PART_OF}
    if dates:
        date = max(dates, key=lambda column: (bool(TIME_NAME.search(column.name)), len(column.texts)))
        if len(date.texts) == len(date.codes) > 1 and not any(_is_clock(column) for column in columns):
            return [date]
        if any(re.search(r"[1-9]\d?:\d\d|:[1-9]|:0[1-9]", text) for text in date.texts[:100]):
            return [date]
        clocks = [column for column in columns if column is not date and _is_clock(column)]
        return [date, *(clocks[:1] or [parts[part] for part in ("hour", "minute", "second") if part in parts])]
    if "year" in parts:
        if "month" in parts:
            parts.pop("quarter", None)
        clocks = [column for column in columns if "day" in parts and "hour" not in parts and _is_clock(column)]
        return [parts[part] for part in _PARTS if part in parts] + clocks[:1]
    return [column for column in columns if fold(column.name) in _COUNTERS or _is_clock(column)][:1]


def _mostly(pattern: re.Pattern[str], column: Column, whole: bool = True) -> bool:
    texts = [text for text in column.texts[:50] if not is_missing_mark(text)]
    return 2 * sum(bool((pattern.fullmatch if whole else pattern.match)(text)) for text in texts) > len(texts)


def _is_clock(column: Column) -> bool:
    named = re.search(r"time|zeit|heure|hora|hour", column.name, re.I)
    return bool(named) and _mostly(_CLOCK, column) and any(":" in t or t.count(".") == 2 for t in column.texts[:50])


def _is_numeric_date(column: Column) -> bool:
    return bool(re.search("date|datum|fecha", column.name, re.I)) and _mostly(re.compile(r"\d{4,}([.,]\d+)?"), column)


def read_times(cells: Cells, columns: Sequence[Column], options: TableOptions) -> Times:
    first, *rest = columns
    if rest and _mostly(re.compile(r"\d{1,4}(\.0*)?|[A-Za-z]+"), first):
        return Times(_from_parts(cells, columns))
    times = _read_one(cells, first, options)
    values = times.values[first.codes]
    if rest and values.dtype.kind != "M":
        raise InputError(f"--time_column has several columns, so its first, {first.name!r}, must be a date or a year.")
    for column, unit in zip(rest, (3600, 60, 1), strict=False):
        values = values + _time_of_day(cells, column, unit)
    return times._replace(values=values)


def _read_one(cells: Cells, column: Column, options: TableOptions) -> Times:
    """A value for each distinct text."""
    texts = pd.Series(column.texts, dtype=object)
    if _mostly(re.compile(r"-?\d+([.,]\d+)?(e\+?\d+)?", re.I), column):
        numbers = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").to_numpy(float)
        _require_parsed(cells, column, np.isfinite(numbers))
        return _from_numbers(column, numbers)
    if _mostly(_CLOCK, column):
        return Times(np.array([_seconds(cells, column, text, 1) for text in column.texts]))
    utc = any(_OFFSET.search(text) for text in column.texts[:100])
    if _mostly(_NUMERIC_DATE, column):
        values, order = _read_day_month_year(cells, column, options)
        return Times(values, utc, order)
    for pattern, replacement in _REWRITES:
        if re.match(pattern, column.texts[0], re.I) or re.match(pattern, column.texts[-1], re.I):
            texts = texts.str.replace(pattern, replacement, regex=True, flags=re.I)
    values = _parse(texts)
    _require_parsed(cells, column, ~np.isnat(values))
    return Times(values, utc)


def _parse(texts: pd.Series) -> np.ndarray:
    """Dates that begin with their year or name their month, so that they can be read in only one way."""

    def attempt(chosen: pd.Series, form: str) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            parsed = pd.to_datetime(chosen, format=form, errors="coerce", utc=True)
        return parsed.dt.tz_localize(None).to_numpy().astype(_MICROSECONDS)

    values = attempt(texts.where(texts.str.match(r"\d{4}"), ""), "ISO8601")
    rest = texts[np.isnat(values)]
    rest = rest[rest.str.match(_DATE) & ~rest.str.match(r"\d\d?[-./]\s?\d") & rest.str.contains(r"\d{4}|\d.*\D.*\d")]
    rest = rest.str.replace(r"(?<=[ T])(\d\d)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    # The mixed-format parser is slow, so skip it if it fails on the first 20 values.
    if len(rest) and not np.isnat(attempt(rest[:20], "mixed")).all():
        midnight = rest.str.contains(r"[ T]24:00(?::00)?$").to_numpy(bool)
        parsed = attempt(rest.str.replace(r"[ T]24:00(:00)?$", "", regex=True), "mixed")
        values[rest.index] = parsed + midnight * np.timedelta64(1, "D")
    return values


def _full_year(text: str) -> str:
    return text if len(text) > 2 else ("19" if int(text) >= 69 else "20") + text.zfill(2)


def _read_day_month_year(cells: Cells, column: Column, options: TableOptions) -> tuple[np.ndarray, str]:
    matches = [_NUMERIC_DATE.fullmatch(text) for text in column.texts]

    def read_as(order: str) -> np.ndarray:
        year, month, day = ((1, 3, 4)[order.index(letter)] for letter in "ymd")
        iso = [
            f"{_full_year(match[year])}-{match[month]:0>2}-{match[day]:0>2}{match[5]}" if match else text
            for match, text in zip(matches, column.texts, strict=True)
        ]
        # A month above 12 must fail, where a lenient parser would swap it with the day.
        return _parse(pd.Series(iso, dtype=object).mask([m is not None and int(m[month]) > 12 for m in matches], ""))

    short_years = all(len(match[4]) == 2 for match in matches if match)
    possible = ["dmy", "mdy", "ymd"] if short_years else ["dmy", "mdy"]
    orders = [options.date_order] if options.date_order else possible
    readings = {order: read_as(order) for order in orders}
    likeliest = min(orders, key=lambda order: np.isnat(readings[order]).sum())
    _require_parsed(cells, column, ~np.isnat(readings[likeliest]))
    readings = {order: values for order, values in readings.items() if not np.isnat(values).any()}
    if options.usual_date_order in readings:
        return readings[options.usual_date_order], options.usual_date_order
    if "ymd" in readings and len(readings) > 1:  # Days taken for years scatter the rows over decades.
        spans = {order: np.ptp(values) for order, values in readings.items()}
        dropped = [order for order in spans if spans[order] > 5 * spans["ymd"]]
        dropped += ["ymd"] if spans["ymd"] > 5 * min(spans.values()) else []
        readings = {order: values for order, values in readings.items() if order not in dropped}
    (order, values), *others = readings.items()
    for other, other_values in others:
        if (values != other_values).any():
            row, text = column.first(values != other_values)
            raise InputError(
                f"{cells.where(row)}: the date {text!r} in the column {column.name!r} is ambiguous, and no other row "
                f"shows whether the day or the month comes first. Say --date_order={order} or --date_order={other}."
            )
    return values, order


def _from_numbers(column: Column, numbers: np.ndarray) -> Times:
    low, high, name = numbers.min(), numbers.max(), fold(column.name)
    whole = (numbers == numbers.round()).all()
    dated = re.search("date|datum|fecha", name)
    if whole and low >= 1000 and high <= 2500 and (dated or "year" in name or _PART_OF.get(name) == "year"):
        return Times((numbers.astype(int) - 1970).astype("datetime64[Y]").astype(_MICROSECONDS))
    digits = len(str(int(low)))
    if whole and digits in (6, 8, 10, 12, 14) and 1800 <= low // 10 ** (digits - 4) <= 2200:
        texts = pd.Series(numbers.astype(np.int64).astype(str))
        parsed = pd.to_datetime(texts, format="%Y%m%d%H%M%S"[: digits - 2], errors="coerce")
        if parsed.notna().all():
            return Times(parsed.to_numpy().astype(_MICROSECONDS))
    for per_second in (1, 1e3, 1e6, 1e9):  # Unix time, from 1979 to 2100.
        if low >= 3e8 * per_second and high < 4.1e9 * per_second:
            return Times((numbers * (1e6 / per_second)).round().astype(np.int64).astype(_MICROSECONDS), utc=True)
    # A spreadsheet's count of days. A "time" may as well count seconds, so it must fall between 1990 and 2040.
    earliest, latest = (10_000, 80_000) if dated or name == "timestamp" else (32_874, 51_136)
    if (dated or name in ("timestamp", "time")) and low > earliest and high < latest:
        if name == "time":
            logger.warning(
                "The numbers in the column %r are read as a spreadsheet's dates. If they are not, call it step.",
                column.name,
            )
        return Times(np.datetime64("1899-12-30", "us") + (numbers * 86400).round().astype("timedelta64[s]"))
    return Times(numbers)


def _from_parts(cells: Cells, columns: Sequence[Column]) -> np.ndarray:
    """By their names where those tell, and otherwise in the order year, month, day, hour, minute, second."""
    named = ["hour" if _is_clock(column) else _PART_OF.get(fold(column.name)) for column in columns]
    in_order = [part for part in _PARTS if part != "quarter"]
    if None in named and any(part not in (None, usual) for part, usual in zip(named, in_order, strict=False)):
        raise InputError("--time_column must list its columns in the order year, month, day, hour, minute, second.")
    parts = dict(zip(in_order if None in named else named, columns, strict=False))
    if "year" not in parts or len(parts) < len(columns) or any("week" in fold(column.name) for column in columns):
        raise InputError(
            f"The columns {', '.join(column.name for column in columns)} do not make a time. --time_column takes a "
            "date and a time of day, or a year and then its quarter, or its month, day, hour, minute and second."
        )

    def whole(part: str, low: int, high: int) -> np.ndarray:
        if part not in parts:
            return np.ones(len(cells.row_numbers), int)
        texts = [_MONTHS.get(text.lower()) or text.upper().removeprefix("Q") for text in parts[part].texts]
        numbers = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").to_numpy(float)
        _require_parsed(cells, parts[part], (numbers >= low) & (numbers <= high) & (numbers == numbers.round()))
        return numbers.astype(int)[parts[part].codes]

    years = whole("year", 0, 9999)
    years = np.where(years < 100, years + np.where(years >= 69, 1900, 2000), years)
    month = whole("month", 1, 12) if "month" in parts else 3 * whole("quarter", 1, 4) - 2
    months = ((years - 1970) * 12 + month - 1).astype("datetime64[M]")
    by_month = "month" in parts or "quarter" in parts
    days = months + (whole("day", 1, 31 if by_month else 366) - 1).astype("timedelta64[D]")
    unit = "datetime64[M]" if by_month else "datetime64[Y]"
    overrun = days.astype(unit) != months.astype(unit)
    if overrun.any():
        row = int(np.argmax(overrun))
        raise InputError(f"{cells.where(row)}: {months[row]} has no such day. Correct the row.")
    values = days.astype(_MICROSECONDS)
    for part, seconds in (("hour", 3600), ("minute", 60), ("second", 1)):
        if part in parts:
            values = values + _time_of_day(cells, parts[part], seconds)
    return values


def _time_of_day(cells: Cells, column: Column, unit: int) -> np.ndarray:
    seconds = np.array([_seconds(cells, column, text, unit) for text in column.texts])
    _require_parsed(cells, column, seconds <= 86400)
    return (seconds * 1e6).round().astype("timedelta64[us]")[column.codes]


def _seconds(cells: Cells, column: Column, text: str, unit: int) -> float:
    if re.fullmatch(r"\d+([.,]0+)?" if unit > 1 else r"\d+([.,]\d+)?", text):
        return float(text.replace(",", ".")) * unit
    match = _CLOCK.fullmatch(text)
    if match is None:
        raise _unreadable(cells, column, column.texts == text)
    hour = int(match[1]) % 12 + 12 * (match[4].lower() == "p") if match[4] else int(match[1])
    return 3600 * hour + 60 * int(match[2]) + float((match[3] or "0").replace(",", "."))


def _require_parsed(cells: Cells, column: Column, read: np.ndarray) -> None:
    if not read.all():
        raise _unreadable(cells, column, ~read)


def _unreadable(cells: Cells, column: Column, unread: np.ndarray) -> InputError:
    row, text = column.first(unread)
    problem = f"{text[:60]!r} is not a time like the rest" if text else "the time is missing"
    return InputError(
        f"{cells.where(row)}: in the column {column.name!r}, {problem}. Correct or remove the row, or set "
        "--time_column or --date_order. --time_column=none takes the rows in the file's order."
    )
