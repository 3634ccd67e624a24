"""Names for sibling layers or weights that do not depend on what else the process has built."""

import re
from collections.abc import Iterable

_COUNTER = re.compile(r"_\d+$")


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
