"""What each of TensorFlow's ops does to one axis of one of its inputs."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist_rnn.shapes import dimension
from tfdist_rnn.training.step.lengths.timeline import Timeline


class Lost(enum.Enum):
    MIXES = "mixes the steps"  # Right only if the code has masked the padding.
    SUMS = "sums over the steps"  # Also right if the padding is 0.
    PICKS = "picks among the steps"  # Also right if the padding repeats the last real step.
    COUNTS = "counts the padding as steps"  # A mask alone does not make this right.
    UNKNOWN = "cannot be followed"


class Moved(NamedTuple):
    """An axis of an op's input, in its output. `change` gives the new steps, where they are others."""

    axis: int | None
    change: Callable[[Timeline], Timeline | Lost | None] | None = None
    mixes: Lost | None = None


Fate = Moved | Lost
SAME_VALUES = {"Identity", "Cast", "StopGradient", "EnsureShape", "Snapshot", "CheckNumerics"}
COMPARISONS = {"Less", "LessEqual", "Greater", "GreaterEqual"}
_STEPWISE = SAME_VALUES | COMPARISONS
_STEPWISE |= set(
    """Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor
    FloorDiv FloorMod Imag Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 Maximum Minimum Mod Mul MulNoNan Neg NotEqual Pow Real RealDiv Reciprocal Relu Relu6 Rint Round
    Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StringLower
    StringToHashBucketFast StringToNumber Sub Tan Tanh Xdivy Xlog1py Xlogy BroadcastTo""".split()  # noqa: SIM905
)
_REDUCTIONS = {"Sum": Lost.SUMS, "Mean": Lost.COUNTS, "Max": Lost.PICKS, "Min": Lost.PICKS}
_REDUCTIONS |= dict.fromkeys(("Prod", "Any", "All", "EuclideanNorm", "ArgMax", "ArgMin"), Lost.MIXES)


