"""Predictions for padded sequences, as an array or as CSV."""

import io

import keras
import numpy as np

from tfdist_rnn.data.sequences import Sequences
from tfdist_rnn.tasks.array_data import Layout
from tfdist_rnn.tasks.arrays import in_order
from tfdist_rnn.tasks.csv_output import as_csv
from tfdist_rnn.training.trainer import Trainer


def predictions(model: keras.Model, layout: Layout, sequences: Sequences, batch_size: int) -> np.ndarray:
    """Values, or the classes' probabilities: `[sequences, n]`, or `[sequences, steps, n]` with 0 on padding."""
    outputs = Trainer(model, verbose=False).predict(in_order(sequences, batch_size, window=None))
    if layout.classes:
        outputs = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
        outputs /= outputs.sum(axis=-1, keepdims=True)
    if layout.per_step:
        outputs *= sequences.real.reshape(len(sequences), -1, 1)
    return outputs


def as_npy(outputs: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, outputs)
    return buffer.getvalue()


def predictions_csv(outputs: np.ndarray, layout: Layout, sequences: Sequences) -> bytes:
    """A row for each sequence, or each real step: the likeliest class and its probability, or the values."""
    wanted = sequences.real.reshape(len(sequences), -1) if layout.per_step else np.ones(len(sequences), bool)
    header, outputs = ["sequence", "step"][: wanted.ndim], outputs[wanted]
    if layout.classes:
        header += ["class", "probability"]
        results = [[layout.classes[row.argmax()], float(row.max())] for row in outputs]
    else:
        header += ["y"] if outputs.shape[1] == 1 else [f"y{index}" for index in range(outputs.shape[1])]
        results = outputs.tolist()
    return as_csv(header, (place + row for place, row in zip(np.argwhere(wanted).tolist(), results, strict=True)))
