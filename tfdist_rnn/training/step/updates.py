"""From one replica's gradients to changed weights."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfdist_rnn._compat import optimizers
from tfdist_rnn.checkpoint import variables
from tfdist_rnn.training.step.fused_optimizers import fused_updates


class Updater:
    """Sums the gradients over the replicas, and only then lets the optimizer clip and apply them."""

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy) -> None:
        self.optimizer = model.optimizer
        self.strategy = strategy
        self.variables = variables.optimized_variables(model)
        variables.build_optimizer(model, self.optimizer, strategy)

    @contextlib.contextmanager
    def tracing(self, cursor: tf.Tensor) -> Iterator[None]:
        """Wraps the `strategy.run` of the step at `cursor`."""
        with (
            optimizers.gradients_already_reduced(self.optimizer, self.strategy),
            fused_updates(optimizers.innermost(self.optimizer)),
        ):
            yield

    def apply(self, gradients: list[tf.Tensor | tf.IndexedSlices | None]) -> None:
        """Inside a replica."""
        pairs = [pair for pair in zip(gradients, self.variables, strict=True) if pair[0] is not None]
        if pairs:
            found, targets = (list(column) for column in zip(*pairs, strict=True))
            self.optimizer.apply(self._reduce(found, targets), targets)

    def _reduce(self, gradients: list[tf.Tensor | tf.IndexedSlices], targets: list[tf.Variable]) -> list[tf.Tensor]:
        # Dense, so that repeated embedding rows are summed before the optimizer squares them or takes a norm.
        dense = [densified(gradient, target) for gradient, target in zip(gradients, targets, strict=True)]
        if self.strategy.num_replicas_in_sync == 1:
            return dense
        return tf.distribute.get_replica_context().all_reduce("SUM", dense)


def densified(gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable) -> tf.Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
