"""Replicas in lockstep, each holding the state of its own streams: one device, mirrored and multi-worker."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.state.manager import StateManager
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training.loop import Loop
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.prefetch import Prefetcher
from tfdist_rnn.training.steps import Outcome, Steps, specs_of, stacked_windows, unflat
from tfdist_rnn.training.strategies import replica_devices
from tfdist_rnn.training.updates import Updater

_SECONDS_BETWEEN_PAUSES = 0.5  # At which the progress display moves, and the loss is checked.


class _Runner:
    """One traced function that advances the streams of one `StateManager`."""

    def __init__(
        self, step: PureStep, objective: Objective, strategy: tf.distribute.Strategy, streams: Streams, training: bool
    ) -> None:
        self.manager = manager = StateManager(step.model, streams.batch_size, strategy=strategy, seed=step.seed)
        steps = Steps(step, objective, manager._shares, Updater(step.model, strategy) if training else None)
        example = stacked_windows(streams, 0, 1)

        def run(cursor: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            state, losses, sums = steps(strategy.run(manager._read), unflat(parts, example), cursor)
            strategy.run(manager._write, (state, cursor + tf.size(losses, tf.int64)))
            return losses, sums

        self.function = tf.function(
            run, input_signature=[tf.TensorSpec([], tf.int64), specs_of(example)], autograph=False
        )

    def __call__(self, windows: Prefetcher, cursor: int, most: int, should_pause: Callable[[], bool]) -> Outcome:
        """No result is read between calls, so the host never keeps a GPU waiting."""
        results = []
        with contextlib.closing(windows.calls(cursor, most)) as calls:
            for arguments in calls:
                results.append(self.function(*arguments))
                if should_pause():
                    break
        losses, sums = zip(*results, strict=True)
        return Outcome(np.concatenate(losses), np.stack(sums).astype(np.float64).sum(axis=0))


class SynchronousLoop(Loop):
    def __init__(
        self, step: PureStep, objective: Objective, strategy: tf.distribute.Strategy, streams: Streams, training: bool
    ) -> None:
        self._step, self._objective, self._strategy = step, objective, strategy
        self._windows = Prefetcher(streams)
        self._trainer = _Runner(step, objective, strategy, streams, training)
        self._evaluators: dict[Any, _Runner] = {}
        self.manager: StateManager = self._trainer.manager

    def advance(self, most: int, should_stop: Callable[[], bool]) -> Outcome:
        # Workers must pause at the same step, and their clocks and signals differ.
        alone = len(replica_devices(self._strategy)) == self._strategy.num_replicas_in_sync
        pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES
        return self._trainer(
            self._windows, self.manager.cursor, most, lambda: not alone or should_stop() or time.monotonic() > pause
        )

    def evaluate(self, streams: Streams) -> np.ndarray:
        signature = tuple(specs_of(stacked_windows(streams, 0, 1)))
        if signature not in self._evaluators:
            self._evaluators[signature] = _Runner(self._step, self._objective, self._strategy, streams, training=False)
        # An epoch's first window resets the state.
        return self._evaluators[signature](Prefetcher(streams, len(streams)), 0, len(streams), lambda: False).sums
