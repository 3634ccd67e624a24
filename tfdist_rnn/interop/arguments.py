"""The arguments that say how to read and write a model, and how a message names them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, get_args

from tfdist_rnn.errors import InputError, require_choice, require_count
from tfdist_rnn.weights.canonical import GATES, CellKind

Format = Literal["canonical", "keras", "saved_model", "frozen_graph", "tflite", "onnx", "torch", "tf1"]
Activation = Literal["tanh", "sigmoid", "hard_sigmoid", "relu", "linear", "softsign", "softplus", "elu", "selu"]
FORMATS, ACTIVATIONS = get_args(Format), get_args(Activation)


@dataclass(frozen=True)
class Hints:
    """What a file may not record. `load_rnn` describes the fields."""

    cell: CellKind | None = None
    units: int | None = None
    num_layers: int | None = None
    input_size: int | None = None
    bidirectional: bool | None = None
    forget_bias: float | None = None
    activation: Activation | None = None
    recurrent_activation: Activation | None = None
    reset_after: bool | None = None

    def __post_init__(self) -> None:
        for name in ("units", "num_layers", "input_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name, choices in (("cell", GATES), ("activation", ACTIVATIONS), ("recurrent_activation", ACTIVATIONS)):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)


@dataclass(frozen=True)
class ExportOptions:
    """`export` describes the fields. Running a graph takes the last two as well."""

    to: Format | None
    with_state: bool
    signature: str | None
    graph_outputs: str | Sequence[str] | None

    def __post_init__(self) -> None:
        if self.with_state and self.to != "keras":
            raise InputError(
                f"{argument('with_state')} is for {argument('to', 'keras')}. SavedModel, TFLite and ONNX exports "
                "always have the state."
            )

    @property
    def output_nodes(self) -> list[str]:
        names = self.graph_outputs or []
        return [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]

    def require_graph(self, has_graph: bool) -> None:
        if (self.signature or self.graph_outputs) and not has_graph:
            names = f"{argument('signature')} and {argument('graph_outputs')}"
            raise InputError(f"{names} are for running or repairing a whole TensorFlow graph.")


_spelling = ContextVar[Callable[[str, object], str] | None]("spelling", default=None)


def argument(name: str, value: object = None) -> str:
    """An argument, alone or with a value, as the caller would write it."""
    if spell := _spelling.get():
        return spell(name, value)
    return name if value is None else f"{name}={value!r}"


@contextlib.contextmanager
def spelled_by(spell: Callable[[str, object], str]) -> Iterator[None]:
    """For a caller whose user gives the same arguments in another syntax than Python's."""
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)
