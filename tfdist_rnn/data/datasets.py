"""Reads a `tf.data.Dataset` of sequences once, so that any window of it can be had from its number."""

import contextlib
import tempfile

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.data.sequences import Field, Sequences, TargetsPer, each_of, leaves, unmasked
from tfdist_rnn.errors import InputError, require_choice

MAX_BYTES = 2**36  # A generator's dataset cannot say that it is endless.


class _Spool:
    """One component of every element, appended to a temporary file."""

    def __init__(self, spec: tf.TypeSpec, files: contextlib.ExitStack) -> None:
        if not isinstance(spec, tf.TensorSpec) or not (spec.dtype.is_numeric or spec.dtype.is_bool):
            raise InputError(f"The dataset must hold dense tensors of numbers, and it holds {spec}.")
        self.file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._dtype = np.dtype(spec.dtype.as_numpy_dtype)
        self._shapes: set[tuple[int, ...]] = set()
        self._follows_steps = True

    def add(self, array: np.ndarray, steps: int) -> None:
        self.file.write(array.tobytes())
        self._shapes.add(array.shape)
        self._follows_steps &= array.shape[:1] == (steps,)

    def field(self, name: str, per: TargetsPer | None = None) -> Field:
        per_step = self._follows_steps and per != "sequence"
        shapes = {shape[per_step:] for shape in self._shapes}
        if len(shapes) > 1 or (per == "step" and not per_step):
            raise InputError(
                f"In the dataset, {name} has shapes {sorted(self._shapes)[:4]}. It needs one shape for each sequence, "
                "or one for each step."
            )
        self.file.flush()
        return Field(np.memmap(self.file, self._dtype, "r").reshape(-1, *shapes.pop()), per_step)


def read_dataset(
    dataset: tf.data.Dataset, mask_value: float | None, batched: bool | None, y_per: TargetsPer | None
) -> Sequences:
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"from_dataset needs a tf.data.Dataset, not {type(dataset).__name__}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("The dataset is endless. Remove its `repeat()`: the trainer counts the epochs.")
    if y_per is not None:
        require_choice("y_per", y_per, ("sequence", "step"))
    specs = keras.utils.unpack_x_y_sample_weight(dataset.element_spec)
    with contextlib.ExitStack() as files:
        x, y, weight = (each_of(spec, lambda each: _Spool(each, files)) for spec in specs)
        spools, sizes, lead = leaves([x, y, weight]), [], 0
        for element in dataset.as_numpy_iterator():
            parts = keras.utils.unpack_x_y_sample_weight(element)
            arrays = [np.asarray(array) for array in leaves(parts)]
            ranks = [array.ndim + (array.dtype.kind != "f") for array in arrays[: len(leaves(x))]]
            lead = int(np.argmax(ranks))
            batched = ranks[lead] >= 3 if batched is None else batched
            if arrays[lead].ndim <= batched or (batched and len({array.shape[:1] for array in arrays}) > 1):
                raise InputError(
                    f"The dataset's elements have shapes {[array.shape for array in arrays]}, which is not "
                    f"{'a batch of sequences' if batched else 'a sequence'} and its targets. Check `batched`."
                )
            for sequence in zip(*arrays, strict=True) if batched else [arrays]:
                sizes.append(len(sequence[lead]))
                for spool, array in zip(spools, sequence, strict=True):
                    spool.add(array, sizes[-1])
            if spools[lead].file.tell() > MAX_BYTES:
                raise InputError(f"The dataset has passed {MAX_BYTES // 2**30} GiB, the limit. Is it endless?")
        if not sum(sizes):
            raise InputError("The dataset is empty.")
        if not isinstance(weight, _Spool | None):
            raise InputError("The dataset's sample_weight must be one tensor.")
        return Sequences(
            x=each_of(x, lambda spool: spool.field("x")),
            y=each_of(y, lambda spool: spool.field("y", y_per)),
            weight=None if weight is None else weight.field("sample_weight"),
            real=unmasked(spools[lead].field("x").values, mask_value),
            starts=np.cumsum(sizes) - sizes,
            sizes=np.array(sizes),
            chosen=np.arange(len(sizes)),
            fill=mask_value or 0,
        )
