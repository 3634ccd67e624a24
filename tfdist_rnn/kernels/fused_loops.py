"""The fused kernel's two loops over time, each compiled by XLA.

XLA compiles once per shape. The loops take the number of steps as a value, so sequences can be padded to a few
capacities and the padding is never computed. They read and write along any axis, so no sequence is transposed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist_rnn._compat import tracing
from tfdist_rnn.kernels.fused_cells import Gru, Lstm, Tensors
from tfdist_rnn.kernels.recurrence import State
from tfdist_rnn.weights.canonical import Cell

Step = Callable[[State, Tensors], tuple[State, Tensors]]


class Variant(NamedTuple):
    """What a pair of loops is traced for."""

    cell: Cell
    dtype: tf.DType
    rank: int  # Of a sequence: 4 with an axis over models, and otherwise 3.
    time_axis: int
    masked: bool
    needs_gradient: bool


class Loops(NamedTuple):
    """Sequences are padded to a capacity. `masks` is empty, or holds one sequence of width 1."""

    # (steps, projected inputs, masks, state, recurrent kernel, bias) -> final state, (outputs, *saved)
    forward: Any
    # (steps, output gradients, masks, saved, final state's gradient, recurrent kernel)
    #     -> initial state's gradient, gradients of the projections, the bias's gradient
    backward: Any


@functools.cache
def loops(variant: Variant) -> Loops:
    cell, dtype, rank, time_axis, masked, needs_gradient = variant
    equations = Lstm if cell.kind == "lstm" else Gru
    shapes = cell.weight_shapes(input_size=0)
    gate_width = shapes.kernel[1]
    saved_widths = [multiple * cell.units for multiple in equations.SAVED_WIDTHS]

    def spec(*shape: int | None, dtype: tf.DType = dtype) -> tf.TensorSpec:
        return tf.TensorSpec([None] * (rank - 3) + list(shape), dtype)

    steps_spec = tf.TensorSpec([], tf.int32)
    masks_spec = (spec(None, None, 1, dtype=tf.bool),) if masked else ()
    state_spec = tuple(spec(None, size) for size in cell.state_sizes.values())
    saved_spec = tuple(spec(None, None, width) for width in saved_widths)
    recurrent_spec = spec(*shapes.recurrent_kernel)

    @_compiled(steps_spec, spec(None, None, gate_width), masks_spec, state_spec, recurrent_spec, spec(*shapes.bias))
    def forward(
        steps: tf.Tensor, projected: tf.Tensor, masks: Tensors, state: State, recurrent: tf.Tensor, bias: tf.Tensor
    ) -> tuple[State, Tensors]:
        bias_rows = bias[..., None, :] if len(shapes.bias) == 1 else bias

        def step(state: State, now: Tensors) -> tuple[State, Tensors]:
            advanced, saved = equations.forward(now[0], state, recurrent, bias_rows)
            if masked:
                advanced = _where(now[1], advanced, state)
            return advanced, (advanced[0], *(saved if needs_gradient else ()))

        widths = [cell.units, *(saved_widths if needs_gradient else ())]
        return _scan(step, state, (projected, *masks), time_axis, steps, widths, reverse=False)

    @_compiled(steps_spec, spec(None, None, cell.units), masks_spec, saved_spec, state_spec, recurrent_spec)
    def backward(
        steps: tf.Tensor, d_outputs: tf.Tensor, masks: Tensors, saved: Tensors, d_state: State, recurrent: tf.Tensor
    ) -> tuple[State, Tensors, tf.Tensor]:
        transposed = tf.linalg.matrix_transpose(recurrent)
        parts = len(d_state)

        def step_back(d_state: State, now: Tensors) -> tuple[State, Tensors]:
            d_state = (d_state[0] + now[0], *d_state[1:])
            if not masked:
                return equations.backward(d_state, now[1:], transposed)
            through_cell = tuple(tf.where(now[1], part, tf.zeros_like(part)) for part in d_state)
            d_previous, d_projections = equations.backward(through_cell, now[2:], transposed)
            return _where(now[1], d_previous, d_state), d_projections

        # The bias's gradient is summed here, while each step's values are still in the cache.
        def step(carry: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
            d_state, d_projections = step_back(carry[:parts], now)
            totals = (total + new for total, new in zip(carry[parts:], d_projections, strict=True))
            return (*d_state, *totals), d_projections

        widths = [gate_width] * equations.PROJECTION_GRADIENTS
        carry = (*d_state, *(_zeros(d_state[0], width) for width in widths))
        carry, d_projections = _scan(step, carry, (d_outputs, *masks, *saved), time_axis, steps, widths, reverse=True)
        d_biases = [tf.reduce_sum(total, axis=-2) for total in carry[parts:]]
        return carry[:parts], d_projections, d_biases[0] if len(d_biases) == 1 else tf.stack(d_biases, axis=-2)

    return Loops(forward, backward)


def _compiled(*signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a loop, inside a function that may not be inlined.

    TensorFlow takes a compiled call to be cheap, and would run two that become ready together one after the other on
    one thread. A function's body starts on a thread of its own.
    """
    compile_ = tf.function(input_signature=signature, jit_compile=True, autograph=False)

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = compile_(function)
        detached = tracing.never_inlined(lambda *arguments: compiled(*arguments), signature)
        detached.compiled = compiled
        return detached

    return decorate


def _where(flags: tf.Tensor, chosen: State, otherwise: State) -> State:
    return tuple(tf.where(flags, first, second) for first, second in zip(chosen, otherwise, strict=True))


def _zeros(like: tf.Tensor, width: int) -> tf.Tensor:
    shape = tf.concat([tf.shape(like)[:-1], [width]], axis=0)
    return tf.ensure_shape(tf.zeros(shape, like.dtype), [*like.shape[:-1], width])


def _scan(
    step: Step, state: State, sequences: Tensors, axis: int, steps: tf.Tensor, output_widths: list[int], reverse: bool
) -> tuple[State, Tensors]:
    """Runs `step` over the first `steps` entries of `sequences` along `axis`, and stacks what it emits.

    XLA's own slicing takes the time as a value. TensorFlow's would have it compile again for each number of steps.
    """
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

    stacks = tuple(_zeros(sequences[0], width) for width in output_widths)
    _, state, stacks = tf.while_loop(lambda index, *_: index < steps, body, (0, state, stacks))
    return state, stacks
