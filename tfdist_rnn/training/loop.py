"""What the trainer asks of a strategy."""

import abc
from collections.abc import Callable

import numpy as np

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.state.host_state import HostState
from tfdist_rnn.state.manager import StateManager
from tfdist_rnn.training.steps import Outcome

# Enough to hide the cost of a call, and few enough that a signal is soon answered.
STEPS_PER_CALL = 10


class Loop(abc.ABC):
    """Advances a set of streams. Between calls all of them are at `manager.cursor`, with their state in `manager`."""

    manager: StateManager | HostState

    @abc.abstractmethod
    def advance(self, most: int, should_stop: Callable[[], bool]) -> Outcome:
        """Trains for at least one step and at most `most`."""

    @abc.abstractmethod
    def evaluate(self, streams: Streams) -> np.ndarray:
        """The objective's sums over one epoch of other streams, from a state of their own."""
