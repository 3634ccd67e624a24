"""Data as streams: each row of the global batch is an ordered run of windows, and each window continues the last."""

import abc
import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist_rnn.errors import InputError, require_count

_CHUNK_BYTES = 2**24


class Window(NamedTuple):
    """One step's data for all streams. `inputs` and `targets` may be lists or dicts of arrays."""

    inputs: Any  # [streams, time, ...]
    targets: Any  # [streams, time, ...], or [streams, ...] for one target per sequence
    counted: Any  # bool, shaped like the leading axes of each target: whether it adds to the loss
    weights: Any  # float, shaped like `counted`, or None
    mask: np.ndarray  # bool, [streams, time]: False on padding
    reset: np.ndarray  # bool, [streams]: the window starts from a zero state


class Streams(abc.ABC):
    """A data set cut into `batch_size` streams. Build one with a `from_` method.

    Any window can be had from its number alone, so a run resumes exactly and needs no iterator's state. Iterating
    gives the windows of one epoch.
    """

    batch_size: int
    window: int
    steps_per_epoch: int

    @staticmethod
    def from_series(
        x: Any, y: Any, *, batch_size: int, window: int, sample_weight: Any = None, carry_state: bool = True
    ) -> "Streams":
        """Cuts one long series into `batch_size` consecutive pieces, and each piece into windows.

        Every time step is used once an epoch: a short last window is padded, and the padding adds no loss. The
        state is reset when an epoch starts. Arrays are not copied, so they may be memory-mapped.

        Args:
            x: `[time, ...]`, or a list or dict of such arrays for a model with several inputs.
            y: The target at each step, `[time, ...]`; likewise.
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

    @abc.abstractmethod
    def window_at(self, cursor: int) -> Window:
        """The window that each stream is at after `cursor` steps, counted over all epochs."""

    @abc.abstractmethod
    def _content(self) -> list[np.ndarray]:
        """Everything, besides the batch size and window, that determines the windows."""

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
            for chunk in _chunks(array):
                # By value, so that the same numbers in another integer or float type are the same data.
                digest.update(np.ascontiguousarray(chunk, "<f4" if chunk.dtype.kind == "f" else "<i8").tobytes())
        return {"sha256": digest.hexdigest(), "batch_size": self.batch_size, "window": self.window}


class _SeriesStreams(Streams):
    def __init__(self, x: Any, y: Any, batch_size: int, window: int, sample_weight: Any, carry_state: bool) -> None:
        self.batch_size = require_count("batch_size", batch_size)
        self.window = require_count("window", window)
        self._x, self._y = as_arrays("x", x), as_arrays("y", y)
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

    def window_at(self, cursor: int) -> Window:
        index = cursor % self.steps_per_epoch
        offsets = index * self.window + np.arange(self.window)
        mask = offsets < self._lengths[:, None]
        # Padding repeats the stream's last step, which the model is known to accept.
        times = self._starts[:, None] + np.minimum(offsets, self._lengths[:, None] - 1)
        targets = take(self._y, times)
        weights = None if self._sample_weight is None else take(self._sample_weight, times)
        return Window(
            inputs=take(self._x, times),
            targets=targets,
            counted=keras.tree.map_structure(lambda _: mask, targets),
            weights=None if weights is None else keras.tree.map_structure(lambda _: weights, targets),
            mask=mask,
            reset=np.full(self.batch_size, index == 0 or not self._carry_state),
        )


def as_arrays(name: str, given: Any) -> Any:
    """One numeric array, or a list or dict of them. A list of plain numbers or of lists is one array."""
    if isinstance(given, dict):
        return {key: as_arrays(f"{name}[{key!r}]", value) for key, value in given.items()}
    if isinstance(given, list | tuple) and given and all(getattr(each, "ndim", 0) for each in given):
        return [as_arrays(f"{name}[{index}]", each) for index, each in enumerate(given)]
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name} must be an array of numbers, got {array.dtype} of shape {array.shape}.")
    return array


def take(arrays: Any, indices: np.ndarray) -> Any:
    """Rows of each array, with narrow integers widened to a type that every device has kernels for."""

    def take_one(array: np.ndarray) -> np.ndarray:
        rows = np.asarray(array[indices])
        return rows.astype(np.promote_types(rows.dtype, np.int32)) if rows.dtype.kind in "iu" else rows

    return keras.tree.map_structure(take_one, arrays)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    return (array[start : start + rows] for start in range(0, len(array), rows))
