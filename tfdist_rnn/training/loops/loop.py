"""What a run asks of a strategy."""

import abc
from collections.abc import Callable

import numpy as np

from tfdist_rnn.data.batch_source import BatchSource
from tfdist_rnn.state.stream_state import StreamState
from tfdist_rnn.training.step.objective import Objective
from tfdist_rnn.training.step.steps import Outcome

# Enough to hide the cost of a call, and few enough that a signal is soon answered.
STEPS_PER_CALL = 10


class Loop(abc.ABC):
    """One traced function, which trains or evaluates on any source of one `signature`.

    Between calls every stream is at `state.cursor`.
    """

    state: StreamState
    objective: Objective

    @abc.abstractmethod
    def advance(self, source: BatchSource, most: int, should_stop: Callable[[], bool]) -> Outcome:
        """Takes at least one step and at most `most`."""

    def evaluate(self, source: BatchSource) -> np.ndarray:
        """The objective's sums over one epoch, whose first window resets the state."""
        self.state.cursor, sums = 0, np.zeros(self.objective.size)
        while remaining := source.steps_per_epoch - self.state.cursor:
            sums += self.advance(source, remaining, lambda: False).sums
        return sums
