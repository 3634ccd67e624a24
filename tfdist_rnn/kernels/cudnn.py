"""TensorFlow's cuDNN op, with its flat buffer packed from the canonical weights on each call.

Everything here is emitted inline. Inside a nested `tf.function` or a `tf.cond`, the op is stateful to TensorFlow,
which then makes each replica wait for the one before it.
"""

import dataclasses

import keras
import tensorflow as tf

from tfdist_rnn.errors import InputError
from tfdist_rnn.kernels.recurrence import Recurrence, State, dimension, where_rows
from tfdist_rnn.weights import cudnn_buffer

NEEDS_GPU = (
    'The "cudnn" kernel needs an NVIDIA GPU, and TensorFlow has none for this computation. Use the "auto" kernel, '
    "or run `python -m tfdist_rnn.doctor` to see why no GPU is found."
)


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    if job.inputs.shape[1]:
        return _run_rows(job)
    # A short last batch can leave a replica no rows, and cuDNN refuses that: lend it one.
    rows = tf.shape(job.inputs)[1]
    extra = [0, tf.maximum(1 - rows, 0)]
    outputs, state = _run_rows(
        dataclasses.replace(
            job,
            inputs=tf.pad(job.inputs, [[0, 0], extra, [0, 0]]),
            state=tuple(tf.pad(part, [extra, [0, 0]]) for part in job.state),
            mask=None if job.mask is None else tf.pad(job.mask, [[0, 0], extra]),
        )
    )
    return outputs[:, :rows], tuple(part[:rows] for part in state)


def _run_rows(job: Recurrence) -> tuple[tf.Tensor, State]:
    steps, rows = dimension(job.inputs, 0), dimension(job.inputs, 1)
    if job.mask is None:
        return _call_op(job, job.inputs, tf.fill([rows], steps))

    # cuDNN knows only right padding, so move each row's real steps to its front. Slot 0 takes the masked steps on
    # the way in, and holds the initial h on the way out.
    real = tf.cast(job.mask, tf.int64)
    seen = tf.cumsum(real, axis=0)
    row = tf.broadcast_to(tf.range(rows, dtype=tf.int64), tf.shape(seen))
    slots = tf.cast([steps + 1, rows, job.inputs.shape[2]], tf.int64)
    compact = tf.scatter_nd(tf.stack([seen * real, row], axis=-1), job.inputs, slots)[1:]
    lengths = tf.cast(seen[-1], tf.int32)
    # It also refuses a length of 0, so an empty row runs one step whose result is dropped.
    outputs, state = _call_op(job, tf.ensure_shape(compact, job.inputs.shape), tf.maximum(lengths, 1))
    held = tf.gather_nd(tf.concat([job.state[0][None], outputs], axis=0), tf.stack([seen, row], axis=-1))
    return held, where_rows(lengths > 0, state, job.state)


def _call_op(job: Recurrence, inputs: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
    try:
        outputs, *state = tf.raw_ops.CudnnRNNV3(
            input=inputs,
            input_h=job.state[0][None],
            input_c=job.state[1][None] if job.cell.kind == "lstm" else tf.zeros([], inputs.dtype),
            params=cudnn_buffer.pack(job.cell.kind, [job.weights], keras.ops),
            sequence_lengths=lengths,
            rnn_mode=job.cell.kind,
            is_training=job.needs_gradient,
            time_major=True,
        )
    except tf.errors.NotFoundError as error:
        raise InputError(NEEDS_GPU) from error
    return outputs, tuple(tf.squeeze(part, axis=0) for part in state[: len(job.state)])
