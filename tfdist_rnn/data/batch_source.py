"""Where the loops get their batches. Each kind of input is a `BatchSource`, and the loops know no other."""

import abc
import functools
import hashlib
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist_rnn.data.sequences import chunks
from tfdist_rnn.nested import map_present


class Window(NamedTuple):
    """One step's data for all streams. The first four may be lists or dicts of arrays, like the model's.

    Attributes:
        inputs: `[streams, time, ...]`.
        targets: `[streams, time, ...]`, or `[streams, ...]` for one target per sequence.
        counted: Booleans, shaped like the leading axes of each target: whether it adds to the loss.
        weights: Floats, shaped like `counted`; or None.
        mask: `[streams, time]`, False on padding.
        reset: `[streams]`, True where the window starts from a zero state.
        holes: `mask` again, where padding may come before a real step. Otherwise None, and a model that only looks
            back can ignore the mask.
    """

    inputs: Any
    targets: Any
    counted: Any
    weights: Any
    mask: np.ndarray
    reset: np.ndarray
    holes: np.ndarray | None = None


class BatchSource(abc.ABC):
    """Global batches by their number, the cursor, which counts over all epochs."""

    batch_size: int
    window: int
    steps_per_epoch: int
    spans_windows = False  # Some sequence is cut into several windows.
    has_padded_sequences = False

    @abc.abstractmethod
    def rows_at(self, cursors: np.ndarray) -> Window:
        """Several windows in one fetch: all streams at the first cursor, then all at the next, and so on."""

    @abc.abstractmethod
    def content(self) -> list[np.ndarray]:
        """Everything, besides the batch size and window, that determines the windows."""

    def in_data_order(self, outputs: np.ndarray, per_step: bool) -> np.ndarray:
        """Arranges one of a model's outputs over the first epoch, `[streams, windows, ...]`, as the data was given."""
        raise NotImplementedError

    def reseeded(self, offset: int) -> "BatchSource":
        """The same data, with `offset` added to the seed of its shuffling, if it shuffles."""
        return self

    def window_at(self, cursor: int) -> Window:
        return self.rows_at(np.array([cursor]))

    def stacked_windows(self, cursor: int, count: int) -> Window:
        """`count` windows, with a leading axis over them."""
        rows, leading = self.rows_at(np.arange(cursor, cursor + count)), (count, self.batch_size)
        return map_present(lambda part: part.reshape(leading + part.shape[1:]), rows)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for sources whose windows have the same shapes and types, and so can share a traced function."""
        return str(map_present(lambda part: f"{part.dtype}{part.shape}", self.window_at(0)))

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for a saved cursor and state to mean anything."""
        digest = hashlib.sha256()
        for array in self.content():
            digest.update(str(array.shape).encode())
            for chunk in chunks(array):
                digest.update(_by_value(chunk).tobytes())
        return {"sha256": digest.hexdigest(), "batch_size": self.batch_size, "window": self.window}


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
