"""Finds the layers in an ONNX graph: one for each `LSTM` or `GRU` node, or for a pair that reads both ways."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tfdist_rnn.interop.readers.onnx_file import OnnxFile, attributes, graphs_in, is_op, nested_nodes
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import OtherLayer, Read, Rnn, RnnSpec, Tensor, is_parameter, is_weight, shape_mismatch
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import GATES, Cell, Weights

# Ours for each of ONNX's activations, with its default alpha and beta. Ours have the last of each pair of values.
_ACTIVATIONS: dict[str, tuple[str, list[tuple[float, float]]]] = {
    **{name: (name, []) for name in ("tanh", "sigmoid", "relu", "softsign", "softplus")},
    "affine": ("linear", [(1, 1), (0, 0)]),
    "elu": ("elu", [(1, 1)]),
    "hardsigmoid": ("hard_sigmoid", [(0.2, 1 / 6), (0.5, 0.5)]),
}
_MOST_STEPS_BACK = 16


class NodeUse(NamedTuple):
    """A node as a layer, or as one direction of it."""

    node: onnx.NodeProto
    origin: tuple[str, int]  # The value that its input is rearranged from, and the time axis of that.
    gets_reversed: bool  # Whether the graph reverses time on the way.
    direction: str


class OnnxModel(NamedTuple):
    file: OnnxFile
    uses: dict[str, list[NodeUse]]  # By the layer's path.


class _UnusableNode(Exception):
    """Says why."""


def read(source: ModelFile) -> None:
    file = OnnxFile(source.path, source.fetch)
    source.format, source.companions = "onnx", sorted(set(file.data_files.values()))
    source.onnx = OnnxModel(file, {})
    found: dict[tuple[Any, ...], tuple[Rnn, list[NodeUse]]] = {}
    names: collections.Counter[str] = collections.Counter()
    for node in file.nodes:
        name = node.name.strip("/") or node.op_type.lower()
        for inner, where in _out_of_reach(file, node):
            source.unreadable[inner.name.strip("/") or f"{name}/{inner.op_type.lower()}"] = where
        if not is_op(node, "LSTM", "GRU"):
            continue
        use = _use_of(file, node)
        key = (*node.input[1:4], use.gets_reversed, repr(attributes(node)))
        if key not in found:  # Otherwise it is another call of the same layer.
            names[name] += 1
            name += f"_{names[name] - 1}" if names[name] > 1 else ""
            try:
                found[key] = _layer(file, name, use), [use]
            except _UnusableNode as cause:
                source.unreadable[name] = str(cause)
    for inner in nested_nodes(node for function in file.model.functions for node in function.node):
        if is_op(inner, "LSTM", "GRU"):
            source.unreadable[inner.name or inner.op_type.lower()] = (
                "it is in a function; inline that with onnx.inliner"
            )
    for rnn, uses in _directions_joined(list(found.values())):
        source.layers.append(rnn)
        source.onnx.uses[rnn.path] = uses
        source.assumptions += _caveats(file, rnn, uses[0])
    packed = [name for _, uses in found.values() for use in uses for name in use.node.input[1:4]]
    source.layers += _other_layers(
        file, {*packed, *(name for node in file.makers(packed) or () for name in node.input)}
    )


def _out_of_reach(file: OnnxFile, node: onnx.NodeProto) -> Iterator[tuple[onnx.NodeProto, str]]:
    if node.op_type == "DynamicQuantizeLSTM":
        yield node, "it is quantized; use the model from before that"
    for inner in nested_nodes(each for graph in graphs_in(node) for each in graph.node):
        if is_op(inner, "LSTM", "GRU"):
            yield inner, f"it is inside a {node.op_type} node"


def _use_of(file: OnnxFile, node: onnx.NodeProto) -> NodeUse:
    options = attributes(node)
    direction = options.get("direction", b"forward").decode()
    name, axis, flipped = node.input[0], options.get("layout", 0), False
    for _ in range(_MOST_STEPS_BACK):
        maker = file.producer(name)
        if maker is None or direction == "bidirectional":
            break
        if is_op(maker, "Transpose"):
            axis = attributes(maker).get("perm", (2, 1, 0))[axis]
        elif _reverses(file, maker, axis):
            flipped = not flipped
        elif not is_op(maker, "Identity", "Cast", "GatherElements", "Where"):
            break
        # With a mask, our export zeroes the padding and gathers each row's real steps.
        name = maker.input[1 if is_op(maker, "Where") else 0]
    return NodeUse(node, (name, axis), flipped, direction)


def _reverses(file: OnnxFile, node: onnx.NodeProto, axis: int) -> bool:
    if is_op(node, "ReverseSequence"):
        return attributes(node).get("time_axis", 0) == axis
    cut = [file.stored.get(name) for name in node.input[1:]] if is_op(node, "Slice") else []
    values = [each.read().item() for each in cut if each and each.size == 1]
    return len(values) == 4 and values[0] == values[3] == -1 and values[1] <= -(2**31 - 1) and values[2] % 3 == axis


def _layer(file: OnnxFile, path: str, use: NodeUse) -> Rnn:
    node, options = use.node, attributes(use.node)
    given = dict(zip(("W", "R", "B", "", "", "", "P"), node.input[1:], strict=False))
    constants = {role: file.constant(name) for role, name in given.items() if role and name}
    tensors = {role: tensor for role, tensor in constants.items() if tensor is not None and is_weight(tensor)}
    if len(tensors) < len(constants) or any(len(tensors[role].shape) != 3 for role in "WR"):
        raise _UnusableNode("its weights are not constant matrices of the file")
    if "P" in tensors and tensors.pop("P").read().any():
        raise _UnusableNode("it has peepholes")
    if options.get("input_forget") or math.isfinite(options.get("clip", math.inf)):
        raise _UnusableNode("it clips its gates' inputs (clip), or couples two gates (input_forget)")
    units, width = tensors["R"].shape[2], tensors["W"].shape[2]
    if not units or not width or options.get("hidden_size", units) != units:
        raise _UnusableNode("its sizes do not fit its weights")
    if use.direction not in ("forward", "reverse", "bidirectional") or options.get("layout", 0) not in (0, 1):
        raise _UnusableNode("its direction or layout is unknown")
    cell = (
        Cell("lstm", units) if node.op_type == "LSTM" else Cell("gru", units, bool(options.get("linear_before_reset")))
    )
    directions, rows = 1 + (use.direction == "bidirectional"), GATES[cell.kind] * units
    shapes = {"W": (directions, rows, width), "R": (directions, rows, units)}
    if problem := shape_mismatch([tensors], [shapes | {"B": (directions, 2 * rows) if "B" in tensors else None}]):
        raise _UnusableNode(problem)
    gate, activation, keras2 = _activations(options, cell, directions)
    spec = RnnSpec(
        cell,
        directions=directions,
        input_size=width,
        use_bias="B" in tensors,
        activation=activation,
        recurrent_activation=gate,
        go_backwards=use.gets_reversed != (use.direction == "reverse"),
    )

    def convert(read: Read) -> Iterator[Weights]:
        arrays = {role: read(tensor) for role, tensor in tensors.items()}
        return (layouts.from_onnx(cell, {role: each[at] for role, each in arrays.items()}) for at in range(directions))

    return Rnn(path=path, spec=spec, layout="ONNX", tensors=list(tensors.values()), convert=convert, keras2=keras2)


def _activations(options: dict[str, Any], cell: Cell, directions: int) -> tuple[str, str, bool]:
    """That of the gates, the other one, and whether a `hard_sigmoid` of the gates has Keras 2's slope."""
    count = 3 if cell.kind == "lstm" else 2
    names = [each.decode() for each in options.get("activations", [])] or ["Sigmoid", "Tanh", "Tanh"][
        :count
    ] * directions
    numbers = [iter(options.get(key, ())) for key in ("activation_alpha", "activation_beta")]
    found = []
    for place, name in enumerate(names):
        ours, arguments = _ACTIVATIONS.get(name.lower(), ("", []))
        values = [next(given, default) for given, (default, _) in zip(numbers, arguments, strict=False)]
        is_old = ours == "hard_sigmoid" and place % count == 0 and np.allclose(values, (0.2, 0.5), rtol=1e-6)
        if not ours or not (is_old or np.allclose(values, [right for _, right in arguments], rtol=1e-6)):
            raise _UnusableNode(f"it has the activation {name}{values or ''}, which our layers do not")
        found.append((ours, bool(is_old)))
    if len(found) < count or found != [found[0], *[found[1]] * (count - 1)] * directions:
        raise _UnusableNode(f"its activations ({', '.join(names)}) differ between its directions, or cell and output")
    return found[0][0], found[1][0], found[0][1]


