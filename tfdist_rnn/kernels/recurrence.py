"""The signature that every kernel has: `run(Recurrence) -> (outputs, final state)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from tfdist_rnn.weights.canonical import Cell, Weights

Tensors = tuple[tf.Tensor, ...]
State = Tensors
Activation = Callable[[tf.Tensor], tf.Tensor]

STANDARD_ACTIVATIONS = {
    "activation": (keras.activations.tanh, tf.tanh),
    "recurrent_activation": (keras.activations.sigmoid, tf.sigmoid),
}


class Lookup(NamedTuple):
    """Says that a layer's inputs are `table[ids]`."""

    table: tf.Tensor  # [tokens, features]
    ids: tf.Tensor  # Laid out like the inputs, without the features.


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """One layer's work in one direction. Every float tensor has the same dtype.

    A kernel returns `h` after each step, laid out like `inputs`, and the state after the last. A masked step leaves
    the state as it is, so its output is the `h` before it.
    """

    cell: Cell
    weights: Weights
    time_major: bool
    inputs: tf.Tensor  # [time, batch, features] or [batch, time, features]
    state: State  # (h, c) or (h,), each [batch, size]
    mask: tf.Tensor | None = None  # [time, batch] or [batch, time], True where a step is real
    needs_gradient: bool = True
    expects_gradient: bool = True  # Otherwise a kernel may keep nothing, and compute again should one be asked for.
    lookup: Lookup | None = None  # A kernel may compute from this in place of `inputs`.
    needs_input_gradient: bool = True  # Otherwise the gradient may reach the lookup's table without them.
    may_be_saved: bool = True  # Otherwise the graph is one of our own steps, which nobody exports.
    # cuDNN cannot compute the rest.
    activation: Activation = tf.tanh
    recurrent_activation: Activation = tf.sigmoid
    recurrent_noise: tf.Tensor | None = None  # [batch, output size], multiplies h before the recurrent product
    unroll: bool = False

    @property
    def time_axis(self) -> int:
        return time_axis_of(self.inputs, self.time_major)

    @property
    def is_standard(self) -> bool:
        """Whether these are the default LSTM's or GRU's equations."""
        is_plain = self.cell.reset_after and not self.cell.proj_size and self.recurrent_noise is None
        return is_plain and all(getattr(self, name) in standard for name, standard in STANDARD_ACTIVATIONS.items())


Kernel = Callable[[Recurrence], tuple[tf.Tensor, State]]


def worth_a_lookup(job: Recurrence) -> bool:
    """With few distinct tokens, projecting the table is less work than projecting every position."""
    positions = job.inputs.shape[-3:-1].num_elements()
    return job.lookup is not None and positions is not None and 2 * job.lookup.table.shape[-2] <= positions


def time_axis_of(sequence: tf.Tensor, time_major: bool) -> int:
    return sequence.shape.rank - (3 if time_major else 2)


def where_rows(rows: tf.Tensor, chosen: State, otherwise: State) -> State:
    """Each row from `chosen` where `rows` (`[batch]`) is true, and from `otherwise` elsewhere."""
    return tuple(tf.where(rows[:, None], first, second) for first, second in zip(chosen, otherwise, strict=True))
