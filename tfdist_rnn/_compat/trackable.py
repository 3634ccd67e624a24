"""TensorFlow's protocol for an object that chooses what is saved of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Trackable: TypeAlias = tf.__internal__.tracking.Trackable


class SavedByValue(Trackable):
    """`tf.train.Checkpoint` saves `load(name)` for each name, and restores with `store(name, value)`.

    A SavedModel needs real variables, and takes those that `variables` gives.
    """

    def __init__(
        self,
        names: Sequence[str],
        load: Callable[[str], tf.Tensor],
        store: Callable[[str, tf.Tensor], None],
        variables: Callable[[], Mapping[str, tf.Variable]],
    ) -> None:
        self._variables_to_export = variables
        self._rows = self._track_trackable(_Values(names, load, store), "rows")

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {"rows": self._rows} if save_type == "checkpoint" else dict(self._variables_to_export())


class _Values(Trackable):
    def __init__(
        self, names: Sequence[str], load: Callable[[str], tf.Tensor], store: Callable[[str, tf.Tensor], None]
    ) -> None:
        self._names, self._load, self._store = names, load, store

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {name: self._load(name) for name in self._names}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> None:
        for name in self._names:
            self._store(name, restored[name])