def _directions_joined(layers: list[tuple[Rnn, list[NodeUse]]]) -> list[tuple[Rnn, list[NodeUse]]]:
    """Some exporters, ours among them, write a node for each direction."""
    joined: list[tuple[Rnn, list[NodeUse]]] = []
    waiting: dict[tuple[Any, ...], int] = {}
    for rnn, uses in layers:
        alike = (uses[0].origin, rnn.with_spec(go_backwards=False).spec, rnn.keras2)
        place = None if rnn.spec.bidirectional else waiting.pop((*alike, not rnn.spec.go_backwards), None)
        if place is None:
            waiting[*alike, rnn.spec.go_backwards] = len(joined)
            joined.append((rnn, uses))
        else:
            forward, backward = sorted([joined[place], (rnn, uses)], key=lambda each: each[0].spec.go_backwards)
            joined[place] = forward[0].with_backward(backward[0]), forward[1] + backward[1]
    return joined


def _caveats(file: OnnxFile, rnn: Rnn, use: NodeUse) -> Iterator[str]:
    if rnn.spec.go_backwards:
        yield f"{rnn.path}: it reads backwards, and alone gives its steps in that order, as with Keras's go_backwards."
    for name in use.node.input[5:7]:
        maker = file.producer(name)
        start = file.constant(maker.input[0] if maker and is_op(maker, "Expand", "Tile") else name)
        if start and start.read().any():
            yield f"{rnn.path}: the graph gives it an initial state. Alone, it starts from zeros."
            return


