"""The layouts in which people give a recurrent state, read into one: a flat list of `[batch, size]` tensors."""

from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn.errors import InputError
from tfdist_rnn.kernels.recurrence import State
from tfdist_rnn.weights.canonical import RecurrentSpec


def flat_state(given: Any, spec: RecurrentSpec, rows: int | None, owner: str) -> State:
    """Checks `given` and returns it as `h, c, h, c, ...` over the layers and directions of a stack.

    It is that list already, or cuDNN's `h` and `c`, each `[layers x directions, batch, size]`. The rank tells which,
    so equal sizes cannot put the batch on the wrong axis.
    """
    parts = [part if tf.is_tensor(part) else tf.constant(part) for part in keras.tree.flatten(given)]
    cell, depth = spec.cell, len(spec.suffixes)
    sizes = list(cell.state_sizes.values())
    flat_shapes = [(rows, size) for size in sizes] * depth
    stacked_shapes = [(depth, rows, size) for size in sizes]

    def fits(shapes: list[Any]) -> bool:
        return len(parts) == len(shapes) and all(
            part.shape.is_compatible_with(shape) for part, shape in zip(parts, shapes, strict=True)
        )

    if fits(flat_shapes):
        return tuple(parts)
    if fits(stacked_shapes):
        return tuple(part[index] for index in range(depth) for part in parts)
    raise InputError(
        f"The state given for {owner} has shapes {[tuple(part.shape) for part in parts]}. It must be {flat_shapes} "
        f"(batch first: {', '.join(cell.state_sizes)} of each layer and direction), or {stacked_shapes} "
        "(cuDNN's [layers x directions, batch, units])."
    )
