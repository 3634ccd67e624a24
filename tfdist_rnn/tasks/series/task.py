"""Forecasting one or many time series from a table."""

import dataclasses
import json
from collections.abc import Iterator

import keras
import numpy as np

from tfdist_rnn.checkpoint.store import open_checkpoint
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.log import logger
from tfdist_rnn.tasks import forecast_errors, forecaster, pictures
from tfdist_rnn.tasks.architecture import Stack
from tfdist_rnn.tasks.series.forecast_source import ForecastSource, windows_in
from tfdist_rnn.tasks.series_data import Part, SeriesData
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.tasks.task import Summary, Task
from tfdist_rnn.training.run import History

DEFAULT_BATCH_SIZE = 32
DEFAULT_WINDOW = 48
_PICTURED_SERIES = 4


class SeriesTask(Task):
    def __init__(self, settings: Settings, data: SeriesData) -> None:
        self.settings, self._data = settings, data
        self._stack = Stack.of(settings)
        lengths = _origins(data.train)
        # A default window divides the longest series evenly, so that little of it is padding.
        window = settings.window or int(-(-lengths.max() // windows_in(lengths.max(), DEFAULT_WINDOW)))
        windows = int(windows_in(lengths, window).sum())
        batch_size = settings.batch_size or min(DEFAULT_BATCH_SIZE, max(windows // 2, min(windows, len(lengths))))
        if batch_size > windows:
            logger.warning("The table fills only %d of the --batch_size=%d streams.", windows, batch_size)

        def held_out(part: Part | None) -> Streams | None:
            if part is None:
                return None
            streams = settings.eval_batch_size or min(batch_size, int(windows_in(_origins(part), window).sum()))
            warm_up = int(windows_in(np.array(2 * DEFAULT_WINDOW), window)) * settings.carry_state
            return Streams(ForecastSource(*part, streams, window, warm_up, settings.carry_state))

        self.train = Streams(ForecastSource(*data.train, batch_size, window, carry_state=settings.carry_state))
        self.valid, self.test = held_out(data.valid), held_out(data.test)
        self.metadata = {
            "task": "series",
            "architecture": dataclasses.asdict(self._stack),
            "encoding": data.encoding.to_json(),
            "reading": dataclasses.asdict(data.reading),
        }

    def _compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        settings = self.settings
        model = forecaster.build(
            self._stack, self._data.encoding, settings.dropout, settings.kernel, settings.precision
        )
        model.compile(optimizer, forecaster.huber_where_known)
        return model

    def summary(self, history: History, checkpoint: str) -> Summary:
        lines = [f"{split} loss {report['loss']:.4f}" for split, report in self.last_reports(history).items()]
        split, part = ("test", self._data.test) if self._data.test else ("valid", self._data.valid)
        if part is None:
            return Summary(lines)
        frame, encoding = part.frame, self._data.encoding
        trained = forecaster.Forecaster.load(open_checkpoint(checkpoint))
        origins = pictures.origins_to_show(part, _PICTURED_SERIES)
        shown: dict[int, np.ndarray] = {}

        def forecasts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            """From each series' start, as `predict` makes them."""
            for rows, values in trained.run(frame, frame.bounds[:-1], trained.zero_state(len(frame.ids))):
                chosen = np.isin(rows, origins)
                shown.update(zip(rows[chosen].tolist(), values[chosen], strict=True))
                yield rows, values

        errors = forecast_errors.measure(part, forecasts())
        report = {"step": history.step, "split": split, "season": encoding.season, "errors": errors}
        return Summary(
            lines + forecast_errors.summarise(split, errors, encoding.horizon, encoding.season),
            files={"errors.json": json.dumps(report, indent=1).encode() + b"\n"},
            pictures={"forecast.png": lambda: pictures.forecast_against_truth(frame, shown, split)},
        )


def _origins(part: Part) -> np.ndarray:
    return part.frame.bounds[1:] - 1 - part.first
