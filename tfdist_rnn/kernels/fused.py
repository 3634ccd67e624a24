"""The CPU kernel: large matrix products outside two compiled loops, with a hand-written backward pass.

All inputs are projected in one product before the forward loop. The backward loop yields only the gate gradients;
those of the kernels and the inputs are three large products after it. There is no second derivative.
"""

import collections
import os
from collections.abc import Callable

import tensorflow as tf

from tfdist_rnn.kernels.fused_cells import Tensors
from tfdist_rnn.kernels.fused_loops import loops
from tfdist_rnn.kernels.recurrence import Recurrence, State, dimension
from tfdist_rnn.weights.canonical import Cell, Weights

_EXACT_LENGTHS = 2
_SMALLEST_CAPACITY = 16
_MIN_ROWS_PER_GROUP = 8
_MAX_UNITS_TO_SPLIT = 512

_lengths_seen: dict[tuple[Cell, int | None], set[int]] = collections.defaultdict(set)


def row_groups(inputs: tf.Tensor, weights: Weights) -> list[int]:
    """Row counts to run concurrently. One step of a narrow layer is too small to share among cores; rows are not."""
    steps, rows = inputs.shape[:2]
    if rows is None or steps == 1 or weights.recurrent_kernel.shape[0] > _MAX_UNITS_TO_SPLIT or tf.executing_eagerly():
        return [rows]
    groups = max(1, min(_cores() // tf.distribute.get_strategy().num_replicas_in_sync, rows // _MIN_ROWS_PER_GROUP))
    return [rows // groups + (group < rows % groups) for group in range(groups)]


def _cores() -> int:
    configured = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(configured or 0) or available or 1


def _capacity(job: Recurrence) -> int | tf.Tensor:
    """The padded length that the loops are compiled for: 16, 32, 48, 64, 96, 128, 192, and so on.

    The first lengths that a shape is run with stay exact, so that a fixed window pays for no padding.
    """
    steps, rows = job.inputs.shape[:2]
    seen = _lengths_seen[job.cell, rows]
    if steps is not None and (steps in seen or len(seen) < _EXACT_LENGTHS):
        seen.add(steps)
        return steps
    steps = tf.shape(job.inputs)[0]
    capacities = tf.constant([_SMALLEST_CAPACITY] + [half * 2**power for power in range(4, 29) for half in (2, 3)])
    return tf.reduce_min(tf.where(capacities >= steps, capacities, tf.int32.max))


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    forward, backward = loops(job.cell, job.inputs.dtype, job.mask is not None, job.needs_gradient)
    steps, capacity = dimension(job.inputs, 0), _capacity(job)
    exact = isinstance(capacity, int)

    def pad(sequence: tf.Tensor) -> tf.Tensor:
        return sequence if exact else tf.pad(sequence, [[0, capacity - steps]] + [[0, 0]] * (sequence.shape.rank - 1))

    def trim(sequence: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(sequence if exact else sequence[:steps], [*job.inputs.shape[:2], sequence.shape[2]])

    def as_state(parts: State) -> State:
        return tuple(tf.ensure_shape(part, like.shape) for part, like in zip(parts, job.state, strict=True))

    masks = () if job.mask is None else (pad(job.mask),)

    @tf.custom_gradient
    def recur(*arguments: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        # Hidden from the tape, which would otherwise trace a backward pass of its own through the loop.
        projected, recurrent, bias, *initial = (tf.stop_gradient(argument) for argument in arguments)
        state, (outputs, *saved) = forward(steps, pad(projected), masks, tuple(initial), recurrent, bias)
        outputs = trim(outputs)

        def gradient(d_outputs: tf.Tensor, *d_final: tf.Tensor) -> Tensors:
            d_outputs, *d_state = (tf.convert_to_tensor(part) for part in (d_outputs, *d_final))
            d_initial, d_projections, d_bias = backward(
                steps, pad(d_outputs), masks, tuple(saved), tuple(d_state), recurrent
            )
            d_projections = [trim(part) for part in d_projections]
            d_from_h = d_projections[-1]
            return (
                d_projections[0],
                # Step t saw the output of step t - 1. Two products avoid copying the outputs to shift them.
                tf.matmul(_flat(outputs[:-1]), _flat(d_from_h[1:]), transpose_a=True)
                + tf.matmul(initial[0], d_from_h[0], transpose_a=True),
                d_bias,
                *as_state(d_initial),
            )

        return (outputs, *as_state(state)), gradient

    outputs, *state = recur(_project(job), job.weights.recurrent_kernel, job.weights.bias, *job.state)
    return outputs, tuple(state)


def _project(job: Recurrence) -> tf.Tensor:
    kernel = job.weights.kernel
    steps, rows = dimension(job.inputs, 0), dimension(job.inputs, 1)
    if job.lookup and isinstance(steps * rows, int) and 2 * job.lookup.table.shape[0] <= steps * rows:
        # With few distinct tokens, projecting the table is less work than projecting every position.
        return tf.gather(job.lookup.table @ kernel, job.lookup.ids)
    return tf.reshape(_flat(job.inputs) @ kernel, [steps, rows, kernel.shape[1]])


def _flat(sequence: tf.Tensor) -> tf.Tensor:
    return tf.reshape(sequence, [-1, sequence.shape[-1]])
