"""Where the number of steps is not known in a trace, Keras's `TimeDistributed` computes as many as there are rows."""

import inspect

import keras
import tensorflow as tf

from tfdist_rnn.shapes import dimensions


def on_every_step(
    layer: keras.layers.TimeDistributed, inputs: tf.Tensor, mask: tf.Tensor | None, training: bool | None
) -> tf.Tensor:
    """What `layer.call` is meant to give, with the steps of all rows as one batch."""

    def merged(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [-1, *dimensions(tensor)[2:]])

    options = {"training": training, "mask": None if mask is None else merged(mask)}
    accepted = inspect.signature(type(layer.layer).call).parameters
    outputs = layer.layer.call(merged(inputs), **{name: value for name, value in options.items() if name in accepted})
    return tf.reshape(outputs, [*dimensions(inputs)[:2], *dimensions(outputs)[1:]])
