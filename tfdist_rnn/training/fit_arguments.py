"""What every `fit` makes of its arguments, and of the errors that TensorFlow raises under it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import InputError, Interrupted, require_count
from tfdist_rnn.kernels.cudnn import NEEDS_GPU
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training.padding import Padding


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What one `fit` asks of a model. Intervals are in steps, and 0 means only at the end."""

    streams: Streams
    validation_data: Streams | None
    test_data: Streams | None
    last_step: int
    log_every: int
    eval_every: int
    checkpoint_every: int
    metadata: Mapping[str, Any] | None


def last_step_of(streams: Streams, epochs: int | None, steps: int | None) -> int:
    """Whichever limit comes first. With neither, one epoch."""
    limits = [] if steps is None else [require_count("steps", steps, minimum=0)]
    if epochs is not None:
        limits.append(require_count("epochs", epochs, minimum=0) * len(streams))
    return min(limits, default=len(streams))


def require_streams(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Streams) and (value is not None or name == "streams"):
            raise InputError(
                f"{name} must be tfdist_rnn.Streams, not {type(value).__name__}. Wrap arrays with "
                "Streams.from_series(x, y, batch_size=..., window=...) or "
                "Streams.from_sequences(x, y, batch_size=...), and a tf.data.Dataset with Streams.from_dataset."
            )


def require_scorable(step: PureStep, name: str, streams: Streams) -> None:
    counted = streams.window_at(0).counted
    if counted is None:
        raise InputError(f"{name} has no targets. Give `y` when you make the Streams.")
    Padding(step).check(streams, per_sequence=any(flags.ndim == 1 for flags in keras.tree.flatten(counted)))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        lifecycle.note_status(128 + stop.signal)
        raise
    except Exception as error:
        if "No OpKernel" in str(error) and "CudnnRNN" in str(error):
            raise InputError(NEEDS_GPU) from error
        if (lost := lifecycle.as_cluster_error(error)) not in (None, error):
            raise lost from error
        raise
