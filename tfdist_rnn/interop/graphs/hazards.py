"""Which ops of a graph could touch anything but tensors: files, the network, or Python."""

import re
from collections.abc import Iterable

from tfdist_rnn._compat.graph_messages import op_definition
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.graphs.graph import Graph, Node

# TensorFlow marks most ops with effects as stateful, so a stateful op is refused unless it is known to be harmless.
_HARMLESS_STATE = re.compile(
    r"Assert|Var(HandleOp|IsInitializedOp|iable(V2|Shape)?)|(Read|Assign(Add|Sub)?)VariableOp|DisableCopyOnRead"
    r"|Resource(Gather|Scatter|StridedSlice)\w*|StatefulPartitionedCall|If|While|Case|CudnnRNN\w*|TensorArray\w*|Stack\w*"
    r"|Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|Poisson\w*)|TruncatedNormal|Multinomial|Rng\w+|Timestamp"
    r"|(Anonymous)?(Mutable(Dense)?)?HashTable\w*|LookupTable\w+|InitializeTable(V2)?|CheckNumerics(V2)?|Empty|Print"
)
# These have effects without being marked.
_UNMARKED = re.compile(
    r"Py(Func|thon)|File|Dataset|Iterator|Reader|Summary|Debug(?!Gradient)|Rpc|Save|Restore|Checkpoint|Remap|Remote"
    r"|ImmutableConst|(De|En)codeProto|Collective|Nccl|Send|Recv|Xla(Call|Custom|Host)|Abort|^_"
)
_RESTORING = ("RestoreV2", "Restore", "RestoreSlice")
_SAVING = ("SaveV2", "Save", "SaveSlices", "MergeV2Checkpoints", "ShardedFilename")


def reached_by(graph: Graph, tensors: Iterable[str]) -> list[str]:
    """The hazardous ops that computing these tensors could run."""
    return _among(graph, graph.upstream(tensors))


def in_signatures(graph: Graph) -> list[str]:
    """For a graph without signatures, in all but its saver."""
    if graph.signature_names:
        outputs = [tensor for name in graph.signature_names for tensor in graph.signature(name).fetches]
        return reached_by(graph, [*outputs, *graph.initializers])
    allowed = (*_RESTORING, *_SAVING) if graph.variables else ()
    return [op for op in _among(graph, list(graph.nodes.values())) if op not in allowed]


def in_restoring(graph: Graph) -> list[str]:
    return [op for op in reached_by(graph, [graph.meta.saver_def.restore_op_name]) if op not in _RESTORING]


def in_loading(graph: Graph) -> list[str]:
    """`tf.saved_model.load` also calls functions that no signature leads to."""
    saver = graph.meta.saver_def
    of_saver = graph.called(graph.upstream([saver.save_tensor_name, saver.restore_op_name]))
    called_by_objects = {
        name
        for node in graph.meta.object_graph_def.nodes
        for name in (*node.function.concrete_functions, node.bare_concrete_function.concrete_function_name)
    }
    others = graph.bodies(name for name in graph.functions if name not in of_saver or name in called_by_objects)
    return sorted({*in_signatures(graph), *in_restoring(graph), *_among(graph, others)})


def refuse(ops: list[str]) -> None:
    if ops:
        raise CheckpointError(
            f"The graph is not run, because it reaches {', '.join(ops)}: ops that are unknown, or can use files, the "
            f"network or Python. It can still be inspected, and {argument('rnn')} runs its recurrent layers alone."
        )


def _among(graph: Graph, nodes: list[Node]) -> list[str]:
    functions = graph.called(nodes)
    while unseen := graph.alternatives(functions) - functions:
        functions |= unseen | graph.called(graph.bodies(unseen))
    return sorted({node.op for node in (*nodes, *graph.bodies(functions)) if _is_hazard(graph, node)})


def _is_hazard(graph: Graph, node: Node) -> bool:
    definition = op_definition(node.op)
    if definition is None:
        return node.op not in graph.functions
    if node.op == "PrintV2":  # It can also print into a file.
        return "output_stream" in node.attr and not re.fullmatch(
            rb"std(out|err)|log\(\w+\)", node.attr["output_stream"].s
        )
    return bool(_UNMARKED.search(node.op)) or (definition.is_stateful and not _HARMLESS_STATE.fullmatch(node.op))