def _other_layers(file: OnnxFile, taken: set[str]) -> list[OtherLayer]:
    """Names seldom say what a weight is for, or how it is laid out. The node that takes it does."""
    left = {name: each for name, each in file.stored.items() if name not in taken and is_parameter(each)}
    left = {name: each for name, each in left.items() if name not in file.place or len(each.shape) > 1}
    readers = {name: node for node in reversed(file.nodes) for name in node.input}
    layers = []
    for node in file.nodes:
        names = dict(zip(_roles(node), node.input, strict=False))
        after = readers.get(node.output[0]) if is_op(node, "MatMul") and names.get("kernel") in left else None
        if after and is_op(after, "Reshape"):  # TensorFlow multiplies the steps of all rows as one matrix.
            after = readers.get(after.output[0])
        if after and is_op(after, "Add"):
            names["bias"] = next((name for name in after.input if name in left and len(left[name].shape) == 1), "")
        if tensors := {role: left.pop(name) for role, name in names.items() if role and name in left}:
            layers.append(
                OtherLayer(_module(list(tensors.values())) or node.name.strip("/") or node.output[0], tensors)
            )
    modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in left.items():
        module = _module([tensor])
        modules[module or name][name.rpartition(".")[2] if module else "value"] = tensor
    return layers + [OtherLayer(path, tensors) for path, tensors in modules.items()]


def _roles(node: onnx.NodeProto) -> Sequence[str]:
    options = attributes(node) if is_op(node, "Gemm") else {}
    if is_op(node, "Gemm") and options.get("alpha", 1) == options.get("beta", 1) == 1:
        return "", "weight" if options.get("transB") else "kernel", "bias"
    return {
        "MatMul": ("", "kernel"),
        "Gather": ("embeddings",),
        "Conv": ("", "weight", "bias"),
        "LayerNormalization": ("", "gamma", "beta"),
        "BatchNormalization": ("", "gamma", "beta", "moving_mean", "moving_variance"),
    }.get(node.op_type, ())


def _module(tensors: Sequence[Tensor]) -> str:
    """PyTorch's name for their owner, if one of them has kept it."""
    parts = (tensor.name.rpartition(".") for tensor in tensors)
    return next((owner for owner, _, role in parts if role in ("weight", "bias")), "")
