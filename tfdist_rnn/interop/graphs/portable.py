"""cuDNN's ops in plain TensorFlow. Like the ops, these read every size from their inputs at run time.

`weights.cudnn_buffer` describes the buffer. Gates are in cuDNN's order here: i f g o, and r z n.
"""

from collections.abc import Sequence

import tensorflow as tf

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def rnn(
    x: tf.Tensor,
    h: tf.Tensor,
    c: tf.Tensor,
    buffer: tf.Tensor,
    lengths: tf.Tensor | None = None,
    *,
    mode: str,
    directions: int,
    time_major: bool = True,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The output, zero beyond each row's length, and the last `h` and `c`. Only an LSTM uses `c`."""
    dtype = x.dtype
    x, h, c, buffer = (tf.cast(each, tf.float64 if dtype == tf.float64 else tf.float32) for each in (x, h, c, buffer))
    x, h, c = (tf.ensure_shape(each, [None] * 3) for each in (x, h, c if mode == "lstm" else h))
    if not time_major:
        x, h, c = (tf.transpose(each, [1, 0, 2]) for each in (x, h, c))
    levels, units = tf.shape(h)[0], tf.shape(h)[2]
    rows, layers = GATES[mode] * units, levels // directions
    live = None if lengths is None else (tf.range(tf.shape(x)[0])[:, None] < tf.reshape(lengths, [-1]))[..., None]
    matrices = directions * rows * (tf.shape(x)[2] + units + (layers - 1) * (directions + 1) * units)
    biases = tf.reshape(buffer[matrices:], [levels, 2, rows])  # Fails on a buffer of any other size.

    def layer(level: tf.Tensor, offset: tf.Tensor, x: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, ...]:
        outputs = []
        for backward in range(directions):
            middle = offset + rows * tf.shape(x)[2]
            end = middle + rows * units
            kernel, recurrent = (tf.reshape(part, [rows, -1]) for part in (buffer[offset:middle], buffer[middle:end]))
            projected = tf.matmul(x, kernel, transpose_b=True) + biases[level, 0]
            output, state = _direction(
                mode, projected, recurrent, biases[level, 1], (h[level], c[level]), live, backward
            )
            outputs.append(output)
            level, offset, last = level + 1, end, tf.concat([last, tf.stack(state)[:, None]], axis=1)
        return level, offset, tf.concat(outputs, axis=2), last

    *_, x, last = tf.while_loop(
        lambda level, *_: level < levels,
        layer,
        (0, 0, x, tf.stack([h, c])[:, :0]),
        shape_invariants=tuple(tf.TensorShape([None] * rank) for rank in (0, 0, 3, 4)),
    )
    x, h, c = (tf.cast(each if time_major else tf.transpose(each, [1, 0, 2]), dtype) for each in (x, last[0], last[1]))
    return x, h, c if mode == "lstm" else tf.zeros([], dtype)


def _direction(
    mode: str,
    projected: tf.Tensor,
    recurrent: tf.Tensor,
    bias: tf.Tensor,
    state: Sequence[tf.Tensor],
    live: tf.Tensor | None,
    backward: int,
) -> tuple[tf.Tensor, Sequence[tf.Tensor]]:
    steps = tf.shape(projected)[0]

    def step(count: tf.Tensor, h: tf.Tensor, c: tf.Tensor, outputs: tf.TensorArray) -> tuple[tf.Tensor, ...]:
        time = steps - 1 - count if backward else count
        new_h, new_c = _cell(mode, tf.gather(projected, time), tf.matmul(h, recurrent, transpose_b=True) + bias, h, c)
        if live is not None:
            new_h, new_c = tf.where(live[time], new_h, h), tf.where(live[time], new_c, c)
        return count + 1, tf.ensure_shape(new_h, h.shape), tf.ensure_shape(new_c, c.shape), outputs.write(time, new_h)

    outputs = tf.TensorArray(projected.dtype, steps, element_shape=[None, None])
    _, h, c, outputs = tf.while_loop(lambda count, *_: count < steps, step, (0, *state, outputs))
    stacked = outputs.stack()
    return stacked if live is None else tf.where(live, stacked, tf.zeros([], stacked.dtype)), (h, c)


def _cell(mode: str, from_x: tf.Tensor, from_h: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    if mode == "lstm":
        i, f, g, o = tf.split(from_x + from_h, 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c
    if mode == "gru":
        (xr, xz, xn), (hr, hz, hn) = tf.split(from_x, 3, axis=1), tf.split(from_h, 3, axis=1)
        z = tf.sigmoid(xz + hz)
        return z * h + (1 - z) * tf.tanh(xn + tf.sigmoid(xr + hr) * hn), c
    return (tf.tanh if mode == "rnn_tanh" else tf.nn.relu)(from_x + from_h), c


def to_buffer(pieces: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(piece, [-1]) for piece in pieces], axis=0)


def from_buffer(
    buffer: tf.Tensor, units: tf.Tensor, input_size: tf.Tensor, *, count: int, mode: str, directions: int
) -> list[tf.Tensor]:
    """`count` matrices, and then as many biases."""
    widths = []
    for index in range(count):
        level, is_recurrent = divmod(index // GATES[mode], 2)
        widths.append(units if is_recurrent else input_size if level < directions else directions * units)
    pieces = tf.split(buffer, tf.stack([units * width for width in widths] + [units] * count), num=2 * count)
    return [tf.reshape(piece, [units, -1]) for piece in pieces[:count]] + pieces[count:]


def buffer_size(layers: tf.Tensor, units: tf.Tensor, input_size: tf.Tensor, *, mode: str, directions: int) -> tf.Tensor:
    widths = input_size + (layers - 1) * directions * units + layers * (units + 2)
    return directions * GATES[mode] * units * widths
