"""The forecasting model: building it, its loss, and running it along whole series."""

from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.format import Arrays, Checkpoint
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.tasks.architecture import Stack
from tfdist_rnn.tasks.series.encoding import Encoding
from tfdist_rnn.tasks.series.frames import Frame

_MAX_SERIES = 512
_MAX_WINDOW = 512
_MAX_VALUES = 2**22  # In any one array of a call.


def build(
    stack: Stack, encoding: Encoding, dropout: float = 0.0, kernel: str = "auto", dtype: str = "float32"
) -> keras.Model:
    """At every step, all `horizon` scaled values of each target: `[rows, time, targets, horizon]`.

    A forecast is the last value, plus a linear function of the recent ones, plus what the stack adds. Both start at
    zero, so training starts from the last-value baseline, and neither sees the level, so a series may leave its own.
    """
    targets, horizon = len(encoding.targets), encoding.horizon
    features = keras.Input((None, encoding.features), name="features")
    recent = keras.Input((None, targets, encoding.lags), name="recent")
    last = recent[..., -1:]
    shape = recent[..., :-1] - last
    linear = keras.layers.Dense(horizon, use_bias=False, kernel_initializer="zeros", name="linear")(shape)
    learned = keras.layers.EinsumDense(
        "bsu,uth->bsth", (None, targets, horizon), bias_axes="th", kernel_initializer="zeros", name="head"
    )(stack(features, dropout, kernel, dtype))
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

    @classmethod
    def load(cls, checkpoint: Checkpoint, kernel: str = "auto") -> Self:
        metadata = checkpoint.metadata
        model = build(Stack(**metadata["architecture"]), Encoding.from_json(metadata["encoding"]), kernel=kernel)
        variables.load_weights(model, checkpoint.weights, checkpoint.path)
        return cls(model)

    def zero_state(self, series: int) -> Arrays:
        return {name: np.array(part) for name, part in self.step.zero_state(series).items()}

    def _advance(self, inputs: Any, state: ModelState, mask: tf.Tensor) -> tuple[tf.Tensor, ModelState]:
        return self.step(inputs, state, mask=mask, needs_gradient=False)

    def run(self, frame: Frame, first: np.ndarray, state: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Reads each series from its `first` row to its end, and moves its row of `state` along.

        Yields rows, `[n]`, and the scaled forecasts made at them, `[n, targets, horizon]`.
        """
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

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._by_shape: dict[str, Forecaster] = {}

    def load(self, checkpoint: Checkpoint) -> Forecaster:
        shape = str([checkpoint.metadata["architecture"], sorted((n, w.shape) for n, w in checkpoint.weights.items())])
        if shape in self._by_shape:
            variables.load_weights(self._by_shape[shape].step.model, checkpoint.weights, checkpoint.path)
        else:
            self._by_shape[shape] = Forecaster.load(checkpoint, self._kernel)
        return self._by_shape[shape]
