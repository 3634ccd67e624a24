"""Dropout that gives the same run on any number of replicas."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn.errors import InputError
from tfdist_rnn.layers.noise import dropout_noise
from tfdist_rnn.shapes import dimension


def require_rate(name: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {rate!r}.")
    return float(rate)


@keras.saving.register_keras_serializable(package="tfdist_rnn")
class Dropout(keras.Layer):
    """`keras.layers.Dropout`, with a mask that belongs to the stream and not to the device.

    Args:
        rate: The share of values set to 0 in training.
        noise_shape: The mask's shape. 1 shares the mask along an axis, and `None` takes the input's size.
        seed: Changes the masks.
        batch_axis: The axis that holds the rows: 1 for time-major input.
        **kwargs: Those of any Keras layer, such as `name`.

    Examples:
        >>> dropped = tfdist_rnn.Dropout(0.5)(tf.ones((2, 100)), training=True)
        >>> np.unique(dropped).tolist()
        [0.0, 2.0]
    """

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        *,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rate = require_rate("rate", rate)
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = seed
        self.batch_axis = batch_axis
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self.rate == 0:
            return inputs
        given = tuple(self.noise_shape or [None] * inputs.shape.rank)
        given = (1,) * (inputs.shape.rank - len(given)) + given
        shared = given[self.batch_axis] == 1
        # A batch size in `noise_shape` is the global one, which a replica does not see.
        shape = [1 if size == 1 else dimension(inputs, axis) for axis, size in enumerate(given)]
        shape.insert(0, shape.pop(self.batch_axis))
        noise = dropout_noise(self, self.rate, shape, inputs.dtype, same_for_all_rows=shared)
        return inputs * (keras.ops.moveaxis(noise, 0, self.batch_axis) if self.batch_axis else noise)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("rate", "noise_shape", "seed", "batch_axis")
        return super().get_config() | {name: getattr(self, name) for name in names}
