"""Turns each cuDNN node of a graph into a call, of the same name, to a function that runs anywhere."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist_rnn._compat.graph_messages import op_definition
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.graphs import portable
from tfdist_rnn.interop.graphs.graph import Graph, Node, text_attribute

RNN_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")


class Attributes(NamedTuple):
    """The attributes of a cuDNN node, with their defaults."""

    op: str
    dtype: tf.DType
    mode: str
    directions: int
    time_major: bool
    inputs: int
    pieces: int  # The number of matrices, for the ops that pack and unpack.
    size_dtype: tf.DType


def attributes_of(node: Node) -> Attributes:
    def attribute(name: str, kind: str, default: Any) -> Any:
        return getattr(node.attr[name], kind) if name in node.attr else default

    return Attributes(
        op=node.op,
        dtype=tf.as_dtype(attribute("T", "type", tf.float32)),
        mode=text_attribute(node, "rnn_mode", "lstm"),
        directions=2 if text_attribute(node, "direction") == "bidirectional" else 1,
        time_major=attribute("time_major", "b", True),
        inputs=sum(not tensor.startswith("^") for tensor in node.input),
        pieces=attribute("num_params", "i", 0) or attribute("num_params_weights", "i", 0),
        size_dtype=tf.as_dtype(attribute("S", "type", tf.int32)),
    )


def obstacle(node: Node) -> str | None:
    if "num_proj" in node.attr and node.attr["num_proj"].i:
        return "it has a projection, whose place in cuDNN's buffer is not documented"
    if text_attribute(node, "input_mode") == "skip_input":
        return "it has input_mode=skip_input, whose buffer is not documented"
    options = attributes_of(node)
    return None if options.mode in portable.GATES and options.pieces <= 1 << 16 else "its attributes are damaged"


def cudnn_nodes(graph: Graph) -> list[Node]:
    """Those that keep the graph off a CPU. tf.keras's do not: they are in functions that have a CPU version."""
    return [node for nodes, _ in _places(graph) for node in nodes if _is_cudnn(node)]


def _is_cudnn(node: Node) -> bool:
    return node.op.startswith("CudnnRNN") and op_definition(node.op) is not None


def _places(graph: Graph) -> list[tuple[Any, Any]]:
    """The lists of nodes that a CPU may have to run, each with its function."""
    for_gpu = {name for name, each in graph.functions.items() if text_attribute(each, "api_preferred_device") == "GPU"}
    replaceable = for_gpu & graph.alternatives(graph.functions.keys() - for_gpu)
    spared = replaceable | graph.called(graph.bodies(replaceable))
    spared -= graph.called(graph.nodes.values(), avoiding=replaceable)
    functions = [(each.node_def, each) for name, each in graph.functions.items() if name not in spared]
    return [(graph.meta.graph_def.node, None), *functions]


def repaired(graph: Graph) -> Graph:
    """A copy in which no node needs a GPU or is pinned to a device."""
    result = Graph(copy.deepcopy(graph.meta), graph.variables)
    library = result.meta.graph_def.library
    added: dict[str, Any] = {}
    for nodes, function in _places(result):
        renamed: dict[str, str] = {}
        for node in nodes:
            node.ClearField("device")
            if _is_cudnn(node):
                renamed |= _replace(node, added)
        if function is not None:
            for node in nodes:
                node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
            function.ret.update({key: renamed.get(tensor, tensor) for key, tensor in function.ret.items()})
    library.function.extend(each for name, each in added.items() if name not in result.functions)
    if added:
        result.meta.meta_info_def.ClearField("stripped_op_list")  # It would list the cuDNN ops, and lack ours.
    # Only `tf.contrib` can read these back.
    result.meta.collection_def.pop("saveable_objects", None)
    return Graph(result.meta, graph.variables)


def _replace(node: Node, added: dict[str, Any]) -> dict[str, str]:
    """Returns the new names of the node's outputs, as a function's body spells them."""
    if problem := obstacle(node):
        raise CheckpointError(f"The node {node.name} cannot be repaired: {problem}.")
    options = attributes_of(node)
    function, definitions = _replacement(options)
    added |= {each.signature.name: each for each in definitions}
    outputs = [
        f"{node.name}:{output.name}:{index}"
        for output in op_definition(node.op).output_arg
        for index in range(options.pieces if output.number_attr else 1)
    ]
    for key in [key for key in node.attr if key != "_output_shapes"]:
        del node.attr[key]
    node.op = "StatefulPartitionedCall"
    node.attr["f"].func.name = function.name.decode()
    node.attr["Tin"].list.type.extend(tensor.dtype.as_datatype_enum for tensor in function.inputs)
    node.attr["Tout"].list.type.extend(tensor.dtype.as_datatype_enum for tensor in function.outputs)
    node.ClearField("experimental_type")
    return {old: f"{node.name}:output:{index}" for index, old in enumerate(outputs)}


@functools.cache
def _replacement(options: Attributes) -> tuple[Any, list[Any]]:
    """The traced function, and the definitions of it and of all that it calls."""
    body, dtypes = _body(options)
    body.__name__ = f"portable_{options.mode}"
    function = tf.function(body, autograph=False).get_concrete_function(*(tf.TensorSpec(None, each) for each in dtypes))
    return function, [function.function_def, *function.graph.as_graph_def().library.function]


def _body(options: Attributes) -> tuple[Callable[..., Sequence[tf.Tensor]], list[tf.DType]]:
    op, dtype, sizes = options.op, options.dtype, [tf.int32] * 3
    kind: dict[str, Any] = {"mode": options.mode, "directions": options.directions}

    def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        workspaces = [tf.zeros([0], dtype), tf.zeros([0], tf.int8)][: 1 if op == "CudnnRNN" else 2]
        return [*portable.rnn(*inputs, time_major=options.time_major, **kind), *workspaces]

    def gradient(*inputs: tf.Tensor) -> list[tf.Tensor]:
        failure = tf.Assert(tf.size(inputs[0]) < 0, ["A repaired graph's training op cannot run."])
        with tf.control_dependencies([failure]):
            return [tf.zeros_like(each) for each in inputs[:4]]

    lengths = [tf.int32] if op.endswith("V3") else []
    if op in RNN_OPS:
        return forward, [dtype] * 4 + lengths
    if op.startswith("CudnnRNNBackprop"):
        return gradient, [dtype] * 4 + lengths + [dtype] * 7 + ([] if op == "CudnnRNNBackprop" else [tf.int8])
    if op == "CudnnRNNParamsSize":
        return lambda *given: [tf.cast(portable.buffer_size(*given, **kind), options.size_dtype)], sizes
    if op.startswith("CudnnRNNCanonicalToParams"):
        return lambda *given: [portable.to_buffer(given[3:])], sizes + [dtype] * (options.inputs - 3)
    return lambda *given: portable.from_buffer(given[3], *given[1:3], count=options.pieces, **kind), [*sizes, dtype]
