"""A TFLite file of built-in ops alone, with the signatures of the SavedModel export."""

import dataclasses
import re
import tempfile
import warnings
from pathlib import Path

import tensorflow as tf

from tfdist_rnn import runtime
from tfdist_rnn._compat.graph_messages import SavedModel
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.failures import first_line
from tfdist_rnn.interop.graphs.graph import Graph
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.writers import checking, saved_model
from tfdist_rnn.interop.writers.checking import ExportResult
from tfdist_rnn.interop.writers.serving import Function
from tfdist_rnn.kernels import reference
from tfdist_rnn.kernels.recurrence import Recurrence, State


def write(source: ModelFile, path: Path) -> ExportResult:
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        probe, notes = saved_model.save(source, Path(directory), _without_tensor_lists)
        _drop_shape_checks(Path(directory, "saved_model.pb"))
        path.write_bytes(_converted(directory))
    checking.release_memory()
    with runtime.quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the interpreter is moving to another package.
        interpreter = tf.lite.Interpreter(model_path=str(path))

        def signature(name: str) -> Function:
            runner = interpreter.get_signature_runner(name)
            return lambda arrays: runner(**arrays)

        step = signature("step") if "step" in interpreter.get_signature_list() else None
        return ExportResult(path, notes, probe.compare(signature("sequence"), step), "in the TFLite interpreter")


def _drop_shape_checks(file: Path) -> None:
    """TFLite has no form of `tf.ensure_shape`, which changes no value."""
    saved = SavedModel.FromString(file.read_bytes())
    graph = Graph(saved.meta_graphs[0])
    for node in (*graph.nodes.values(), *graph.bodies(graph.functions)):
        if node.op == "EnsureShape":
            node.op = "Identity"
            del node.attr["shape"]
    file.write_bytes(saved.SerializeToString())


def _converted(directory: str) -> bytes:
    with runtime.quietly():
        try:
            return tf.lite.TFLiteConverter.from_saved_model(directory).convert()
        except Exception as error:  # The converter's own class is private.
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
            cause = f"it has no built-in form of {', '.join(ops)}" if ops else first_line(error)
    raise CheckpointError(f"TFLite cannot convert this model: {cause}. {argument('to', 'saved_model')} can.")


def _without_tensor_lists(job: Recurrence) -> tuple[tf.Tensor, State]:
    """TFLite has tensor lists only for a fixed batch size, so this loop appends each output to a tensor."""
    if job.inputs.shape[0] == 1:
        return reference.run(job)
    # As numbers, since TFLite does not gather booleans on every version.
    mask = None if job.mask is None else tf.cast(job.mask, tf.float32)

    def advance(time: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        now = None if mask is None else tf.gather(mask, [time]) > 0
        return reference.run(dataclasses.replace(job, inputs=tf.gather(job.inputs, [time]), state=state, mask=now))

    def body(time: tf.Tensor, outputs: tf.Tensor, state: State) -> tuple[tf.Tensor, tf.Tensor, State]:
        output, state = advance(time, state)
        return time + 1, tf.concat([outputs, output], axis=0), state

    steps, first = tf.shape(job.inputs)[0], job.state[0]
    shapes = tuple(tf.TensorShape([None, part.shape[1]]) for part in job.state)
    _, outputs, state = tf.while_loop(
        lambda time, *_: time < steps,
        body,
        (0, first[None], job.state),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None, first.shape[1]]), shapes),
    )
    # A reshape gives the outputs a known number of steps back, where `ensure_shape` would be dropped.
    return tf.reshape(outputs[1:], [job.inputs.shape[0] or steps, tf.shape(first)[0], first.shape[1]]), state
