"""Adam and SGD as one TensorFlow op per weight. Keras's dozen ops for Adam each make a pass over the weight."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat.optimizers import adam_slots
from tfdist_rnn._compat.shadowing import shadowed


def fused_updates(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """While a step is traced. Other optimizers, and subclasses with an update of their own, stay as they are."""
    own_update = type(optimizer).update_step
    if own_update is keras.optimizers.Adam.update_step and not optimizer.amsgrad:
        fused = _adam
    elif own_update is keras.optimizers.SGD.update_step and not optimizer.momentum:
        fused = _sgd
    else:
        return contextlib.nullcontext()

    def update_step(gradient: Any, variable: Any, rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            own_update(optimizer, gradient, variable, rate)
        else:
            fused(optimizer, tf.cast(gradient, variable.dtype), variable, tf.cast(rate, variable.dtype))

    return shadowed(optimizer, update_step=update_step)


def _adam(optimizer: keras.optimizers.Adam, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
    cast = functools.partial(tf.cast, dtype=variable.dtype)
    beta_1, beta_2, count = cast(optimizer.beta_1), cast(optimizer.beta_2), cast(optimizer.iterations + 1)
    momentum, velocity = adam_slots(optimizer, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=momentum.handle,
        v=velocity.handle,
        beta1_power=beta_1**count,
        beta2_power=beta_2**count,
        lr=rate,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=cast(optimizer.epsilon),
        grad=gradient,
        use_locking=True,
    )


def _sgd(optimizer: keras.optimizers.SGD, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient, use_locking=True)
