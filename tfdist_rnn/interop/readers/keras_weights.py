"""Finds the layers among tensors that have Keras's names, whichever container they came from.

LAYER/[forward_X/ | backward_X/][CELL/]{kernel, recurrent_kernel, bias}     Keras 2 and 3
LAYER/{kernel, recurrent_kernel, bias, projection}[_lK][_reverse]           our layers
"""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfdist_rnn.interop.source import Plain, Rnn, Source, Spec, Tensor, level_by_level, shape_mismatch
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import GATES, Cell

_ROLE = re.compile(r"(.*?)(?:_l(\d{1,4}))?(_reverse)?", re.DOTALL)
_CELL = re.compile(r"(^|/)(stacked_rnn_cells(_\d+)?/)?(\w*_)?cell(_\d+)?$")
_DIRECTION = re.compile(r"/(forward|backward)_[^/]*$")
Level = dict[str, Tensor]


class _Owner(NamedTuple):
    """The object that holds some tensors: a layer, one direction of it, or its cell."""

    path: str
    tensors: Level


def layer_path(owner: str) -> str:
    """An owner's path without its cell and direction."""
    return _DIRECTION.sub("", _CELL.sub("", owner))


def add_layers(source: Source, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`tensors` pairs each tensor with its Keras path, in model order."""
    owners = _owners(tensors)
    seen: collections.Counter[str] = collections.Counter()
    while owners:
        owner = owners.pop(0)
        if not _is_recurrent(owner.tensors):
            source.layers.append(Plain(owner.path, owner.tensors))
            continue
        path, pair = _CELL.sub("", owner.path) or owner.path or "rnn", [owner]
        if owners and _are_two_directions(owner, owners[0]):
            path, pair = layer_path(owner.path), [owner, owners.pop(0)]
            pair.sort(key=lambda each: _direction(each) == "backward")
        seen[path] += 1
        path += f"/cell_{seen[path] - 1}" if seen[path] > 1 else ""
        found = recurrent_layer(path, [each.tensors for each in pair])
        if isinstance(found, str):
            source.unreadable[path] = found
            source.layers += [Plain(*each) for each in pair]
        else:
            found.keras2 = source.keras2
            source.layers.append(found)


def _owners(tensors: Iterable[tuple[str, Tensor]]) -> list[_Owner]:
    owners: list[_Owner] = []
    latest: dict[str, _Owner] = {}
    for name, tensor in tensors:
        path, _, role = name.rpartition("/")
        # Keras lets two layers have one path; the second starts where a role repeats.
        if path not in latest or role in latest[path].tensors:
            latest[path] = _Owner(path, {})
            owners.append(latest[path])
        latest[path].tensors[role] = tensor
    return owners


def _direction(owner: _Owner) -> str | None:
    match = _DIRECTION.search(_CELL.sub("", owner.path))
    return match[1] if match else None


def _are_two_directions(first: _Owner, second: _Owner) -> bool:
    opposite = {_direction(first), _direction(second)} == {"forward", "backward"}
    return opposite and layer_path(first.path) == layer_path(second.path)


def _is_recurrent(tensors: Level) -> bool:
    """Not so a `SimpleRNN`, whose recurrent kernel is square, or a `ConvLSTM`, whose has more axes."""
    shapes = [tensor.shape for role, tensor in tensors.items() if role.startswith("recurrent_kernel")]
    projected = any(role.startswith("projection") for role in tensors)
    return any(len(shape) == 2 and shape[0] and (projected or shape[1] / shape[0] in (3, 4)) for shape in shapes)


def recurrent_layer(path: str, directions: Sequence[Level]) -> Rnn | str:
    """The layer, or why its tensors do not make one."""
    by_place: dict[tuple[int, bool], Level] = collections.defaultdict(dict)
    for backward, tensors in enumerate(directions):
        for name, tensor in tensors.items():
            role, index, reverse = _ROLE.fullmatch(name).groups()  # type: ignore[union-attr]
            by_place[int(index or 0), bool(backward or reverse)][role] = tensor
    bidirectional = any(backward for _, backward in by_place)
    num_layers = max(index for index, _ in by_place) + 1
    levels = [
        by_place[index, backward] for index in range(num_layers) for backward in (False, True)[: 1 + bidirectional]
    ]
    first = levels[0]
    if any(role not in first or len(first[role].shape) != 2 for role in ("kernel", "recurrent_kernel")):
        return "its kernel or recurrent kernel is missing"
    height, width = first["recurrent_kernel"].shape
    bias = first["bias"].shape if "bias" in first else None
    if "projection" in first:
        cell = Cell("lstm", width // 4, proj_size=height)
    else:
        cell = Cell("lstm", height) if width == GATES["lstm"] * height else Cell("gru", height, bias != (width,))
    spec = Spec(
        cell=cell,
        input_size=first["kernel"].shape[0],
        num_layers=num_layers,
        bidirectional=bidirectional,
        use_bias=bias is not None,
    )
    cudnn = bias == (2 * width,)  # The only sign of Keras 2's CuDNN layers.
    for level, input_size in zip(levels, spec.input_sizes, strict=True):
        if problem := shape_mismatch(level, cell.weight_shapes(input_size)._asdict() | _bias_shape(bias, cudnn)):
            return problem
    return Rnn(
        path=path,
        name=path.rpartition("/")[2],
        spec=spec,
        layout=f"Keras CuDNN{cell.kind.upper()}" if cudnn else "Keras",
        recorded=cudnn,
        sums_biases=cudnn,
        **level_by_level(cell, levels, layouts.from_keras_cudnn if cudnn else layouts.from_keras),
    )


def _bias_shape(bias: tuple[int, ...] | None, cudnn: bool) -> dict[str, tuple[int, ...] | None]:
    return {"bias": bias} if cudnn or bias is None else {}
