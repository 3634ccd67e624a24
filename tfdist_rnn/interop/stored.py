"""The layers of a file, whatever its format, with tensors that are read only when asked for."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfdist_rnn.interop.failures import reading
from tfdist_rnn.weights import layouts
from tfdist_rnn.weights.canonical import Cell, RecurrentSpec, Weights

# Keras 2's hard_sigmoid(x), clip(0.2 x + 0.5), is Keras 3's hard_sigmoid(1.2 x).
KERAS2_HARD_SIGMOID_SCALE = 1.2
_WEIGHT_NAME = re.compile(r"(.*?)(?:_l(\d{1,4}))?(_reverse)?", re.DOTALL)
_NARROW_FLOATS = re.compile(r"float[468]_.*")
_NARROW_INTEGERS = re.compile(r"q?u?int(2|4|8|16)")
_PLAIN_NUMBERS = re.compile(r"b?float.*|u?int(32|64)|bool")


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]
    moments: "tuple[Tensor, Tensor] | None" = None  # Adam's first and second
    scaled: bool = False  # Whether its floats are quantized, which their type alone does not say.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> np.ndarray:
        """Floats of 16 bits or fewer come as float32, in which sums of biases lose nothing."""
        with reading(f"The tensor {self.name}"):
            array = np.asarray(self.load())
        widen = self.dtype in ("float16", "bfloat16") or (has_narrow_floats(self) and not self.scaled)
        return array.astype(np.float32) if widen else array


Read = Callable[[Tensor], np.ndarray]
Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class RnnSpec(RecurrentSpec):
    """The function that a recurrent layer computes, apart from its weights. Activations are named as in Keras 3."""

    input_size: int
    use_bias: bool = True
    activation: str = "tanh"
    recurrent_activation: str = "sigmoid"
    go_backwards: bool = False
    merge_mode: str | None = "concat"

    @property
    def bidirectional(self) -> bool:
        return self.directions == 2

    @property
    def output_size(self) -> int:
        return self.cell.output_size * (self.directions if self.merge_mode == "concat" else 1)

    @property
    def input_sizes(self) -> list[int]:
        return self.cell.input_sizes(self.input_size, self.num_layers, self.directions)

    @property
    def cudnn_obstacle(self) -> str | None:
        """What cuDNN, and so PyTorch and TF1's cuDNN layers, cannot compute."""
        for name, standard in (("activation", "tanh"), ("recurrent_activation", "sigmoid")):
            if getattr(self, name) != standard:
                return f"{name}={getattr(self, name)}"
        return None if self.cell.reset_after else "reset_after=False"

    def layers(self) -> list["RnnSpec"]:
        """The stack as single layers."""
        widths = self.input_sizes[:: self.directions]
        return [dataclasses.replace(self, input_size=width, num_layers=1) for width in widths]

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        cell, directions = fields.pop("cell"), fields.pop("directions")
        sizes = {"input_size": self.input_size, "num_layers": self.num_layers, "bidirectional": directions == 2}
        return {"cell": cell.pop("kind"), **cell, **sizes, **fields}

    def __str__(self) -> str:
        usual = RnnSpec(Cell(self.cell.kind, self.cell.units), input_size=self.input_size).as_json()
        wording = {"num_layers": "{1} layers", "bidirectional": "{0}"}
        unusual = {key: value for key, value in self.as_json().items() if usual[key] != value}
        traits = [wording.get(key, "{}={}").format(key, unusual[key]) for key in wording | unusual if key in unusual]
        sizes = f"{self.input_size} inputs, {self.cell.units} units"
        return f"{self.cell.kind.upper()}({', '.join([sizes, *traits])})"


class Observed(NamedTuple):
    """A layer's input, `[batch, time, features]`, and the sequence that its graph gave: NaN where it kept no value."""

    x: np.ndarray
    y: np.ndarray


