"""The plain equations of `weights.canonical`, differentiated by TensorFlow. Slow, portable, and complete."""

import dataclasses

import tensorflow as tf

from tfdist_rnn.kernels.equations import equations_of
from tfdist_rnn.kernels.recurrence import Recurrence, State, where_rows
from tfdist_rnn.shapes import dimension


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    if job.time_major:
        return _run_time_major(job)
    mask = None if job.mask is None else tf.transpose(job.mask)
    outputs, state = _run_time_major(
        dataclasses.replace(job, time_major=True, inputs=tf.transpose(job.inputs, [1, 0, 2]), mask=mask)
    )
    return tf.transpose(outputs, [1, 0, 2]), state


def _run_time_major(job: Recurrence) -> tuple[tf.Tensor, State]:
    equations = equations_of(job)

    def step(time: int | tf.Tensor, x: tf.Tensor, state: State) -> State:
        advanced = equations.advance(job.weights, job.recurrent_noise, x @ job.weights.kernel, state)
        return advanced if job.mask is None else where_rows(job.mask[time], advanced, state)

    steps = job.inputs.shape[0]
    if steps == 1 or (job.unroll and steps is not None):
        states = [job.state]
        for time, x in enumerate(tf.unstack(job.inputs)):
            states.append(step(time, x, states[-1]))
        return tf.stack([state[0] for state in states[1:]]), states[-1]

    def body(time: tf.Tensor, state: State, outputs: tf.TensorArray) -> tuple[tf.Tensor, State, tf.TensorArray]:
        advanced = step(time, inputs.read(time), state)
        state = tuple(tf.ensure_shape(new, old.shape) for new, old in zip(advanced, state, strict=True))
        return time + 1, state, outputs.write(time, state[0])

    length = dimension(job.inputs, 0)
    inputs = tf.TensorArray(job.inputs.dtype, length, element_shape=job.inputs.shape[1:]).unstack(job.inputs)
    outputs = tf.TensorArray(job.inputs.dtype, length, element_shape=job.state[0].shape)
    _, state, outputs = tf.while_loop(
        lambda time, *_: time < length, body, (0, job.state, outputs), maximum_iterations=length
    )
    return tf.ensure_shape(outputs.stack(), [steps, *job.state[0].shape]), state
