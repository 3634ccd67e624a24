"""What a kind of data gives the `train` command."""

import abc
from typing import Any

import keras

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.training.run import History


class Task(abc.ABC):
    train: Streams
    valid: Streams | None
    test: Streams | None
    # Stored in each checkpoint, under a "task" name, so that `predict` needs nothing else.
    metadata: dict[str, Any]

    @abc.abstractmethod
    def compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        """Called inside the strategy's scope."""

    @abc.abstractmethod
    def summary(self, history: History, checkpoint: str) -> list[str]:
        """The lines that close a run, whose last checkpoint is given."""
