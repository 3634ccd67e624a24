"""What the trainer asks of a strategy."""

import abc
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import InputError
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

    def agree(self, flags: list[bool]) -> list[bool]:
        """Each flag, true if any worker of the job raised it."""
        return flags

    def is_same(self, value: Any) -> bool:
        """Whether every worker of the job has this JSON value."""
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
        bits = np.unpackbits(np.frombuffer(digest[:8], np.uint8)).astype(bool)
        somewhere = np.reshape(self.agree([*bits.tolist(), *(~bits).tolist()]), (2, -1))
        return not somewhere.all(axis=0).any()  # No bit is 1 on one worker and 0 on another.

    def require_same(self, values: Mapping[str, Any]) -> None:
        """Refuses a job whose workers differ in one of these values, and so would hang or diverge."""
        for what, value in values.items():
            if not self.is_same(value):
                raise InputError(f"The workers of this job do not have the same {what}.")
