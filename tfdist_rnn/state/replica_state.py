"""Every stream's state in variables of the replica that computes the stream."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.state.shards import Shards


class ReplicaState:
    """A `StreamState`."""

    def __init__(self, step: PureStep, strategy: tf.distribute.Strategy, batch_size: int) -> None:
        self.batch_size, self.shards = batch_size, Shards(strategy, batch_size)
        self._step, self._strategy = step, strategy

        def per_replica(value: tf.Tensor) -> tf.Variable:
            return tf.Variable(value, trainable=False, synchronization=tf.VariableSynchronization.ON_READ)

        with strategy.scope():
            self._variables = tf.nest.map_structure(per_replica, step.zero_state(self.shards.rows))
            self._cursor = per_replica(tf.constant(0, tf.int64))
        self._read_all = tf.function(lambda: self.shards.gather(strategy.run(self.read)), autograph=False)

    # Inside a replica

    def read(self) -> ModelState:
        return {name: self._local(variable).read_value() for name, variable in self._variables.items()}

    def read_cursor(self) -> tf.Tensor:
        return self._local(self._cursor).read_value()

    def write(self, state: ModelState, cursor: tf.Tensor) -> None:
        for name, variable in self._variables.items():
            self._local(variable).assign(state[name])
        self._local(self._cursor).assign(cursor)

    def _local(self, variable: tf.Variable) -> tf.Variable:
        copies = self._strategy.experimental_local_results(variable)
        return copies[0] if self._strategy.num_replicas_in_sync == 1 else variable

    # For the global batch

    @property
    def cursor(self) -> int:
        return int(self._strategy.experimental_local_results(self._cursor)[0].numpy())

    @cursor.setter
    def cursor(self, value: int) -> None:
        for copy in self._strategy.experimental_local_results(self._cursor):
            copy.assign(value)

    def zero_state(self) -> ModelState:
        return self._step.zero_state(self.batch_size)

    def gather(self) -> dict[str, np.ndarray]:
        return {name: part.numpy() for name, part in self._read_all().items()} if self._variables else {}

    def scatter(self, state: Any) -> None:
        for name, shards in self.shards.split(self._step.named_state(state, self.batch_size)).items():
            copies = self._strategy.experimental_local_results(self._variables[name])
            for copy, shard in zip(copies, self._strategy.experimental_local_results(shards), strict=True):
                copy.assign(shard)
