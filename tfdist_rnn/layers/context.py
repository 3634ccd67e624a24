"""What the pure step hands to our layers while it calls a model, however deep in the model they sit."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import tensorflow as tf

from tfdist_rnn.kernels.recurrence import State
from tfdist_rnn.kernels.stack import Stack, run_stack


@dataclass(kw_only=True)
class StepContext:
    """Layers are keyed by `id(layer)`."""

    state: dict[int, State]  # Each stateful layer reads its entry and replaces it.
    positions: dict[int, int]  # Each layer's place in the model, which is part of its dropout key.
    seed: int
    cursor: tf.Tensor | None  # int64, []. Without one, dropout draws fresh noise.
    streams: tf.Tensor  # int64, [rows]: each row's place in the global batch
    mask: tf.Tensor | None  # bool, [rows, time]: False on padding
    needs_gradient: bool
    weight_gradients_only: bool  # Nobody will ask for the gradient of a tensor between two layers.
    draws: collections.Counter[int] = field(default_factory=collections.Counter)


# A bank sets another, to run the recurrence of all its members at once.
stack_runner = ContextVar[Callable[[str, Stack], tuple[list[tf.Tensor], State]]]("stack_runner", default=run_stack)

# Mirrored replicas are traced in threads of their own.
_thread = threading.local()


def current() -> StepContext | None:
    return getattr(_thread, "context", None)


@contextlib.contextmanager
def opened(context: StepContext) -> Iterator[None]:
    outer, _thread.context = current(), context
    try:
        yield
    finally:
        _thread.context = outer
