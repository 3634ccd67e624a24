"""Changes how one object behaves while a graph is traced. No class or module is ever patched."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def shadowed(target: object, **values: object) -> Iterator[None]:
    """Sets attributes of `target` for the block, unseen by Keras's attribute tracking.

    Each must exist already, so that a name which a new version has moved is an error, and not silently ignored.
    """
    if missing := [name for name in values if not hasattr(target, name)]:
        raise AttributeError(
            f"{type(target).__name__} has no {missing[0]} in this version of Keras or TensorFlow, and tfdist_rnn "
            "needs it. Use versions that tfdist_rnn's README lists."
        )
    attributes = vars(target)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)
