"""TensorFlow's cuDNN op, with its flat buffer packed from the canonical weights on each call.

Everything here is emitted inline. Inside a nested `tf.function` or a `tf.cond`, the op is stateful to TensorFlow,
which then makes each replica wait for the one before it.
"""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat import tracing
from tfdist_rnn.errors import InputError
from tfdist_rnn.kernels.recurrence import Recurrence, State, dimension, where_rows
from tfdist_rnn.weights import cudnn_buffer

NEEDS_GPU = (
    'The "cudnn" kernel needs an NVIDIA GPU, and TensorFlow has none for this computation. Use the "auto" kernel, '
    "or run `python -m tfdist_rnn.doctor` to see why no GPU is found."
)
_NOT_PORTABLE = (
    "A tfdist_rnn layer was traced for cuDNN, so this SavedModel would not load without a GPU. Export a new "
    "tf.function that has not been called yet, or use tfdist_rnn.export."
)


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    tracing.forbid_saving(_NOT_PORTABLE)
    batch_axis = 1 - job.time_axis
    if job.inputs.shape[batch_axis]:
        return _run_rows(job)
    # A short last batch can leave a replica no rows, and cuDNN refuses that: lend it one.
    rows = tf.shape(job.inputs)[batch_axis]
    extra = [0, tf.maximum(1 - rows, 0)]
    padding = _in_layout(job, time=[0, 0], batch=extra)
    outputs, state = _run_rows(
        dataclasses.replace(
            job,
            inputs=tf.pad(job.inputs, [*padding, [0, 0]]),
            state=tuple(tf.pad(part, [extra, [0, 0]]) for part in job.state),
            mask=None if job.mask is None else tf.pad(job.mask, padding),
        )
    )
    return outputs[_in_layout(job, time=slice(None), batch=slice(rows))], tuple(part[:rows] for part in state)


def _in_layout(job: Recurrence, *, time: Any, batch: Any) -> tuple[Any, Any]:
    return (time, batch) if job.time_major else (batch, time)


def _run_rows(job: Recurrence) -> tuple[tf.Tensor, State]:
    time_axis = job.time_axis
    steps, rows = dimension(job.inputs, time_axis), dimension(job.inputs, 1 - time_axis)
    if job.mask is None:
        return _call_op(job, job.inputs, tf.fill([rows], steps))

    # cuDNN knows only right padding, so move each row's real steps to its front. Slot 0 takes the masked steps on
    # the way in, and holds the initial h on the way out. Indices are int64, since int32 would live on the host.
    real = tf.cast(job.mask, tf.int64)
    seen = tf.cumsum(real, axis=time_axis)
    row = tf.broadcast_to(tf.expand_dims(tf.range(rows, dtype=tf.int64), time_axis), tf.shape(seen))

    def indices(slot: tf.Tensor) -> tf.Tensor:
        return tf.stack(_in_layout(job, time=slot, batch=row), axis=-1)

    slots = tf.cast([*_in_layout(job, time=steps + 1, batch=rows), job.inputs.shape[2]], tf.int64)
    compact = tf.scatter_nd(indices(seen * real), job.inputs, slots)
    compact = compact[_in_layout(job, time=slice(1, None), batch=slice(None))]
    lengths = tf.reduce_sum(real, axis=time_axis)
    # It also refuses a length of 0, so an empty row runs one step whose result is dropped.
    outputs, state = _call_op(
        job, tf.ensure_shape(compact, job.inputs.shape), tf.cast(tf.maximum(lengths, 1), tf.int32)
    )
    held = tf.gather_nd(tf.concat([tf.expand_dims(job.state[0], time_axis), outputs], time_axis), indices(seen))
    return held, where_rows(lengths > 0, state, job.state)


def _call_op(job: Recurrence, inputs: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
    h, *c = (tf.expand_dims(part, job.time_axis) for part in job.state)
    try:
        outputs, *state = tf.raw_ops.CudnnRNNV3(
            input=inputs,
            input_h=h,
            input_c=c[0] if c else tf.zeros([], inputs.dtype),
            params=cudnn_buffer.pack(job.cell.kind, [job.weights], keras.ops),
            sequence_lengths=lengths,
            rnn_mode=job.cell.kind,
            is_training=job.needs_gradient,
            time_major=job.time_major,
        )
    except tf.errors.NotFoundError as error:
        raise InputError(NEEDS_GPU) from error
    return outputs, tuple(tf.squeeze(part, job.time_axis) for part in state[: len(job.state)])
