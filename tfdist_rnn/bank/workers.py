"""A bank over several processes: which members this one trains, and how all learn the results."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdist_rnn.bank.member import MemberResult


def own_members(strategy: tf.distribute.Strategy, count: int) -> list[int]:
    """Members are assigned to the job's replicas in turn."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return list(range(count))
    replicas = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
    own = set(map(int, strategy.experimental_local_results(replicas)))
    return [index for index in range(count) if index % strategy.num_replicas_in_sync in own]


def all_results(strategy: tf.distribute.Strategy, own: Sequence[MemberResult]) -> list[MemberResult]:
    """Every worker must call it."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return list(own)
    lines = ["".join(json.dumps(dataclasses.asdict(result)) + "\n" for result in own)]

    def as_numbers(_: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        """This worker's first replica sends the results of all of them. Every device can gather floats."""
        text = (lines.pop() if lines else "") + "\n"
        return tf.constant(np.frombuffer(text.encode(), np.uint8), tf.float32)

    gathered = strategy.gather(strategy.experimental_distribute_values_from_function(as_numbers), axis=0)
    return [
        MemberResult(**json.loads(line)) for line in gathered.numpy().astype(np.uint8).tobytes().splitlines() if line
    ]
