"""Classes or values for padded sequences, one for each sequence or for each step."""

import dataclasses

import keras
import numpy as np

from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.data.sequence_source import SequenceSource
from tfdist_rnn.data.sequences import Sequences
from tfdist_rnn.data.streams import Streams, source_of
from tfdist_rnn.errors import InputError
from tfdist_rnn.tasks.architecture import Stack
from tfdist_rnn.tasks.array_data import ArrayData, Layout
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.tasks.task import Summary, Task
from tfdist_rnn.training.run import History

DEFAULT_BATCH_SIZE = 32


class ArraysTask(Task):
    def __init__(self, settings: Settings, data: ArrayData) -> None:
        self.settings, self._layout = settings, data.layout
        self._stack = Stack.of(settings)
        batch_size = settings.batch_size or min(DEFAULT_BATCH_SIZE, len(data.train))
        self.train = Streams(SequenceSource(data.train, batch_size, settings.window, shuffle=True, seed=settings.seed))
        carries = settings.carry_state and not settings.bidirectional
        if source_of(self.train).spans_windows and not carries:
            flag = "--bidirectional" if settings.bidirectional else "--nocarry_state"
            raise InputError(
                f"With {flag} no state is carried, so each sequence must fit one window, and some in {settings.data} "
                f"are longer than --window={settings.window}. Leave --window out."
            )
        window = settings.window if carries else None
        self.valid, self.test = (
            None if part is None else in_order(part, settings.eval_batch_size or batch_size, window)
            for part in (data.valid, data.test)
        )
        self.metadata = {
            "task": "arrays",
            "architecture": dataclasses.asdict(self._stack),
            "layout": dataclasses.asdict(data.layout),
        }

    def _compiled_model(self, optimizer: keras.Optimizer) -> keras.Model:
        settings = self.settings
        model = build(self._stack, self._layout, settings.dropout, settings.kernel, settings.precision)
        if self._layout.classes:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")])
        else:
            model.compile(optimizer, "mse", metrics=["mae"])
        return model

    def summary(self, history: History, checkpoint: str) -> Summary:
        metric = "accuracy" if self._layout.classes else "mae"
        reports = self.last_reports(history).items()
        return Summary([f"{split} loss {each['loss']:.4f}  {metric} {each[metric]:.4f}" for split, each in reports])


def in_order(sequences: Sequences, batch_size: int, window: int | None) -> Streams:
    return Streams(SequenceSource(sequences, min(batch_size, len(sequences)), window, shuffle=False, seed=0))


def build(
    stack: Stack, layout: Layout, dropout: float = 0.0, kernel: str = "auto", dtype: str = "float32"
) -> keras.Model:
    """It takes and gives the data's own units. For classes it gives logits."""
    if layout.vocabulary:
        inputs = keras.Input((None,), dtype="int32", name="x")
        hidden = stack.embedding(layout.vocabulary, dtype)(inputs)
    else:
        inputs = keras.Input((None, len(layout.x_mean)), name="x")
        scale = 1 / np.array(layout.x_scale)
        hidden = keras.layers.Rescaling(scale.tolist(), (-scale * layout.x_mean).tolist(), name="scaling")(inputs)
    hidden = stack(hidden, dropout, kernel, dtype, return_sequences=layout.per_step)
    outputs = keras.layers.Dense(len(layout.classes or layout.y_mean), name="head")(hidden)
    if not layout.classes:
        outputs = keras.layers.Rescaling(layout.y_scale, layout.y_mean, name="own_units")(outputs)
    return keras.Model(inputs, outputs, name="sequence_model")


def load(checkpoint: Checkpoint, kernel: str = "auto") -> keras.Model:
    metadata = checkpoint.metadata
    model = build(Stack(**metadata["architecture"]), Layout(**metadata["layout"]), kernel=kernel)
    variables.load_weights(model, checkpoint.weights, checkpoint.path)
    return model
