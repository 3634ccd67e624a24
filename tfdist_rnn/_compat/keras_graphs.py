"""The insides of Keras's Functional models, and how their configs differ between versions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

# Arguments that only some versions of Keras have, each with the value at which it changes nothing.
_NEUTRAL = dict.fromkeys(("quantization_config", "sliding_window", "salt", "initial", "reduction", "ragged"))
_NEUTRAL |= dict.fromkeys(("use_gate", "rms_scaling", "equal_nan"), False) | {"oov_method": "floormod"}
_NEUTRAL |= {"renorm_clipping": None, "renorm_momentum": 0.99}


def replay(model: keras.Model, inputs: Any, call: Callable[..., Any]) -> Any:
    """Computes a Functional model's outputs with `call(operation, *args, **kwargs)` in the place of each call."""
    return model._run_through_graph(inputs, operation_fn=lambda operation: functools.partial(call, operation))


def is_called_on(layer: keras.Layer, tensor: keras.KerasTensor) -> bool:
    return any(node.input_tensors[0] is tensor for node in layer._inbound_nodes)


def operation_class(module: str, name: str) -> type[keras.Operation] | None:
    """The class behind a function of `keras.ops`, as a config names it. HDF5 files record no module."""
    module = module or "keras.src.ops.numpy"
    if not module.startswith("keras.src.ops."):
        return None
    found = functools.reduce(lambda parent, part: getattr(parent, part, None), [*module.split(".")[1:], name], keras)
    return found if isinstance(found, type) and issubclass(found, keras.Operation) else None


def config_for(kind: object, config: dict[str, Any]) -> dict[str, Any]:
    """A config from any version of Keras, without the unused arguments that this version's class would reject."""
    if not isinstance(kind, type) or not kind.__module__.startswith("keras."):
        return config
    known = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    unused = [key for key, value in _NEUTRAL.items() if key in config and config[key] == value]
    if not issubclass(kind, keras.Layer):  # An operation's name and dtype are arguments in some versions only.
        unused += ["name", "dtype"]
    return {key: value for key, value in config.items() if key in known or key not in unused}
