"""Names for a model's layers and weights that do not depend on what else the process has built."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras


def named_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Every layer by its path, in model order. The model itself is "", and a shared layer appears once."""
    found: dict[int, tuple[str, keras.Layer]] = {}

    def visit(path: str, layer: keras.Layer) -> None:
        if id(layer) in found:
            return
        found[id(layer)] = path, layer
        children = _children(layer)
        stems = [_without_counter(child.name, type(child).__name__) for child in children]
        for name, child in zip(_numbered(stems), children, strict=True):
            visit(join(path, name), child)

    visit("", model)
    return dict(found.values())


def named_weights(model: keras.Layer) -> dict[str, keras.Variable]:
    """Every weight by its layer's path and its own name, such as "dense/kernel"."""
    found: dict[int, tuple[str, keras.Variable]] = {}
    for path, layer in named_layers(model).items():
        inherited = {id(weight) for child in _children(layer) for weight in child.weights}
        own = [weight for weight in layer.weights if id(weight) not in inherited]
        for name, weight in zip(_numbered(_without_counter(each.name, "variable") for each in own), own, strict=True):
            found.setdefault(id(weight), (join(path, name), weight))
    return dict(found.values())


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def _children(layer: keras.Layer) -> list[Any]:
    if isinstance(layer, keras.Model):
        children = layer.layers
    else:  # Keras lists a plain layer's sublayers only in private.
        children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not isinstance(child, keras.layers.InputLayer)]


def _without_counter(name: str, class_name: str) -> str:
    """The 7 in "dense_7" is Keras's count of the `Dense` layers in this process; "stage_7" is the user's own name."""
    stem = re.sub(r"_\d+$", "", name)
    letters = re.sub(r"^(forward|backward)_|_", "", stem)
    return stem if letters == re.sub(r"[\W_]", "", class_name).lower() else name


def _numbered(stems: Iterable[str]) -> Iterator[str]:
    """Numbers repeated names as Keras would in a new process: dense, dense_1, dense_2."""
    counts: collections.Counter[str] = collections.Counter()
    taken = set()
    for stem in stems:
        name = stem
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        yield name
