"""Lets `keras.models.load_model` find our layers after a bare `import tfdist_rnn`, which imports none of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import wrapt


@dataclass(frozen=True)
class _LayerOnDemand:
    """Holds a layer's place in Keras's registry until the real class is imported and replaces it."""

    name: str
    load: Callable[[str], Any]

    def from_config(self, config: dict[str, Any]) -> Any:
        return self.load(self.name).from_config(config)


def announce(names: Sequence[str], load: Callable[[str], Any]) -> None:
    """Registers the layers with Keras as soon as someone imports it."""

    def register(keras: Any) -> None:
        for name in names:
            keras.saving.get_custom_objects().setdefault(f"tfdist_rnn>{name}", _LayerOnDemand(name, load))

    wrapt.register_post_import_hook(register, "keras")
