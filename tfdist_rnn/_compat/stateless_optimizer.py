"""`optimizer.apply` as a pure function, which Keras offers on every backend but TensorFlow."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import stateless_scope
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tfdist_rnn._compat.optimizers import innermost
from tfdist_rnn._compat.shadowing import shadowed


@contextlib.contextmanager
def without_side_effects(optimizer: keras.Optimizer, rate: tf.Tensor) -> Iterator[None]:
    """Lets `optimizer.apply` work in a `keras.StatelessScope`, at the given rate. No other optimizer is affected."""
    with contextlib.ExitStack() as stack:
        for each in {optimizer, innermost(optimizer)}:
            methods: dict[str, Any] = {name: types.MethodType(code, each) for name, code in _pure_methods(type(each))}
            methods["_var_key"] = lambda variable: variable._value._unique_id
            stack.enter_context(shadowed(each, **methods, _get_current_learning_rate=lambda: rate))
        yield


def _pure_methods(kind: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Keras's own logic in place of what its TensorFlow backend adds for `tf.distribute`, and without branches."""
    for name in dir(kind):
        method = own = getattr(kind, name)
        if not isinstance(own, types.FunctionType):
            continue
        if own is vars(TFOptimizer).get(name):
            method = vars(BaseOptimizer).get(name, own)
        if "cond" in method.__code__.co_names:
            # A copy of the method that finds our `cond`. Keras calls `ops.cond`, and from 3.16 `backend.ops.cond`.
            names = method.__globals__
            names = names | {key: _WithOurCond(names[key]) for key in ("ops", "backend") if key in names}
            method = types.FunctionType(method.__code__, names, name, method.__defaults__, method.__closure__)
        if method is not own:
            yield name, method


class _WithOurCond:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = _both_branches if name == "cond" else getattr(self._module, name)
        return _WithOurCond(self._module.ops) if name == "ops" else found


def _both_branches(condition: tf.Tensor, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """A `cond` between two sets of assignments, as a choice of values, since members may take different branches."""
    scope = stateless_scope.get_stateless_scope()
    before, outcomes = scope.state_mapping, []
    for branch in (if_true, if_false):
        scope.state_mapping = dict(before)
        branch()
        outcomes.append(scope.state_mapping)
    first, second = outcomes
    scope.state_mapping = {
        key: first[key] if first[key] is second[key] else tf.where(condition, first[key], second[key]) for key in before
    }
