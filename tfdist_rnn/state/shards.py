"""Which rows of the global batch each replica holds."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.errors import InputError
from tfdist_rnn.nested import map_present


class Shards:
    """Equal runs of consecutive rows, in replica order. Rows past the end of the batch are padding.

    Padding repeats the last real row: zeros could make a model produce NaN, which a weight of 0 does not remove.
    """

    def __init__(self, strategy: tf.distribute.Strategy, batch_size: int) -> None:
        self.strategy = strategy
        self.batch_size = batch_size
        self.rows = -(-batch_size // strategy.num_replicas_in_sync)

    def own_rows(self) -> tf.Tensor:
        """Inside a replica: its rows' places in the global batch."""
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
        return replica * self.rows + tf.range(self.rows, dtype=tf.int64)

    def split(self, values: Any, axis: int = 0) -> Any:
        """Turns each array of a structure into one value per replica."""

        def split_one(value: Any) -> Any:
            with tf.device("CPU:0"):
                value = tf.convert_to_tensor(value)
            if value.shape.rank <= axis or value.shape[axis] not in (None, self.batch_size):
                raise InputError(
                    f"Axis {axis} of shape {tuple(value.shape)} must be the batch size, {self.batch_size}."
                )
            if self.strategy.num_replicas_in_sync == 1:
                return value

            def shard(replica: tf.distribute.experimental.ValueContext) -> tf.Tensor:
                rows = replica.replica_id_in_sync_group * self.rows + np.arange(self.rows)
                with tf.device("CPU:0"):
                    return tf.gather(value, np.minimum(rows, self.batch_size - 1), axis=axis)

            return self.strategy.experimental_distribute_values_from_function(shard)

        return map_present(split_one, values)

    def gather(self, values: Any, axis: int = 0) -> Any:
        """The reverse of `split`. Every worker of a cluster must call it."""

        def gather_one(value: Any) -> tf.Tensor:
            local = self.strategy.experimental_local_results(value)
            spread = len(local) < self.strategy.num_replicas_in_sync
            whole = self.strategy.gather(value, axis) if spread else tf.concat(local, axis)
            return tf.gather(whole, tf.range(self.batch_size), axis=axis)

        return tf.nest.map_structure(gather_one, values)