@dataclass(kw_only=True, eq=False)
class Rnn:
    """A recurrent layer or stack. `convert` yields its levels: up the stack, forward before backward."""

    path: str
    spec: RnnSpec
    layout: str
    tensors: list[Tensor]
    convert: Callable[[Read], Iterable[Weights]]
    name: str = ""  # The end of `path`, where that is enough to tell the layer from the others.
    recorded: bool = True  # Whether the file says which activations the layer has.
    unknown: tuple[str, ...] = ()  # The hints whose values are assumed or given, and that a graph could show.
    assumptions: tuple[str, ...] = ()  # What the file's assumptions say about those.
    observed: Observed | None = None
    keras2: bool = False  # Whether "hard_sigmoid" means Keras 2's.
    forget_bias: float = 0.0
    sums_biases: bool = False  # Whether an LSTM's bias is the sum of two in the file.
    as_buffer: "Rnn | None" = None  # The same weights as a cuDNN buffer, which is where TF1 keeps the moments.

    @property
    def gate_scale(self) -> float:
        return KERAS2_HARD_SIGMOID_SCALE if self.keras2 and self.spec.recurrent_activation == "hard_sigmoid" else 1

    @property
    def has_moments(self) -> bool:
        return all(tensor.moments for tensor in self.tensors) or bool(self.as_buffer and self.as_buffer.has_moments)

    def weights(self) -> Iterator[Weights]:
        for level in self.convert(Tensor.read):
            if self.forget_bias:
                offset = np.repeat([0, self.forget_bias, 0, 0], self.spec.cell.units)
                level = level._replace(bias=level.bias + offset.astype(level.bias.dtype))
            yield self._scaled(level, 1)

    def moments(self, order: int) -> Iterator[Weights]:
        """Adam's running mean of the gradient (`order` 1) or of its square (2)."""
        if self.as_buffer and self.as_buffer.has_moments:
            yield from self.as_buffer.moments(order)
            return
        for level in self.convert(lambda tensor: (tensor.moments or ())[order - 1].read()):
            if self.sums_biases and self.spec.cell.kind == "lstm" and level.bias is not None:
                level = level._replace(bias=level.bias / 2)  # Each of the two has the gradient that their sum has.
            yield self._scaled(level, -order)

    def with_spec(self, **changes: Any) -> "Rnn":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    def with_backward(self, backward: "Rnn") -> "Rnn":
        """One layer of the two, which a graph has apart."""
        both = self.with_spec(directions=2, go_backwards=False)
        both.tensors = self.tensors + backward.tensors
        both.convert = lambda read: [*self.convert(read), *backward.convert(read)]
        return both

    def _scaled(self, level: Weights, power: int) -> Weights:
        if self.gate_scale == 1:
            return level
        return layouts.scale_gates(self.spec.cell.kind, level, self.gate_scale**power)


@dataclass(eq=False)
class OtherLayer:
    """Any other layer: its tensors by role, such as "kernel". The role "weight" means PyTorch's layout."""

    path: str
    tensors: Tensors


def is_weight(tensor: Tensor) -> bool:
    return bool(tensor.shape) and "float" in tensor.dtype


def is_quantized(tensor: Tensor) -> bool:
    """Such numbers are weights only with scales, which each library applies in its own way."""
    return tensor.scaled or (len(tensor.shape) > 1 and bool(_NARROW_INTEGERS.fullmatch(tensor.dtype)))


def is_parameter(tensor: Tensor) -> bool:
    """A weight, quantized or not, as opposed to a counter or a seed."""
    return is_weight(tensor) or is_quantized(tensor)


def has_narrow_floats(tensor: Tensor) -> bool:
    return bool(_NARROW_FLOATS.fullmatch(tensor.dtype))


def keeps_meaning_as_float(tensor: Tensor) -> bool:
    return not tensor.scaled and bool(_PLAIN_NUMBERS.fullmatch(tensor.dtype))


def split_into_levels(tensors: Mapping[str, Tensor]) -> tuple[list[Tensors], int, int]:
    """From names of the form ROLE[_lK][_reverse]: each level's tensors by role, the depth, and the directions."""
    places: dict[tuple[int, int], Tensors] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        role, depth, reverse = _WEIGHT_NAME.fullmatch(name).groups()  # type: ignore[union-attr]
        places[int(depth or 0), bool(reverse)][role] = tensor
    num_layers, directions = (max(numbers) + 1 for numbers in zip(*places, strict=True))
    return [places[divmod(index, directions)] for index in range(num_layers * directions)], num_layers, directions


def rnn_of_levels(
    spec: RnnSpec, levels: Sequence[Tensors], to_canonical: Callable[[Cell, layouts.Arrays], Weights], **fields: Any
) -> Rnn:
    def convert(read: Read) -> Iterator[Weights]:
        for level in levels:
            yield to_canonical(spec.cell, {role: read(tensor) for role, tensor in level.items()})

    return Rnn(spec=spec, tensors=[tensor for level in levels for tensor in level.values()], convert=convert, **fields)


def shape_mismatch(levels: Sequence[Tensors], shapes: Iterable[Mapping[str, Any]]) -> str | None:
    """Why the tensors are not weights of each level's `shapes`, in which `None` marks a role that must be absent."""
    for level, expected in zip(levels, shapes, strict=True):
        for role in {**expected, **level}:
            if role not in level and expected[role] is not None:
                return f"its {role} is missing"
            if role in level and expected.get(role) is None:
                return f"it has {level[role].name}, which a plain LSTM or GRU does not"
            if role in level and level[role].shape != expected[role]:
                return f"{level[role].name} has shape {level[role].shape} where {expected[role]} would fit"
            if role in level and "float" not in level[role].dtype:
                return f"{level[role].name} holds {level[role].dtype}, and not floating-point numbers"
    return None
