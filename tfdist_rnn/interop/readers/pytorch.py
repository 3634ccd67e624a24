"""PyTorch state dicts, from safetensors or from pickles. Pickles are opened with `weights_only=True` alone."""

import argparse
import collections
import dataclasses
import itertools
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop import extras
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.readers import keras_config, keras_weights, moments
from tfdist_rnn.interop.readers.files import (
    MAX_NESTING,
    head_of,
    numpy_type,
    require_stored_size,
    safetensors_in,
    too_deep,
)
from tfdist_rnn.interop.source import ModelFile, natural_key
from tfdist_rnn.interop.stored import OtherLayer, Rnn, RnnSpec, Tensor, rnn_of_levels, shape_mismatch, split_into_levels
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import GATES, Cell

_PARAMETER = re.compile(r"(weight|bias)_(ih|hh|hr)(_l\d{1,4})?(_reverse)?")
_USUAL_KEYS = (("state_dict",), ("model",), ("model_state_dict",))
_Keys = tuple[str, ...]
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_safetensors(source: ModelFile) -> None:
    source.format, source.ordered = "safetensors", False
    tensors = safetensors_in(source.path)
    if any("/recurrent_kernel" in name for name in tensors):  # Our weights file, away from its manifest.
        keras_weights.add_layers(source, sorted(tensors.items(), key=lambda item: natural_key(item[0])))
        keras_config.assume_the_rest(source)
    else:
        _add_layers(source, tensors)


def read_pickle(source: ModelFile) -> None:
    source.format = "torch"
    content = _unpickle(source)
    containers = list(_containers(source, content, (), set()))
    optimizers = [each for _, each in containers if {"state", "param_groups"} <= set(each)]
    state_dicts = {keys: found for keys, each in containers if (found := _tensors_in(source, each))}
    recurrent = [keys for keys, found in state_dicts.items() if any("weight_ih" in name for name in found)]
    for keys in _second_copies(state_dicts, recurrent):
        recurrent.remove(keys)
        second = dataclasses.replace(source, layers=[], unreadable={})
        _add_layers(second, {".".join([*keys, name]): tensor for name, tensor in state_dicts.pop(keys).items()})
        source.second_copy += second.rnns
    if source.second_copy:
        selection = argument("rnn", source.second_copy[0].path)
        source.assumptions.append(f"A second copy of the model is left aside. {selection} selects from it.")
    tensors = {}
    for keys, found in state_dicts.items():
        # The key of the only model in a file ("state_dict", "model") is no part of its layers' names.
        prefix = () if recurrent == [keys] and not (keys and any(map(_PARAMETER.fullmatch, found))) else keys
        for name, tensor in found.items():
            tensor.name = ".".join([*prefix, name])
            tensors[tensor.name] = tensor
    if not tensors:
        raise CheckpointError(f"{source.path} is a PyTorch file without tensors. Save `model.state_dict()` in it.")
    _add_layers(source, tensors)
    if len(optimizers) == len(recurrent) == 1:
        _read_adam(source, optimizers[0], list(state_dicts[recurrent[0]].values()))


def _second_copies(state_dicts: Mapping[_Keys, Mapping[str, Tensor]], recurrent: list[_Keys]) -> list[_Keys]:
    """Trainers store an average of the weights beside the weights themselves."""
    main = next((keys for keys in recurrent if keys in _USUAL_KEYS), None)
    if main is None:
        return []
    return [keys for keys in recurrent if keys != main and state_dicts[keys].keys() == state_dicts[main].keys()]


def _unpickle(source: ModelFile) -> Any:
    path = source.path
    if head_of(path).startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(info.filename.endswith("/constants.pkl") for info in members):
            raise _holds_code(source, "a TorchScript program")
        compressed = any(info.compress_type for info in members)
        require_stored_size(path, sum(info.file_size for info in members), path.stat().st_size, compressed)
    elif _LEGACY_MAGIC not in head_of(path)[:32]:
        raise CheckpointError(
            f"{path} is a Python pickle that PyTorch did not write. Opening it could run code, so it is refused."
        )
    torch = extras.require("torch", f"{path} is a PyTorch file, and reading it")
    try:
        # A file object, because PyTorch goes by the extension of a path.
        with torch.serialization.safe_globals(_plain_data_types()), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise _holds_code(source, f"a pickled whole module or other Python object ({found[1]})") from error
        raise ValueError("PyTorch's weights-only reader refused it") from error


