"""Many sequences laid end to end, with their targets and the steps that are padding. NumPy only."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from tfdist_rnn.errors import InputError, require_choice

TargetsPer = Literal["sequence", "step"]

_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Field:
    """One input, target or weight."""

    values: np.ndarray  # [rows, ...] if it is per step, and otherwise [sequences, ...]
    per_step: bool


@dataclass(frozen=True, kw_only=True)
class Sequences:
    x: Any  # A `Field`, or a list or dict of them.
    y: Any  # Likewise, or None.
    weight: Field | None
    real: np.ndarray  # bool, [rows]: False on padding
    starts: np.ndarray  # [chosen], each sequence's first row
    sizes: np.ndarray  # [chosen], its rows, with the padding
    chosen: np.ndarray  # The sequences in use, as indices into the fields that are per sequence.
    fill: float = 0  # What an input holds past its last row.

    @classmethod
    def from_padded(
        cls,
        x: Any,
        y: Any = None,
        lengths: Any = None,
        mask_value: float | None = None,
        sample_weight: Any = None,
        y_per: TargetsPer | None = None,
    ) -> Self:
        """`Streams.from_sequences` describes the arguments."""
        x, y = as_arrays("x", x), None if y is None else as_arrays("y", y)
        weight = None if sample_weight is None else as_arrays("sample_weight", sample_weight)
        lead = max(leaves(x), key=lambda array: min(array.ndim, 3) + (array.ndim == 2 and array.dtype.kind != "f"))
        if lead.ndim < 2 or not lead.size:
            raise InputError(f"x must be [sequences, steps, features] or [sequences, steps]; got shape {lead.shape}.")
        count, steps = lead.shape[:2]
        if y_per is not None:
            require_choice("y_per", y_per, ("sequence", "step"))

        def field(name: str, array: np.ndarray, per: TargetsPer | None = None) -> Field:
            has_steps = array.shape[1:2] == (steps,)
            if len(array) != count or (per == "step" and not has_steps):
                raise InputError(f"{name} has shape {array.shape}, and x has {count} sequences of {steps} steps.")
            if has_steps and per != "sequence":
                return Field(array.reshape(count * steps, *array.shape[2:]), per_step=True)
            return Field(array, per_step=False)

        if weight is not None and getattr(weight, "shape", None) not in ((count,), (count, steps)):
            raise InputError(f"sample_weight must be one array of shape {(count,)} or {(count, steps)}.")
        real = unmasked(field("x", lead).values, mask_value)
        if lengths is not None:
            real &= (np.arange(steps) < _checked_lengths(lengths, count, steps)[:, None]).ravel()
        return cls(
            x=each_of(x, lambda array: field("x", array)),
            y=None if y is None else each_of(y, lambda array: field("y", array, y_per)),
            weight=None if weight is None else field("sample_weight", weight),
            real=real,
            starts=np.arange(count) * steps,
            sizes=np.full(count, steps),
            chosen=np.arange(count),
            fill=mask_value or 0,
        )

    def __post_init__(self) -> None:
        if not self.real.any():
            raise InputError("Every step of every sequence is padding. Check lengths and mask_value.")
        if self.weight and self.weight.per_step and not all(field.per_step for field in leaves(self.y)):
            raise InputError("sample_weight has a value for each step, but a target has one for each sequence.")

    def __len__(self) -> int:
        return len(self.chosen)

    def only(self, indices: np.ndarray) -> Self:
        """Some of the sequences. Nothing is copied."""
        return dataclasses.replace(
            self, starts=self.starts[indices], sizes=self.sizes[indices], chosen=self.chosen[indices]
        )

    def real_rows(self) -> np.ndarray:
        """bool, `[rows]`: the real steps of the sequences in use."""
        edges = np.zeros(len(self.real) + 1, np.int8)
        np.add.at(edges, self.starts, 1)
        np.add.at(edges, self.starts + self.sizes, -1)
        return self.real & edges.cumsum(dtype=np.int8)[:-1].astype(bool)

    def extents(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each sequence: its first real step, the step after its last, and how many are real."""
        rows = np.flatnonzero(self.real)
        low, high = np.searchsorted(rows, [self.starts, self.starts + self.sizes])
        first = np.where(high > low, rows[np.minimum(low, len(rows) - 1)] - self.starts, 0)
        return first, np.where(high > low, rows[high - 1] + 1 - self.starts, 0), high - low


def unmasked(rows: np.ndarray, mask_value: float | None) -> np.ndarray:
    if mask_value is None:
        return np.ones(len(rows), bool)
    # In the array's own type, where -999.9 is not the float64 of that name.
    value = rows.dtype.type(mask_value) if rows.dtype.kind == "f" else mask_value
    padding = (np.isnan(chunk) if np.isnan(mask_value) else chunk == value for chunk in chunks(rows))
    return ~np.concatenate([flags.reshape(len(flags), -1).all(axis=1) for flags in padding])


def _checked_lengths(given: Any, count: int, steps: int) -> np.ndarray:
    lengths = np.asarray(given)
    lengths = lengths[:, 0] if lengths.shape == (count, 1) else lengths
    if lengths.shape != (count,) or lengths.dtype.kind not in "iuf":
        raise InputError(f"lengths must be {count} numbers, one per sequence; got {lengths.dtype} {lengths.shape}.")
    wrong = ~((lengths >= 0) & (lengths <= steps) & (lengths == np.round(lengths)))
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(f"lengths[{index}] is {lengths[index]}. It must be a whole number from 0 to {steps}.")
    return lengths


def as_arrays(name: str, given: Any) -> Any:
    """One numeric array, or a list or dict of them. A list of plain numbers or of lists is one array."""
    if isinstance(given, dict):
        return {key: as_arrays(f"{name}[{key!r}]", value) for key, value in given.items()}
    if isinstance(given, list | tuple) and given and all(getattr(each, "ndim", 0) for each in given):
        return [as_arrays(f"{name}[{index}]", each) for index, each in enumerate(given)]
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal length. Pad them, and pass their lengths.") from error
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name} must be an array of numbers, got {array.dtype} of shape {array.shape}.")
    return array


def each_of(structure: Any, function: Callable[[Any], Any]) -> Any:
    """`keras.tree.map_structure`, which would import TensorFlow."""
    if isinstance(structure, dict):
        return {key: each_of(value, function) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        return [each_of(value, function) for value in structure]
    return None if structure is None else function(structure)


def leaves(structure: Any) -> list[Any]:
    found: list[Any] = []
    each_of(structure, found.append)
    return found


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of rows, small enough to copy."""
    rows = max(1, _CHUNK_VALUES // max(1, array[:1].size))
    return (array[start : start + rows] for start in range(0, len(array), rows))
