"""The fused kernel's two loops over time, each compiled by XLA.

XLA compiles once per shape. The loops take the number of steps as a value, so sequences can be padded to a few
capacities and the padding is never computed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tfdist_rnn.kernels.fused_cells import Gru, Lstm, Tensors
from tfdist_rnn.kernels.recurrence import State, where_rows
from tfdist_rnn.weights.canonical import Cell


class Loops(NamedTuple):
    """Sequences are `[capacity, batch, ...]`. `masks` is empty, or holds one `[capacity, batch]` mask."""

    # (steps, projected inputs, masks, state, recurrent kernel, bias) -> final state, (outputs, *saved)
    forward: Any
    # (steps, output gradients, masks, saved, final state's gradient, recurrent kernel)
    #     -> initial state's gradient, gradients of the projections, the bias's gradient
    backward: Any


@functools.cache
def loops(cell: Cell, dtype: tf.DType, masked: bool, needs_gradient: bool) -> Loops:
    equations = Lstm if cell.kind == "lstm" else Gru
    shapes = cell.weight_shapes(input_size=0)

    def sequence(width: int) -> tf.TensorSpec:
        return tf.TensorSpec([None, None, width], dtype)

    steps_spec = tf.TensorSpec([], tf.int32)
    masks_spec = (tf.TensorSpec([None, None], tf.bool),) * masked
    state_spec = tuple(tf.TensorSpec([None, size], dtype) for size in cell.state_sizes.values())
    recurrent_spec, bias_spec = tf.TensorSpec(shapes.recurrent_kernel, dtype), tf.TensorSpec(shapes.bias, dtype)
    saved_spec = tuple(sequence(multiple * cell.units) for multiple in equations.SAVED_WIDTHS)
    projected_spec = sequence(shapes.kernel[1])

    @_compiled(steps_spec, projected_spec, masks_spec, state_spec, recurrent_spec, bias_spec)
    def forward(
        steps: tf.Tensor, projected: tf.Tensor, masks: Tensors, state: State, recurrent: tf.Tensor, bias: tf.Tensor
    ) -> tuple[State, Tensors]:
        def step(state: State, now: Tensors) -> tuple[State, Tensors]:
            advanced, saved = equations.forward(now[0], state, recurrent, bias)
            if masked:
                advanced = where_rows(now[1], advanced, state)
            return advanced, (advanced[0], *(saved if needs_gradient else ()))

        widths = [1, *(equations.SAVED_WIDTHS if needs_gradient else ())]
        return _scan(step, state, (projected, *masks), steps, [width * cell.units for width in widths], reverse=False)

    @_compiled(steps_spec, sequence(cell.units), masks_spec, saved_spec, state_spec, recurrent_spec)
    def backward(
        steps: tf.Tensor, d_outputs: tf.Tensor, masks: Tensors, saved: Tensors, d_state: State, recurrent: tf.Tensor
    ) -> tuple[State, Tensors, tf.Tensor]:
        transposed = tf.transpose(recurrent)
        parts = len(d_state)

        def step_back(d_state: State, now: Tensors) -> tuple[State, Tensors]:
            d_state = (d_state[0] + now[0], *d_state[1:])
            if not masked:
                return equations.backward(d_state, now[1:], transposed)
            through_cell = tuple(tf.where(now[1][:, None], part, tf.zeros_like(part)) for part in d_state)
            d_previous, d_projections = equations.backward(through_cell, now[2:], transposed)
            return where_rows(now[1], d_previous, d_state), d_projections

        # The bias's gradient is summed here, while each step's values are still in the cache.
        def step(carry: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
            d_state, d_projections = step_back(carry[:parts], now)
            return (
                *d_state,
                *(total + new for total, new in zip(carry[parts:], d_projections, strict=True)),
            ), d_projections

        widths = [shapes.kernel[1]] * equations.PROJECTION_GRADIENTS
        totals = (tf.zeros([tf.shape(d_outputs)[1], width], dtype) for width in widths)
        carry, d_projections = _scan(
            step, (*d_state, *totals), (d_outputs, *masks, *saved), steps, widths, reverse=True
        )
        return carry[:parts], d_projections, tf.reshape([tf.reduce_sum(each, 0) for each in carry[parts:]], shapes.bias)

    return Loops(forward, backward)


def _compiled(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    return tf.function(input_signature=signature, jit_compile=True, autograph=False)


def _scan(
    step: Callable[[State, Tensors], tuple[State, Tensors]],
    state: State,
    sequences: Tensors,
    steps: tf.Tensor,
    output_widths: list[int],
    reverse: bool,
) -> tuple[State, Tensors]:
    """Runs `step` over the first `steps` entries of `sequences`, and stacks what it emits."""
    capacity = tf.shape(sequences[0])[0]

    def body(index: tf.Tensor, state: State, stacks: tuple[tf.TensorArray, ...]) -> tuple[Any, ...]:
        time = steps - 1 - index if reverse else index
        # Without the barrier XLA fuses the slicing into the arithmetic, which then does not vectorise.
        state, emitted = step(state, tuple(xla.optimization_barrier(*(sequence[time] for sequence in sequences))))
        return index + 1, state, tuple(stack.write(time, value) for stack, value in zip(stacks, emitted, strict=True))

    stacks = tuple(tf.TensorArray(state[0].dtype, capacity, element_shape=[None, width]) for width in output_widths)
    _, state, stacks = tf.while_loop(lambda index, *_: index < steps, body, (0, state, stacks))
    return state, tuple(stack.stack() for stack in stacks)
