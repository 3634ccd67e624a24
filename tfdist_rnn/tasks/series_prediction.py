"""Forecasts from the end of each series in a table, from its start or from where a saved state left off."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist_rnn.log import logger
from tfdist_rnn.tasks.csv_output import as_csv
from tfdist_rnn.tasks.series.encoding import Encoding, series_scaling
from tfdist_rnn.tasks.series.frames import Frame, Rows, filled, scaled_rows
from tfdist_rnn.tasks.series.table.cells import listed
from tfdist_rnn.tasks.series.table.table import Table
from tfdist_rnn.tasks.series_memory import Memory

if TYPE_CHECKING:
    from tfdist_rnn.tasks.forecaster import Forecaster


def continued(table: Table, encoding: Encoding, memory: Memory | None) -> tuple[Frame, np.ndarray]:
    """The remembered rows and then the table's later ones, and each series' first row that is new."""
    table = _without_blank_end(table)
    old_ids = memory.ids if memory else []
    ids = [list(each) for each in sorted({*map(tuple, old_ids), *map(tuple, table.ids)})]
    place = {tuple(each): index for index, each in enumerate(ids)}
    old, new = (np.array([place[tuple(each)] for each in some], int) for some in (old_ids, table.ids))

    mean, scale = encoding.target_scaling(ids)
    familiar = {*map(tuple, encoding.ids), *map(tuple, old_ids)}
    strange = [index for index, each in enumerate(table.ids) if tuple(each) not in familiar]
    if strange:
        names = listed([" ".join(table.ids[index]) for index in strange], 5)
        logger.warning("Training did not see these series, so they are scaled by their own rows: %s.", names)
        own = series_scaling(table, encoding.targets, encoding.mean, encoding.scale)
        mean[new[strange]], scale[new[strange]] = own[0][strange], own[1][strange]
    if memory:
        mean[old], scale[old] = memory.mean, memory.scale
    rows = dataclasses.replace(scaled_rows(table, encoding, mean[new], scale[new]), series=new[table.series])
    remembered = np.zeros(len(ids), int)
    if memory:
        rows = _after(memory, old, rows, len(ids), numbered=not table.time_columns)
    frame = filled(rows, encoding, ids, mean, scale)
    if memory:
        remembered[old] = np.bincount(memory.tail.series)
    return frame, frame.bounds[:-1] + remembered


def _without_blank_end(table: Table) -> Table:
    """A sheet often has its coming dates typed in already. They are what to forecast, and no part of the past."""
    filled_in = ~np.isnan(table.numbers).all(axis=1) | (np.asarray(table.codes) >= 0).any(axis=1)
    last = np.full(len(table.ids), -1)
    np.maximum.at(last, table.series[filled_in], np.flatnonzero(filled_in))
    return table.where((np.arange(len(filled_in)) <= last[table.series]) | (last[table.series] < 0))


def _after(memory: Memory, old: np.ndarray, rows: Rows, series: int, numbered: bool) -> Rows:
    known, last = np.zeros(series, bool), np.zeros(series, rows.times.dtype)
    known[old], last[old] = True, memory.last_times
    if numbered:  # Without a time column, every row given is a new one.
        rows = dataclasses.replace(rows, times=rows.times + last[rows.series])
    fresh = ~known[rows.series] | (rows.times > last[rows.series])
    logger.info("%d new row(s); %d are no later than the saved state, and are skipped", fresh.sum(), (~fresh).sum())
    tail, rows = dataclasses.replace(memory.tail, series=old[memory.tail.series]), rows.take(fresh)
    joined = Rows(**{name: np.concatenate([part, getattr(rows, name)]) for name, part in vars(tail).items()})
    return joined.take(np.argsort(joined.series, kind="stable"))


def advance(model: "Forecaster", frame: Frame, first: np.ndarray, memory: Memory | None) -> Memory:
    encoding = frame.encoding
    state = model.zero_state(len(frame.ids))
    forecast = np.zeros((len(frame.ids), len(encoding.targets), encoding.horizon), np.float32)
    if memory:
        old = first > frame.bounds[:-1]
        forecast[old] = memory.forecast
        for name, part in state.items():
            part[old] = memory.state[name]
    for rows, values in model.run(frame, first, state):
        last = rows + 1 == frame.bounds[frame.series[rows] + 1]
        forecast[frame.series[rows[last]]] = values[last]
    return Memory.at_end_of(frame, forecast, state)


def forecast_csv(table: Table, frame: Frame, memory: Memory) -> bytes:
    header, labels, values = forecast_rows(table, frame, memory)
    return as_csv(header, (label + numbers for label, numbers in zip(labels, values.tolist(), strict=True)))


def forecast_rows(table: Table, frame: Frame, memory: Memory) -> tuple[list[str], list[list[Any]], np.ndarray]:
    """The header, and for each series and step ahead: its ids, the time and the step; and each target's value."""
    encoding, count = frame.encoding, len(frame.ids)
    series, steps = np.repeat(np.arange(count), encoding.horizon), np.tile(np.arange(encoding.horizon) + 1, count)
    times = encoding.clock.format(encoding.clock.after(memory.last_times[series], steps), dates_alone=True)
    values = frame.in_own_units(memory.forecast, np.arange(count)).swapaxes(1, 2).reshape(len(series), -1)
    taken = [*table.id_columns, *encoding.targets]
    own = [
        table.time_columns[0] if len(table.time_columns) == 1 else "time" if table.time_columns else "row",
        "horizon",
    ]
    own = [f"{name}_" if name in taken else name for name in own]
    labels = [[*frame.ids[index], time, step] for index, time, step in zip(series, times, steps.tolist(), strict=True)]
    return [*table.id_columns, *own, *encoding.targets], labels, values
