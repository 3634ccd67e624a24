"""A PyTorch state dict: as safetensors where the name ends so, and otherwise as `torch.save` writes it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors

from tfdist_rnn.checkpoint.format import write_tensors
from tfdist_rnn.interop import extras
from tfdist_rnn.interop.arguments import argument
from tfdist_rnn.interop.models.matching import TORCH_ROLES
from tfdist_rnn.interop.readers import keras_config
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import Rnn, is_weight
from tfdist_rnn.interop.writers import checking
from tfdist_rnn.interop.writers.checking import ExportResult
from tfdist_rnn.weights import layouts

_OWN_FORMATS = ("torch", "safetensors")  # Whose other tensors go back as they came.


def write(source: ModelFile, path: Path) -> ExportResult:
    as_safetensors = path.suffix == ".safetensors"
    purpose = f"{argument('to', 'torch')}, but to a .safetensors file,"
    torch = extras.if_installed("torch") if as_safetensors else extras.require("torch", purpose)
    rnns = checking.cudnn_layers(source, "PyTorch", projection=True)
    if source.format not in _OWN_FORMATS:
        checking.require_unquantized(source, "PyTorch")
    arrays = {name: np.asarray(value, order="C") for name, value in _arrays(source)}
    if torch is None or as_safetensors:
        write_tensors(str(path), arrays)
    else:
        with path.open("wb") as file:
            torch.save({name: _as_tensor(torch, value) for name, value in arrays.items()}, file)
    del arrays
    notes = [_constructor(rnn) for rnn in rnns]
    if torch is None:
        return ExportResult(path, notes, None, f"PyTorch is not installed. {extras.how_to_install('torch')}")
    expected = [checking.expected_of(rnn) for rnn in rnns]
    state_dict = _load(torch, path, as_safetensors)
    found = (_run(torch, rnn, state_dict) for rnn in rnns)
    return ExportResult(
        path, notes, checking.difference(zip(found, expected, strict=True)), "each recurrent layer in PyTorch"
    )


def _as_tensor(torch: ModuleType, array: np.ndarray) -> Any:
    array = np.require(array, requirements="W")
    if array.dtype.name.startswith("float8"):  # PyTorch takes these from NumPy only as bytes.
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _name(path: str) -> str:
    return path.replace("/", ".")


def _arrays(source: ModelFile) -> Iterator[tuple[str, np.ndarray]]:
    for layer in source.layers:
        if isinstance(layer, Rnn):
            for suffix, level in zip(layer.spec.suffixes, layer.weights(), strict=True):
                depth = "_l0" if layer.spec.num_layers == 1 else ""  # PyTorch numbers a single layer too.
                for role, value in layouts.to_torch(layer.spec.cell, level).items():
                    yield f"{_name(layer.path)}.{role}{depth}{suffix}", value
            continue
        for role, tensor in layer.tensors.items():
            if is_weight(tensor) or source.format in _OWN_FORMATS:
                value, name = tensor.read(), TORCH_ROLES.get(role, role)
                if role == "kernel" and value.ndim > 1 and not _is_einsum(layer.tensors):
                    value = value.transpose(-1, -2, *range(value.ndim - 2))
                elif role == "kernel":
                    name = role
                yield _name(f"{layer.path}/{name}").lstrip("."), value
    if source.describes_layers:
        for described in keras_config.sublayers(source.config or {}):  # Keras keeps these numbers in the description.
            for role in ("scale", "offset") if described["class_name"] == "Rescaling" else ():
                if not isinstance(value := described["config"][role], dict):
                    yield f"{keras_config.name_of(described)}.{role}", np.asarray(value, np.float32)


def _is_einsum(tensors: Mapping[str, Any]) -> bool:
    """Such a kernel has no equal among PyTorch's modules, and keeps its name and layout."""
    return "bias" in tensors and len(tensors["bias"].shape) > 1


def _options(rnn: Rnn) -> dict[str, Any]:
    spec = rnn.spec
    sizes = {"input_size": spec.input_size, "hidden_size": spec.cell.units, "num_layers": spec.num_layers}
    options = sizes | {"bias": spec.use_bias, "bidirectional": spec.bidirectional, "batch_first": True}
    return options | ({"proj_size": spec.cell.proj_size} if spec.cell.proj_size else {})


def _constructor(rnn: Rnn) -> str:
    arguments = ", ".join(f"{key}={value}" for key, value in _options(rnn).items())
    return f"{_name(rnn.path)} = nn.{rnn.spec.cell.kind.upper()}({arguments})"


def _load(torch: ModuleType, path: Path, as_safetensors: bool) -> Mapping[str, Any]:
    if as_safetensors:
        with safetensors.safe_open(path, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    with path.open("rb") as file:
        return torch.load(file, weights_only=True)


def _run(torch: ModuleType, rnn: Rnn, state_dict: Mapping[str, Any]) -> dict[str, np.ndarray]:
    module = getattr(torch.nn, rnn.spec.cell.kind.upper())(**_options(rnn), device="meta")
    module.load_state_dict({name: state_dict[f"{_name(rnn.path)}.{name}"] for name in module.state_dict()}, assign=True)
    # oneDNN would copy every weight into a layout of its own.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        x = torch.from_numpy(checking.sample_for(rnn)).to(module.weight_ih_l0.dtype)
        return {"output": module(x)[0].numpy()}
