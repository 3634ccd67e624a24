"""`CudnnRNNV3` in plain TensorFlow ops, so that the cuDNN path runs without a GPU.

It shares no code with the package. It reads the flat buffer by cuDNN's layout and refuses what cuDNN refuses.
"""

import contextlib
from unittest import mock

import tensorflow as tf


@contextlib.contextmanager
def interpreted_cudnn():
    """Yields the mock that stands in for the op, whose calls can be inspected."""
    with mock.patch.object(tf.raw_ops, "CudnnRNNV3", side_effect=cudnn_rnn_v3) as op:
        yield op


def cudnn_rnn_v3(*, input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major):
    if time_major:
        return _time_major(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training)
    # The state is batch first too. A GRU's `c` is a scalar.
    swap = lambda each: tf.transpose(each, [1, 0, 2]) if each is not None and each.shape.rank else each  # noqa: E731
    results = _time_major(swap(input), swap(input_h), swap(input_c), params, sequence_lengths, rnn_mode, is_training)
    return tuple(map(swap, results))


def _time_major(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training):
    assert input.dtype == input_h.dtype == input_c.dtype == params.dtype
    assert sequence_lengths.dtype == tf.int32
    gates, units, features = {"lstm": 4, "gru": 3}[rnn_mode], input_h.shape[2], input.shape[2]
    steps, rows = tf.shape(input)[0], tf.shape(input)[1]
    states = [input_h, input_c] if rnn_mode == "lstm" else [input_h]
    checks = [
        tf.debugging.assert_positive(tf.shape(input), "CUDNN_STATUS_BAD_PARAM: empty input"),
        tf.debugging.assert_equal(tf.shape(params), [gates * units * (features + units + 2)], "wrong params size"),
        tf.debugging.assert_equal(tf.shape(sequence_lengths), [rows], "wrong number of lengths"),
        tf.debugging.assert_positive(sequence_lengths, "CUDNN_STATUS_BAD_PARAM: zero length"),
        tf.debugging.assert_less_equal(sequence_lengths, steps, "CUDNN_STATUS_BAD_PARAM: length beyond the input"),
        *(tf.debugging.assert_equal(tf.shape(state), [1, rows, units], "wrong state shape") for state in states),
    ]
    with tf.control_dependencies([check for check in checks if check is not None]):
        params = tf.identity(params)

    sizes = [units * features] * gates + [units * units] * gates + [units] * (2 * gates)
    pieces = tf.split(params, sizes)
    w, r, bw, br = (pieces[start : start + gates] for start in range(0, 4 * gates, gates))

    def step(carry, now):
        (h, c, _), (time, x) = carry, now
        wx = [tf.matmul(x, tf.reshape(w[g], [units, features]), transpose_b=True) + bw[g] for g in range(gates)]
        rh = [tf.matmul(h, tf.reshape(r[g], [units, units]), transpose_b=True) + br[g] for g in range(gates)]
        if rnn_mode == "lstm":
            new_c = tf.sigmoid(wx[1] + rh[1]) * c + tf.sigmoid(wx[0] + rh[0]) * tf.tanh(wx[2] + rh[2])
            new_h = tf.sigmoid(wx[3] + rh[3]) * tf.tanh(new_c)
        else:
            reset, update = tf.sigmoid(wx[0] + rh[0]), tf.sigmoid(wx[1] + rh[1])
            new_h, new_c = (1 - update) * tf.tanh(wx[2] + reset * rh[2]) + update * h, c
        live = (time < sequence_lengths)[:, None]
        results = tf.where(live, new_h, h), tf.where(live, new_c, c), tf.where(live, new_h, tf.zeros_like(h))
        return tuple(tf.ensure_shape(result, h.shape) for result in results)

    hs, cs, outputs = tf.scan(step, (tf.range(steps), input), (input_h[0], states[-1][0], input_h[0]))
    results = [tf.ensure_shape(outputs, [*input.shape[:2], units]), hs[-1][None], cs[-1][None]]
    if not is_training:
        results = [tf.raw_ops.PreventGradient(input=each, message="is_training must be set") for each in results]
    if rnn_mode == "gru":
        results[2] = tf.zeros([], input.dtype)
    return (*results, None, None)
