"""Replicas in lockstep, each holding the state of its own streams: one device, mirrored and multi-worker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.data.streams import Streams
from tfdist_rnn.state.manager import StateManager
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training.loop import STEPS_PER_CALL, Loop
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.steps import Outcome, Steps, flat, specs_of, stacked_windows, unflat
from tfdist_rnn.training.updates import Updater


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

    def __call__(self, streams: Streams, count: int) -> Outcome:
        cursor = self.manager.cursor
        losses, sums = self.function(cursor, flat(stacked_windows(streams, cursor, count)))
        return Outcome(losses.numpy(), sums.numpy().astype(np.float64))


class SynchronousLoop(Loop):
    def __init__(
        self, step: PureStep, objective: Objective, strategy: tf.distribute.Strategy, streams: Streams, training: bool
    ) -> None:
        self._step, self._objective, self._strategy, self._streams = step, objective, strategy, streams
        self._trainer = _Runner(step, objective, strategy, streams, training)
        self._evaluators: dict[Any, _Runner] = {}
        self.manager: StateManager = self._trainer.manager

    def advance(self, most: int, should_stop: Callable[[], bool]) -> Outcome:
        return self._trainer(self._streams, min(most, STEPS_PER_CALL))

    def evaluate(self, streams: Streams) -> np.ndarray:
        signature = tuple(specs_of(stacked_windows(streams, 0, 1)))
        if signature not in self._evaluators:
            self._evaluators[signature] = _Runner(self._step, self._objective, self._strategy, streams, training=False)
        runner = self._evaluators[signature]
        runner.manager.cursor = 0  # An epoch's first window resets the state.
        counts = [min(STEPS_PER_CALL, len(streams) - start) for start in range(0, len(streams), STEPS_PER_CALL)]
        return np.sum([runner(streams, count).sums for count in counts], axis=0)
