"""What every reader makes of a file: its layers in model order, and whatever else it says of the model."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import natsort
import numpy as np

from tfdist_rnn.errors import CheckpointError, Error, InputError
from tfdist_rnn.interop.arguments import Hints
from tfdist_rnn.interop.failures import first_line
from tfdist_rnn.interop.stored import OtherLayer, Rnn, Tensor, Tensors, is_parameter, is_weight
from tfdist_rnn.log import logger

if TYPE_CHECKING:
    from tfdist_rnn.interop.graphs.graph import Graph
    from tfdist_rnn.interop.probing.samples import GraphRun

# For those who take a `ModelFile` apart.
__all__ = ["OtherLayer", "Rnn", "Tensor", "Tensors", "first_line", "is_weight"]

MODELS = ("Sequential", "Functional", "Model")
natural_key = natsort.natsort_keygen()  # Sorts stage_9 before stage_10.


class Witness(NamedTuple):
    """Inputs of a whole model, and the outputs that the source's graph gave for them: NaN where it kept none."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class ModelDescription(NamedTuple):
    """A Keras model that is described in another file than its weights are in."""

    path: Path
    config: dict[str, Any]


@dataclass(kw_only=True)
class ModelFile:
    """An open checkpoint. `resources` holds its files until `opened` ends."""

    path: Path
    hints: Hints
    resources: contextlib.ExitStack
    quick: bool = False  # Whether a large checkpoint of ours may be opened without verifying its checksums.
    format: str = ""
    layers: list[Rnn | OtherLayer] = field(default_factory=list)
    second_copy: list[Rnn] = field(default_factory=list)  # Such as averaged weights; chosen only by whole path.
    ordered: bool = True  # False where the file keeps its tensors by name alone.
    unreadable: dict[str, str] = field(default_factory=dict)  # Recurrent layers that cannot be used, and why.
    assumptions: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None  # The Keras model, as any version of Keras describes it.
    description: ModelDescription | None = None  # Where `config` is from, if not from the file itself.
    unused_descriptions: list[str] = field(default_factory=list)  # Why those beside the weights are not used.
    by_order: bool = False  # Whether the description names its layers otherwise than the weights do.
    companions: list[Path] = field(default_factory=list)  # Other files that are read.
    keras2: bool = False
    graph: "Graph | None" = None
    onnx: Any = None  # An `onnx_nodes.OnnxModel`.
    # Runs either graph to learn what the recurrent layers compute. Returns the run, and the layers that are not in it.
    observe: "Callable[[], tuple[GraphRun | None, list[Rnn]]] | None" = None
    unused: list[str] = field(default_factory=list)  # Weights that the model which was built has no place for.
    witness: Witness | None = None
    live: Callable[[], Any] | None = None  # Gives an `assembly.Loaded` of a live model that `config` cannot rebuild.
    part_of: "ModelFile | None" = None  # The whole file, after `only`.
    fetch: Callable[[Path], None] = lambda _: None  # Downloads a file beside a remote one.
    step: int = 0
    adam: dict[str, float] = field(default_factory=dict)  # The optimizer's arguments, as far as recorded.
    adam_steps: int = 0
    loss: Any = None  # As Keras describes it.
    metadata: dict[str, Any] = field(default_factory=dict)
    custom_objects: Mapping[str, Any] = field(default_factory=dict)  # The caller's own classes and functions.
    lambdas: Mapping[str, Any] = field(default_factory=dict)  # Copies of a live model's `Lambda` layers, by path.
    title: str = ""  # What messages call a live model, in the place of the path of its temporary copy.
    remote_path: str = ""  # Where `path` was downloaded from, if it was.

    def __str__(self) -> str:
        return self.title or self.origin

    @property
    def origin(self) -> str:
        return self.remote_path or str(self.path)

    @property
    def origins(self) -> list[str]:
        """With the files beside it that are read."""
        folder = self.origin.rpartition("/")[0] or "."
        return [self.origin, *(f"{folder}/{each.relative_to(self.path.parent)}" for each in self.companions)]

    @property
    def describes_layers(self) -> bool:
        """Not so for a subclassed model, whose description is only its arguments."""
        inner = (self.config or {}).get("config")
        has_layers = isinstance(inner, list) or (isinstance(inner, dict) and "layers" in inner)
        return has_layers and (self.config or {}).get("class_name") in MODELS

    @property
    def outside_model(self) -> list[str]:
        """What `predict` does to the data of one of our runs, and its network does not, in words."""
        note = self.metadata.get("outside_model") if isinstance(self.metadata, dict) else None
        return [str(note)] if note else []

    @property
    def rnns(self) -> list[Rnn]:
        return [layer for layer in self.layers if isinstance(layer, Rnn)]

    @property
    def other_layers(self) -> list[OtherLayer]:
        return [layer for layer in self.layers if isinstance(layer, OtherLayer)]

    @property
    def other_tensors(self) -> list[Tensor]:
        return [tensor for layer in self.other_layers for tensor in layer.tensors.values()]

    @property
    def other_weights(self) -> list[Tensor]:
        """`other_tensors` without counters and seeds."""
        return list(filter(is_parameter, self.other_tensors))

    @property
    def has_moments(self) -> bool:
        return any(rnn.has_moments for rnn in self.rnns) or any(tensor.moments for tensor in self.other_tensors)

    def log_assumptions(self) -> None:
        """Each is logged once."""
        while self.assumptions:
            logger.warning("%s", self.assumptions.pop(0))

    def only(self, names: str | Sequence[str] | None) -> "ModelFile":
        """As if the file held nothing but these recurrent layers, in this order. Without names, all of the file."""
        if not names:
            return self
        part = dataclasses.replace(self, layers=[*self.select(names)], ordered=True, format="", part_of=self)
        part.config, part.graph, part.onnx, part.unreadable = None, None, None, {}
        return part

    def ask_the_graph(self) -> None:
        """What a file does not record of a layer, its graph may show. If it cannot be run, the assumptions stand."""
        if self.observe and any(rnn.unknown for rnn in self.rnns):
            with contextlib.suppress(Error):
                self.observe()

    def select(self, names: str | Sequence[str] = "all") -> list[Rnn]:
        """The recurrent layers of these names. A name may also be the end of a path, or a scope around layers."""
        if names == "all":
            for name in self.unreadable:
                raise self._cannot_use(name)
            if not self.rnns:
                raise CheckpointError(f"{self} holds no LSTM or GRU layer. `restore` alone lists what it holds.")
            found = self.rnns
        else:
            if isinstance(names, str):
                names = [names] if any(names == rnn.name for rnn in self.rnns) else names.split(",")
            found = [rnn for name in names for rnn in self._named(name.strip())]
        self.ask_the_graph()
        return found

    def _named(self, name: str) -> list[Rnn]:
        for path in self.unreadable:
            if path == name or path.endswith((f"/{name}", f".{name}")):
                raise self._cannot_use(path)
        found = [rnn for rnn in (*self.rnns, *self.second_copy) if rnn.path == name] or [
            rnn for rnn in self.rnns if rnn.path.endswith((f"/{name}", f".{name}"))
        ]
        if len(found) > 1:
            raise InputError(f"{name!r} could be {' or '.join(rnn.path for rnn in found)}. Give the whole name.")
        found = found or [rnn for rnn in self.rnns if rnn.path.startswith((f"{name}/", f"{name}."))]
        if not found:
            known = ", ".join([*(rnn.name for rnn in self.rnns), *self.unreadable]) or "none"
            raise InputError(f"{self} has no recurrent layer named {name!r}. It has: {known}.")
        return found

    def _cannot_use(self, name: str) -> CheckpointError:
        return CheckpointError(f"The layer {name} of {self} cannot be used: {self.unreadable[name]}.")
