"""Gradient accumulation under parameter servers. Keras has one accumulator, which all lanes would race for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat import optimizers
from tfdist_rnn._compat.shadowing import shadowed


class LaneAccumulators:
    """A row of sums per lane, on the server of each weight. Keras's own are right only after `collect`."""

    def __init__(self, optimizer: keras.Optimizer, lanes: int) -> None:
        self._optimizer = optimizer
        self._steps = optimizer.gradient_accumulation_steps
        self._whole = optimizers.gradient_accumulators(optimizer)
        self._by_lane = []
        for whole in self._whole:
            with tf.device(whole.device):
                self._by_lane.append(tf.Variable(tf.zeros([lanes, *whole.shape], whole.dtype), trainable=False))

    def broadcast(self) -> None:
        """Starts every lane from the optimizer's sums, which may have come from a checkpoint."""
        for whole, by_lane in zip(self._whole, self._by_lane, strict=True):
            with tf.device(whole.device):
                by_lane.assign(tf.broadcast_to(whole, by_lane.shape))

    def collect(self) -> None:
        """Gives the optimizer the lanes' mean, which is the sum that one device would have."""
        for whole, by_lane in zip(self._whole, self._by_lane, strict=True):
            with tf.device(whole.device):
                whole.assign(tf.reduce_mean(by_lane, axis=0))

    @contextlib.contextmanager
    def tracing(self, lane: tf.Tensor, step: tf.Tensor) -> Iterator[None]:
        """Keras sees an optimizer that does not accumulate, and hands its unscaled gradients to us."""
        optimizer = self._optimizer

        def accumulate(update: optimizers.Apply, gradients: list[Any], targets: list[Any]) -> None:
            rows = [self._by_lane[optimizers.variable_index(optimizer, target)] for target in targets]

            def across_replicas(strategy: tf.distribute.Strategy, reduced: list[Any]) -> None:
                for by_lane, gradient in zip(rows, strategy.experimental_local_results(reduced)[0], strict=True):
                    _add(by_lane, lane, gradient)

                def finish_group() -> None:
                    means = [by_lane.sparse_read(lane) / self._steps for by_lane in rows]
                    strategy.extended.call_for_each_replica(lambda: update(means, targets))
                    for by_lane in rows:
                        by_lane.scatter_update(tf.IndexedSlices(tf.zeros([], by_lane.dtype), [lane]))

                def only_average() -> None:  # Keras moves the averaged weights at every step.
                    with optimizers.clipping_replaced(optimizer, list):
                        strategy.extended.call_for_each_replica(lambda: update([], []))

                tf.cond((step + 1) % self._steps == 0, finish_group, only_average)

            tf.distribute.get_replica_context().merge_call(across_replicas, (gradients,))

        with shadowed(optimizer, gradient_accumulation_steps=None), optimizers.update_wrapped(optimizer, accumulate):
            yield


def _add(by_lane: tf.Variable, lane: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices) -> None:
    if isinstance(gradient, tf.IndexedSlices):
        rows = tf.cast(gradient.indices, lane.dtype)
        by_lane.scatter_nd_add(tf.stack([tf.fill(tf.shape(rows), lane), rows], axis=1), gradient.values)
    else:
        by_lane.scatter_add(tf.IndexedSlices(gradient[None], [lane]))
