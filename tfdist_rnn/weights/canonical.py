"""The one form in which recurrent weights are trained, saved and converted: Keras's.

With `x` the input, `h` the previous output, `s` the recurrent activation and `a` the activation:

    LSTM, gates i f g o:  [i, f, g, o] = x @ kernel + h @ recurrent_kernel + bias
                          c' = s(f) * c + s(i) * a(g)
                          h' = s(o) * a(c')                 (times `projection`, if there is one)

    GRU, gates z r n:     [xz, xr, xn] = x @ kernel + bias[0]
                          [hz, hr, hn] = h @ recurrent_kernel + bias[1]
                          z = s(xz + hz),  r = s(xr + hr),  n = a(xn + r * hn)
                          h' = z * h + (1 - z) * n

The older GRU (`reset_after=False`) has one bias and applies `r` to `h` before the product that gives `hn`.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

CellKind = Literal["lstm", "gru"]
GATES: dict[CellKind, int] = {"lstm": 4, "gru": 3}


class Weights(NamedTuple):
    """One layer in one direction, as arrays, tensors or variables. `Cell.weight_shapes` gives the shapes."""

    kernel: Any
    recurrent_kernel: Any
    bias: Any
    projection: Any = None


@dataclass(frozen=True)
class Cell:
    """The kind and size of a recurrent cell."""

    kind: CellKind
    units: int
    reset_after: bool = True
    proj_size: int = 0

    @property
    def output_size(self) -> int:
        return self.proj_size or self.units

    @property
    def state_sizes(self) -> dict[str, int]:
        return {"h": self.output_size, "c": self.units} if self.kind == "lstm" else {"h": self.units}

    def weight_shapes(self, input_size: int) -> Weights:
        width = GATES[self.kind] * self.units
        return Weights(
            kernel=(input_size, width),
            recurrent_kernel=(self.output_size, width),
            bias=(2, width) if self.kind == "gru" and self.reset_after else (width,),
            projection=(self.units, self.proj_size) if self.proj_size else None,
        )

    def input_sizes(self, input_size: int, num_layers: int, directions: int) -> list[int]:
        """The input width of each layer and direction of a stack, forward before backward."""
        return [input_size] * directions + [directions * self.output_size] * directions * (num_layers - 1)


@dataclass(frozen=True)
class RecurrentSpec:
    """A stack of recurrent layers: what its weights and its state are called, and their sizes."""

    cell: Cell
    num_layers: int = 1
    directions: int = 1

    @property
    def suffixes(self) -> list[str]:
        """What tells the weights and the state of each layer and direction apart, forward before backward."""
        layers = [f"_l{index}" for index in range(self.num_layers)] if self.num_layers > 1 else [""]
        return [layer + direction for layer in layers for direction in ("", "_reverse")[: self.directions]]

    @property
    def state_sizes(self) -> dict[str, int]:
        return {part + suffix: size for suffix in self.suffixes for part, size in self.cell.state_sizes.items()}
