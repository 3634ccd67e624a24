"""The TensorFlow ops that Keras's layers compute with, as ONNX nodes."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import tensorflow as tf

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.writers.onnx_graph import END, OnnxGraph

_Rule = Callable[[OnnxGraph, tf.Operation, Sequence[str]], str | list[str]]
_SAME_NAME = (
    "Abs Ceil Cos Elu Equal Erf Exp Floor Greater Identity Less Log LogSoftmax Mul Neg Pow Reciprocal Relu Round Selu "
    "Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Sub Tanh Range"
)
_RENAMED = {name: name for name in _SAME_NAME.split()} | {
    "AddN": "Sum",
    "AddV2": "Add",
    "BiasAdd": "Add",
    "EnsureShape": "Identity",
    "GreaterEqual": "GreaterOrEqual",
    "IsNan": "IsNaN",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
    "SelectV2": "Where",
    "StopGradient": "Identity",
}
_REDUCTIONS = {"Sum": "Sum", "Mean": "Mean", "Max": "Max", "Min": "Min", "Prod": "Prod", "Any": "Max", "All": "Min"}


def translate(graph: OnnxGraph, op: tf.Operation, inputs: Sequence[str]) -> list[str]:
    if op.type in _RENAMED:
        return [graph(_RENAMED[op.type], *inputs)]
    if op.type not in _RULES:
        raise _unsupported(op, "is an op that the ONNX export does not know")
    result = _RULES[op.type](graph, op, inputs)
    return [result] if isinstance(result, str) else result


def element_type(dtype: tf.DType) -> int:
    """ONNX Runtime's recurrent nodes are single precision."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype("float32" if dtype.is_floating else dtype.as_numpy_dtype))


def _unsupported(op: tf.Operation, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{op.name} ({op.type}) {cause}. Use {argument('to', 'saved_model')}, or {argument('rnn', 'all')} for the "
        "recurrent layers."
    )


def _static(op: tf.Operation, index: int) -> np.ndarray:
    value = tf.get_static_value(op.inputs[index])
    if value is None:
        raise _unsupported(op, "has an argument that is known only at run time")
    return np.asarray(value, np.int64)


def _axes(op: tf.Operation, index: int = 1) -> np.ndarray:
    return _static(op, index).reshape(-1)


def _cast(graph: OnnxGraph, op: tf.Operation, value: str) -> str:
    return graph("Cast", value, to=element_type(op.outputs[0].dtype))


