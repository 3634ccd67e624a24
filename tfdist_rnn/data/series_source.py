"""One long series, cut into consecutive streams."""

import math
from typing import Any

import keras
import numpy as np

from tfdist_rnn.data.batch_source import BatchSource, Window, take
from tfdist_rnn.data.sequences import as_arrays
from tfdist_rnn.errors import InputError, require_count
from tfdist_rnn.nested import flat


class SeriesSource(BatchSource):
    def __init__(self, x: Any, y: Any, batch_size: int, window: int, sample_weight: Any, carry_state: bool) -> None:
        self.batch_size = require_count("batch_size", batch_size)
        self.window = require_count("window", window)
        self._x, self._y = as_arrays("x", x), None if y is None else as_arrays("y", y)
        self._sample_weight = None if sample_weight is None else as_arrays("sample_weight", sample_weight)
        self._carry_state = carry_state
        shapes = [array.shape for array in self._arrays()]
        if len({shape[0] for shape in shapes}) != 1 or not shapes[0][0]:
            raise InputError(
                f"x, y and any sample_weight need the same number of time steps, at least 1; got {shapes}."
            )
        if self._sample_weight is not None and getattr(self._sample_weight, "ndim", None) != 1:
            raise InputError("sample_weight must be one array with a value per time step.")
        shortest, longer = divmod(shapes[0][0], self.batch_size)
        self._lengths = shortest + (np.arange(self.batch_size) < longer)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self.steps_per_epoch = math.ceil(self._lengths[0] / self.window)

    def _arrays(self) -> list[np.ndarray]:
        return flat((self._x, self._y, self._sample_weight))

    def content(self) -> list[np.ndarray]:
        return [*self._arrays(), np.array([self._carry_state])]

    def rows_at(self, cursors: np.ndarray) -> Window:
        index = np.repeat(cursors % self.steps_per_epoch, self.batch_size)
        starts, lengths = (np.tile(each, len(cursors))[:, None] for each in (self._starts, self._lengths))
        offsets = index[:, None] * self.window + np.arange(self.window)
        mask = offsets < lengths
        reset = (index == 0) | (not self._carry_state)
        # Padding repeats the stream's last step, which the model is known to accept.
        times = starts + np.minimum(offsets, lengths - 1)
        if self._y is None:
            return Window(take(self._x, times), None, None, None, mask, reset)
        targets = take(self._y, times)
        weights = None if self._sample_weight is None else take(self._sample_weight, times)
        return Window(
            inputs=take(self._x, times),
            targets=targets,
            counted=keras.tree.map_structure(lambda _: mask, targets),
            weights=None if weights is None else keras.tree.map_structure(lambda _: weights, targets),
            mask=mask,
            reset=reset,
        )

    def in_data_order(self, outputs: np.ndarray, per_step: bool) -> np.ndarray:
        offsets = np.arange(self.steps_per_epoch * self.window).reshape(-1, self.window)
        real = offsets < self._lengths[:, None, None]
        return outputs[real if per_step else real[..., 0]]
