"""The compiled kernel: large matrix products outside two compiled loops, with a hand-written backward pass.

All inputs are projected in one product before the forward loop. The backward loop yields only the gate gradients;
those of the kernels and the inputs are three large products after it. There is no second derivative.

Every tensor of a job may have one more leading axis, over independent models. The products are then batched.
That, and all but the first product, is for the standard cells. `general_loops` runs any other.
"""

from collections.abc import Callable

import tensorflow as tf

from tfdist_rnn._compat.tracing import with_custom_gradient
from tfdist_rnn.kernels import general_loops, reference
from tfdist_rnn.kernels.compiled_scan import Capacity
from tfdist_rnn.kernels.fused_loops import Variant, loops
from tfdist_rnn.kernels.recurrence import Recurrence, State, Tensors, worth_a_lookup
from tfdist_rnn.shapes import dimension


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    time_axis = job.time_axis
    if job.inputs.shape.rank == 3 and job.inputs.shape[time_axis] == 1:
        return reference.run(job)  # One step has no loop to compile.
    if not job.is_standard:
        return general_loops.run(job, _project(job))
    forward, backward = loops(
        Variant(job.cell, job.inputs.dtype, job.inputs.shape.rank, time_axis, job.mask is not None, job.needs_gradient)
    )
    capacity = Capacity(job)
    steps, pad, trim = capacity.steps, capacity.pad, capacity.trim

    def as_state(parts: State) -> State:
        return tuple(tf.ensure_shape(part, like.shape) for part, like in zip(parts, job.state, strict=True))

    masks = () if job.mask is None else (pad(job.mask[..., None]),)

    def recur(*arguments: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        # Hidden from the tape, which would otherwise trace a backward pass of its own through the loop.
        projected, recurrent, bias, *initial = (tf.stop_gradient(argument) for argument in arguments)
        state, (outputs, *saved) = forward(steps, pad(projected), masks, tuple(initial), recurrent, bias)

        def gradient(d_outputs: tf.Tensor, *d_final: tf.Tensor) -> Tensors:
            d_outputs, *d_state = (tf.convert_to_tensor(part) for part in (d_outputs, *d_final))
            d_initial, d_projections, d_bias = backward(
                steps, pad(d_outputs), masks, tuple(saved), tuple(d_state), recurrent
            )
            d_projections = [trim(part) for part in d_projections]
            d_recurrent = tf.matmul(_flat(trim(saved[0])), _flat(d_projections[-1]), transpose_a=True)
            return d_projections[0], d_recurrent, tf.ensure_shape(d_bias, bias.shape), *as_state(d_initial)

        return (trim(outputs), *as_state(state)), gradient

    _, recurrent, bias, _ = job.weights
    outputs, *state = with_custom_gradient(recur, _project(job), recurrent, bias, *job.state)
    return outputs, tuple(state)


def _project(job: Recurrence) -> tf.Tensor:
    kernel = job.weights.kernel
    leading = [dimension(job.inputs, axis) for axis in range(job.inputs.shape.rank - 1)]
    if job.lookup and worth_a_lookup(job):
        table = tf.stop_gradient(job.lookup.table) if job.needs_input_gradient else job.lookup.table
        projected = tf.gather(table @ kernel, job.lookup.ids, batch_dims=kernel.shape.rank - 2)

        def from_inputs(_: tf.Tensor, projected: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], Tensors]]:
            return projected, lambda d: (tf.reshape(tf.matmul(_flat(d), kernel, transpose_b=True), job.inputs.shape), d)

        return with_custom_gradient(from_inputs, job.inputs, projected) if job.needs_input_gradient else projected
    return tf.reshape(_flat(job.inputs) @ kernel, [*leading, kernel.shape[-1]])


def _flat(sequence: tf.Tensor) -> tf.Tensor:
    """Merges the time and batch axes."""
    models = [dimension(sequence, 0)] if sequence.shape.rank == 4 else []
    return tf.reshape(sequence, [*models, -1, sequence.shape[-1]])
