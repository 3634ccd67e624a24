"""Replicas in lockstep, each holding the state of its own streams: one device, mirrored and multi-worker."""

import contextlib
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist_rnn.cluster.strategies import replica_devices
from tfdist_rnn.data.batch_source import BatchSource
from tfdist_rnn.nested import unflat
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.state.replica_state import ReplicaState
from tfdist_rnn.training.loops.loop import Loop
from tfdist_rnn.training.loops.prefetch import Prefetcher
from tfdist_rnn.training.step.objective import Objective
from tfdist_rnn.training.step.steps import Outcome, Steps, specs_of
from tfdist_rnn.training.step.updates import Updater

_SECONDS_BETWEEN_PAUSES = 0.5  # At which the progress display moves, and the loss is checked.


class SynchronousLoop(Loop):
    def __init__(
        self, step: PureStep, objective: Objective, strategy: tf.distribute.Strategy, like: BatchSource, training: bool
    ) -> None:
        self.objective, self._training = objective, training
        self.state = held = ReplicaState(step, strategy, like.batch_size)
        self._has_peers = len(replica_devices(strategy)) < strategy.num_replicas_in_sync
        self._windows: Prefetcher | None = None
        steps = Steps(step, objective, held.shards, Updater(step.model, strategy) if training else None)
        example = like.stacked_windows(0, 1)

        def run(cursor: tf.Tensor, parts: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            state, losses, sums = steps(strategy.run(held.read), unflat(parts, example), cursor)
            strategy.run(held.write, (state, cursor + tf.size(losses, tf.int64)))
            return losses, sums

        signature = [tf.TensorSpec([], tf.int64), specs_of(example)]
        self.function = tf.function(run, input_signature=signature, autograph=False)

    def advance(self, source: BatchSource, most: int, should_stop: Callable[[], bool]) -> Outcome:
        """No result is read between calls, so the host never keeps a GPU waiting."""
        # Windows that were read ahead serve only training's next call. Arrays may be changed between evaluations.
        if not self._training or self._windows is None or self._windows.source is not source:
            self._windows = Prefetcher(source, None if self._training else source.steps_per_epoch)
        pause, results = time.monotonic() + _SECONDS_BETWEEN_PAUSES, []
        with contextlib.closing(self._windows.calls(self.state.cursor, most)) as calls:
            for arguments in calls:
                results.append(self.function(*arguments))
                # Workers must pause at the same step, and their clocks and signals differ.
                if self._training and (self._has_peers or should_stop() or time.monotonic() > pause):
                    break
        losses, sums = zip(*results, strict=True)
        return Outcome(np.concatenate(losses), np.stack(sums).astype(np.float64).sum(axis=0))
