"""The recurrent stack that every task's model has, as its checkpoint describes it."""

from dataclasses import dataclass
from typing import Any, Self

import keras

from tfdist_rnn.layers.cells import CudnnGRU, CudnnLSTM
from tfdist_rnn.layers.dropout import Dropout
from tfdist_rnn.tasks.settings import Settings


@dataclass(frozen=True)
class Stack:
    cell: str
    units: int
    num_layers: int
    bidirectional: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.cell, settings.units, settings.num_layers, settings.bidirectional)

    def layers(self, dropout: float, kernel: str, dtype: str, return_sequences: bool = True) -> list[keras.Layer]:
        """The stack, and dropout after it."""
        recurrent = (CudnnLSTM if self.cell == "lstm" else CudnnGRU)(
            self.units,
            num_layers=self.num_layers,
            dropout=dropout,
            bidirectional=self.bidirectional,
            stateful=not self.bidirectional,
            return_sequences=return_sequences,
            kernel=kernel,
            dtype=dtype,
            name="rnn",
        )
        return [recurrent, Dropout(dropout, dtype=dtype, name="dropout")]

    def __call__(self, inputs: Any, dropout: float, kernel: str, dtype: str, return_sequences: bool = True) -> Any:
        """Adds the `layers` to a functional model."""
        recurrent, noise = self.layers(dropout, kernel, dtype, return_sequences)
        return noise(recurrent(inputs))

    def embedding(self, vocabulary_size: int, dtype: str) -> keras.Layer:
        # Keras's default, within ±0.05, is too faint for the gates and learns much more slowly.
        unit_normal = keras.initializers.RandomNormal(stddev=1.0)
        return keras.layers.Embedding(vocabulary_size, self.units, unit_normal, dtype=dtype, name="embedding")
