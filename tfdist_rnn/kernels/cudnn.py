"""TensorFlow's cuDNN op, with its flat buffer packed from the canonical weights on each call.

Everything here is emitted inline. Inside a nested `tf.function` or a `tf.cond`, the op is stateful to TensorFlow,
which then makes each replica wait for the one before it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfdist_rnn._compat import tracing
from tfdist_rnn.kernels.cudnn_call import CudnnCall
from tfdist_rnn.kernels.lengths import lengths_of
from tfdist_rnn.kernels.recurrence import Recurrence, State, where_rows
from tfdist_rnn.shapes import dimension
from tfdist_rnn.weights import cudnn_buffer
from tfdist_rnn.weights.canonical import Weights

_NOT_PORTABLE = (
    "A tfdist_rnn layer was traced for cuDNN, so this SavedModel would not load without a GPU. Export a new "
    "tf.function that has not been called yet, or use tfdist_rnn.export."
)

Results = tuple[list[tf.Tensor], State]


class _Network(NamedTuple):
    buffer: tf.Tensor
    levels: int
    directions: int


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    (outputs,), state = run_levels(job, [job.weights], directions=1)
    return outputs, state


def run_levels(job: Recurrence, levels: Sequence[Weights], directions: int) -> Results:
    """A whole stack in one call. `job.state` has the parts of every level, and the results are `run_stack`'s."""
    tracing.forbid_saving(_NOT_PORTABLE)
    network = _Network(cudnn_buffer.pack(job.cell.kind, levels, keras.ops), len(levels), directions)
    lengths = None if job.mask is None else lengths_of(job.mask, job.time_axis)
    batch_axis = 1 - job.time_axis
    if job.inputs.shape[batch_axis]:
        return _run_rows(job, network, lengths)
    # A short last batch can leave a replica no rows, and cuDNN refuses that: lend it one.
    rows = tf.shape(job.inputs)[batch_axis]
    extra = [0, tf.maximum(1 - rows, 0)]
    padding = _in_layout(job, time=[0, 0], batch=extra)
    lent = dataclasses.replace(
        job,
        inputs=tf.pad(job.inputs, [*padding, [0, 0]]),
        state=tuple(tf.pad(part, [extra, [0, 0]]) for part in job.state),
        mask=None if job.mask is None else tf.pad(tf.cast(job.mask, tf.int64), padding) > 0,
    )
    outputs, state = _run_rows(lent, network, None if lengths is None else tf.pad(lengths, [extra]))
    own = _in_layout(job, time=slice(None), batch=slice(rows))
    return [each[own] for each in outputs], tuple(part[:rows] for part in state)


def _in_layout(job: Recurrence, *, time: Any, batch: Any) -> tuple[Any, Any]:
    return (time, batch) if job.time_major else (batch, time)


def _run_rows(job: Recurrence, network: _Network, lengths: tf.Tensor | None) -> Results:
    if lengths is None:
        steps, rows = dimension(job.inputs, job.time_axis), dimension(job.inputs, 1 - job.time_axis)
        outputs, state = _call_op(job, network, tf.fill([rows], steps))
    else:
        outputs, state = _run_masked(job, network, lengths)
    return [outputs[0], *(tf.reverse(each, [job.time_axis]) for each in outputs[1:])], state


def _run_masked(job: Recurrence, network: _Network, lengths: tf.Tensor) -> Results:
    """cuDNN knows only right padding, so each row's real steps are moved to its front, and back afterwards.

    They are moved into a batch-major tensor, whatever the job's layout. For time-major input TensorFlow may reuse a
    descriptor that it made for full rows, which has no padding. Indices are int64, since int32 would live on the host.
    """
    time_axis = job.time_axis
    steps, rows, width = dimension(job.inputs, time_axis), dimension(job.inputs, 1 - time_axis), job.inputs.shape[2]
    real = tf.cast(job.mask, tf.int64)
    seen = tf.cumsum(real, axis=time_axis)
    row = tf.cumsum(tf.ones_like(real), axis=1 - time_axis, exclusive=True)
    row_start = row * tf.reduce_sum(tf.ones_like(real), axis=time_axis, keepdims=True)

    compact = _put(job.inputs, (row_start + seen) * real - 1, rows * steps)
    compact = tf.reshape(compact, [rows, steps, width])
    # Some versions of cuDNN refuse a length of 0, so an empty row runs one step whose result is dropped.
    outputs, state = _call_op(
        dataclasses.replace(job, inputs=compact, time_major=False), network, tf.maximum(lengths, 1)
    )
    # A masked step holds the output before it, in its direction. Place 0 of a row has the initial h.
    places = [seen]
    if network.directions == 2:
        places.append((seen - real + 1) * tf.minimum(tf.cumsum(real, axis=time_axis, reverse=True), 1))
    top_h = job.state[:: len(job.cell.state_sizes)][-network.directions :]
    held = [
        _take(tf.reshape(tf.concat([tf.expand_dims(h, 1), own], axis=1), [-1, h.shape[1]]), row_start + row + place)
        for h, own, place in zip(top_h, outputs, places, strict=True)
    ]
    return held, where_rows(tf.reduce_any(job.mask, axis=time_axis), state, job.state)


# TensorFlow's own gradients of these two ops, and of their `_nd` forms, would each download a shape.
def _take(vectors: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    def take(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.gather(vectors, places), lambda d: _put(tf.convert_to_tensor(d), places, dimension(vectors, 0))

    return tracing.with_custom_gradient(take, vectors)


def _put(vectors: tf.Tensor, places: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """A vector whose place is -1 is dropped."""

    def gradient(d: tf.Tensor) -> tf.Tensor:
        return _take(tf.pad(d, [[1, 0], [0, 0]]), places + 1)

    def put(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.math.unsorted_segment_sum(vectors, places, count), gradient

    return tracing.with_custom_gradient(put, vectors)


def _call_op(job: Recurrence, network: _Network, lengths: tf.Tensor) -> Results:
    """Returns each direction's outputs in the order of time."""
    parts, rows = len(job.cell.state_sizes), dimension(job.inputs, 1 - job.time_axis)
    # cuDNN reads a state level by level. For batch-major input TensorFlow wants the first two sizes swapped, and
    # transposes nothing.
    leading = _in_layout(job, time=network.levels, batch=rows)
    h, *c = (
        tf.reshape(tf.stack(job.state[index::parts]), [*leading, width])
        for index, width in enumerate(job.cell.state_sizes.values())
    )

    attributes = {
        "rnn_mode": job.cell.kind,
        "direction": "bidirectional" if network.directions == 2 else "unidirectional",
        "num_proj": job.cell.proj_size,
        "time_major": job.time_major,
    }
    call = CudnnCall(attributes, lengths, keeps_reserve=job.needs_gradient and job.expects_gradient)
    sources = job.inputs, network.buffer, h, *c
    outputs, *final = tracing.with_custom_gradient(call.run, *sources) if job.needs_gradient else call.run(*sources)[0]
    by_part = [tf.unstack(tf.reshape(each, [network.levels, rows, each.shape[2]]), network.levels) for each in final]
    state = tuple(part for level in zip(*by_part, strict=True) for part in level)
    return [outputs] if network.directions == 1 else tf.split(outputs, 2, axis=2), state