def fate_of(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    rank, new_rank = op.inputs[index].shape.rank, output.shape.rank
    if rank is None or new_rank is None:
        return Lost.UNKNOWN
    if op.type in _STEPWISE:
        return Moved(axis + new_rank - rank)
    rule = _reduced if op.type in _REDUCTIONS else _RULES.get(op.type)
    try:
        return rule(op, output, index, axis) if rule else Lost.UNKNOWN
    except _NotConstantError:
        return Lost.UNKNOWN


class _NotConstantError(Exception):
    """An op's axis, or the like, is not known until it runs."""


def _constant(tensor: tf.Tensor) -> np.ndarray:
    value = tf.get_static_value(tensor)
    if value is None:
        raise _NotConstantError
    return np.asarray(value)


def _axes(tensor: tf.Tensor, rank: int) -> list[int]:
    return [int(axis) % rank for axis in _constant(tensor).ravel()]


def _without(removed: list[int], axis: int) -> Moved:
    return Moved(axis - sum(each < axis for each in removed))


def _reduced(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    rank = op.inputs[0].shape.rank
    axes = _axes(op.inputs[1], rank)
    if axis in axes:
        return _REDUCTIONS[op.type]
    return Moved(axis) if output.shape.rank == rank else _without(axes, axis)


def _along_last_axis(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    if axis < op.inputs[index].shape.rank - 1:
        return Moved(axis)
    return Moved(axis, mixes=Lost.MIXES) if "Softmax" in op.type else Lost.MIXES


def _accumulated(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    if axis not in _axes(op.inputs[1], output.shape.rank):
        return Moved(axis)
    if op.get_attr("reverse"):
        return Moved(axis, mixes=Lost.MIXES)
    return Moved(axis, lambda steps: steps if steps.trailing else Lost.UNKNOWN)


def _transposed(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    return Moved(_axes(op.inputs[1], output.shape.rank).index(axis))


def _with_new_axis(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    if op.type == "ExpandDims":
        (new,) = _axes(op.inputs[1], output.shape.rank)
    else:
        new = op.get_attr("axis") % output.shape.rank
    return Moved(axis + (new <= axis))


def _squeezed(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    shape = op.inputs[0].shape
    given = [op.get_attr("axis")] if op.type == "Unpack" else op.get_attr("squeeze_dims")
    axes = [each % shape.rank for each in given] or [each for each, size in enumerate(shape) if size == 1]
    return Lost.UNKNOWN if axis in axes else _without(axes, axis)


def _split(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    given = op.inputs[0 if op.type == "Split" else 2]
    return Lost.UNKNOWN if axis in _axes(given, output.shape.rank) else Moved(axis)


def _tiled(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    return Moved(axis) if _entry(op.inputs[1], axis) == 1 else Lost.UNKNOWN


def _entry(vector: tf.Tensor, index: int) -> int:
    """Its other entries need not be constants."""
    return int(_constant(vector.op.inputs[index]) if vector.op.type == "Pack" else _constant(vector)[index])


def _reversed(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    return Moved(axis, Timeline.reversed if axis in _axes(op.inputs[1], output.shape.rank) else None)


def _extended(steps: Timeline, before: int | tf.Tensor, after: int | tf.Tensor) -> Timeline:
    mask = tf.pad(steps.mask, [[0, 0], [before, after]], constant_values=True)
    return Timeline(mask, steps.origins, steps.trailing and isinstance(after, int) and after == 0)


def _padded(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    before, after = _constant(op.inputs[1])[axis].tolist()
    return Moved(axis, (lambda steps: _extended(steps, before, after)) if before or after else None)


def _concatenated(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    *parts, along = op.inputs
    if axis not in _axes(along, output.shape.rank):
        return Moved(axis)

    def extend(steps: Timeline) -> Timeline:
        # The other parts count as real here. Those that are padded add their own masks.
        before, after = (sum(dimension(each, axis) for each in side) for side in (parts[:index], parts[index + 1 :]))
        longer = _extended(steps, before, after)
        return Timeline(longer.mask, frozenset(), longer.trailing)  # Its steps are no longer those of any one input.

    return Moved(axis, extend)


def _gathered(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    table, ids = op.inputs[:2]
    (along,) = _axes(op.inputs[2], table.shape.rank) if op.type == "GatherV2" else [0]
    shared = op.get_attr("batch_dims")
    if index == 1:
        return Moved(axis if axis < shared else axis + along - shared)
    if axis == along:  # By a length that the model has worked out, most often.
        return Moved(None) if shared else Lost.UNKNOWN
    return Moved(axis if axis < along else axis + ids.shape.rank - shared - 1)


def _one_hot(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    return _with_new_axis(op, output, index, axis) if index == 0 else Lost.UNKNOWN


def _multiplied(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    rank = op.inputs[index].shape.rank
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    if axis < rank - 2:
        return Moved(axis + output.shape.rank - rank)
    is_summed = (axis == rank - 1) == (op.get_attr(flags[index]) == bool(index))
    return Lost.SUMS if is_summed else Moved(output.shape.rank - 2 + index)


def _einsum(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    def labels(text: str, rank: int) -> list[str | int]:
        head, dots, tail = text.partition("...")
        return [*head, *range(len(head) + len(tail) - rank if dots else 0, 0), *tail]

    operands, result = op.get_attr("equation").decode().split("->")
    label = labels(operands.split(",")[index], op.inputs[index].shape.rank)[axis]
    kept = labels(result, output.shape.rank)
    return Moved(kept.index(label)) if label in kept else Lost.SUMS


def _windowed(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    """A convolution or a pooling."""
    spatial = [place for place, name in enumerate(op.get_attr("data_format").decode()) if name not in "NC"]
    if index or axis not in (0, *spatial):
        return Lost.UNKNOWN
    if axis == 0:
        return Moved(0)
    stride, is_pooling = op.get_attr("strides")[axis], "Pool" in op.type
    size = op.get_attr("ksize")[axis] if is_pooling else op.inputs[1].shape[spatial.index(axis)]
    if size == stride == 1:
        return Moved(axis)
    if op.get_attr("padding") != b"VALID" or size is None:
        return Moved(axis, mixes=Lost.SUMS) if stride == 1 and op.get_attr("padding") == b"SAME" else Lost.COUNTS
    span = size if is_pooling else (size - 1) * op.get_attr("dilations")[axis] + 1

    def shorten(steps: Timeline) -> Timeline | Lost:
        if not steps.trailing:
            return Lost.UNKNOWN
        return steps.resized((steps.lengths - span) // stride + 1, dimension(output, axis))

    return Moved(axis, shorten)


def _sliced(op: tf.Operation, output: tf.Tensor, index: int, axis: int) -> Fate:
    if index:
        return Lost.UNKNOWN
    entries = range(op.inputs[1].shape[0])
    flags = {
        name: [bool(op.get_attr(f"{name}_mask") >> entry & 1) for entry in entries]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    skipped = op.inputs[0].shape.rank - len(entries) + sum(flags["new_axis"]) + 1  # By an ellipsis.
    old = new = 0
    for entry in entries:
        if flags["ellipsis"][entry]:
            if axis < old + skipped:
                break
            old, new = old + skipped, new + skipped
        elif flags["new_axis"][entry]:
            new += 1
        elif old < axis:
            old, new = old + 1, new + (not flags["shrink_axis"][entry])
        elif flags["shrink_axis"][entry]:
            return Moved(None, functools.partial(_one_step, step=_entry(op.inputs[1], entry)))
        else:
            start = None if flags["begin"][entry] else _entry(op.inputs[1], entry)
            stop = None if flags["end"][entry] else _entry(op.inputs[2], entry)
            return _sliced_steps(slice(start, stop, _entry(op.inputs[3], entry)), output, new)
    return Moved(new + axis - old)


def _one_step(steps: Timeline, step: int) -> Lost | None:
    """A step that is counted from the end where the padding is, is not the one that was meant."""
    if steps.reverse_of and steps.reverse_of.trailing:
        return None if step < 0 else Lost.COUNTS
    if not steps.trailing:
        return Lost.UNKNOWN
    return None if step >= 0 else Lost.PICKS if step == -1 else Lost.COUNTS


def _sliced_steps(part: slice, output: tf.Tensor, axis: int) -> Fate:
    start, stop, stride = part.start or 0, part.stop, part.step
    if part.start is None and stop is None and stride == -1:
        return Moved(axis, Timeline.reversed)
    if (start, stop, stride) == (0, None, 1):
        return Moved(axis)

    def shorten(steps: Timeline) -> Timeline | Lost:
        if not steps.trailing or stride < 0:
            return Lost.UNKNOWN
        if start < 0:
            return Lost.PICKS if (start, stop) == (-1, None) else Lost.COUNTS
        end = steps.lengths
        if stop is not None:
            end = end + stop if stop < 0 else tf.minimum(end, stop)
        return steps.resized(-((start - end) // stride), dimension(output, axis))

    return Moved(axis, shorten)


_RULES: dict[str, Callable[[tf.Operation, tf.Tensor, int, int], Fate]] = {
    name: rule
    for names, rule in {
        "Softmax LogSoftmax TopKV2 RFFT IRFFT FFT IFFT": _along_last_axis,
        "Cumsum Cumprod CumulativeLogsumexp": _accumulated,
        "Transpose": _transposed,
        "ExpandDims Pack": _with_new_axis,
        "OneHot": _one_hot,
        "Squeeze Unpack": _squeezed,
        "Split SplitV": _split,
        "Tile": _tiled,
        "ReverseV2": _reversed,
        "Pad PadV2": _padded,
        "ConcatV2": _concatenated,
        "GatherV2 ResourceGather": _gathered,
        "MatMul BatchMatMulV2 BatchMatMulV3": _multiplied,
        "Einsum": _einsum,
        "Conv2D DepthwiseConv2dNative MaxPool AvgPool": _windowed,
        "StridedSlice": _sliced,
    }.items()
    for name in names.split()
}
