"""`restore --inputs`: arrays from a file, through a model or a graph."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.errors import InputError
from tfdist_rnn.interop.graphs.graph import Signature
from tfdist_rnn.interop.readers.files import head_of, require_backed
from tfdist_rnn.interop.source import first_line
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.state.pure_step import PureStep

Arrays = dict[str, np.ndarray]
Specs = dict[str, tf.TensorSpec]
_STEPS_AT_ONCE = 1 << 16  # Rows times time steps, which bounds the memory of a long input.


def input_specs(model: keras.Model) -> Specs:
    return {each.name: tf.TensorSpec(each.shape, each.dtype) for each in model.inputs}


def signature_specs(signature: Signature) -> Specs:
    return {
        name: tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))
        for name, info in signature.inputs.items()
    }


def as_given_to(model: keras.Model, inputs: Mapping[str, Any]) -> Any:
    flat = [inputs[each.name] for each in model.inputs]
    return flat[0] if isinstance(model, keras.Sequential) else keras.tree.pack_sequence_as(model.input, flat)


def named_outputs(outputs: Any) -> dict[str, Any]:
    flat = keras.tree.flatten(outputs)
    if isinstance(outputs, dict) and len(outputs) == len(flat) > 1:
        return {str(name): value for name, value in outputs.items()}
    return {"output": flat[0]} if len(flat) == 1 else {f"output_{index}": each for index, each in enumerate(flat)}


def read_inputs(path: Path, specs: Specs) -> Arrays:
    """An .npy file for one input, or an .npz file with an array for each."""
    if not path.is_file():
        raise InputError(f"--inputs={path} is not a file.")
    try:
        if head_of(path).startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                require_backed(path, sum(each.file_size for each in archive.infolist()), path.stat().st_size, True)
            with np.load(path) as arrays:
                names = arrays.files if len(arrays.files) == len(specs) == 1 else [n for n in specs if n in arrays]
                found, held = {name: arrays[name] for name in names}, f"has {', '.join(arrays.files)}"
        else:
            found, held = {"": np.load(path, mmap_mode="r")}, "is one array"
    except (ValueError, EOFError, zipfile.BadZipFile, MemoryError) as error:
        raise InputError(f"--inputs={path} is not a whole NumPy file of numbers. Write it with numpy.save.") from error
    if len(found) != len(specs):
        raise InputError(f"--inputs must be an .npz file with the arrays {', '.join(specs)}, and {path} {held}.")
    return {
        name: _checked(name, array, spec) for (name, spec), array in zip(specs.items(), found.values(), strict=True)
    }


def _checked(name: str, array: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
    if not spec.shape.is_compatible_with(array.shape) or not array.size:
        wanted = str(spec.shape).replace("None", "any")
        raise InputError(
            f"The input {name} must have shape {wanted}, and --inputs has {array.shape}. With --rnn, the input is "
            "[batch, time, features] of the first recurrent layer; without it, that of the whole model."
        )
    if (array.dtype.kind in "SU") != (spec.dtype == tf.string) or array.dtype.kind not in "biufSU":
        raise InputError(f"The input {name} must be of type {spec.dtype.name}, and --inputs has {array.dtype}.")
    converted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
    if spec.dtype.is_integer and not np.array_equal(converted, array):
        raise InputError(f"The input {name} takes whole numbers ({spec.dtype.name}), and --inputs has others.")
    return converted


def run_model(model: keras.Model, inputs: Mapping[str, np.ndarray]) -> Arrays:
    """From a zero state, a batch at a time."""
    step, first = PureStep(model), next(iter(inputs.values()))
    time_major = any(layer.time_major for layer in step.recurrent.values())
    same_rows = all(len(each) == len(first) for each in inputs.values())
    rows = max(_STEPS_AT_ONCE // (first.shape[1] if first.ndim > 1 else 1), 1) if same_rows and not time_major else None
    results = []
    for start in range(0, len(first), rows or len(first)):
        batch = {name: tf.constant(np.asarray(each[start:][:rows])) for name, each in inputs.items()}
        state = step.zero_state(next(iter(batch.values())).shape[int(time_major)])
        try:
            outputs, _ = step(as_given_to(model, batch), state, needs_gradient=False)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            cause = next((line for line in str(error).splitlines() if "is not in [" in line), None)
            raise InputError(
                f"The model cannot run on these inputs: {first_line(ValueError(cause or error))}."
            ) from error
        results.append(named_outputs(outputs))
    return {name: np.concatenate([np.atleast_1d(each[name]) for each in results]) for name in results[0]}


def sample_inputs(specs: Specs, model: keras.Model | None = None, rows: int = 2, steps: int = 5) -> Arrays:
    """Inputs for a conversion to check itself with. They have no padding."""
    layers = named_layers(model).values() if model is not None else []
    tokens = min((each.input_dim for each in layers if isinstance(each, keras.layers.Embedding)), default=2)
    random, arrays = np.random.default_rng(0), {}
    for name, spec in specs.items():
        dimensions = [None] * 3 if spec.shape.rank is None else spec.shape
        shape = [size or (steps if axis else rows) for axis, size in enumerate(dimensions)]
        if spec.dtype == tf.string:
            raise InputError(f"the input {name} is text")
        if spec.dtype.is_floating and not (model is not None and holds_tokens(model, name)):
            values: np.ndarray = random.normal(size=shape)
        else:
            values = random.integers(min(1, tokens - 1), tokens, shape)
        arrays[name] = np.asarray(values, spec.dtype.as_numpy_dtype)
    return arrays


def holds_tokens(model: keras.Model, name: str) -> bool:
    """Keras 2 declared an embedding's input as floats."""
    given = next(each for each in model.inputs if each.name == name)
    embeddings = [layer for layer in named_layers(model).values() if isinstance(layer, keras.layers.Embedding)]
    if len(model.inputs) == 1 and len(given.shape) == 2:
        return bool(embeddings) or "int" in given.dtype
    return "int" in given.dtype or any(
        node.input_tensors[0] is given for each in embeddings for node in each._inbound_nodes
    )


def write_predictions(path: Path, outputs: Arrays) -> None:
    several = path.suffix.lower() == ".npz"
    if len(outputs) > 1 and not several:
        raise InputError(f"The model has several outputs ({', '.join(outputs)}), so --predictions must end in .npz.")
    if not several:
        with path.open("wb") as file:
            np.save(file, next(iter(outputs.values())))
        return
    with zipfile.ZipFile(path, "w") as archive:  # `np.savez` takes some names for its own arguments.
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(bytes) if array.dtype == object else array)
