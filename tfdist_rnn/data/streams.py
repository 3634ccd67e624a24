"""Data as streams: each row of the global batch is an ordered run of windows, and each window continues the last."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist_rnn.data.batch_source import BatchSource, Window
from tfdist_rnn.data.datasets import read_dataset
from tfdist_rnn.data.sequence_source import SequenceSource
from tfdist_rnn.data.sequences import Sequences
from tfdist_rnn.data.series_source import SeriesSource
from tfdist_rnn.errors import InputError

Arrays: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]


class Streams:
    """A data set cut into `batch_size` streams. Build one with a `from_` method.

    Any window can be had from its number alone, so a run resumes exactly and needs no iterator's state. Iterating
    gives the windows of one epoch.

    Attributes:
        batch_size: The number of streams.
        window: Time steps in each window.
        steps_per_epoch: Windows in each stream, which `len` gives too.

    Examples:
        >>> streams = tfdist_rnn.Streams.from_tokens(np.arange(13), batch_size=2, window=3)
        >>> [window.inputs.tolist() for window in streams]
        [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10, 11]]]
    """

    def __init__(self, _source: BatchSource, /) -> None:
        self._source = _source
        self.batch_size, self.window, self.steps_per_epoch = _source.batch_size, _source.window, _source.steps_per_epoch

    @staticmethod
    def from_series(
        x: Arrays,
        y: Arrays | None = None,
        *,
        batch_size: int,
        window: int,
        sample_weight: ArrayLike | None = None,
        carry_state: bool = True,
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
        return Streams(SeriesSource(x, y, batch_size, window, sample_weight, carry_state))

    @staticmethod
    def from_tokens(tokens: ArrayLike, *, batch_size: int, window: int, carry_state: bool = True) -> "Streams":
        """`from_series` for a language model: the target of each token id is the next one."""
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or len(tokens) < 2:
            raise InputError(f"tokens must be 2 or more integer ids in one row, got {tokens.dtype} {tokens.shape}.")
        return Streams(SeriesSource(tokens[:-1], tokens[1:], batch_size, window, None, carry_state))

    @staticmethod
    def from_sequences(
        x: Arrays,
        y: Arrays | None = None,
        *,
        batch_size: int,
        window: int | None = None,
        lengths: ArrayLike | None = None,
        mask_value: float | None = None,
        sample_weight: ArrayLike | None = None,
        y_per: Literal["sequence", "step"] | None = None,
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
        sequences = Sequences.from_padded(x, y, lengths, mask_value, sample_weight, y_per)
        return Streams(SequenceSource(sequences, batch_size, window, shuffle, seed))

    @staticmethod
    def from_dataset(
        dataset: tf.data.Dataset,
        *,
        batch_size: int,
        window: int | None = None,
        mask_value: float | None = None,
        batched: bool | None = None,
        y_per: Literal["sequence", "step"] | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> "Streams":
        """`from_sequences` for a finite `tf.data.Dataset` of `x`, `(x, y)` or `(x, y, sample_weight)`.

        Each element is one sequence, of any length. The dataset is read once, into memory-mapped temporary files,
        so it must give the same order in every process: leave shuffling to `shuffle`.

        `batched` says that each element is a batch of sequences. By default it is taken to be one where `x` has
        three axes, or two of integers.
        """
        return Streams(
            SequenceSource(read_dataset(dataset, mask_value, batched, y_per), batch_size, window, shuffle, seed)
        )

    def window_at(self, cursor: int) -> Window:
        """The window that each stream is at after `cursor` steps, counted over all epochs."""
        return self._source.window_at(cursor)

    def __iter__(self) -> Iterator[Window]:
        return map(self.window_at, range(self.steps_per_epoch))

    def __len__(self) -> int:
        return self.steps_per_epoch


def source_of(streams: object, name: str = "streams") -> BatchSource:
    """What the loops read, for the argument `name` of a public method."""
    if not isinstance(streams, Streams):
        raise InputError(
            f"{name} must be tfdist_rnn.Streams, not {type(streams).__name__}. Wrap arrays with "
            "Streams.from_series(x, y, batch_size=..., window=...) or "
            "Streams.from_sequences(x, y, batch_size=...), and a tf.data.Dataset with Streams.from_dataset."
        )
    return streams._source
