"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from tfdist_rnn.cluster.consensus import Consensus

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequests:
    """Inside the `with` block, `received` holds the signals that have arrived. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def agreed(self, workers: Consensus) -> signal.Signals | None:
        """A signal that any worker has received. Every worker must call it."""
        raised = workers.any([number in self.received for number in STOP_SIGNALS])
        return STOP_SIGNALS[raised.index(True)] if any(raised) else None

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.add(number)
