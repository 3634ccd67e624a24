"""Data as streams: each row of the global batch is an ordered run of windows, and each window continues the last."""

import abc
import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist_rnn.data.sequences import Sequences, as_arrays, chunks
from tfdist_rnn.errors import InputError, require_count


class Window(NamedTuple):
    """One step's data for all streams. `inputs` and `targets` may be lists or dicts of arrays."""

    inputs: Any  # [streams, time, ...]
    targets: Any  # [streams, time, ...], or [streams, ...] for one target per sequence
    counted: Any  # bool, shaped like the leading axes of each target: whether it adds to the loss
    weights: Any  # float, shaped like `counted`, or None
    mask: np.ndarray  # bool, [streams, time]: False on padding
    reset: np.ndarray  # bool, [streams]: the window starts from a zero state
    # `mask` again, where padding may come before a real step. Otherwise None, and a model that only looks back can
    # ignore the mask.
    holes: np.ndarray | None = None


class Streams(abc.ABC):
    """A data set cut into `batch_size` streams. Build one with a `from_` method.

    Any window can be had from its number alone, so a run resumes exactly and needs no iterator's state. Iterating
    gives the windows of one epoch.
    """

    batch_size: int
    window: int
    steps_per_epoch: int
    _spans_windows = False  # Some sequence is cut into several windows.
    _has_padded_sequences = False

    @staticmethod
    def from_series(
        x: Any, y: Any = None, *, batch_size: int, window: int, sample_weight: Any = None, carry_state: bool = True
    ) -> "Streams":
        """Cuts one long series into `batch_size` consecutive pieces, and each piece into windows.

        Every time step is used once an epoch: a short last window is padded, and the padding adds no loss. The
        state is reset when an epoch starts. Arrays are not copied, so they may be memory-mapped.

        Args:
            x: `[time, ...]`, or a list or dict of such arrays for a model with several inputs.
            y: The target at each step, `[time, ...]`; likewise. `Trainer.predict` needs none.
            batch_size: The number of streams in the whole job.
            window: Time steps per training step. Gradients do not flow from one window to the next.
            sample_weight: `[time]`, a factor on each step's loss.
            carry_state: If false, every window starts from a zero state.
        """
        return _SeriesStreams(x, y, batch_size, window, sample_weight, carry_state)

    @staticmethod
    def from_tokens(tokens: Any, *, batch_size: int, window: int, carry_state: bool = True) -> "Streams":
        """`from_series` for a language model: the target of each token id is the next one."""
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or len(tokens) < 2:
            raise InputError(f"tokens must be 2 or more integer ids in one row, got {tokens.dtype} {tokens.shape}.")
        return _SeriesStreams(tokens[:-1], tokens[1:], batch_size, window, None, carry_state)

    @staticmethod
    def from_sequences(
        x: Any,
        y: Any = None,
        *,
        batch_size: int,
        window: int | None = None,
        lengths: Any = None,
        mask_value: float | None = None,
        sample_weight: Any = None,
        y_per: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> "Streams":
        """Padded sequences, each of which starts from a zero state. Padding, and a target of NaN, add no loss.

        Args:
            x: `[sequences, steps, features]` or token ids `[sequences, steps]`, or a list or dict of such arrays.
                An array among them that has no steps axis is given whole with each window of its sequence.
            y: `[sequences, ...]` or `[sequences, steps, ...]`; likewise. `Trainer.predict` needs none.
            batch_size: The number of sequences in each step of the whole job.
            window: By default `steps`. A longer sequence is cut into windows, and stateful layers carry it on.
            lengths: `[sequences]`, the steps of each before its padding.
            mask_value: A step is padding where every feature of the first input has this value, which may be NaN.
            sample_weight: `[sequences]` or `[sequences, steps]`, a factor on each target's loss.
            y_per: "sequence" or "step". By default, a target is per step if its second axis has `steps` entries.
            shuffle: Gives each epoch another order, which depends on `seed` and never on the replicas.
            seed: See `shuffle`.
        """
        from tfdist_rnn.data.sequence_streams import SequenceStreams

        sequences = Sequences.from_padded(x, y, lengths, mask_value, sample_weight, y_per)
        return SequenceStreams(sequences, batch_size, window, shuffle, seed)

    @staticmethod
    def from_dataset(
        dataset: Any,
        *,
        batch_size: int,
        window: int | None = None,
        mask_value: float | None = None,
        batched: bool | None = None,
        y_per: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> "Streams":
        """`from_sequences` for a finite `tf.data.Dataset` of `x`, `(x, y)` or `(x, y, sample_weight)`.

        Each element is one sequence, of any length. The dataset is read once, into memory-mapped temporary files,
        so it must give the same order in every process: leave shuffling to `shuffle`.

        `batched` says that each element is a batch of sequences. By default it is taken to be one where `x` has
        three axes, or two of integers.
        """
        from tfdist_rnn.data.datasets import read_dataset
        from tfdist_rnn.data.sequence_streams import SequenceStreams

        return SequenceStreams(read_dataset(dataset, mask_value, batched, y_per), batch_size, window, shuffle, seed)

    def window_at(self, cursor: int) -> Window:
        """The window that each stream is at after `cursor` steps, counted over all epochs."""
        return self._rows_at(np.array([cursor]))

    @abc.abstractmethod
    def _rows_at(self, cursors: np.ndarray) -> Window:
        """Several windows in one fetch: all streams at the first cursor, then all at the next, and so on."""

    @abc.abstractmethod
    def _content(self) -> list[np.ndarray]:
        """Everything, besides the batch size and window, that determines the windows."""

    def _in_data_order(self, outputs: np.ndarray, per_step: bool) -> np.ndarray:
        """Arranges one of a model's outputs over the first epoch, `[streams, windows, ...]`, as the data was given."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Window]:
        return map(self.window_at, range(self.steps_per_epoch))

    def __len__(self) -> int:
        return self.steps_per_epoch

    @functools.cached_property
    def _fingerprint(self) -> dict[str, Any]:
        """What must be the same for a saved cursor and state to mean anything."""
        digest = hashlib.sha256()
        for array in self._content():
            digest.update(str(array.shape).encode())
            for chunk in chunks(array):
                digest.update(_by_value(chunk).tobytes())
        return {"sha256": digest.hexdigest(), "batch_size": self.batch_size, "window": self.window}


class _SeriesStreams(Streams):
    def __init__(self, x: Any, y: Any, batch_size: int, window: int, sample_weight: Any, carry_state: bool) -> None:
        self.batch_size = require_count("batch_size", batch_size)
        self.window = require_count("window", window)
        self._x, self._y = as_arrays("x", x), None if y is None else as_arrays("y", y)
        self._sample_weight = None if sample_weight is None else as_arrays("sample_weight", sample_weight)
        self._carry_state = carry_state
        shapes = [array.shape for array in self._arrays()]
        if len({shape[0] for shape in shapes}) != 1 or not shapes[0][0]:
            raise InputError(
                f"x, y and any sample_weight need the same number of time steps, at least 1; got {shapes}."
            )
        if self._sample_weight is not None and getattr(self._sample_weight, "ndim", None) != 1:
            raise InputError("sample_weight must be one array with a value per time step.")
        shortest, longer = divmod(shapes[0][0], self.batch_size)
        self._lengths = shortest + (np.arange(self.batch_size) < longer)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self.steps_per_epoch = math.ceil(self._lengths[0] / self.window)

    def _arrays(self) -> list[np.ndarray]:
        return [array for array in keras.tree.flatten((self._x, self._y, self._sample_weight)) if array is not None]

    def _content(self) -> list[np.ndarray]:
        return [*self._arrays(), np.array([self._carry_state])]

    def _rows_at(self, cursors: np.ndarray) -> Window:
        index = np.repeat(cursors % self.steps_per_epoch, self.batch_size)
        starts, lengths = (np.tile(each, len(cursors))[:, None] for each in (self._starts, self._lengths))
        offsets = index[:, None] * self.window + np.arange(self.window)
        mask = offsets < lengths
        reset = (index == 0) | (not self._carry_state)
        # Padding repeats the stream's last step, which the model is known to accept.
        times = starts + np.minimum(offsets, lengths - 1)
        if self._y is None:
            return Window(take(self._x, times), None, None, None, mask, reset)
        targets = take(self._y, times)
        weights = None if self._sample_weight is None else take(self._sample_weight, times)
        return Window(
            inputs=take(self._x, times),
            targets=targets,
            counted=keras.tree.map_structure(lambda _: mask, targets),
            weights=None if weights is None else keras.tree.map_structure(lambda _: weights, targets),
            mask=mask,
            reset=reset,
        )

    def _in_data_order(self, outputs: np.ndarray, per_step: bool) -> np.ndarray:
        offsets = np.arange(self.steps_per_epoch * self.window).reshape(-1, self.window)
        real = offsets < self._lengths[:, None, None]
        return outputs[real if per_step else real[..., 0]]


def take(arrays: Any, indices: np.ndarray) -> Any:
    """Rows of each array, with narrow integers widened to a type that every device has kernels for."""

    def take_one(array: np.ndarray) -> np.ndarray:
        rows = np.asarray(array[indices])
        return rows.astype(np.promote_types(rows.dtype, np.int32)) if rows.dtype.kind in "iu" else rows

    return keras.tree.map_structure(take_one, arrays)


def _by_value(chunk: np.ndarray) -> np.ndarray:
    """The same numbers in another integer or float type are the same data."""
    if chunk.dtype.kind == "f":
        return chunk.astype("<f4")
    low, high = int(chunk.min(initial=0)), int(chunk.max(initial=0))
    return chunk.astype(np.dtype("<i8") if low < 0 else np.min_scalar_type(high).newbyteorder("<"))
