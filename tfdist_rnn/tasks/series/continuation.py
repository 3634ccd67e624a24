"""Where one model goes on in a table: from each series' start, or from where a saved state left off."""

import dataclasses
from typing import Any

import numpy as np

from tfdist_rnn import storage
from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.output import listed
from tfdist_rnn.tasks.series.encoding import Encoding, series_scaling
from tfdist_rnn.tasks.series.frames import Frame, Rows, filled, scaled_rows
from tfdist_rnn.tasks.series.saved_state import SavedState
from tfdist_rnn.tasks.series.table.table import Table


class Continuation:
    """`frame` has the saved rows and then the table's later ones, and `first` is each series' first new row."""

    def __init__(self, checkpoint: Checkpoint, table: Table, state_path: str | None) -> None:
        self.checkpoint, self._table, self.state_path = checkpoint, table, state_path
        self.saved = SavedState.read(state_path, checkpoint) if state_path and storage.exists(state_path) else None
        self.frame, self.first = _continued(table, Encoding.from_json(checkpoint.metadata["encoding"]), self.saved)

    def forecast_rows(self, end: SavedState) -> tuple[list[str], list[list[Any]], np.ndarray]:
        """The header, and for each series and step ahead: its ids, the time and the step; and each target's value."""
        table, frame = self._table, self.frame
        encoding, count = frame.encoding, len(frame.ids)
        series, steps = np.repeat(np.arange(count), encoding.horizon), np.tile(np.arange(encoding.horizon) + 1, count)
        times = encoding.clock.format(encoding.clock.after(end.last_times[series], steps), dates_alone=True)
        values = frame.in_own_units(end.forecast, np.arange(count)).swapaxes(1, 2).reshape(len(series), -1)
        time = table.time_columns[0] if len(table.time_columns) == 1 else "time" if table.time_columns else "row"
        own = [f"{name}_" if name in (*table.id_columns, *encoding.targets) else name for name in (time, "horizon")]
        labels = [[*frame.ids[index], *when] for index, *when in zip(series, times, steps.tolist(), strict=True)]
        return [*table.id_columns, *own, *encoding.targets], labels, values


def _continued(table: Table, encoding: Encoding, saved: SavedState | None) -> tuple[Frame, np.ndarray]:
    table = _without_blank_end(table)
    old_ids = saved.ids if saved else []
    ids = [list(each) for each in sorted({*map(tuple, old_ids), *map(tuple, table.ids)})]
    place = {tuple(each): index for index, each in enumerate(ids)}
    old, new = (np.array([place[tuple(each)] for each in some], int) for some in (old_ids, table.ids))

    mean, scale = encoding.target_scaling(ids)
    seen = {*map(tuple, encoding.ids), *map(tuple, old_ids)}
    unseen = [index for index, each in enumerate(table.ids) if tuple(each) not in seen]
    if unseen:
        names = listed([" ".join(table.ids[index]) for index in unseen], 5)
        logger.warning("Training did not see these series, so they are scaled by their own rows: %s.", names)
        own = series_scaling(table, encoding.targets, encoding.mean, encoding.scale)
        mean[new[unseen]], scale[new[unseen]] = own[0][unseen], own[1][unseen]
    if saved:
        mean[old], scale[old] = saved.mean, saved.scale
    rows = dataclasses.replace(scaled_rows(table, encoding, mean[new], scale[new]), series=new[table.series])
    saved_rows = np.zeros(len(ids), int)
    if saved:
        rows = _after(saved, old, rows, len(ids), numbered=not table.time_columns)
        saved_rows[old] = np.bincount(saved.tail.series)
    frame = filled(rows, encoding, ids, mean, scale)
    return frame, frame.bounds[:-1] + saved_rows


def _without_blank_end(table: Table) -> Table:
    """A sheet often has its coming dates typed in already. They are what to forecast, and no part of the past."""
    filled_in = ~np.isnan(table.numbers).all(axis=1) | (np.asarray(table.codes) >= 0).any(axis=1)
    last = np.full(len(table.ids), -1)
    np.maximum.at(last, table.series[filled_in], np.flatnonzero(filled_in))
    return table.where((np.arange(len(filled_in)) <= last[table.series]) | (last[table.series] < 0))


def _after(saved: SavedState, old: np.ndarray, rows: Rows, series: int, numbered: bool) -> Rows:
    known, last = np.zeros(series, bool), np.zeros(series, rows.times.dtype)
    known[old], last[old] = True, saved.last_times
    if numbered:  # Without a time column, every row given is a new one.
        rows = dataclasses.replace(rows, times=rows.times + last[rows.series])
    fresh = ~known[rows.series] | (rows.times > last[rows.series])
    logger.info("%d new row(s); %d are no later than the saved state, and are skipped", fresh.sum(), (~fresh).sum())
    tail, rows = dataclasses.replace(saved.tail, series=old[saved.tail.series]), rows.take(fresh)
    joined = Rows(**{name: np.concatenate([part, getattr(rows, name)]) for name, part in vars(tail).items()})
    return joined.take(np.argsort(joined.series, kind="stable"))
