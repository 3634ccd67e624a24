"""Pairs a file's weights with a live model's variables: by name where names agree, and otherwise by order."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.interop.source import ModelFile
from tfdist_rnn.interop.stored import OtherLayer, Rnn, RnnSpec, Tensor, keeps_meaning_as_float
from tfdist_rnn.layers.naming import join, named_layers, own_weights
from tfdist_rnn.layers.recurrent import Recurrent, spec_of, stack_weights
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import Cell, Weights
from tfdist_rnn.weights.stable_names import is_automatic

# What PyTorch calls each of Keras's roles.
TORCH_ROLES = {
    "kernel": "weight",
    "embeddings": "weight",
    "gamma": "weight",
    "beta": "bias",
    "bias": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class LiveCell(NamedTuple):
    """One layer of a live model, in one direction."""

    spec: RnnSpec
    backward: bool
    variables: Weights


@dataclass(eq=False)
class Target:
    """A layer to fill. `outer` is the path of the layer in the file's description that it is, or is part of."""

    path: str
    outer: str
    layer: keras.Layer
    levels: list[LiveCell]
    variables: dict[str, keras.Variable]


@dataclass
class Matching:
    recurrent: list[tuple[Rnn, list[LiveCell]]] = field(default_factory=list)
    others: list[tuple[Tensor, keras.Variable, bool]] = field(default_factory=list)  # True: in PyTorch's layout.
    unfilled: list[Target] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def values(self, moment: int = 0) -> Iterator[tuple[keras.Variable, np.ndarray]]:
        """Each variable with its value, or with Adam's first or second moment of it; one layer in memory at a time."""
        for rnn, levels in self.recurrent:
            if moment and not rnn.has_moments:
                continue
            for level, weights in zip(levels, rnn.moments(moment) if moment else rnn.weights(), strict=True):
                pairs = zip(level.variables, layouts.with_bias(rnn.spec.cell, weights), strict=True)
                yield from ((into, value) for into, value in pairs if into is not None and into.shape == value.shape)
        for tensor, variable, transposed in self.others:
            if not moment or tensor.moments:
                value = (tensor.moments[moment - 1] if moment and tensor.moments else tensor).read()
                yield variable, value.transpose(_from_torch_axes(value.ndim)) if transposed else value

    def assign(self) -> None:
        for tensor, variable, _ in self.others:
            if "float" in variable.dtype and not keeps_meaning_as_float(tensor):
                raise CheckpointError(
                    f"{tensor.name} holds {tensor.dtype}, where the model has {variable.dtype}. If the file is "
                    "quantized, use the one from before that, or quantize the model alike before loading."
                )
        for variable, value in self.values():
            variable.assign(value)


def targets_in(layers: Iterable[tuple[str, keras.Layer]]) -> list[Target]:
    """Everything with weights in these layers, in model order."""
    targets, taken = [], set()
    for outer, top in layers:
        for inner, layer in named_layers(top).items():
            path = join(outer, inner) if inner else outer
            levels = _levels_of(layer)
            held = layer.weights if levels else own_weights(layer).values()
            if any(id(variable) not in taken for variable in held):
                taken |= {id(variable) for variable in held}
                targets.append(Target(path, outer or path, layer, levels, {} if levels else own_weights(layer)))
    return targets


def _levels_of(layer: keras.Layer) -> list[LiveCell]:
    def level(owner: Any, cell: Cell, backward: bool, variables: Weights) -> LiveCell:
        names = {key: getattr(getattr(owner, key), "__name__", "") for key in ("activation", "recurrent_activation")}
        spec = RnnSpec(cell=cell, input_size=variables.kernel.shape[0], use_bias=variables.bias is not None)
        return LiveCell(dataclasses.replace(spec, **names), backward, variables)  # type: ignore[arg-type]

    if isinstance(layer, Recurrent):
        spec = spec_of(layer)
        return [
            level(layer, spec.cell, index % spec.directions == 1, variables)
            for index, variables in enumerate(stack_weights(layer))
        ]
    if isinstance(layer, keras.layers.Bidirectional):
        return _levels_of(layer.forward_layer) + [
            each._replace(backward=True) for each in _levels_of(layer.backward_layer)
        ]
    cells = getattr(layer.cell, "cells", [layer.cell]) if isinstance(layer, keras.layers.RNN) else [layer]
    if not all(isinstance(cell, keras.layers.LSTMCell | keras.layers.GRUCell) for cell in cells):
        return []
    levels = []
    for each in cells:
        cell = (
            Cell("gru", each.units, each.reset_after)
            if isinstance(each, keras.layers.GRUCell)
            else Cell("lstm", each.units)
        )
        levels.append(level(each, cell, False, Weights(each.kernel, each.recurrent_kernel, each.bias)))
    return levels


def match(source: ModelFile, targets: Sequence[Target], *, same_names: bool = False, loosely: bool = False) -> Matching:
    """`same_names`: the model was built from the file. `loosely`: a stack may differ in input width and activations."""
    # Keras's automatic names shift with whatever else a process has built, so they count only if all of them agree.
    automatic = [each for each in targets if is_automatic(each.layer.name, type(each.layer).__name__)]
    agree = all(any(_within(layer.path, each.path) for layer in source.layers) for each in automatic)

    def same_named(target: Target, layers: Sequence[Any]) -> list[Any]:
        if source.by_order and same_names:
            return []
        tests: list[Callable[[str], bool]] = [target.path.__eq__, lambda path: _within(path, target.outer)]
        if target in automatic and not same_names:
            tests = tests if agree else []
        else:
            tests.append(lambda path: target.layer.name in re.split(r"[/.]", path))
        return [layer for test in tests for layer in layers if test(layer.path)]

    matching = Matching()
    _match_recurrent(matching, source.rnns, [each for each in targets if each.levels], same_named, loosely)
    _match_others(matching, source, [each for each in targets if not each.levels], same_named)
    return matching


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(f"{outer}/")


