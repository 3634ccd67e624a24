"""The flags that say how to read a table, which `train` and `predict` share."""

import csv
from typing import Any

from tfdist_rnn.cli.command import Command
from tfdist_rnn.errors import InputError

READING = ("separator", "header_row", "decimal", "date_order", "missing_values", "real_values", "duplicate_times")
COLUMNS = ("target", "time_column", "id_columns", "categorical_columns", "ignore_columns")
_LISTS = (*COLUMNS, "missing_values", "real_values")


def define_reading(command: Command) -> None:
    command.text("separator", None, "One character, or tab, semicolon, pipe, comma or space. Those are detected.")
    command.integer("header_row", None, "The row with the names, from 1; 0 for none. It is detected.", minimum=0)
    command.choice("decimal", None, ["point", "comma"], "For numbers such as 1,234, where no other cell settles it.")
    command.choice("date_order", None, ["dmy", "mdy", "ymd"], "For dates such as 01/02/2024, likewise.")
    command.text("missing_values", None, "More marks for a missing value, such as -999,offline.")
    command.text("real_values", None, "Numbers such as -999 that look like such a mark, but were measured.")
    command.choice("duplicate_times", "error", ["error", "first", "last", "mean"], "For rows of one series and time.")


def table_values(command: Command, names: tuple[str, ...]) -> dict[str, Any]:
    """The flags as fields of `TableOptions`."""
    values = command.values(names)
    for name in set(_LISTS) & set(names):
        items = next(csv.reader([" ".join((values[name] or "").splitlines())], skipinitialspace=True))
        if values[name] is not None and name in COLUMNS and not any(items):
            raise InputError(f"--{name} is empty. Give it column names, or leave it out.")
        values[name] = tuple(item.strip() for item in items if item.strip())
    return values | {"decimal": {"point": ".", "comma": ","}.get(values["decimal"])}
