"""Forecasting one or many time series from a table."""

import csv
import re
from dataclasses import dataclass
from typing import Literal

from tfdist_rnn.errors import InputError
from tfdist_rnn.tasks.settings import flag
from tfdist_rnn.tasks.task import Task

Names = tuple[str, ...]
_NUMERIC_CELL = re.compile(r"""["\s]*[-+]?[.,]?\d[\d\s,.:/+\-"eETZ]*""")


def _items(name: str, given: str | None) -> Names | None:
    if given is None:
        return None
    items = next(csv.reader([" ".join(given.splitlines())], skipinitialspace=True))
    return tuple(item.strip() for item in items if item.strip())


def _columns(name: str, given: str | None) -> Names:
    if _items(name, given) == ():
        raise InputError(f"--{name} is empty. Give it column names, or leave it out.")
    return _items(name, given) or ()


@dataclass(frozen=True)
class _FormatSettings:
    separator: str | None = flag(None, "One character, or tab, semicolon, pipe, comma or space. Those are detected.")
    header_row: int | None = flag(None, "The row with the names, from 1; 0 for none. It is detected.", minimum=0)
    decimal: Literal["point", "comma"] | None = flag(None, "For numbers such as 1,234, where no other cell settles it.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = flag(None, "For dates such as 01/02/2024, likewise.")
    missing_values: Names | None = flag(None, "More marks for a missing value, such as -999,offline.", parse=_items)
    real_values: Names | None = flag(
        None, "Numbers such as -999 that look like such a mark, but were measured.", parse=_items
    )
    duplicate_times: Literal["error", "first", "last", "mean"] | None = flag(
        "error", "For rows of one series and time.", none_unless_given=True
    )


@dataclass(frozen=True)
class _ColumnSettings:
    target: Names = flag(None, "The columns to forecast.", parse=_columns)
    horizon: int = flag(1, "How many steps ahead to forecast.", maximum=10_000)
    time_column: Names = flag(
        None, "It is detected. May be a list, such as year,month,day,hour; or none.", parse=_columns
    )
    id_columns: Names = flag(None, "The columns that tell the series of a long table apart.", parse=_columns)
    categorical_columns: Names = flag(None, "Columns of numbers that stand for categories.", parse=_columns)
    ignore_columns: Names = flag(None, "Columns that are not inputs.", parse=_columns)
    season: int | None = flag(None, "Steps in a season. By default a day, a week or a year; 0 for none.", minimum=0)


@dataclass(frozen=True)
class SeriesSettings(_FormatSettings, _ColumnSettings):
    """Tables (lists are separated by commas)"""


@dataclass(frozen=True)
class ForecastSettings(_FormatSettings):
    """Forecasting (the columns and missing values are those of training)"""

    state: str | None = flag(
        None,
        "A file to continue from, if it exists, and to update. --data then needs only new rows. For a bank, a "
        "directory.",
    )


def _is_table(start: bytes) -> bool:
    """Most lines have the same number of separators, and over a third of their cells are numbers or times."""
    lines = [line for line in start.replace(b"\0", b"").decode("latin-1").splitlines()[1:-1] if line.strip()]
    # The middle has no titles or notes. Quotes are left out, since a run of them can take the sniffer minutes.
    middle = re.sub('"[^"\n]*"|["\']', "", "\n".join(lines[max(len(lines) // 2 - 1, 0) :][:3]))
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;|,")
    try:
        separator = sniffer.sniff(middle, "\t;|,").delimiter
    except csv.Error:
        return False
    rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
    full = [row for row in rows if len(row) == len(rows[len(rows) // 2]) > 1]
    numeric = [bool(_NUMERIC_CELL.fullmatch(cell)) for row in full for cell in row]
    return len(full) > 0.8 * len(rows) and 3 * sum(numeric) > len(numeric)


TASK = Task(
    package=__name__,
    noun="a table",
    train_flags=SeriesSettings,
    predict_flags=ForecastSettings,
    data_flags=("encoding", "test_fraction"),
    needs="a table of the rows to forecast from",
    suffixes=(".csv", ".tsv", ".tab", ".psv", ".parquet", ".pq", ".xls", ".xlsx"),
    recognises=lambda start: start.startswith(b"PAR1") or _is_table(start),
    chosen_by_flags=True,
    has_series=lambda own: bool(own.id_columns),
)
