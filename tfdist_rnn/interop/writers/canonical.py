"""One checkpoint in our own format."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfdist_rnn.checkpoint import format as checkpoint_format
from tfdist_rnn.checkpoint.format import FORMAT, GROUPS, MANIFEST, Arrays, Checkpoint, manifest_details
from tfdist_rnn.checkpoint.snapshot import config_of, describe_optimizer
from tfdist_rnn.interop import running
from tfdist_rnn.interop.models import assembly, building
from tfdist_rnn.interop.models.layer_configs import NotRebuildableError
from tfdist_rnn.interop.opening import opened
from tfdist_rnn.interop.readers.own import LAYERS
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import OtherLayer, Rnn, Tensor
from tfdist_rnn.interop.writers import checking
from tfdist_rnn.interop.writers.checking import ExportResult
from tfdist_rnn.layers.naming import join, named_weights
from tfdist_rnn.log import logger
from tfdist_rnn.weights.canonical import Weights

_CHECK = "by reading it back and running it"


def keeps_model(source: ModelFile) -> bool:
    """Whether the copy describes the model as far as the source does."""
    if source.describes_layers and source.format != FORMAT:
        try:
            building.build(source)
        except NotRebuildableError as error:
            logger.warning("%s Only its weights are written.", error)
            return False
    return source.describes_layers


def write(source: ModelFile, path: Path, with_model: bool) -> ExportResult:
    if source.format == FORMAT:
        path.mkdir()
        for name in (*(f"{group}.safetensors" for group in GROUPS), MANIFEST):
            shutil.copyfile(source.path / name, path / name)
        return _check_layers(source.rnns, path)
    if with_model:
        return _write_model(source, path)
    if source.onnx:  # Its scales are in its nodes, which are not copied.
        checking.require_unquantized(source, "a checkpoint of weights")
    rnns = checking.stored_layers(source)
    _write_layers(source, path)
    return _check_layers(rnns, path)


def _save(source: ModelFile, path: Path, weights: Arrays, slots: Arrays, **sections: Any) -> None:
    adam = keras.optimizers.Adam(**source.adam) if slots else None
    if adam is not None:
        slots |= {"iteration": np.array(source.adam_steps, np.int64), "learning_rate": adam.learning_rate.numpy()}
    details = manifest_details(optimizer=describe_optimizer(adam), metadata=None, **sections)
    checkpoint_format.write(str(path), Checkpoint(step=source.step, weights=weights, optimizer=slots, details=details))


def _write_model(source: ModelFile, path: Path) -> ExportResult:
    def outputs(loaded: assembly.Loaded) -> running.Arrays:
        assembly.use_kernel(loaded.model, "reference")
        return running.run_model(loaded.model, checking.sample_of(loaded.model, source.witness))

    loaded = assembly.whole_model(source)
    expected = checking.as_witnessed(outputs(loaded), source.witness)
    slots = dict(loaded.moments())
    weights = {name: variable.numpy() for name, variable in named_weights(loaded.model).items()}
    _save(source, path, weights, slots, model=config_of(loaded.model))
    del loaded, weights, slots
    checking.release_memory()
    with opened(path) as copy:
        copy.custom_objects = source.custom_objects
        return ExportResult(path, [], checking.difference([(outputs(assembly.whole_model(copy)), expected)]), _CHECK)


def _write_layers(source: ModelFile, path: Path) -> None:
    weights: Arrays = {}
    slots: Arrays = {}
    listed: list[dict[str, Any]] = []
    for layer in source.layers:
        arrays = dict(_arrays_of(layer, 0))
        names = {role: join(layer.path, role) for role in arrays}
        for role in [role for role in names if names[role] in weights]:  # Keras lets a path repeat.
            names[role] += f"_{len(listed)}"
        weights |= {names[role]: value for role, value in arrays.items()}
        for order, slot in assembly.SLOTS.items():
            slots |= {join(names[role], slot): value for role, value in _arrays_of(layer, order)}
        recurrent = {"name": layer.name, **layer.spec.as_json()} if isinstance(layer, Rnn) else {}
        listed.append({"path": layer.path, "tensors": names, **recurrent})
    _save(source, path, weights, slots, model=None, ordered=source.ordered, **{LAYERS: listed})


def _arrays_of(layer: Rnn | OtherLayer, moment: int) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(layer, OtherLayer):
        for role, tensor in layer.tensors.items():
            stored: Tensor | None = (tensor.moments and tensor.moments[moment - 1]) if moment else tensor
            if stored is not None and tensor.dtype.startswith(("float", "bfloat", "int", "uint", "bool")):
                yield role, stored.read()
    elif not moment or layer.has_moments:
        for suffix, level in zip(
            layer.spec.suffixes, layer.moments(moment) if moment else layer.weights(), strict=True
        ):
            for role, value in zip(Weights._fields, level, strict=True):
                if value is not None:
                    yield role + suffix, np.ascontiguousarray(value)


def _check_layers(rnns: Sequence[Rnn], path: Path) -> ExportResult:
    with opened(path) as copy:
        copies = {rnn.path: rnn for rnn in copy.rnns}
        pairs = (
            (checking.run_layer(copies[rnn.path], checking.sample_for(rnn)), checking.expected_of(rnn)) for rnn in rnns
        )
        return ExportResult(path, [], checking.difference(pairs), _CHECK)
