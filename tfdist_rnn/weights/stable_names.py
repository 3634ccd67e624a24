"""Names for sibling layers or weights that do not depend on what else the process has built."""

import re
from collections.abc import Iterable


def stable_names(siblings: Iterable[tuple[str, str]]) -> list[str]:
    """Renumbers `(name, class name)` pairs as Keras would in a new process: dense, dense_1, dense_2."""
    names: list[str] = []
    for name, class_name in siblings:
        # The 7 in "dense_7" is Keras's count of `Dense` layers; "stage_7" is the user's own name.
        stem = re.sub(r"_\d+$", "", name)
        if re.sub(r"^(forward|backward)_|_", "", stem) != re.sub(r"[\W_]", "", class_name).lower():
            stem = name
        candidate, count = stem, 0
        while candidate in names:
            count += 1
            candidate = f"{stem}_{count}"
        names.append(candidate)
    return names
