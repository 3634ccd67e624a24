"""Which kernel runs a layer, and why."""

import inspect
from typing import NamedTuple

import tensorflow as tf

from tfdist_rnn.kernels import cudnn, fused, reference
from tfdist_rnn.kernels.recurrence import Kernel

KERNELS: dict[str, Kernel] = {"cudnn": cudnn.run, "fused": fused.run, "reference": reference.run}
_EXPORTERS = ("keras.src.export.", "tensorflow.python.saved_model.save", "tensorflow.lite.python.")


class KernelChoice(NamedTuple):
    name: str
    reason: str


def choose(requested: str, *, obstacle: str | None, allow_cudnn: bool = True) -> KernelChoice:
    """Picks the kernel for ops that are created here and now.

    `obstacle` names what keeps the layer off the fast kernels. The layer has refused a request that it rules out.
    """
    if _tracing_an_export():
        return KernelChoice("reference", "an exported graph must run on any host")
    if requested != "auto":
        return KernelChoice(requested, "it was asked for")
    if obstacle:
        return KernelChoice("reference", f"the fast kernels cannot compute {obstacle}")
    device = computing_device()
    if device.device_type != "GPU":
        return KernelChoice("fused", f"the layer computes on a {device.device_type}")
    if not allow_cudnn:
        return KernelChoice("fused", "use_cudnn is False")
    if device.job in (None, "localhost") and not tf.test.is_built_with_cuda():
        return KernelChoice("reference", "this TensorFlow has a GPU without CUDA")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        return KernelChoice("fused", "XLA cannot compile cuDNN's op")
    return KernelChoice("cudnn", "the layer computes on a GPU")


def computing_device() -> tf.DeviceSpec:
    """The device that an op created now will run on. A GPU elsewhere in the cluster does not count."""
    device = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    if device.device_type is None:
        # The graph leaves it open, so the op goes where an eager op around the traced function would.
        with tf.init_scope():
            device = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return device if device.device_type else device.replace(device_type="CPU")


def _tracing_an_export() -> bool:
    """Keras traces `model.export` like any other call and sets no flag, so only the call stack tells."""
    if tf.executing_eagerly():
        return False
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
            return True
        frame = frame.f_back
    return False
