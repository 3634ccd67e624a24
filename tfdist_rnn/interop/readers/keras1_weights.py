"""Keras 1's weights under Keras 2's names. It called them LAYER_W, LAYER_U and LAYER_b, often one for each gate."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tfdist_rnn.interop.stored import Tensor, is_weight

_NAME = re.compile(
    r"(?P<owner>.+?)_(?P<role>[WUb](?:_[ifcozrh])?|gamma|beta|running_mean|running_std|alphas)(?:_\d+)?(?::\d+)?"
)
_ROLES = {"W": "kernel", "U": "recurrent_kernel", "b": "bias", "alphas": "alpha", "running_mean": "moving_mean"}
_ROLES["running_std"] = "moving_variance"  # Despite its name.
# Each cell's gates in our order, and in the order in which Keras 1 stored them.
_GATES = {"ifco": "icfo", "zrh": "zrh"}


def wrote(names: Sequence[str]) -> bool:
    """For a file without a version, as Keras 1's `save_weights` writes it."""
    is_old = [_NAME.fullmatch(name) or re.fullmatch(r"param_\d+", name) for name in names]
    return any(is_old) and not any(re.search(r"(kernel|embeddings)(_\d+)?(:\d+)?$", name) for name in names)


def renamed(layer: str, stored: Sequence[tuple[str, Tensor]], theano: bool) -> Iterator[tuple[str, Tensor]]:
    """One layer's tensors, given by their names in the file, with their Keras paths."""
    named = zip(_owners_and_roles([name for name, _ in stored]), (tensor for _, tensor in stored), strict=True)
    owners = [(owner, list(group)) for owner, group in itertools.groupby(named, lambda each: each[0][0])]
    for owner, group in owners:
        path = layer if len(owners) == 1 else f"{layer}/{owner}"
        for role, tensor in _joined({role: tensor for (_, role), tensor in group}).items():
            if role == "W" and len(group) == 1 and "embed" in owner.lower():
                role = "embeddings"
            if role == "W" and len(tensor.shape) == 4 and tensor.shape[1] == 1:
                tensor = _convolution_1d(tensor, theano)
            tensor.name = f"{path}/{_ROLES.get(role, role)}"
            yield tensor.name, tensor


def _owners_and_roles(names: Sequence[str]) -> list[tuple[str, str]]:
    if all(re.fullmatch(r"param_\d+", name) for name in names):  # Unnamed variables are known by their number.
        gated = {3 * len(order): [f"{kind}_{gate}" for gate in order for kind in "WUb"] for order in _GATES.values()}
        return [("", role) for role in (gated | {2: ["W", "b"]}).get(len(names), names)]
    matches = [(name, _NAME.fullmatch(name)) for name in names]
    return [(match["owner"], match["role"]) if match else ("", re.sub(r":\d+$", "", name)) for name, match in matches]


def _joined(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With `consume_less="gpu"`, the gates are joined already, and in our order."""
    for gates in _GATES:
        parts = {kind: [f"{kind}_{gate}" for gate in gates] for kind in "WUb"}
        if set(tensors) == set(itertools.chain(*parts.values())):
            return {kind: _side_by_side([tensors[role] for role in roles]) for kind, roles in parts.items()}
    return tensors


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    first = parts[0]
    if not first.shape or any(each.shape != first.shape for each in parts):
        raise ValueError(f"the gates of {first.name} differ in shape")
    for each in parts:
        if not is_weight(each):
            raise ValueError(f"{each.name} holds {each.dtype}, and not floating-point numbers")
    shape = (*first.shape[:-1], first.shape[-1] * len(parts))
    return Tensor(first.name, shape, first.dtype, lambda: np.concatenate([each.load() for each in parts], axis=-1))


def _convolution_1d(kernel: Tensor, theano: bool) -> Tensor:
    """It has an extra axis, and Theano's convolution reads it backwards."""
    shape = (kernel.shape[0], *kernel.shape[2:])
    return Tensor(kernel.name, shape, kernel.dtype, lambda: kernel.load()[:: -1 if theano else 1, 0])
