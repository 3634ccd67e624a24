"""A language model's output layer, with a row of weights for each token."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.layers.candidates import Candidates
from tfdist_rnn.shapes import dimension


class TokenLogits(keras.Layer):
    """A `Dense` layer whose kernel is the transpose of an embedding's table. A checkpoint's readers see that `Dense`.

    Rows can be shared with the input, and can be fetched and updated a few at a time.

    Args:
        table: The model's own embedding, which ties the two, or one that only this layer holds.
        is_tied: Whether it is the model's own.
        bias_initializer: For the bias of each token.
        candidates: With these, the trainer's steps take a sampled softmax. A call always gives all the logits.
    """

    def __init__(
        self,
        table: keras.layers.Embedding,
        is_tied: bool,
        bias_initializer: str | Callable[..., tf.Tensor] = "zeros",
        candidates: Candidates | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table, self.is_tied, self._bias_initializer = table, is_tied, bias_initializer
        self.candidates = candidates
        self.supports_masking = True

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if not self.table.built:
            self.table.build(input_shape[:-1])
        self.bias = self.add_weight(name="bias", shape=(self.table.input_dim,), initializer=self._bias_initializer)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """In the ops of a `Dense` layer, which the native output layer recognises."""
        kernel = tf.transpose(tf.cast(tf.convert_to_tensor(self.table.embeddings), inputs.dtype))
        product = tf.matmul(tf.reshape(inputs, [-1, kernel.shape[0]]), kernel)
        leading = [dimension(inputs, axis) for axis in range(inputs.shape.rank - 1)]
        return tf.nn.bias_add(tf.reshape(product, [*leading, kernel.shape[1]]), self.bias)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.table.input_dim)

    def get_config(self) -> dict[str, Any]:
        owner = self.table.name if self.is_tied else f"{self.name}/{self.table.name}"
        return super().get_config() | {"units": self.table.input_dim, "table": f"{owner}/embeddings"}


class TransposedTable:
    """Stands in for a `Dense` layer's kernel, where a file's weights are assigned."""

    def __init__(self, layer: TokenLogits) -> None:
        self._table = layer.table.embeddings
        self.shape, self.dtype = tuple(self._table.shape)[::-1], self._table.dtype

    def numpy(self) -> np.ndarray:
        return self._table.numpy().T

    def assign(self, kernel: np.ndarray) -> None:
        self._table.assign(kernel.T)
