"""Where a stateful layer keeps its state when no state manager does, as in plain `model.fit`."""

from collections.abc import Sequence

import tensorflow as tf

from tfdist_rnn._compat.trackable import SavedByValue
from tfdist_rnn.kernels.recurrence import State

_ROLES = ("training", "inference")


class CarriedState(SavedByValue):
    """A state of any number of rows. Inside a replica it is that replica's rows; outside, all rows in batch order.

    Inference continues from where training stopped, but on a copy, so validation does not disturb training.
    """

    def __init__(self, sizes: Sequence[int], dtype: str) -> None:
        self._sizes = list(sizes)
        self._empty = tf.TensorSpec([0, sum(sizes)], dtype)
        self._strategy = tf.distribute.get_strategy()
        with tf.init_scope():
            self._variables = {
                role: tf.Variable(
                    tf.zeros(self._empty.shape, dtype),
                    name=f"{role}_state",
                    shape=tf.TensorShape(None),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                )
                for role in _ROLES
            }
        # Of the variables themselves, a checkpoint would take the first replica's alone.
        super().__init__(_ROLES, self._load, self._store, self._all_holders)

    def read(self, training: bool, rows: int | tf.Tensor | None = None) -> State:
        """With `rows`, a state of another size belongs to other streams, and zeros take its place."""
        packed = self._load("training" if training else "inference")
        if rows is not None:
            held = tf.shape(packed)[0]
            with_zero_row = tf.concat([packed, tf.zeros([1, packed.shape[1]], packed.dtype)], axis=0)
            packed = tf.gather(with_zero_row, tf.where(tf.equal(held, rows), tf.range(rows), held))
        return tuple(tf.split(packed, self._sizes, axis=1))

    def write(self, state: State, training: bool) -> None:
        packed = tf.concat([tf.cast(part, self._empty.dtype) for part in state], axis=1)
        for role in self._variables if training else ["inference"]:
            self._store(role, packed)

    def reset(self) -> None:
        for role in self._variables:
            self._store(role, tf.zeros_like(self._load(role)))

    def _holders(self, role: str) -> Sequence[tf.Variable]:
        if tf.distribute.get_strategy() is self._strategy and not tf.distribute.in_cross_replica_context():
            return [self._variables[role]]
        return self._strategy.experimental_local_results(self._variables[role])

    def _load(self, role: str) -> tf.Tensor:
        return tf.concat([tf.reshape(holder, [-1, sum(self._sizes)]) for holder in self._holders(role)], axis=0)

    def _store(self, role: str, packed: tf.Tensor) -> None:
        holders = self._holders(role)
        rows, count = tf.shape(packed)[0], len(holders)
        shares = [rows // count + tf.cast(index < rows % count, tf.int32) for index in range(count)]
        for holder, part in zip(holders, tf.split(packed, shares) if count > 1 else [packed], strict=True):
            # Grappler takes the shape of an assigned value for that of every read, so hide it behind a run-time 0.
            holder.assign(tf.reshape(part, tf.shape(part) + tf.minimum(tf.size(holder), 0)))

    def _all_holders(self) -> dict[str, tf.Variable]:
        return {f"{role}_{index}": holder for role in _ROLES for index, holder in enumerate(self._holders(role))}
