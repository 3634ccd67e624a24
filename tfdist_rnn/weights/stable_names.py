"""Names for sibling layers or weights that do not depend on what else the process has built."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

_COUNTER = re.compile(r"_\d+$")
_CONVERTED = re.compile(r"((?:forward_|backward_)?(?:lstm|gru|rnn|bidirectional))(?:_\d+)?")

Value = TypeVar("Value")


def is_automatic(name: str, class_name: str) -> bool:
    """The 7 in "dense_7" is Keras's count of `Dense` layers; "stage_7" is the user's own name."""
    return re.sub(r"^(forward|backward)_|_", "", _COUNTER.sub("", name)) == re.sub(r"[\W_]", "", class_name).lower()


def stable_names(siblings: Iterable[tuple[str, str]]) -> list[str]:
    """Renumbers `(name, class name)` pairs as Keras would in a new process: dense, dense_1, dense_2."""
    names: dict[str, None] = {}
    for name, class_name in siblings:
        stem = _COUNTER.sub("", name) if is_automatic(name, class_name) else name
        candidate, count = stem, 0
        while candidate in names:
            count += 1
            candidate = f"{stem}_{count}"
        names[candidate] = None
    return list(names)


def renumbered(values: Mapping[str, Value], saved: Collection[str], wanted: Collection[str]) -> dict[str, Value]:
    """Renames `values` from the layers of the `saved` weights to those of the `wanted` ones, both in model order.

    `convert` keeps a stock layer's name, such as "gru_7", whose number depends on what else the process had built.
    """
    if set(saved) == set(wanted):
        return dict(values)
    path_of = {plain: path for path, plain in _paths_without_counts(wanted).items()}
    new_path = {path: path_of.get(plain, path) for path, plain in _paths_without_counts(saved).items()}

    def rename(name: str) -> str:
        path, _, leaf = name.rpartition("/")
        return f"{new_path.get(path) or rename(path)}/{leaf}" if path else name

    return {rename(name): value for name, value in values.items()}


def _paths_without_counts(weights: Iterable[str]) -> dict[str, str]:
    """Each layer's path, and the same with a converted layer's place among its like instead of Keras's count."""
    plain, seen = {"": ""}, collections.Counter[str]()
    for weight in weights:
        for path in itertools.accumulate(weight.split("/")[:-1], "{}/{}".format):
            if path not in plain:
                parent, _, name = path.rpartition("/")
                converted = _CONVERTED.fullmatch(name)
                stem = f"{plain[parent]}/{converted[1] if converted else name}"
                plain[path] = f"{stem}:{seen[stem]}"
                seen[stem] += 1
    return plain
