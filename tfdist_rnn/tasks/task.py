"""What a kind of data gives the `train` command."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.tasks.optimizers import make_optimizer
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.training.reporting.reports import Report
from tfdist_rnn.training.run import History

DEFAULT_EPOCHS = 10
LEAST_STEPS = 200  # For a run without limits, since ten epochs of a small file may be ten steps.
LOG_EVERY, EVAL_EVERY = 100, 500
_LEAST_INTERVAL = 20


@dataclass(frozen=True)
class Summary:
    """The lines that close a run, and what goes into its directory by name. A picture is drawn only if it is wanted."""

    lines: list[str]
    files: Mapping[str, bytes] = field(default_factory=dict)
    pictures: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)


class Task(abc.ABC):
    """Made from settings and data that has been read."""

    settings: Settings
    train: Streams
    valid: Streams | None
    test: Streams | None
    # Stored in each checkpoint, under a "task" name, so that `predict` needs nothing else.
    metadata: dict[str, Any]

    @property
    def last_step(self) -> int:
        steps, epochs = self.settings.steps, self.settings.epochs
        limits = [steps, None if epochs is None else epochs * len(self.train)]
        return min((limit for limit in limits if limit is not None), default=self._default_steps)

    @property
    def log_every(self) -> int:
        return self._default_intervals[0] if self.settings.log_every is None else self.settings.log_every

    @property
    def eval_every(self) -> int:
        return self._default_intervals[1] if self.settings.eval_every is None else self.settings.eval_every

    @property
    def _default_steps(self) -> int:
        return max(DEFAULT_EPOCHS, -(-LEAST_STEPS // len(self.train))) * len(self.train)

    @property
    def _default_intervals(self) -> tuple[int, int]:
        """Between reports and between validations: an epoch, unless that is very short or very long."""
        epochs = -(-_LEAST_INTERVAL // len(self.train)) * len(self.train)
        return min(epochs, LOG_EVERY), min(epochs, EVAL_EVERY)

    def initial_model(self) -> keras.Model:
        """The compiled model that a run starts from, under the current strategy."""
        settings = self.settings
        keras.utils.set_random_seed(settings.seed)
        model = self._compiled_model(make_optimizer(settings, len(self.train), self.last_step))
        if settings.init_scale is not None:
            random, parts = np.random.default_rng(settings.seed), variables.weight_parts(model)
            limits = -settings.init_scale, settings.init_scale
            drawn = {name: random.uniform(*limits, shape) for name, shape in variables.shapes(parts).items()}
            variables.assign(parts, drawn)
        if settings.init_from and Store(settings.run_dir).latest() is None:
            from tfdist_rnn.interop.warm_start import warm_start

            warm_start(model, settings.init_from, self.metadata.get("vocabulary"))
        return model

    @abc.abstractmethod
    def _compiled_model(self, optimizer: keras.Optimizer) -> keras.Model: ...

    @abc.abstractmethod
    def summary(self, history: History, checkpoint: str) -> Summary:
        """For a run whose last checkpoint is given."""

    @staticmethod
    def last_reports(history: History) -> dict[str, Report]:
        return {report["split"]: report for report in history.reports if report["loss"] is not None}
