"""Reads from the traced graph what code that has no rule of its own, such as a `Lambda`, does to a time axis."""

import math

import numpy as np
import tensorflow as tf

from tfdist_rnn.shapes import dimension
from tfdist_rnn.training.step.lengths.axes import COMPARISONS, SAME_VALUES, Lost, Moved, fate_of
from tfdist_rnn.training.step.lengths.timeline import Doubt, Flow, Timeline, gravest, joined

_READ_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


def flow_after(op: tf.Operation, output: tf.Tensor, inputs: list[Flow], place: str) -> Flow:
    """`inputs` are the flows of the op's inputs, and `place` names the code that made it."""
    if op.type in _READ_NO_VALUES:
        return Flow()
    guarded = any(each.guarded for each in inputs) or _makes_mask(op)
    doubts = [each.doubt for each in inputs]
    times: dict[int, Timeline] = {}
    rows: int | None = None
    for index, flow in enumerate(inputs):
        for axis, steps in flow.times.items():
            moved, lost = _moved(op, output, index, axis, steps, flow)
            if moved and moved[0] in times and bool(moved[1].reverse_of) != bool(times[moved[0]].reverse_of):
                lost = Lost.COUNTS
            if moved:
                times[moved[0]] = joined(times.get(moved[0], moved[1]), moved[1])
            if lost and not _is_harmless(lost, flow, guarded):
                certain = lost is not Lost.UNKNOWN and not guarded
                doubts.append(Doubt(f"{place} has an op ({op.type}) that {lost.value}", certain, steps.origins))
        if flow.times and rows is None:
            rows = _rows_after(op, output, index, flow)
    had_time = any(each.times for each in inputs)
    filler = inputs[0].filler if op.type in SAME_VALUES else None
    return Flow(times, rows if times else 0, gravest(doubts), guarded and (bool(times) or not had_time), filler)


def dilated_convolution_input(op: tf.Operation) -> list[tf.Tensor]:
    """TensorFlow makes a dilated convolution of several ops. If `op` ends a valid one, this holds its input."""
    if op.type != "BatchToSpaceND":
        return []
    op = op.inputs[0].op
    while op.type in ("Squeeze", "ExpandDims", "Conv2D", "DepthwiseConv2dNative"):
        op = op.inputs[0].op
    paddings = tf.get_static_value(op.inputs[2]) if op.type == "SpaceToBatchND" else None
    return [] if paddings is None or paddings[:, 0].any() else [op.inputs[0]]


def flow_after_dilated_convolution(inputs: tf.Tensor, output: tf.Tensor, flow: Flow, place: str) -> Flow:
    axis, steps = flow.only_time() or (0, None)
    if not flow.times:
        return flow
    if steps is None or not steps.trailing or axis == inputs.shape.rank - 1:
        return Flow(
            doubt=flow.doubt or Doubt(f"{place} has a convolution that {Lost.UNKNOWN.value}", False, flow.origins)
        )
    width = dimension(output, axis)
    return Flow({axis: steps.resized(steps.lengths + width - steps.width, width)}, doubt=flow.doubt)


def _moved(
    op: tf.Operation, output: tf.Tensor, index: int, axis: int, steps: Timeline, flow: Flow
) -> tuple[tuple[int, Timeline] | None, Lost | None]:
    if op.type == "Reshape":
        found = reshaped(op.inputs[0], output, flow) if index == 0 else None
        return (found, None) if found else (None, Lost.UNKNOWN)
    fate = fate_of(op, output, index, axis)
    if isinstance(fate, Lost):
        return None, fate
    if fate.change and axis == flow.rows:
        return None, Lost.UNKNOWN
    changed = fate.change(steps) if fate.change else steps
    if isinstance(changed, Lost):
        return None, changed
    return (None if fate.axis is None or changed is None else (fate.axis, changed)), fate.mixes


def _rows_after(op: tf.Operation, output: tf.Tensor, index: int, flow: Flow) -> int | None:
    if op.type == "Reshape" or flow.rows is None:
        return flow.rows
    fate = fate_of(op, output, index, flow.rows)
    return fate.axis if isinstance(fate, Moved) and not fate.change else None


def _is_harmless(lost: Lost, flow: Flow, guarded: bool) -> bool:
    if lost in (Lost.UNKNOWN, Lost.COUNTS):
        return False
    return guarded or (lost, flow.filler) in ((Lost.SUMS, "zero"), (Lost.PICKS, "last"))


def _makes_mask(op: tf.Operation) -> bool:
    if not op.outputs[0].shape.rank:
        return False
    if op.type in COMPARISONS:  # Keras's own ops ask whether an index is below 0.
        return op.inputs[0].dtype.is_integer and not (op.type == "Less" and _is_zero(op.inputs[1]))
    if op.type == "Const":  # A causal mask, made with NumPy.
        shape = op.outputs[0].shape
        if shape.rank < 2 or not shape[-1] == shape[-2] > 1 or op.outputs[0].dtype == tf.string:
            return False
        square = np.reshape(tf.get_static_value(op.outputs[0]), (-1, shape[-1], shape[-1]))[0]
        above = square[np.triu_indices(len(square), 1)]
        return bool((above == above[0]).all() and (np.diag(square) != above[0]).all())
    return op.type in ("Equal", "NotEqual", "MatrixBandPart")


def _is_zero(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 and tf.get_static_value(tensor) == 0


def reshaped(before: tf.Tensor, after: tf.Tensor, flow: Flow) -> tuple[int, Timeline] | None:
    """The time axis after a reshape, which may stack steps, split them, or merge them with the rows."""
    if len(flow.times) != 1 or flow.rows != 0 or None in (before.shape.rank, after.shape.rank):
        return None
    ((axis, steps),) = flow.times.items()
    old, new = list(before.shape), list(after.shape)
    size = _product(old[axis + 1 :])
    if axis == 0:  # Merged with the rows.
        if len(new) > 1 and after.shape[:2].is_compatible_with(steps.mask.shape) and _product(new[2:]) == size:
            return 1, steps
        return (0, steps) if size and _product(new[1:]) == size else None
    if axis == 1 and size and _product(new[1:]) == size and old[1] != 1:
        return 0, steps
    if len(new) <= axis or not after.shape[:axis].is_compatible_with(before.shape[:axis]):
        return None
    if None not in (old[axis], new[axis]) and old[: axis + 1] == new[: axis + 1]:
        return axis, steps
    new_size = _product(new[axis + 1 :])
    if not size or not new_size:
        return None
    if size == new_size:
        return axis, steps
    if not steps.trailing or len(new) == axis + 1 or (size % new_size and new_size % size):
        return None
    return axis, steps.resized(steps.lengths * size // new_size, dimension(after, axis))


def _product(sizes: list[int | None]) -> int | None:
    return None if None in sizes else math.prod(sizes)  # type: ignore[arg-type]
