"""The forecasting model: building it, its loss, and running it along whole series."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.format import Arrays, Checkpoint
from tfdist_rnn.kernels.names import KernelName
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.tasks.architecture import RecurrentStack, load_trained
from tfdist_rnn.tasks.series.encoding import Encoding
from tfdist_rnn.tasks.series.frames import Frame
from tfdist_rnn.tasks.series.saved_state import SavedState

_MAX_SERIES = 512
_MAX_WINDOW = 512
_MAX_VALUES = 2**22  # In any one array of a call.


def build_model(stack: RecurrentStack, metadata: dict[str, Any]) -> keras.Model:
    """At every step, all `horizon` scaled values of each target: `[rows, time, targets, horizon]`.

    A forecast is the last value, plus a linear function of the recent ones, plus what the stack adds. Both start at
    zero, so training starts from the last-value baseline, and neither sees the level, so a series may leave its own.
    """
    encoding = Encoding.from_json(metadata["encoding"])
    targets, horizon = len(encoding.targets), encoding.horizon
    features = keras.Input((None, encoding.features), name="features")
    recent = keras.Input((None, targets, encoding.lags), name="recent")
    last = recent[..., -1:]
    shape = recent[..., :-1] - last
    linear = keras.layers.Dense(horizon, use_bias=False, kernel_initializer="zeros", name="linear")(shape)
    learned = keras.layers.EinsumDense(
        "bsu,uth->bsth", (None, targets, horizon), bias_axes="th", kernel_initializer="zeros", name="head"
    )(stack(features))
    return keras.Model({"features": features, "recent": recent}, last + linear + learned, name="forecaster")


def huber_where_known(truth: tf.Tensor, forecast: tf.Tensor) -> tf.Tensor:
    """For each origin, the mean over the values that are not NaN. Beyond one deviation, an error counts linearly."""
    known = ~tf.math.is_nan(truth)
    error = tf.abs(tf.where(known, forecast - tf.where(known, truth, 0.0), 0.0))
    total = tf.reduce_sum(tf.where(error < 1, error**2 / 2, error - 0.5), axis=[-2, -1])
    return total / tf.maximum(tf.reduce_sum(tf.cast(known, total.dtype), axis=[-2, -1]), 1)


class Forecaster:
    """A trained model on the local host, in float32."""

    def __init__(self, model: keras.Model) -> None:
        self.step = PureStep(model)
        self._call = tf.function(self._advance, autograph=False)

    def _zero_state(self, series: int) -> Arrays:
        return {name: np.array(part) for name, part in self.step.zero_state(series).items()}

    def _advance(self, inputs: Arrays, state: ModelState, mask: tf.Tensor) -> tuple[tf.Tensor, ModelState]:
        return self.step(inputs, state, mask=mask, needs_gradient=False)

    def from_start(self, frame: Frame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, `[n]`, and the scaled forecasts made at them, `[n, targets, horizon]`, until every row has had one."""
        return self._run(frame, frame.bounds[:-1], self._zero_state(len(frame.ids)))

    def to_end(self, frame: Frame, first: np.ndarray, saved: SavedState | None) -> SavedState:
        """The state and the forecast at each series' last row. `saved` is from before its `first` row."""
        state = self._zero_state(len(frame.ids))
        forecast = np.zeros((len(frame.ids), len(frame.encoding.targets), frame.encoding.horizon), np.float32)
        if saved:
            old = first > frame.bounds[:-1]
            forecast[old] = saved.forecast
            for name, part in state.items():
                part[old] = saved.state[name]
        for rows, values in self._run(frame, first, state):
            last = rows + 1 == frame.bounds[frame.series[rows] + 1]
            forecast[frame.series[rows[last]]] = values[last]
        return SavedState.at_end_of(frame, forecast, state)

    def _run(self, frame: Frame, first: np.ndarray, state: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Reads each series from its `first` row to its end, and moves its row of `state` along."""
        encoding, lengths = frame.encoding, frame.bounds[1:] - first
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        if not len(order):
            return
        width = max(len(encoding.targets) * max(encoding.horizon, encoding.lags), encoding.features, 512)
        batch = min(len(order), _MAX_SERIES, max(_MAX_VALUES // width, 1))
        # Rounded up, so that the models of series of similar lengths share a trace.
        window = int(min(-(-lengths.max() // 32) * 32, _MAX_WINDOW, max(_MAX_VALUES // (width * batch), 1)))
        for start in range(0, len(order), batch):
            group = order[start : start + batch]
            padded = np.resize(group, batch)  # One shape, so one compilation.
            carried = {name: tf.constant(part[padded]) for name, part in state.items()}
            for offset in range(0, lengths[group[0]], window):
                steps = offset + np.arange(window)
                mask = (steps < lengths[padded, None]) & (np.arange(batch) < len(group))[:, None]
                rows = first[padded, None] + np.where(mask, steps, 0)
                forecasts, carried = self._call(frame.inputs(rows), carried, mask)
                yield rows[mask], forecasts.numpy()[mask]
            for name, part in carried.items():
                state[name][group] = part.numpy()[: len(group)]


class Forecasters:
    """Loads many in turn. Those of one shape are one `Forecaster`, traced once, with the weights last loaded."""

    def __init__(self, kernel: KernelName = "auto") -> None:
        self._kernel = kernel
        self._by_shape: dict[str, Forecaster] = {}

    def load(self, checkpoint: Checkpoint) -> Forecaster:
        shape = str([checkpoint.metadata["architecture"], sorted((n, w.shape) for n, w in checkpoint.weights.items())])
        if shape in self._by_shape:
            variables.load_weights(self._by_shape[shape].step.model, checkpoint.weights, checkpoint.path)
        else:
            self._by_shape[shape] = Forecaster(load_trained(build_model, checkpoint, self._kernel))
        return self._by_shape[shape]