def _reduce(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    value = graph("Cast", x[0], to=onnx.TensorProto.INT32) if op.type in ("Any", "All") else x[0]
    options = {"keepdims": int(op.get_attr("keep_dims")), "noop_with_empty_axes": 1}
    return _cast(graph, op, graph(f"Reduce{_REDUCTIONS[op.type]}", value, _axes(op), **options))


def _matmul(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    def oriented(index: int, flag: str) -> str:
        rank = op.inputs[index].shape.rank
        return (
            graph("Transpose", x[index], perm=[*range(rank - 2), rank - 1, rank - 2]) if op.get_attr(flag) else x[index]
        )

    return graph(
        "MatMul", *map(oriented, (0, 1), ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    )


def _strided_slice(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    begins, ends, strides = (_axes(op, index) for index in (1, 2, 3))

    def has(mask: str, entry: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> entry & 1)

    cuts, dropped, added, axis, place = [], [], [], 0, 0
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if has("ellipsis", entry):
            span = op.inputs[0].shape.rank - sum(not has("new_axis", each) for each in range(len(begins))) + 1
            axis, place = axis + span, place + span
        elif has("new_axis", entry):
            added.append(place)
            place += 1
        elif has("shrink_axis", entry):
            cuts.append((begin, begin + 1 or END, axis, 1))
            dropped.append(axis)
            axis += 1
        else:
            whole = (0, END) if stride > 0 else (-1, -END)
            cuts.append(
                (whole[0] if has("begin", entry) else begin, whole[1] if has("end", entry) else end, axis, stride)
            )
            axis, place = axis + 1, place + 1
    value = graph("Slice", x[0], *np.array(cuts, np.int64).T) if cuts else x[0]
    value = graph("Squeeze", value, dropped) if dropped else value
    return graph("Unsqueeze", value, added) if added else value


def _window(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    """A convolution or a pooling, which ONNX has with channels first."""
    if op.get_attr("data_format") != b"NHWC" or op.get_attr("padding") == b"EXPLICIT":
        raise _unsupported(op, "has channels first or explicit padding")
    options = {
        "strides": op.get_attr("strides")[1:3],
        "auto_pad": "SAME_UPPER" if op.get_attr("padding") == b"SAME" else "VALID",
    }
    value = graph("Transpose", x[0], perm=[0, 3, 1, 2])
    if op.type == "Conv2D":
        options |= {"dilations": op.get_attr("dilations")[1:3], "group": op.inputs[0].shape[3] // op.inputs[1].shape[2]}
        value = graph("Conv", value, graph("Transpose", x[1], perm=[3, 2, 0, 1]), **options)
    else:
        value = graph(
            "MaxPool" if op.type == "MaxPool" else "AveragePool",
            value,
            kernel_shape=op.get_attr("ksize")[1:3],
            **options,
        )
    return graph("Transpose", value, perm=[0, 2, 3, 1])


def _gather(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    if op.get_attr("batch_dims"):
        raise _unsupported(op, "gathers within each row")
    return graph("Gather", x[0], x[1], axis=int(_static(op, 2)) if op.type == "GatherV2" else 0)


def _reverse(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> str:
    return graph("Slice", x[0], *np.array([(-1, -END, axis, -1) for axis in _axes(op)], np.int64).T)


def _unpack(graph: OnnxGraph, op: tf.Operation, x: Sequence[str]) -> list[str]:
    return [graph("Gather", x[0], index, axis=op.get_attr("axis")) for index in range(len(op.outputs))]


def _filled(graph: OnnxGraph, op: tf.Operation, x: Sequence[str], value: int) -> str:
    return graph("Expand", _cast(graph, op, graph("Identity", value)), graph("Shape", x[0]))


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("Conv2D", "MaxPool", "AvgPool"), _window),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    "StridedSlice": _strided_slice,
    "ReverseV2": _reverse,
    "Unpack": _unpack,
    "ZerosLike": functools.partial(_filled, value=0),
    "OnesLike": functools.partial(_filled, value=1),
    "ArgMax": lambda g, op, x: _cast(g, op, g("ArgMax", x[0], axis=int(_static(op, 1)), keepdims=0)),
    "BroadcastTo": lambda g, op, x: g("Expand", x[0], g.int64(x[1])),
    "Cast": lambda g, op, x: _cast(g, op, x[0]),
    "ConcatV2": lambda g, op, x: g("Concat", *x[:-1], axis=int(_static(op, len(x) - 1))),
    "Cumsum": lambda g, op, x: g(
        "CumSum", *x, exclusive=int(op.get_attr("exclusive")), reverse=int(op.get_attr("reverse"))
    ),
    "DivNoNan": lambda g, op, x: g("Where", g("Equal", x[1], 0.0), 0.0, g("Div", *x)),
    "Einsum": lambda g, op, x: g("Einsum", *x, equation=op.get_attr("equation")),
    "Erfc": lambda g, op, x: g("Sub", 1.0, g("Erf", x[0])),
    "ExpandDims": lambda g, op, x: g("Unsqueeze", x[0], _axes(op)),
    "Fill": lambda g, op, x: g("Expand", x[1], g.int64(x[0])),
    "IdentityN": lambda g, op, x: list(x),
    "LeakyRelu": lambda g, op, x: g("LeakyRelu", x[0], alpha=op.get_attr("alpha")),
    "NotEqual": lambda g, op, x: g("Not", g("Equal", *x)),
    "Pack": lambda g, op, x: g(
        "Concat", *(g("Unsqueeze", each, [op.get_attr("axis")]) for each in x), axis=op.get_attr("axis")
    ),
    "Pad": lambda g, op, x: g("Pad", x[0], _static(op, 1).T.reshape(-1)),
    "PadV2": lambda g, op, x: g("Pad", x[0], _static(op, 1).T.reshape(-1), x[2]),
    "Relu6": lambda g, op, x: g("Clip", x[0], 0.0, 6.0),
    "Reshape": lambda g, op, x: g("Reshape", x[0], g.int64(x[1])),
    "Rsqrt": lambda g, op, x: g("Reciprocal", g("Sqrt", x[0])),
    "Shape": lambda g, op, x: _cast(g, op, g("Shape", x[0])),
    "Split": lambda g, op, x: g.several(
        "Split", len(op.outputs), x[1], axis=int(_static(op, 0)), num_outputs=len(op.outputs)
    ),
    "Square": lambda g, op, x: g("Mul", x[0], x[0]),
    "SquaredDifference": lambda g, op, x: g("Mul", *[g("Sub", *x)] * 2),
    "Squeeze": lambda g, op, x: (
        g("Squeeze", x[0], axes) if (axes := op.get_attr("squeeze_dims")) else g("Squeeze", x[0])
    ),
    "Tile": lambda g, op, x: g("Tile", x[0], g.int64(x[1])),
    "Transpose": lambda g, op, x: g("Transpose", x[0], perm=_axes(op).tolist()),
}
