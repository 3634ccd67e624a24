"""The sizes of a tensor, which a graph may know only when it runs."""

import tensorflow as tf


def dimension(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    """The size of an axis: a number where the graph knows it, and otherwise a tensor."""
    static = tensor.shape[axis]
    return tf.shape(tensor)[axis] if static is None else static


def dimensions(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    return [dimension(tensor, axis) for axis in range(tensor.shape.rank)]