def _plain_data_types() -> list[Any]:
    """What training scripts put beside a state dict, and that is only data: flags, and NumPy's numbers."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    older_names = [(scalar, "numpy.core.multiarray.scalar"), (array, "numpy.core.multiarray._reconstruct")]
    return [argparse.Namespace, np.dtype, np.ndarray, scalar, array, *dtypes, *older_names]


def _holds_code(source: ModelFile, what: str) -> CheckpointError:
    return CheckpointError(
        f"{source.path} holds {what}, and loading that would run code from the file. Where you trust it and have its "
        "source, save the weights alone: `torch.save(model.state_dict(), path)`."
    )


def _containers(
    source: ModelFile, value: Any, keys: _Keys, seen: set[int]
) -> Iterator[tuple[_Keys, Mapping[Any, Any]]]:
    """Every dict and list with the keys that lead to it, but nothing inside an optimizer's."""
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
        return
    if len(keys) > MAX_NESTING:
        raise too_deep(source.path)
    seen.add(id(value))
    entries = value if isinstance(value, Mapping) else dict(enumerate(value))
    yield keys, entries
    if "param_groups" not in entries:
        for key, each in entries.items():
            yield from _containers(source, each, (*keys, str(key)), seen)


def _tensors_in(source: ModelFile, entries: Mapping[Any, Any]) -> dict[str, Tensor]:
    torch = extras.require("torch", "Reading a state dict")

    def tensor_of(name: str, value: Any) -> Tensor:
        # A view can repeat one stored number any number of times.
        claimed = value.numel() * value.element_size()
        require_stored_size(f"{name} in {source.path}", claimed, value.untyped_storage().nbytes(), compressed=True)
        dtype = str(value.dtype).removeprefix("torch.")

        def load() -> Any:
            if dtype.startswith("float8"):
                return value.detach().view(torch.uint8).numpy().view(numpy_type(dtype))
            return (value.float() if dtype == "bfloat16" else value).detach().numpy()

        return Tensor(name, tuple(value.shape), dtype, load)

    dense = {str(key): each for key, each in entries.items() if torch.is_tensor(each) and each.layout == torch.strided}
    return {name: tensor_of(name, value) for name, value in dense.items()}


def _add_layers(source: ModelFile, tensors: Mapping[str, Tensor]) -> None:
    modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, role = name.rpartition(".")
        modules[module][role] = tensor
    for module, parameters in modules.items():
        recurrent = {role: tensor for role, tensor in parameters.items() if _PARAMETER.match(role)}
        found = _recurrent_layer(module or "rnn", recurrent) if recurrent else None
        if isinstance(found, Rnn):
            source.layers.append(found)
            parameters = {role: tensor for role, tensor in parameters.items() if role not in recurrent}
        elif found:
            source.unreadable[module or "rnn"] = found
        if parameters:
            source.layers.append(OtherLayer(module, parameters))


def _recurrent_layer(path: str, parameters: Mapping[str, Tensor]) -> Rnn | str | None:
    """The layer; or why its parameters do not make one; or `None` for an `nn.RNN`."""
    for name in itertools.filterfalse(_PARAMETER.fullmatch, parameters):
        return f"{name} is a reparametrised weight; remove the parametrisation in PyTorch and save again"
    levels, num_layers, directions = split_into_levels(parameters)
    first = levels[0]
    if any(role not in first or len(first[role].shape) != 2 for role in ("weight_ih", "weight_hh")):
        return "weight_ih_l0 or weight_hh_l0 is missing"
    rows, width = first["weight_hh"].shape
    if "weight_hr" in first:
        cell = Cell("lstm", rows // 4, proj_size=width)
    elif width and rows in (3 * width, 4 * width):
        cell = Cell("lstm" if rows == 4 * width else "gru", width)
    else:
        return None
    use_bias, rows = "bias_ih" in first or "bias_hh" in first, GATES[cell.kind] * cell.units
    spec = RnnSpec(cell, num_layers, directions, input_size=first["weight_ih"].shape[1], use_bias=use_bias)
    projection = (cell.proj_size, cell.units) if cell.proj_size else None
    common: dict[str, tuple[int, ...] | None] = {"weight_hh": (rows, cell.output_size), "weight_hr": projection}
    common |= dict.fromkeys(("bias_ih", "bias_hh"), (rows,) if use_bias else None)
    problem = shape_mismatch(levels, ({"weight_ih": (rows, size)} | common for size in spec.input_sizes))
    return problem or rnn_of_levels(spec, levels, layouts.from_torch, path=path, layout="PyTorch", sums_biases=True)


def _read_adam(source: ModelFile, optimizer: Mapping[str, Any], weights: list[Tensor]) -> None:
    groups = optimizer["param_groups"]
    states = [optimizer["state"][key] for group in groups for key in group["params"] if key in optimizer["state"]]
    if not states or not all({"exp_avg", "exp_avg_sq", "step"} <= set(state) for state in states):
        return
    slots = [_tensors_in(source, state) for state in states]
    moments.attach_in_order(source, weights, [(each["exp_avg"], each["exp_avg_sq"]) for each in slots])
    beta_1, beta_2 = groups[0].get("betas", (None, None))
    given = {"learning_rate": groups[0].get("lr"), "epsilon": groups[0].get("eps"), "beta_1": beta_1, "beta_2": beta_2}
    source.adam = moments.adam_arguments(given)
    source.step = source.adam_steps = int(states[0]["step"])
