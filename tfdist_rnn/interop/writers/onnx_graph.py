"""An ONNX graph under construction, and its native LSTM and GRU nodes."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import Cell, Weights

END = np.iinfo(np.int64).max  # In a slice, the end of any axis.
_SMALL = 1 << 12
_ALIGNMENT = 1 << 16  # At which ONNX Runtime can map a tensor from the file.
# The name in ONNX, and its alpha and beta.
_ACTIVATIONS: dict[str, tuple[str, float | None, float | None]] = {
    "tanh": ("Tanh", None, None),
    "sigmoid": ("Sigmoid", None, None),
    "relu": ("Relu", None, None),
    "softsign": ("Softsign", None, None),
    "softplus": ("Softplus", None, None),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
    "linear": ("Affine", 1.0, 0.0),
    "elu": ("Elu", 1.0, None),
}


class WeightStore:
    """Makes initializers. With a `file`, large ones go there as they come, once for all the graphs that use them."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._made: dict[Any, list[onnx.TensorProto]] = {}
        self._names = (f"weight_{index}" for index in itertools.count())

    def tensors(self, key: Any, compute: Callable[[], Sequence[np.ndarray]]) -> list[onnx.TensorProto]:
        if key not in self._made:
            self._made[key] = [self.tensor(array) for array in compute()]
        return self._made[key]

    def tensor(self, array: np.ndarray) -> onnx.TensorProto:
        array = np.asarray(array, np.float32 if array.dtype == np.float64 else None, order="C")
        if self._file is None or array.size < _SMALL:
            return onnx.numpy_helper.from_array(array, next(self._names))
        with self._file.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._file.name, "offset": file.tell(), "length": array.nbytes}
            file.write(array.data)
        return onnx.TensorProto(
            name=next(self._names),
            dims=array.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
        )


class OnnxGraph:
    """Values are names. Anything else given as an input becomes a constant, with whole numbers as int64."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}

    def use(self, tensor: onnx.TensorProto) -> str:
        self.initializers[tensor.name] = tensor
        return tensor.name

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = [each if isinstance(each, str) else self.use(self.store.tensor(np.asarray(each))) for each in inputs]
        outputs = [f"{op}_{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(onnx.helper.make_node(op, names, outputs, **attributes))
        return outputs

    def int64(self, value: str) -> str:
        return self("Cast", value, to=onnx.TensorProto.INT64)


def recurrent_weights(cell: Cell, weights: Weights) -> list[np.ndarray]:
    """`W`, `R` and `B`. The node has no projection, so with one also the matrices that lead out of its state and in."""
    arrays = [each[None] for each in layouts.to_onnx(cell, weights)]
    return arrays if weights.projection is None else [*arrays, weights.projection, np.linalg.pinv(weights.projection)]


def recurrent(
    graph: OnnxGraph,
    cell: Cell,
    activations: Sequence[str],
    weights: Sequence[str],
    x: str,
    state: Sequence[str],
    mask: str | None,
) -> list[str]:
    """One layer in one direction, with the results that `kernels.recurrence.Recurrence` describes."""
    lengths, start = "", list(state)
    if cell.proj_size:
        start[0] = graph("MatMul", state[0], weights[4])
    if mask is not None:
        x, counts = _real_steps_first(graph, x, mask)
        total = graph("Gather", counts, -1, axis=0)
        lengths = graph("Cast", graph("Max", graph("Squeeze", total, [1]), 1), to=onnx.TensorProto.INT32)
    options = _activation_attributes(cell, activations) | (
        {"linear_before_reset": int(cell.reset_after)} if cell.kind == "gru" else {}
    )
    start = [graph("Unsqueeze", part, [0]) for part in start]
    y, *last = graph.several(
        cell.kind.upper(), 1 + len(state), x, *weights[:3], lengths, *start, hidden_size=cell.units, **options
    )
    y, last = graph("Squeeze", y, [1]), [graph("Squeeze", part, [0]) for part in last]
    if cell.proj_size:
        y, last[0] = graph("MatMul", y, weights[3]), graph("MatMul", last[0], weights[3])
    if mask is not None:
        with_start = graph("Concat", graph("Unsqueeze", state[0], [0]), y, axis=0)
        y = graph("GatherElements", with_start, graph("Expand", counts, graph("Shape", y)), axis=0)
        last = [graph("Where", graph("Greater", total, 0), new, old) for new, old in zip(last, state, strict=True)]
    return [y, *last]


def _real_steps_first(graph: OnnxGraph, x: str, mask: str) -> tuple[str, str]:
    """The node skips only steps at the end. Also returns the number of real steps so far, `[time, batch, 1]`."""
    real = graph("Unsqueeze", graph.int64(mask), [2])
    # Of equal values, TopK takes the earlier first.
    _, order = graph.several("TopK", 2, real, graph("Shape", mask, end=1), axis=0)
    return graph("GatherElements", x, graph("Expand", order, graph("Shape", x)), axis=0), graph("CumSum", real, 0)


def _activation_attributes(cell: Cell, activations: Sequence[str]) -> dict[str, Any]:
    gate, candidate = activations
    if (gate, candidate) == ("sigmoid", "tanh"):
        return {}
    for name in {gate, candidate} - set(_ACTIVATIONS):
        raise CheckpointError(
            f"ONNX's {cell.kind.upper()} has no activation {name}. {argument('to', 'saved_model')} and tflite have."
        )
    names, alphas, betas = zip(
        *(_ACTIVATIONS[name] for name in (gate, candidate, candidate)[: 3 if cell.kind == "lstm" else 2]), strict=True
    )
    numbers = {"activation_alpha": alphas, "activation_beta": betas}
    given = {key: [each for each in values if each is not None] for key, values in numbers.items()}
    return {"activations": names} | {key: values for key, values in given.items() if values}
