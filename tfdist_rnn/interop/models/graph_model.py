"""A TensorFlow graph as a Keras model, for files that describe their model in no other way."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn.interop.graphs import files
from tfdist_rnn.interop.graphs.graph import Graph
from tfdist_rnn.interop.source import ModelFile


@dataclass
class _Loaded:
    owner: Any  # The function holds its variables only weakly.
    function: Any


class GraphModel(keras.Model):
    """Takes and gives one tensor, or a dict of several. A SavedModel's variables are its weights."""

    def __init__(self, source: ModelFile, graph: Graph) -> None:
        super().__init__(name="graph", autocast=False)
        self._loaded = _Loaded(*files.load(source, graph, graph.signature()))
        floats = [each for each in self._loaded.function.variables if each.dtype.is_floating]
        self._graph_weights = [keras.Variable(each, trainable=each.trainable) for each in floats]
        self.supports_jit = False
        self.built = True

    def call(self, inputs: Any) -> Any:
        specs = self._loaded.function.structured_input_signature[1]
        named = (
            inputs if isinstance(inputs, dict) else dict(zip(sorted(specs), keras.tree.flatten(inputs), strict=True))
        )
        outputs = self._loaded.function(**{name: tf.cast(named[name], spec.dtype) for name, spec in specs.items()})
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))
