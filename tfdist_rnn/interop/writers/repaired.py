"""A copy of a SavedModel, frozen graph or TensorFlow 1 graph that stock TensorFlow runs on a CPU."""

from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.interop import running
from tfdist_rnn.interop.arguments import Format, argument
from tfdist_rnn.interop.graphs import files, hazards, repair, session
from tfdist_rnn.interop.graphs.graph import DEFAULT_SIGNATURE, Graph
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.writers import checking
from tfdist_rnn.interop.writers.checking import ExportResult
from tfdist_rnn.log import logger


def write(source: ModelFile, path: Path, to: Format, name: str | None, outputs: Sequence[str]) -> ExportResult:
    """`name` and `outputs` choose what the copy computes, as for `Graph.signature`."""
    graph = source.graph
    if graph is None:
        raise InputError(
            f"{argument('to', 'frozen_graph')} repairs a whole TensorFlow graph. For anything else, use "
            f"{argument('to', 'saved_model')}."
        )
    nodes = repair.cudnn_nodes(graph)
    for node in nodes:
        if node.op in repair.RNN_OPS and "dropout" in node.attr and node.attr["dropout"].f:
            logger.warning("%s has dropout between its layers, which the copy leaves out.", node.name)
    notes = [
        f"repaired {len(nodes)} cuDNN node(s)" if nodes else "the model needs no repair: it runs on a CPU as it is"
    ]
    whole_copy = to == "saved_model" and graph.saved_model is not None
    if whole_copy and not (name or DEFAULT_SIGNATURE in graph.signature_names or len(graph.signature_names) == 1):
        files.write_saved_model(source, graph, None, path)
        return ExportResult(path, notes, None, f"it has no default signature; {argument('signature')} names one")
    signature = inside = graph.signature(name, [] if whole_copy else outputs)
    if to == "saved_model":
        files.write_saved_model(source, graph, signature, path)
    else:
        graph_def, inside = files.frozen(source, graph, signature)
        path.write_bytes(graph_def.SerializeToString())
    if not whole_copy:
        for title, side in zip(("inputs", "outputs"), inside, strict=True):
            names = list(side) if to == "saved_model" else [info.name for info in side.values()]
            notes.append(f"{title}: {', '.join(names)}")
    try:
        hazards.refuse(hazards.in_loading(graph) if graph.saved_model else [])
        sample = running.sample_inputs(running.signature_specs(signature))
        expected = session.run(graph, signature, sample)
    except (CheckpointError, InputError) as error:
        return ExportResult(path, notes, None, str(error))
    if to == "frozen_graph":
        found = session.run(Graph.of(tf.compat.v1.GraphDef.FromString(path.read_bytes())), inside, sample)
    else:
        _owner, function = files.load_written(graph, signature, path)
        with session.failing_as("The copy cannot run"):
            found = function(**{key: tf.constant(each) for key, each in sample.items()})
    numeric = {name: each for name, each in expected.items() if each.dtype.kind in "biuf"}
    return ExportResult(
        path, notes, checking.difference([(found, numeric)]), "in TensorFlow, against the graph before saving"
    )
