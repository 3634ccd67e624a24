"""Whole sequences assigned to streams, in another order each epoch."""

import functools
import heapq
from typing import Any

import numpy as np

from tfdist_rnn.data.batch_source import BatchSource, Window, take
from tfdist_rnn.data.sequences import Field, Sequences, each_of, leaves
from tfdist_rnn.errors import require_count


class SequenceSource(BatchSource):
    """Each stream has slots, each for a sequence of a fixed number of windows. The slots are the same in every epoch,
    so epochs are equally long. An epoch shuffles which sequence takes which slot, and each stream's order of slots.
    """

    def __init__(self, sequences: Sequences, batch_size: int, window: int | None, shuffle: bool, seed: int) -> None:
        self._sequences = sequences
        self._steps = int(sequences.sizes.max())
        self.batch_size = require_count("batch_size", batch_size)
        self.window = self._steps if window is None else require_count("window", window)
        self._shuffle, self._seed = shuffle, require_count("seed", seed, minimum=0)
        first, end, real = sequences.extents()
        # A sequence that fits one window keeps its leading padding, since a model may depend on the steps' positions.
        self._first = np.where(end <= self.window, 0, first)
        self._has_holes = bool((end - self._first != real).any())
        self._counts = np.maximum(-(-(end - self._first) // self.window), 1)
        self._empty = real == 0
        self.spans_windows = bool(self._counts.max() > 1)
        self.has_padded_sequences = bool((real % self.window).any())
        self._slot_sizes = np.sort(self._counts)[::-1]
        self._slot_streams = _balanced_streams(self._slot_sizes, self.batch_size)
        self.steps_per_epoch = int(np.bincount(self._slot_streams, self._slot_sizes).max())
        self._layout = functools.lru_cache(maxsize=2)(self._lay_out)

    def reseeded(self, offset: int) -> BatchSource:
        if not self._shuffle:
            return self
        return SequenceSource(self._sequences, self.batch_size, self.window, True, self._seed + offset)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """`[streams, windows]` twice: the sequence there, or -1, and which of its windows."""
        count = len(self._counts)
        random = np.random.default_rng([self._seed, epoch])
        ties, turns = (random.permutation(count) if self._shuffle else np.arange(count) for _ in range(2))
        longest_first = np.lexsort((ties, -self._counts))
        slots = np.lexsort((turns, self._slot_streams))
        sizes = self._slot_sizes[slots]
        loads = np.bincount(self._slot_streams, self._slot_sizes, self.batch_size)
        used = np.arange(self.steps_per_epoch) < loads[:, None]
        sequence, part = np.full(used.shape, -1), np.zeros(used.shape, np.int64)
        sequence[used] = np.repeat(longest_first[slots], sizes)
        part[used] = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        return sequence, part

    def content(self) -> list[np.ndarray]:
        data = self._sequences
        fields = leaves([data.x, data.y, data.weight])
        settings = np.array([self._shuffle, self._seed if self._shuffle else 0, *(field.per_step for field in fields)])
        return [*(field.values for field in fields), data.real, data.starts, data.sizes, settings]

    def rows_at(self, cursors: np.ndarray) -> Window:
        data = self._sequences
        positions = (divmod(cursor, self.steps_per_epoch) for cursor in cursors.tolist())
        columns = [
            [table[:, index] for table in self._layout(epoch if self._shuffle else 0)] for epoch, index in positions
        ]
        sequence, part = np.concatenate(columns, axis=1)
        # An idle stream computes a real sequence, unscored: on padding alone a model may divide by zero.
        busy = (sequence >= 0) & ~self._empty[sequence]
        sequence = np.where(sequence >= 0, sequence, self._empty.argmin())
        steps = (self._first[sequence] + part * self.window)[:, None] + np.arange(self.window)
        inside = steps < data.sizes[sequence, None]
        rows = np.where(inside, data.starts[sequence, None] + steps, 0)
        mask = inside & data.real[rows]

        def values(field: Field) -> np.ndarray:
            return take(field.values, rows if field.per_step else data.chosen[sequence])

        def inputs(field: Field) -> np.ndarray:
            given = values(field)
            if field.per_step:
                given[~inside] = data.fill if given.dtype.kind == "f" or data.fill >= 0 else 0
                padding = given[~mask]  # Kept where it is harmless, so that a model's own `Masking` sees it.
                harmless = np.isfinite(padding) if given.dtype.kind == "f" else (padding >= 0) | (given.ndim > 2)
                given[~mask] = np.where(harmless, padding, 0)
            return given

        def counted(field: Field) -> np.ndarray:
            due = mask & busy[:, None] if field.per_step else busy & (part == self._counts[sequence] - 1)
            return due & ~np.isnan(values(field)).reshape(*due.shape, -1).any(axis=-1)

        def targets(field: Field) -> np.ndarray:
            given = values(field)
            given[~counted(field)] = 0
            return given

        def weights(field: Field) -> np.ndarray:
            flags, given = counted(field), values(data.weight or field).astype(np.float32)
            return np.where(flags, given[:, None] if given.ndim < flags.ndim else given, 0)

        return Window(
            inputs=each_of(data.x, inputs),
            targets=each_of(data.y, targets),
            counted=each_of(data.y, counted),
            weights=data.weight and each_of(data.y, weights),
            mask=mask,
            reset=part == 0,
            holes=mask if self._has_holes else None,
        )

    def in_data_order(self, outputs: np.ndarray, per_step: bool) -> Any:
        data, (sequence, part) = self._sequences, self._layout(0)
        used = sequence >= 0
        sequence, part, outputs = sequence[used], part[used], outputs[used]
        if not per_step:
            last = part == self._counts[sequence] - 1
            return outputs[last][np.argsort(sequence[last])]
        steps = (self._first[sequence] + part * self.window)[:, None] + np.arange(self.window)
        real = steps < data.sizes[sequence, None]
        real &= data.real[np.where(real, data.starts[sequence, None] + steps, 0)]
        padded = np.zeros((len(data), self._steps, *outputs.shape[2:]), outputs.dtype)
        padded[np.broadcast_to(sequence[:, None], real.shape)[real], steps[real]] = outputs[real]
        return padded


def _balanced_streams(sizes: np.ndarray, streams: int) -> np.ndarray:
    """Assigns each slot, the longest first, to the stream that has the fewest windows so far."""
    if sizes[0] == sizes[-1]:
        return np.arange(len(sizes)) % streams
    loads, assigned = [(0, stream) for stream in range(streams)], []
    for size in sizes.tolist():
        load, stream = loads[0]
        heapq.heapreplace(loads, (load + size, stream))
        assigned.append(stream)
    return np.array(assigned)
