"""A loop over time that XLA compiles.

XLA compiles once per shape. The loop takes the number of steps as a value, so sequences can be padded to a few
capacities and the padding is never computed. It reads and writes along any axis, so no sequence is transposed.
"""

import collections
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist_rnn._compat import tracing
from tfdist_rnn.kernels.recurrence import Recurrence, State, Tensors
from tfdist_rnn.shapes import dimension
from tfdist_rnn.weights.canonical import Cell

Step = Callable[[State, Tensors], tuple[State, Tensors]]

STEPS_SPEC = tf.TensorSpec([], tf.int64)  # An int32 would be on the host, and uploaded for every call.

_EXACT_LENGTHS = 2
_SMALLEST_CAPACITY = 16

_lengths_seen: dict[tuple[Cell, int | None], set[int]] = collections.defaultdict(set)


class Capacity:
    """The padded length that a job's loops are compiled for: 16, 32, 48, 64, 96, 128, 192, and so on.

    The first lengths that a shape is run with stay exact, so that a fixed window pays for no padding.
    """

    def __init__(self, job: Recurrence) -> None:
        self._job, self._axis = job, job.time_axis
        self._steps = dimension(job.inputs, self._axis)
        self.steps = tf.cast(self._steps, STEPS_SPEC.dtype)
        seen = _lengths_seen[job.cell, job.state[0].shape[-2]]
        self._is_exact = isinstance(self._steps, int) and (self._steps in seen or len(seen) < _EXACT_LENGTHS)
        if self._is_exact:
            seen.add(self._steps)
            return
        sizes = tf.constant([_SMALLEST_CAPACITY] + [half * 2**power for power in range(4, 29) for half in (2, 3)])
        # Shapes are on the host, and a GPU would select among them in its own memory.
        self._extra = tf.reduce_min(sizes - self._steps + tf.maximum(tf.minimum(self._steps - sizes, 1), 0) * 2**30)

    def pad(self, sequence: tf.Tensor) -> tf.Tensor:
        if self._is_exact:
            return sequence
        return tf.pad(sequence, [[0, self._extra if axis == self._axis else 0] for axis in range(sequence.shape.rank)])

    def trim(self, sequence: tf.Tensor) -> tf.Tensor:
        trimmed = sequence if self._is_exact else sequence[(slice(None),) * self._axis + (slice(self._steps),)]
        return tf.ensure_shape(trimmed, [*self._job.inputs.shape[:-1], sequence.shape[-1]])


def compiled(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a loop, inside a function that may not be inlined.

    TensorFlow takes a compiled call to be cheap, and would run two that become ready together one after the other on
    one thread. A function's body starts on a thread of its own.
    """
    compile_ = tf.function(input_signature=signature, jit_compile=True, autograph=False)

    def decorate(function: Callable[..., Any]) -> Any:
        inner = compile_(function)
        detached = tracing.never_inlined(lambda *arguments: inner(*arguments), signature)
        detached.compiled = inner
        return detached

    return decorate


def where_live(flags: tf.Tensor, chosen: State, otherwise: State) -> State:
    return tuple(tf.where(flags, first, second) for first, second in zip(chosen, otherwise, strict=True))


def zeros_of_width(like: tf.Tensor, width: int) -> tf.Tensor:
    shape = tf.concat([tf.shape(like)[:-1], [width]], axis=0)
    return tf.ensure_shape(tf.zeros(shape, like.dtype), [*like.shape[:-1], width])


def scan(
    step: Step, state: State, sequences: Tensors, axis: int, steps: tf.Tensor, output_widths: list[int], reverse: bool
) -> tuple[State, Tensors]:
    """Runs `step` over the first `steps` entries of `sequences` along `axis`, and stacks what it emits.

    XLA's own slicing takes the time as a value. TensorFlow's would have it compile again for each number of steps.
    """
    steps = tf.cast(steps, tf.int32)
    is_time = tf.constant([each == axis for each in range(sequences[0].shape.rank)])

    def body(index: tf.Tensor, state: State, stacks: Tensors) -> tuple[Any, ...]:
        start = tf.where(is_time, steps - 1 - index if reverse else index, 0)

        def read(sequence: tf.Tensor) -> tf.Tensor:
            entry = tracing.dynamic_slice(sequence, start, tf.where(is_time, 1, tf.shape(sequence)))
            return tf.squeeze(entry, axis)

        def write(stack: tf.Tensor, entry: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tracing.dynamic_update_slice(stack, tf.expand_dims(entry, axis), start), stack.shape)

        # Without the barrier XLA fuses the slicing into the arithmetic, which then does not vectorise.
        now = tuple(
            tf.ensure_shape(tracing.optimization_barrier(read(each))[0], [*state[0].shape[:-1], each.shape[-1]])
            for each in sequences
        )
        state, emitted = step(state, now)
        return index + 1, state, tuple(map(write, stacks, emitted))

    stacks = tuple(zeros_of_width(sequences[0], width) for width in output_widths)
    _, state, stacks = tf.while_loop(lambda index, *_: index < steps, body, (0, state, stacks))
    return state, stacks
