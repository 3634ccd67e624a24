"""What a kind of data gives the `train` command."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.training.reports import Report
from tfdist_rnn.training.run import History


@dataclass(frozen=True)
class Summary:
    """The lines that close a run, and what goes into its directory by name. A picture is drawn only if it is wanted."""

    lines: list[str]
    files: Mapping[str, bytes] = field(default_factory=dict)
    pictures: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)


class Task(abc.ABC):
    train: Streams
    valid: Streams | None
    test: Streams | None
    # Stored in each checkpoint, under a "task" name, so that `predict` needs nothing else.
    metadata: dict[str, Any]
    # A run without limits is at least this long, since ten epochs of a small file may be ten steps.
    least_steps = 0

    @abc.abstractmethod
    def compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        """Called inside the strategy's scope."""

    @abc.abstractmethod
    def summary(self, history: History, checkpoint: str) -> Summary:
        """For a run whose last checkpoint is given."""

    @staticmethod
    def last_reports(history: History) -> dict[str, Report]:
        return {report["split"]: report for report in history.reports if report["loss"] is not None}
