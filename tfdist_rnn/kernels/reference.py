"""The plain equations of `weights.canonical`, differentiated by TensorFlow. Slow, portable, and complete."""

import dataclasses

import tensorflow as tf

from tfdist_rnn.kernels.recurrence import Recurrence, State, dimension, where_rows


def run(job: Recurrence) -> tuple[tf.Tensor, State]:
    if job.time_major:
        return _run_time_major(job)
    mask = None if job.mask is None else tf.transpose(job.mask)
    outputs, state = _run_time_major(
        dataclasses.replace(job, time_major=True, inputs=tf.transpose(job.inputs, [1, 0, 2]), mask=mask)
    )
    return tf.transpose(outputs, [1, 0, 2]), state


def _run_time_major(job: Recurrence) -> tuple[tf.Tensor, State]:
    advance = _lstm_step if job.cell.kind == "lstm" else _gru_step

    def step(time: int | tf.Tensor, x: tf.Tensor, state: State) -> State:
        advanced = advance(job, x, state)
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


def _with_noise(job: Recurrence, h: tf.Tensor) -> tf.Tensor:
    return h if job.recurrent_noise is None else h * job.recurrent_noise


def _lstm_step(job: Recurrence, x: tf.Tensor, state: State) -> State:
    h, c = state
    kernel, recurrent_kernel, bias, projection = job.weights
    i, f, g, o = tf.split(x @ kernel + _with_noise(job, h) @ recurrent_kernel + bias, 4, axis=1)
    c = job.recurrent_activation(f) * c + job.recurrent_activation(i) * job.activation(g)
    h = job.recurrent_activation(o) * job.activation(c)
    return (h if projection is None else h @ projection), c


def _gru_step(job: Recurrence, x: tf.Tensor, state: State) -> State:
    (h,) = state
    kernel, recurrent_kernel, bias, _ = job.weights
    noisy_h = _with_noise(job, h)
    if job.cell.reset_after:
        xz, xr, xn = tf.split(x @ kernel + bias[0], 3, axis=1)
        hz, hr, hn = tf.split(noisy_h @ recurrent_kernel + bias[1], 3, axis=1)
        hn = job.recurrent_activation(xr + hr) * hn
    else:
        xz, xr, xn = tf.split(x @ kernel + bias, 3, axis=1)
        hz, hr = tf.split(noisy_h @ recurrent_kernel[:, : 2 * job.cell.units], 2, axis=1)
        hn = (job.recurrent_activation(xr + hr) * noisy_h) @ recurrent_kernel[:, 2 * job.cell.units :]
    z = job.recurrent_activation(xz + hz)
    return (z * h + (1 - z) * job.activation(xn + hn),)
