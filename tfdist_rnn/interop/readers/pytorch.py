"""PyTorch state dicts, from safetensors or from pickles. Pickles are opened with `weights_only=True` alone."""

import argparse
import collections
import dataclasses
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop import extras
from tfdist_rnn.interop.readers import keras_config, keras_weights, moments
from tfdist_rnn.interop.readers.files import MAX_NESTING, head_of, require_backed, safetensors_in, too_deep
from tfdist_rnn.interop.source import Plain, Rnn, Source, Spec, Tensor, level_by_level, natural_key, shape_mismatch
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import GATES, Cell

_PARAMETER = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(?:_l(\d{1,4}))?(_reverse)?")
_USUAL_KEYS = (("state_dict",), ("model",), ("model_state_dict",))
_Keys = tuple[str, ...]
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_safetensors(source: Source) -> None:
    source.format, source.ordered = "safetensors", False
    tensors = safetensors_in(source.path)
    if any("/recurrent_kernel" in name for name in tensors):  # Our weights file, away from its manifest.
        keras_weights.add_layers(source, sorted(tensors.items(), key=lambda item: natural_key(item[0])))
        keras_config.assume_the_rest(source)
    else:
        _add_layers(source, tensors)


def read_pickle(source: Source) -> None:
    source.format = "torch"
    content = _unpickle(source)
    containers = list(_containers(source, content, (), set()))
    optimizers = [each for _, each in containers if {"state", "param_groups"} <= set(each)]
    state_dicts = {keys: found for keys, each in containers if (found := _tensors_in(source, each))}
    recurrent = [keys for keys, found in state_dicts.items() if any("weight_ih" in name for name in found)]
    for keys in _second_copies(state_dicts, recurrent):
        recurrent.remove(keys)
        spare = dataclasses.replace(source, layers=[], unreadable={})
        _add_layers(spare, {".".join([*keys, name]): tensor for name, tensor in state_dicts.pop(keys).items()})
        source.spares += spare.rnns
    if source.spares:
        source.assumptions.append(
            f"A second copy of the model is left aside. --rnn={source.spares[0].path} selects from it."
        )
    tensors = {}
    for keys, found in state_dicts.items():
        # The key of the only model in a file ("state_dict", "model") is no part of its layers' names.
        prefix = () if recurrent == [keys] and not (keys and _has_bare_parameters(found)) else keys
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


def _has_bare_parameters(tensors: Mapping[str, Tensor]) -> bool:
    return any(_PARAMETER.fullmatch(name) for name in tensors)


def _unpickle(source: Source) -> Any:
    path = source.path
    if head_of(path).startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(info.filename.endswith("/constants.pkl") for info in members):
            raise _holds_code(source, "a TorchScript program")
        compressed = any(info.compress_type for info in members)
        require_backed(path, sum(info.file_size for info in members), path.stat().st_size, compressed)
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


def _holds_code(source: Source, what: str) -> CheckpointError:
    return CheckpointError(
        f"{source.path} holds {what}, and loading that would run code from the file. Where you trust it and have its "
        "source, save the weights alone: `torch.save(model.state_dict(), path)`."
    )


def _containers(source: Source, value: Any, keys: _Keys, seen: set[int]) -> Iterator[tuple[_Keys, Mapping[Any, Any]]]:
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


def _tensors_in(source: Source, entries: Mapping[Any, Any]) -> dict[str, Tensor]:
    import torch

    def tensor_of(name: str, value: Any) -> Tensor:
        # A view can repeat one stored number any number of times.
        claimed = value.numel() * value.element_size()
        require_backed(f"{name} in {source.path}", claimed, value.untyped_storage().nbytes(), compressed=True)
        widen = value.dtype == torch.bfloat16
        dtype = str(value.dtype).removeprefix("torch.")
        return Tensor(name, tuple(value.shape), dtype, lambda: (value.float() if widen else value).detach().numpy())

    dense = {str(key): each for key, each in entries.items() if torch.is_tensor(each) and each.layout == torch.strided}
    return {name: tensor_of(name, value) for name, value in dense.items()}


def _add_layers(source: Source, tensors: Mapping[str, Tensor]) -> None:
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
            source.layers.append(Plain(module, parameters))


def _recurrent_layer(path: str, parameters: Mapping[str, Tensor]) -> Rnn | str | None:
    """The layer; or why its parameters do not make one; or `None` for an `nn.RNN`."""
    by_place: dict[tuple[int, bool], dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in parameters.items():
        match = _PARAMETER.fullmatch(name)
        if match is None:
            return f"{name} is a reparametrised weight; remove the parametrisation in PyTorch and save again"
        by_place[int(match[2] or 0), bool(match[3])][match[1]] = tensor
    first = by_place[0, False]
    if any(role not in first or len(first[role].shape) != 2 for role in ("weight_ih", "weight_hh")):
        return "weight_ih_l0 or weight_hh_l0 is missing"
    rows, width = first["weight_hh"].shape
    if "weight_hr" in first:
        cell = Cell("lstm", rows // 4, proj_size=width)
    elif width and rows in (3 * width, 4 * width):
        cell = Cell("lstm" if rows == 4 * width else "gru", width)
    else:
        return None
    spec = Spec(
        cell=cell,
        input_size=first["weight_ih"].shape[1],
        num_layers=max(index for index, _ in by_place) + 1,
        bidirectional=any(backward for _, backward in by_place),
        use_bias="bias_ih" in first or "bias_hh" in first,
    )
    levels = [
        by_place[index // spec.directions, index % spec.directions == 1] for index in range(len(spec.input_sizes))
    ]
    rows = GATES[cell.kind] * cell.units
    for level, input_size in zip(levels, spec.input_sizes, strict=True):
        expected = {"weight_ih": (rows, input_size), "weight_hh": (rows, cell.output_size)}
        biases = dict.fromkeys(("bias_ih", "bias_hh"), (rows,) if spec.use_bias else None)
        projection = {"weight_hr": (cell.proj_size, cell.units) if cell.proj_size else None}
        if problem := shape_mismatch(level, {**expected, **biases, **projection}):
            return problem
    return Rnn(
        path=path, spec=spec, layout="PyTorch", sums_biases=True, **level_by_level(cell, levels, layouts.from_torch)
    )


def _read_adam(source: Source, optimizer: Mapping[str, Any], weights: list[Tensor]) -> None:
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
