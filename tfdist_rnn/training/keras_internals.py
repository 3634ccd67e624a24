"""Every private Keras and TensorFlow name that training depends on, so that an upgrade has one place to look."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfdist_rnn.checkpoint.variables import innermost


class CompiledLoss(NamedTuple):
    path: tuple[Any, ...]  # The keys that lead to its output.
    loss: keras.Loss
    weight: float
    name: str


def compiled_losses(model: keras.Model, targets: Any, outputs: Any) -> list[CompiledLoss]:
    """What `compile(loss=..., loss_weights=...)` means for these outputs, by Keras's own rules."""
    given = model._compile_loss
    resolved = type(given)(given._user_loss, given._user_loss_weights, output_names=given.output_names)
    resolved.build(targets, outputs)
    return [
        CompiledLoss(path, loss, 1.0 if weight is None else weight, name)
        for path, loss, weight, name in resolved._flat_losses
    ]


def compiled_metrics(model: keras.Model, targets: Any, outputs: Any) -> tuple[keras.Metric | None, keras.Metric | None]:
    """`metrics` and `weighted_metrics`, each as one metric. Both take weights, which is how padding is left out."""
    given = model._compile_metrics

    def resolve(metrics: Any) -> keras.Metric | None:
        if not metrics:
            return None
        resolved = type(given)(metrics=None, weighted_metrics=metrics, output_names=given.output_names)
        resolved.build(targets, outputs)
        return resolved

    return (None, None) if given is None else (resolve(given._user_metrics), resolve(given._user_weighted_metrics))


def build_own_metrics(model: keras.Model, targets: Any, outputs: Any) -> None:
    """A callback asks `model.metrics` whether the one that it watches should rise or fall."""
    if model._compile_metrics is not None and not model._compile_metrics.built:
        with model.distribute_strategy.scope():
            model._compile_metrics.build(targets, outputs)


def function_of(loss: keras.Loss) -> tuple[Any, dict[str, Any]]:
    """The function that a stock loss object calls, and its options. None for a loss with a `call` of its own."""
    if type(loss).call is not keras.losses.SparseCategoricalCrossentropy.call:
        return None, {}
    return loss.fn, dict(loss._fn_kwargs)


def logits_of(output: tf.Tensor) -> tf.Tensor | None:
    """What Keras's softmax activation made `output` from. Its losses read that, not the output."""
    return getattr(output, "_keras_logits", None)


def adam_slots(optimizer: keras.optimizers.Adam, variable: tf.Variable) -> tuple[tf.Variable, tf.Variable]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index].value, optimizer._velocities[index].value


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    tensor = tf.identity(tensor)
    tensor._keras_mask = mask
    return tensor


@contextlib.contextmanager
def overridden(target: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute of one object while a graph is traced, unseen by Keras's attribute tracking."""
    attributes = vars(target)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


@contextlib.contextmanager
def gradients_already_reduced(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Stops `optimizer.apply` from reducing. Keras clips first and reduces second, which is the wrong way round."""
    inner = innermost(optimizer)
    apply_gradients = inner._backend_apply_gradients

    def apply_within_replica(*arguments: Any) -> None:
        with overridden(strategy.extended, "_use_merge_call", lambda: False):
            apply_gradients(*arguments)

    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(inner, "_all_reduce_sum_gradients", list))
        if inner.gradient_accumulation_steps:
            # Keras accumulates under a `tf.cond`, inside which replicas cannot meet. They have no need to.
            stack.enter_context(overridden(inner, "_backend_apply_gradients", apply_within_replica))
        yield


@contextlib.contextmanager
def counts_given(optimizer: keras.Optimizer, step: tf.Tensor, updates: tf.Tensor) -> Iterator[None]:
    """Has the schedule read `step`, and all else read `updates`. Keras's own counter loses increments to races."""
    schedule = optimizer._learning_rate
    count = tf.identity(updates)
    count.assign_add = lambda _: None
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(optimizer, "_iterations", count))
        if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            stack.enter_context(overridden(optimizer, "_get_current_learning_rate", lambda: schedule(step)))
        yield


def loss_scale_raised_once(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Keras raises the scale in each replica, inside a branch, where a parameter server's variable cannot be set."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return contextlib.nullcontext()

    def raise_scale() -> None:
        optimizer.step_counter.assign(0)
        optimizer.dynamic_scale.assign(2 * optimizer.dynamic_scale)

    def count_step() -> None:
        optimizer.step_counter.assign_add(1)

    def on_finite(gradients: list[tf.Tensor], variables: list[Any]) -> None:
        optimizer.inner_optimizer.apply(optimizer._unscale_grads(gradients, variables), variables)
        tf.distribute.get_replica_context().merge_call(
            lambda _: tf.cond(optimizer.step_counter + 1 >= optimizer.dynamic_growth_steps, raise_scale, count_step)
        )

    return overridden(optimizer, "_stateful_handle_finite_grads", on_finite)


def clipping_replaced(optimizer: keras.Optimizer, clip: Any) -> contextlib.AbstractContextManager[None]:
    return overridden(optimizer, "_clip_gradients", clip)


def worker_count(strategy: tf.distribute.ParameterServerStrategy) -> int:
    return strategy._num_workers
