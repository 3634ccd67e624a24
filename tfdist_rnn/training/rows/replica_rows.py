"""One replica's rows of the global batch, and the ways between a tensor of those rows and a tensor of all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import tensorflow as tf

from tfdist_rnn._compat.keras_layers import logits_of, mask_of, set_logits, set_mask
from tfdist_rnn._compat.tracing import with_custom_gradient
from tfdist_rnn.errors import InputError
from tfdist_rnn.shapes import dimension
from tfdist_rnn.training.step.lengths.flows import follow_rows

Count: TypeAlias = int | tf.Tensor  # An int wherever the trace knows it.


def even_share(size: Count, parts: int, index: int) -> tuple[Count, Count]:
    """The first row and the number of rows of one of `parts` runs, whose lengths differ by at most one."""
    first, end = ((size * each + parts - 1) // parts for each in (index, index + 1))
    return first, end - first


def replica_number() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))


@dataclass(frozen=True, kw_only=True)
class ReplicaRows:
    """Made and used inside a replica. A tensor may fold time into its rows axis, and so hold several entries a row.

    Attributes:
        replica: Its number, among `replicas`.
        offset: The place of this replica's first row in the global batch.
        count: How many rows of the global batch it has.
        held: How many rows its tensors have. Those after `count` are filler.
        size: The rows of the global batch.
        fraction: The weight of this replica in a mean over the replicas.
        active: `[size]`, False for the filler rows of idle streams. None if there are none.
        averages: Whether the replica's gradients will be multiplied by `fraction` before they are added up.
    """

    replica: int
    replicas: int
    offset: Count
    count: Count
    held: Count
    size: Count
    fraction: tf.Tensor
    active: tf.Tensor | None = None
    averages: bool = False

    def real(self, entries: Count) -> tf.Tensor:
        """For each entry of a rows axis, whether it is of a real row."""
        flags = tf.range(self.held) < self.count
        if self.active is not None:
            flags &= self._cut(self.active, 0, 1)
        return tf.repeat(flags, entries // self.held)

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        """Over the replicas, with a gradient."""
        if self.replicas == 1:
            return value
        if not value.dtype.is_floating:
            return tf.cast(_all_reduce(tf.cast(value, tf.int64)), value.dtype)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            upstream = tf.convert_to_tensor(upstream)
            if not self.averages:
                return _all_reduce(upstream)
            fraction = tf.cast(self.fraction, upstream.dtype)
            return tf.math.divide_no_nan(_all_reduce(upstream * fraction), fraction)

        wide = value if value.dtype == tf.float64 else tf.cast(value, tf.float32)
        total = with_custom_gradient(lambda part: (_all_reduce(tf.stop_gradient(part)), gradient), wide)
        return tf.cast(total, value.dtype)

    def mean(self, value: tf.Tensor) -> tf.Tensor:
        """Over the replicas, by their rows."""
        return self.sum(value * tf.cast(self.fraction, value.dtype))

    def stacked(self, value: tf.Tensor) -> tf.Tensor:
        """Every replica's value, along a new first axis."""
        after = self.replicas - 1 - self.replica
        return self.sum(tf.pad(value[None], [[self.replica, after], *[[0, 0]] * value.shape.rank]))

    def gather(self, own: tf.Tensor, axis: int = 0) -> tf.Tensor:
        """The real rows of all replicas, with their Keras mask."""
        if own.dtype == tf.string:
            raise InputError(
                "A part of the model that spans the rows of a batch takes strings, which replicas cannot exchange. "
                "Turn them into numbers in a layer before it."
            )
        return _with_companions(own, axis, self._gather)

    def _gather(self, own: tf.Tensor, axis: int = 0) -> tf.Tensor:
        each = dimension(own, axis) // self.held
        amounts = [[0, 0]] * own.shape.rank
        amounts[axis] = [self.offset * each, (self.size - self.offset - self.count) * each]
        whole = self.sum(tf.pad(_slice(own, axis, 0, self.count * each), amounts))
        return whole if self.active is None else _take(whole, tf.where(tf.repeat(self._kept, each))[:, 0], axis)

    def own(self, whole: tf.Tensor, axis: int = 0) -> tf.Tensor:
        """The reverse of `gather`. Filler rows get the values of a real one."""
        return _with_companions(whole, axis, self._own)

    def _own(self, whole: tf.Tensor, axis: int = 0) -> tf.Tensor:
        if self.active is not None:
            kept = tf.cast(self._kept, tf.int32)
            places = tf.cumsum(tf.repeat(kept, dimension(whole, axis) // tf.reduce_sum(kept)))
            whole = _take(whole, tf.maximum(places - 1, 0), axis)
        return self.cut(whole, axis)

    def cut(self, whole: tf.Tensor, axis: int = 0) -> tf.Tensor:
        """This replica's rows of a tensor that has all `size` rows."""
        return self._cut(whole, axis, dimension(whole, axis) // self.size)

    def _cut(self, whole: tf.Tensor, axis: int, each: Count) -> tf.Tensor:
        real, missing = _slice(whole, axis, self.offset * each, self.count * each), self.held - self.count
        if isinstance(missing, int) and not missing:
            return real
        repeats = [missing if index == axis else 1 for index in range(whole.shape.rank)]
        return tf.concat([real, tf.tile(_slice(whole, axis, 0, each), repeats)], axis)

    @property
    def _kept(self) -> tf.Tensor:
        return self.active | ~tf.reduce_any(self.active)  # A model may not accept an empty batch.


def _all_reduce(value: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.distribute.get_replica_context().all_reduce("SUM", value), value.shape)


def _slice(tensor: tf.Tensor, axis: int, start: Count, length: Count) -> tf.Tensor:
    return tensor[(slice(None),) * axis + (slice(start, start + length),)]


def _take(tensor: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(tensor[None], indices, axis=axis + 1)[0]  # On axis 0 the gradient would be sparse.


def _with_companions(source: tf.Tensor, axis: int, move: Callable[..., tf.Tensor]) -> tf.Tensor:
    """Keras hangs a mask on a tensor, and on a softmax's output the logits, which its losses read instead."""
    result, mask, logits = move(source, axis), mask_of(source), logits_of(source)
    if mask is not None:
        set_mask(result, move(mask, axis))
    if logits is not None and logits is not source:
        set_logits(result, move(logits, axis))
    if axis == 0:
        follow_rows(result, source, move)
    return result
