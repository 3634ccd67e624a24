"""What is known of a tensor's padding, and the arithmetic of masks."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import tensorflow as tf

from tfdist_rnn.shapes import dimension


@dataclass(frozen=True, eq=False)
class Timeline:
    """The real steps along one time axis."""

    mask: tf.Tensor  # bool, [rows, time]
    origins: frozenset[int]  # The fed tensors whose steps these are, by their place in the flattened data.
    trailing: bool = True  # No padding comes before a real step.
    reverse_of: "Timeline | None" = None

    @property
    def lengths(self) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(self.mask, tf.int32), axis=1)

    @property
    def width(self) -> int | tf.Tensor:
        return dimension(self.mask, 1)

    def resized(self, lengths: tf.Tensor, width: int | tf.Tensor) -> "Timeline":
        """With that many real steps at the start of each row. An empty row stays empty."""
        mask = tf.range(width) < tf.where(self.lengths > 0, lengths, 0)[:, None]
        static = width if isinstance(width, int) else None
        return Timeline(tf.ensure_shape(mask, [self.mask.shape[0], static]), self.origins)

    def reversed(self) -> "Timeline":
        return self.reverse_of or Timeline(tf.reverse(self.mask, [1]), self.origins, False, self)

    def spread(self, rank: int, axis: int, rows: int = 0) -> tf.Tensor:
        """The mask, shaped to broadcast over a tensor."""
        mask = self.mask if rows < axis else tf.transpose(self.mask)
        for other in range(rank):
            if other not in (rows, axis):
                mask = tf.expand_dims(mask, other)
        return mask


class Doubt(NamedTuple):
    """Why a tensor's real steps are not known, or its values may depend on the padding."""

    cause: str
    certain: bool  # The padding does reach real values. Otherwise it only may.
    origins: frozenset[int]


@dataclass(frozen=True, eq=False)
class Flow:
    """Of one tensor. By default, padding has nothing to do with it.

    Attributes:
        times: By axis. Attention scores have two.
        rows: The axis of the rows. It is a time axis too where a reshape has merged the two.
        doubt: Stays with everything that is computed from the tensor.
        guarded: A mask has gone into it, so the code that made it deals with padding by itself.
        filler: What is known to stand at the padded steps: zeros, or the last real value.
    """

    times: Mapping[int, Timeline] = field(default_factory=dict)
    rows: int | None = 0
    doubt: Doubt | None = None
    guarded: bool = False
    filler: Literal["zero", "last"] | None = None

    @property
    def origins(self) -> frozenset[int]:
        return frozenset().union(*(each.origins for each in (*self.times.values(), self.doubt) if each))

    @property
    def is_padded(self) -> bool:
        return bool(self.times or self.doubt)

    def only_time(self) -> tuple[int, Timeline] | None:
        """The axis and its steps, for an ordinary batch of sequences."""
        if len(self.times) != 1 or self.rows != 0 or 0 in self.times:
            return None
        return next(iter(self.times.items()))

    def doubting(self, doubt: Doubt | None) -> "Flow":
        return dataclasses.replace(self, doubt=gravest([self.doubt, doubt]))


def gravest(doubts: Iterable[Doubt | None]) -> Doubt | None:
    """The first that is certain, or else the first."""
    return max(filter(None, doubts), key=lambda doubt: doubt.certain, default=None)


def joined(first: Timeline, second: Timeline) -> Timeline:
    """Of two tensors that are combined step by step."""
    if first is second:
        return first
    if first.reverse_of and second.reverse_of:
        return joined(first.reverse_of, second.reverse_of).reversed()
    return Timeline(first.mask & second.mask, first.origins | second.origins, first.trailing and second.trailing)


def filled(values: tf.Tensor, steps: Timeline, axis: int, filler: float = 0) -> tf.Tensor:
    return tf.where(steps.spread(values.shape.rank, axis), values, tf.cast(filler, values.dtype))


def take_steps(values: tf.Tensor, places: tf.Tensor, axis: int) -> tf.Tensor:
    """`places`, `[rows, time]`, says which step of its own row each step is taken from."""
    return tf.gather(values, places, axis=axis, batch_dims=1)


def packed(values: tf.Tensor, steps: Timeline, axis: int) -> tuple[tf.Tensor, Timeline]:
    """With each row's real steps moved to its start."""
    if steps.trailing:
        return values, steps
    order = tf.argsort(tf.cast(~steps.mask, tf.int32), axis=1, stable=True)
    moved = tf.ensure_shape(take_steps(values, order, axis), values.shape)
    return moved, steps.resized(steps.lengths, steps.width)


def unpacked(values: tf.Tensor, steps: Timeline, axis: int) -> tf.Tensor:
    """The reverse of `packed`."""
    if steps.trailing:
        return values
    places = tf.maximum(tf.cumsum(tf.cast(steps.mask, tf.int32), axis=1) - 1, 0)
    return tf.ensure_shape(take_steps(values, places, axis), values.shape)


def in_place(values: tf.Tensor, steps: Timeline, axis: int) -> tuple[tf.Tensor, Timeline]:
    """Reversing a row moves its padding to the other end. This moves it back, and keeps the real steps' order."""
    if steps.reverse_of is None:
        return values, steps
    return unpacked(packed(values, steps, axis)[0], steps.reverse_of, axis), steps.reverse_of
