"""A TensorFlow 1 checkpoint as `tf.contrib.cudnn_rnn` saves one: the canonical tensors, and the opaque buffer."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfdist_rnn.interop.graphs import portable
from tfdist_rnn.interop.opening import opened
from tfdist_rnn.interop.readers.tf1_names import buffer_length
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import Rnn, is_weight
from tfdist_rnn.interop.writers import checking
from tfdist_rnn.interop.writers.checking import ExportResult
from tfdist_rnn.layers.naming import join
from tfdist_rnn.weights import cudnn_buffer, layouts
from tfdist_rnn.weights.canonical import GATES


def write(source: ModelFile, path: Path) -> ExportResult:
    rnns = checking.cudnn_layers(source, "TensorFlow 1's cuDNN layers", projection=False)
    checking.require_unquantized(source, "TensorFlow 1")
    shards = []
    for index, arrays in enumerate(_shards(source, rnns)):
        shards.append(str(path.with_name(f"unmerged-{index}")))
        with tf.device("CPU:0"):
            tensors = list(arrays.values())
            tf.raw_ops.SaveV2(
                prefix=shards[-1], tensor_names=list(arrays), shape_and_slices=[""] * len(arrays), tensors=tensors
            )
        del arrays, tensors
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=str(path), delete_old_dirs=False)
    notes = [f"{_scope(rnn.path)}: {rnn.spec}" for rnn in source.rnns]
    return ExportResult(path, notes, _check(rnns, path), "the canonical tensors and the buffer in TensorFlow")


def _scope(path: str) -> str:
    return re.sub(r"[^\w./-]", "_", path, flags=re.ASCII)


def _shards(source: ModelFile, rnns: Sequence[Rnn]) -> Iterator[dict[str, np.ndarray]]:
    """A layer at a time, so that memory does not hold each weight twice."""
    others = {"global_step": np.array(source.step, np.int64)}
    for layer in source.other_layers:
        others |= {
            _scope(join(layer.path, role)): each.read() for role, each in layer.tensors.items() if is_weight(each)
        }
    yield others
    del others
    for rnn in rnns:
        spec, scope = rnn.spec, _scope(rnn.path)
        buffer = np.empty(buffer_length(spec), "float64" if rnn.tensors[0].dtype == "float64" else "float32")
        biases = 2 * GATES[spec.cell.kind] * spec.cell.units
        offset, first_bias = 0, len(buffer) - biases * len(spec.input_sizes)
        for index, level in enumerate(rnn.weights()):
            depth, backward = divmod(index, spec.directions)
            place = f"rnn/multi_rnn_cell/cell_{depth}"
            if spec.bidirectional:
                place = f"stack_bidirectional_rnn/cell_{depth}/bidirectional_rnn/{'bw' if backward else 'fw'}"
            cell = f"{scope}/{place}/cudnn_compatible_{spec.cell.kind}_cell"
            yield {f"{cell}/{role}": value for role, value in layouts.to_tf1(spec.cell, level).items()}
            packed = cudnn_buffer.pack(spec.cell.kind, [layouts.with_bias(spec.cell, level)])
            buffer[offset:][: len(packed) - biases] = packed[:-biases]
            buffer[first_bias + index * biases :][:biases] = packed[-biases:]
            offset += len(packed) - biases
            del packed, level
        yield {f"{scope}/opaque_kernel": buffer}


def _check(rnns: Sequence[Rnn], path: Path) -> float:
    pairs = []
    with opened(path) as copy:
        for rnn in rnns:
            spec, expected = rnn.spec, checking.expected_of(rnn)
            (written,) = copy.select([_scope(rnn.path)])
            pairs.append((checking.run_layer(written, checking.sample_for(rnn)), expected))
            dtype = written.tensors[0].dtype
            name = f"{_scope(rnn.path)}/opaque_kernel"
            (buffer,) = tf.raw_ops.RestoreV2(
                prefix=str(path), tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
            )
            x = tf.constant(checking.sample_for(rnn), dtype)
            zeros = tf.zeros([len(x), len(spec.suffixes), spec.cell.units], dtype)
            found = portable.rnn(
                x, zeros, zeros, buffer, mode=spec.cell.kind, directions=spec.directions, time_major=False
            )
            pairs.append(({"output": found[0]}, expected))
    return checking.difference(pairs)