_SameNamed = Callable[[Target, Sequence[Any]], list[Any]]


def _match_recurrent(
    matching: Matching, rnns: list[Rnn], targets: list[Target], same_named: _SameNamed, loosely: bool
) -> None:
    def take(rnn: Rnn, levels: list[LiveCell]) -> None:
        if not rnn.recorded:  # Then the model knows better than our assumption.
            rnn.spec = dataclasses.replace(rnn.spec, recurrent_activation=levels[0].spec.recurrent_activation)
        matching.recurrent.append((rnn, levels))
        rnns.remove(rnn)

    waiting: list[tuple[Target, LiveCell]] = []
    for target in targets:
        if found := [rnn for rnn in same_named(target, rnns) if _fits(rnn, target.levels, loosely)]:
            take(found[0], target.levels)
        else:
            waiting += [(target, level) for level in target.levels]
    # A stack in the file may be several layers in the model, and the other way round.
    for rnn in list(rnns):
        levels = [level for _, level in waiting[: len(rnn.spec.input_sizes)]]
        if _fits(rnn, levels, loosely):
            take(rnn, levels)
            del waiting[: len(levels)]
    matching.unfilled += dict.fromkeys(target for target, _ in waiting)
    matching.unused += [rnn.name for rnn in rnns]


def _fits(rnn: Rnn, levels: Sequence[LiveCell], loosely: bool) -> bool:
    spec = rnn.spec
    if len(levels) != len(spec.input_sizes):
        return False
    for index, (level, width) in enumerate(zip(levels, spec.input_sizes, strict=True)):
        ours = level.spec
        if ours.cell != spec.cell or level.backward != (index % spec.directions == 1) or spec.use_bias > ours.use_bias:
            return False
        alike = (ours.activation, ours.recurrent_activation) == (spec.activation, spec.recurrent_activation)
        if not loosely and (ours.input_size != width or (rnn.recorded and not alike)):
            return False
    return True


def _match_others(matching: Matching, source: ModelFile, targets: list[Target], same_named: _SameNamed) -> None:
    left = [OtherLayer(layer.path, dict(layer.tensors)) for layer in source.other_layers]

    def fill(target: Target, owners: Sequence[OtherLayer]) -> bool:
        fitting = [(owner, roles) for owner in owners if (roles := _roles_for(target, owner))]
        if not fitting:
            return False
        owner, roles = fitting[0]
        if len(fitting) > 1 and owners is left and not source.ordered:
            source.assumptions.append(
                f"Several weights fit {target.path}; assuming {owner.path}. Name the layer as in the file to choose."
            )
        for (ours, variable), theirs in zip(target.variables.items(), roles, strict=True):
            matching.others.append((owner.tensors.pop(theirs), variable, _is_transposed(ours, theirs)))
        return True

    waiting = [target for target in targets if not fill(target, same_named(target, left))]
    matching.unfilled += [target for target in waiting if not fill(target, left)]
    remaining = {id(tensor) for owner in left for tensor in owner.tensors.values()}
    matching.unused += [tensor.name for tensor in source.other_weights if id(tensor) in remaining]


def _roles_for(target: Target, owner: OtherLayer) -> list[str] | None:
    """The owner's tensor for each variable. One of an unknown role, such as "softmax_w", goes by its shape."""
    known = {*TORCH_ROLES, *TORCH_ROLES.values(), *target.variables}
    roles: list[str] = []
    for ours, variable in target.variables.items():
        # Keras 1 calls an embedding's table what it calls a kernel.
        synonyms = TORCH_ROLES.get(ours, ours), "kernel" if ours == "embeddings" else ours
        for theirs in (ours, *synonyms, *(role for role in owner.tensors if role not in known)):
            if theirs in owner.tensors and theirs not in roles:
                shape = owner.tensors[theirs].shape
                if _is_transposed(ours, theirs):
                    shape = tuple(shape[axis] for axis in _from_torch_axes(len(shape)))
                if shape == tuple(variable.shape):
                    roles.append(theirs)
                    break
        else:
            return None
    return None if "bias" in owner.tensors and "bias" not in roles else roles


def _is_transposed(ours: str, theirs: str) -> bool:
    return (ours, theirs) == ("kernel", "weight")


def _from_torch_axes(rank: int) -> tuple[int, ...]:
    """PyTorch has [out, in, *window] where Keras has [*window, in, out]."""
    return (*range(2, rank), 1, 0)[-rank:] if rank else ()


def describe(target: Target) -> str:
    if target.levels:
        directions = 1 + any(level.backward for level in target.levels)
        layers = len(target.levels) // directions
        spec = dataclasses.replace(target.levels[0].spec, num_layers=layers, directions=directions)
        return f"{target.path}, {spec}"
    return f"{target.path} ({', '.join(f'{role} {tuple(each.shape)}' for role, each in target.variables.items())})"
