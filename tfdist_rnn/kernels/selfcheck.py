"""Compares a kernel with the reference on the current device: outputs, final state and every gradient."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfdist_rnn.errors import Error
from tfdist_rnn.kernels.choice import KERNELS
from tfdist_rnn.kernels.recurrence import Recurrence
from tfdist_rnn.weights.canonical import Cell, CellKind, Weights

# Recent GPUs multiply float32 with 10-bit mantissas. A wrong buffer layout is off by about 1.
TOLERANCE = 1e-2


def sample(kind: CellKind, steps: int = 6, rows: int = 4, units: int = 8, masked: bool = True) -> Recurrence:
    """A seeded random job. Its mask has holes, a full row and an empty row."""
    random = np.random.default_rng(0)
    cell, features = Cell(kind, units), units + 3

    def draw(*shape: int, scale: float = 1.0) -> tf.Tensor:
        return tf.constant(random.normal(0, scale, shape), tf.float32)

    mask = random.random((rows, steps)) < 0.7
    mask[0], mask[-1] = True, False
    return Recurrence(
        cell=cell,
        weights=Weights(*(draw(*shape, scale=units**-0.5) for shape in cell.weight_shapes(features)[:3])),
        time_major=False,
        inputs=draw(rows, steps, features),
        state=tuple(draw(rows, size) for size in cell.state_sizes.values()),
        mask=tf.constant(mask) if masked else None,
    )


def difference(kernel: str, job: Recurrence) -> float:
    """The largest difference from the reference, relative to each tensor's largest value."""
    pairs = zip(_traced(kernel, job)(), _traced("reference", job)(), strict=True)
    return float(np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs]))


def seconds(kernel: str, job: Recurrence, repeats: int = 7) -> float:
    """The median time of a forward and backward pass."""
    compute = _traced(kernel, job)
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def require_cudnn_agrees(kind: CellKind) -> None:
    found = difference("cudnn", sample(kind))
    if not found <= TOLERANCE:
        raise Error(
            f"cuDNN's {kind.upper()} differs from the plain equations by {found:.2g} on this GPU, so training would "
            'be wrong. Use the "fused" kernel, and report the output of `python -m tfdist_rnn.doctor`.'
        )


def _traced(kernel: str, job: Recurrence) -> Callable[[], list[np.ndarray]]:
    @tf.function(autograph=False)
    def compute(sources: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            watched = dataclasses.replace(job, inputs=sources[0], weights=Weights(*sources[1:4]), state=(*sources[4:],))
            results = tf.nest.flatten(KERNELS[kernel](watched))
            loss = tf.add_n([tf.reduce_sum(tf.sin(result)) for result in results])
        return results + tape.gradient(loss, sources)

    return lambda: [tensor.numpy() for tensor in compute([job.inputs, *job.weights[:3], *job.state])]
