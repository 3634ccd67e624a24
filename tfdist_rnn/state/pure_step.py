"""Any Keras model, with its stateful layers, as a function: `(inputs, state, reset) -> (outputs, state)`."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat.shadowing import shadowed_in_replica
from tfdist_rnn.errors import InputError
from tfdist_rnn.layers import context, stock_in_step
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.layers.recurrent import Recurrent
from tfdist_rnn.shapes import dimension
from tfdist_rnn.state.stateful_layers import StatefulLayer, stateful_layers

# Keyed by layer path and part, such as "cudnn_lstm/h_l0". Each tensor is [streams, ...], and zeros start a stream.
ModelState = dict[str, tf.Tensor]


class PureStep:
    """Training, evaluation, prediction and export all call this. They differ in who keeps the state between calls."""

    def __init__(self, model: keras.Layer, seed: int = 0) -> None:
        self.model = model
        self.seed = seed
        self.layers = named_layers(model)
        self.recurrent = {path: layer for path, layer in self.layers.items() if isinstance(layer, Recurrent)}

    @functools.cached_property
    def stateful(self) -> dict[str, StatefulLayer]:
        """Ours and stock ones, by path. Found on first use, since it may take a call of the model to show them."""
        return stateful_layers(self.layers)

    @functools.cached_property
    def state_specs(self) -> dict[str, tf.TensorSpec]:
        specs: dict[str, tf.TensorSpec] = {}
        for each in self.stateful.values():
            specs |= each.specs | ({each.flag: tf.TensorSpec([None, 1])} if each.flag else {})
        return specs

    def zero_state(self, rows: int | tf.Tensor) -> ModelState:
        return {name: tf.zeros([rows, *spec.shape[1:]], spec.dtype) for name, spec in self.state_specs.items()}

    def named_state(self, given: Any, rows: int | None) -> ModelState:
        """Checks a state and keys it by name.

        `given` is keyed so already, or maps each stateful layer's path to a state in either of the layouts that its
        `initial_state` takes. With one stateful layer, it may be that state alone. Without a flag that says otherwise,
        it is the state of streams that have started.
        """
        if not isinstance(given, Mapping):
            given = dict.fromkeys(self.stateful, given) if len(self.stateful) == 1 else {"a list": given}
        flags = {each.flag: given.get(each.flag) for each in self.stateful.values() if each.flag}
        if set(given) | set(flags) == set(self.state_specs):
            given = {path: [given[name] for name in each.specs] for path, each in self.stateful.items()}
        if set(given) != set(self.stateful):
            raise InputError(
                f"The state must be a dict keyed by {list(self.state_specs)} or by the stateful layers "
                f"{list(self.stateful)}; got {list(given)}."
            )
        state: ModelState = {}
        for path, each in self.stateful.items():
            parts = each.checked(given[path], rows)
            state |= zip(each.specs, parts, strict=True)
            if each.flag:
                state[each.flag] = _checked_flag(each.flag, flags[each.flag], dimension(parts[0], 0))
        return state

    def __call__(
        self,
        inputs: Any,
        state: ModelState,
        reset: tf.Tensor | None = None,
        *,
        mask: tf.Tensor | None = None,
        training: bool = False,
        cursor: int | tf.Tensor | None = None,
        streams: tf.Tensor | None = None,
        needs_gradient: bool = True,
        weight_gradients_only: bool = False,
        may_be_saved: bool = False,
        call: Callable[[], Any] | None = None,
    ) -> tuple[Any, ModelState]:
        """`StateManager.step` describes the arguments, and `StepContext` the three after `streams`.

        `call` runs in place of the model. It may call the model or its layers any number of times.
        """
        if reset is not None:
            state = reset_rows(state, reset)
        if streams is None:
            streams = tf.range(dimension(tf.convert_to_tensor(keras.tree.flatten(inputs)[0]), 0))
        step = context.StepContext(
            state={id(each.layer): tuple(state[name] for name in each.specs) for each in self.stateful.values()},
            started={id(each.layer): state[each.flag] for each in self.stateful.values() if each.flag},
            positions={id(layer): position for position, layer in enumerate(self.layers.values())},
            seed=self.seed,
            cursor=None if cursor is None else tf.cast(cursor, tf.int64),
            streams=tf.cast(streams, tf.int64),
            mask=None if mask is None else tf.cast(mask, tf.bool),
            needs_gradient=needs_gradient,
            weight_gradients_only=weight_gradients_only,
            may_be_saved=may_be_saved,
        )
        stock = [each.layer for each in self.stateful.values() if not isinstance(each.layer, Recurrent)]
        shadows = [shadow for layer in stock for shadow in stock_in_step.shadows_for(layer, step)]
        with context.opened(step), shadowed_in_replica(shadows) if shadows else contextlib.nullcontext():
            outputs = call() if call else self.model(inputs, training=training)
        return outputs, {name: tf.ensure_shape(part, state[name].shape) for name, part in self._state_of(step).items()}

    def _state_of(self, step: context.StepContext) -> ModelState:
        state: ModelState = {}
        for each in self.stateful.values():
            state |= zip(each.specs, step.state[id(each.layer)], strict=True)
            if each.flag:
                started = step.started[id(each.layer)]
                state[each.flag] = tf.ones_like(started) if id(each.layer) in step.advanced else started
        return state


def _checked_flag(name: str, given: Any, rows: int | tf.Tensor) -> tf.Tensor:
    flag = tf.ones([rows, 1]) if given is None else tf.cast(given, tf.float32)
    wanted = (rows if isinstance(rows, int) else None, 1)
    if not flag.shape.is_compatible_with(wanted):
        raise InputError(f"The state's {name} has shape {tuple(flag.shape)}. It must be {wanted}.")
    return flag


def reset_rows(state: ModelState, reset: Any) -> ModelState:
    """Zeroes the rows where `reset`, `[rows]`, is true."""
    reset = tf.cast(reset, tf.bool)
    for part in state.values():
        if not reset.shape.is_compatible_with(part.shape[:1]):
            raise InputError(
                f"reset has shape {tuple(reset.shape)}; it needs one flag per row: {tuple(part.shape[:1])}."
            )
    return {
        name: context.where_leading(~reset, tf.convert_to_tensor(part), tf.zeros([], part.dtype))
        for name, part in state.items()
    }
