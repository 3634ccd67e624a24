"""Every private Keras name that the bank depends on, beyond those that all training does."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import global_state, stateless_scope
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tfdist_rnn.checkpoint.variables import innermost
from tfdist_rnn.training.keras_internals import overridden


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Layers get the names that they would get in a new process, so that equal models have equal configs."""
    previous = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", collections.defaultdict(int))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", previous)


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    return list(layer._seed_generators)


def schedule_of(optimizer: keras.Optimizer) -> Callable[[int], Any] | None:
    """The learning rate as a function of the step, unless it is constant."""
    rate = innermost(optimizer)._learning_rate
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate
    return None if isinstance(rate, keras.Variable) else lambda _: rate()


def compiled_objects(model: keras.Model) -> list[Any]:
    """The losses and metrics that `compile` was given."""
    metrics = model._compile_metrics
    return keras.tree.flatten([model.loss, metrics and [metrics._user_metrics, metrics._user_weighted_metrics]])


@contextlib.contextmanager
def without_side_effects(optimizer: keras.Optimizer, rate: tf.Tensor) -> Iterator[None]:
    """Lets `optimizer.apply` work in a `keras.StatelessScope`, at the given rate.

    Keras's own optimizer logic can. What its TensorFlow backend adds for `tf.distribute` cannot, and is set aside.
    """
    replaced = [name for name, value in vars(TFOptimizer).items() if callable(value) and name in vars(BaseOptimizer)]
    with contextlib.ExitStack() as stack:
        for each in {optimizer, innermost(optimizer)}:
            methods: dict[str, Callable[..., Any]] = {
                name: functools.partial(getattr(BaseOptimizer, name), each)
                for name in replaced
                if getattr(type(each), name) is getattr(TFOptimizer, name)
            }
            methods["_var_key"] = lambda variable: variable._value._unique_id
            methods["_get_current_learning_rate"] = lambda: rate
            for name, method in methods.items():
                stack.enter_context(overridden(each, name, method))
        stack.enter_context(overridden(backend.ops, "cond", _both_branches))
        yield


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
