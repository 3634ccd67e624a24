"""Puts a table's rows in order of series and time, and deals with rows that share both."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.series.table.cells import Cells, Column, fold


def series_of(cells: Cells, ids: Sequence[Column]) -> tuple[np.ndarray, list[list[str]]]:
    """Series are in the order of their ids, whatever the order of the rows. An id is text: "NA" and "007" are ids."""
    if not ids:
        return np.zeros(len(cells.row_numbers), np.int64), [[]]
    for column in ids:
        if (column.texts == "").any():
            raise InputError(
                f"{cells.where(column.first(column.texts == '')[0])} has no value in the id column {column.name!r}. "
                "Fill it in: every row must say which series it belongs to."
            )
        spellings = pd.Series(column.texts).groupby([fold(text) for text in column.texts]).agg(list)
        for alike in [texts for texts in spellings if len(texts) > 1][:1]:
            logger.warning("The ids %r and %r in %s count as different series.", *alike[:2], cells.path)
    ranks = np.stack([np.argsort(np.argsort(column.texts))[column.codes] for column in ids], axis=1)
    series = pd.DataFrame(ranks).groupby(list(range(len(ids)))).ngroup().to_numpy()
    firsts = np.unique(series, return_index=True)[1]
    return series, [[column.texts[column.codes[row]] for column in ids] for row in firsts]


class RowOrder:
    """`duplicates` is "error", or which of several rows at one time to keep: "first", "last" or their "mean"."""

    def __init__(self, series: np.ndarray, times: np.ndarray, duplicates: str) -> None:
        self._series, self._times, self._duplicates = series, times, duplicates
        self._order = np.lexsort((times, series))
        series, times = series[self._order], times[self._order]
        self._repeats = (series[1:] == series[:-1]) & (times[1:] == times[:-1])

    def check(self, cells: Cells, ids: Sequence[Column], others: Sequence[Column]) -> None:
        if self._duplicates != "error" or not self._repeats.any():
            return
        pair = self._order[self._repeats.argmax() :][:2]
        (first, second), time, count = cells.row_numbers[pair], self._times[pair[0]], int(self._repeats.sum())
        keys = self._likely_ids(others) if 3 * count > len(self._order) else []
        hint = f"={','.join(column.name for column in (*ids, *keys))}" if keys else ""
        raise InputError(
            f"{cells.path} has duplicate times: rows {first} and {second} are both at "
            f"{pd.Timestamp(time) if time.dtype.kind == 'M' else time}, and {count:,} row(s) repeat a time. If it "
            f"holds several series, say --id_columns{hint}. If the time is spread over more columns, list them in "
            "--time_column. To merge such rows, say --duplicate_times=first, last or mean."
        )

    def arranged(self, values: np.ndarray, measured: bool = False) -> np.ndarray:
        """Only `measured` values have a mean; of others, the last row's is kept."""
        values, starts = values[self._order], np.append(True, ~self._repeats)
        if measured and self._duplicates == "mean":
            return pd.DataFrame(values).groupby(np.cumsum(starts)).mean().to_numpy()
        return values[starts if self._duplicates == "first" else np.append(~self._repeats, True)]

    def _likely_ids(self, columns: Sequence[Column]) -> Sequence[Column]:
        """The fewest columns, up to three, that tell apart the rows of one time."""
        few = [column for column in columns if 2 * len(column.texts) <= len(column.codes)]
        few = sorted(few, key=lambda column: len(column.texts))[:6]
        for chosen in itertools.chain.from_iterable(itertools.combinations(few, size) for size in (1, 2, 3)):
            keys = [self._series, self._times, *(column.codes for column in chosen)]
            if not pd.DataFrame(dict(enumerate(keys))).duplicated().any():
                return chosen
        return []
