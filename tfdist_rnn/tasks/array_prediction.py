"""Predictions for padded sequences, as an array or as CSV."""

import io

import numpy as np

from tfdist_rnn.data.sequences import Sequences
from tfdist_rnn.tasks.array_data import Layout
from tfdist_rnn.tasks.arrays.task import in_order
from tfdist_rnn.tasks.csv_output import as_csv
from tfdist_rnn.training.trainer import Trainer

_BATCH_SIZE = 64


def predictions(trainer: Trainer, layout: Layout, sequences: Sequences, batch_size: int | None) -> np.ndarray:
    """Values, or the classes' probabilities: `[sequences, n]`, or `[sequences, steps, n]` with 0 on padding."""
    outputs = trainer.predict(in_order(sequences, batch_size or _BATCH_SIZE, window=None))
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


def predictions_csv(
    outputs: np.ndarray, layout: Layout, sequences: Sequences, spread: np.ndarray | None = None
) -> bytes:
    """A row for each sequence, or each real step: the likeliest class and its probability, or the values.

    An ensemble's `spread` is shaped like `outputs`, and adds a column for each of those numbers.
    """
    wanted = sequences.real.reshape(len(sequences), -1) if layout.per_step else np.ones(len(sequences), bool)
    header, outputs = ["sequence", "step"][: wanted.ndim], outputs[wanted]
    if layout.classes:
        header += ["class", "probability"]
        results = [[layout.classes[row.argmax()], float(row.max())] for row in outputs]
    else:
        header += ["y"] if outputs.shape[1] == 1 else [f"y{index}" for index in range(outputs.shape[1])]
        results = outputs.tolist()
    if spread is not None:
        spread = np.take_along_axis(spread[wanted], outputs.argmax(1)[:, None], 1) if layout.classes else spread[wanted]
        header += [f"{name}_std" for name in header[-spread.shape[1] :]]
        results = [row + more for row, more in zip(results, spread.tolist(), strict=True)]
    return as_csv(header, (place + row for place, row in zip(np.argwhere(wanted).tolist(), results, strict=True)))
