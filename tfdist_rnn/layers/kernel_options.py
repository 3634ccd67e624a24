"""What a recurrent layer's options ask of its kernel."""

import keras
import tensorflow as tf

from tfdist_rnn.errors import InputError, require_choice
from tfdist_rnn.kernels import choice


def requested_kernel(layer: keras.Layer) -> str:
    return "cudnn" if layer.kernel == "auto" and layer.use_cudnn is True else layer.kernel


def fast_kernel_obstacle(layer: keras.Layer, training: bool = True) -> str | None:
    """The option that only the reference kernel can compute, if there is one."""
    for name, standard in (("activation", "tanh"), ("recurrent_activation", "sigmoid")):
        function = getattr(layer, name)
        if function not in (getattr(keras.activations, standard), getattr(tf, standard)):
            return f"{name}={getattr(function, '__name__', function)}"
    if not getattr(layer, "reset_after", True):
        return "reset_after=False"
    if getattr(layer, "proj_size", 0):
        return "a projection"
    return "recurrent dropout" if training and layer.recurrent_dropout else None


def require_possible_kernel(layer: keras.Layer) -> None:
    require_choice("kernel", layer.kernel, ["auto", *choice.KERNELS])
    if layer.use_cudnn not in ("auto", True, False):
        raise InputError(f'use_cudnn must be "auto", True or False; got {layer.use_cudnn!r}.')
    requested, obstacle = requested_kernel(layer), fast_kernel_obstacle(layer)
    if obstacle and requested in ("cudnn", "fused"):
        raise InputError(f'The "{requested}" kernel cannot compute {obstacle}. Use kernel="auto" or "reference".')
