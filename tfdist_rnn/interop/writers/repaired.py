"""A copy of a SavedModel, frozen graph or TensorFlow 1 graph that stock TensorFlow runs on a CPU."""

from pathlib import Path

import tensorflow as tf

from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.interop import running
from tfdist_rnn.interop.graphs import files, hazards, repair, session
from tfdist_rnn.interop.graphs.graph import Graph, Signature
from tfdist_rnn.interop.job import Request
from tfdist_rnn.interop.source import Source
from tfdist_rnn.interop.writers import checking
from tfdist_rnn.log import logger


def write(source: Source, request: Request, path: Path) -> checking.Written:
    graph = source.graph
    if graph is None or request.rnn:
        raise InputError("--to=frozen_graph repairs a whole TensorFlow graph. For anything else, use --to=saved_model.")
    nodes = repair.cudnn_nodes(graph)
    for node in nodes:
        if node.op in repair.RNN_OPS and "dropout" in node.attr and node.attr["dropout"].f:
            logger.warning("%s has dropout between its layers, which the copy leaves out.", node.name)
    notes = [
        f"repaired {len(nodes)} cuDNN node(s)" if nodes else "the model needs no repair: it runs on a CPU as it is"
    ]
    whole_copy = request.to == "saved_model" and graph.saved_model is not None
    if whole_copy and not (
        request.signature or "serving_default" in graph.signature_names or len(graph.signature_names) == 1
    ):
        files.write_saved_model(source, graph, None, path)
        return checking.Written(notes, None, "it has no default signature; --signature names one")
    signature = inside = graph.signature(request.signature, [] if whole_copy else request.output_tensors)
    if request.to == "saved_model":
        files.write_saved_model(source, graph, signature, path)
    else:
        graph_def, inside = files.frozen(source, graph, signature)
        path.write_bytes(graph_def.SerializeToString())
    if not whole_copy:
        for title, side in zip(("inputs", "outputs"), inside, strict=True):
            notes.append(
                f"{title}: {', '.join(name if request.to == 'saved_model' else side[name].name for name in side)}"
            )
    try:
        hazards.refuse(hazards.in_loading(graph) if graph.saved_model else [])
        sample = running.sample_inputs(running.signature_specs(signature))
        expected = session.run(graph, signature, sample)
    except (CheckpointError, InputError) as error:
        return checking.Written(notes, None, str(error))
    found = (
        _run_frozen(path, inside, sample)
        if request.to == "frozen_graph"
        else _run_saved(graph, signature, path, sample)
    )
    numeric = {name: each for name, each in expected.items() if each.dtype.kind in "biuf"}
    return checking.Written(
        notes, checking.difference([(found, numeric)]), "in TensorFlow, against the graph before saving"
    )


def _run_frozen(path: Path, signature: Signature, sample: running.Arrays) -> running.Arrays:
    graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    return session.run(Graph(tf.compat.v1.MetaGraphDef(graph_def=graph_def)), signature, sample)


def _run_saved(graph: Graph, signature: Signature, path: Path, sample: running.Arrays) -> running.Arrays:
    _owner, function = files.load_written(graph, signature, path)
    with session.failing_as("The copy cannot run"):
        return function(**{name: tf.constant(each) for name, each in sample.items()})
