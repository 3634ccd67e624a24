"""How workers that train in step come to one decision. Every worker must make the same calls."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_rnn.errors import InputError


class Consensus:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.has_peers = (
            isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
            and len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync
        )
        self._vote = tf.function(
            lambda flags: strategy.reduce("SUM", strategy.run(tf.identity, (flags,)), axis=None), autograph=False
        )

    def any(self, flags: list[bool]) -> list[bool]:
        """Each flag, true if any worker raised it."""
        if not self.has_peers:
            return flags
        return (self._vote(tf.constant(np.array(flags, np.float32))).numpy() > 0).tolist()

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self.any([False])

    def is_same(self, value: Any) -> bool:
        """Whether every worker has this JSON value."""
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
        bits = np.unpackbits(np.frombuffer(digest[:8], np.uint8)).astype(bool)
        somewhere = np.reshape(self.any([*bits.tolist(), *(~bits).tolist()]), (2, -1))
        return not somewhere.all(axis=0).any()  # No bit is 1 on one worker and 0 on another.

    def require_same(self, values: Mapping[str, Any]) -> None:
        """Refuses a job whose workers differ in one of these values, and so would hang or diverge."""
        for what, value in values.items():
            if not self.is_same(value):
                raise InputError(f"The workers of this job do not have the same {what}.")
