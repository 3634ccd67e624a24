"""What a command cannot keep off its stderr."""

import re

import tensorflow as tf

_XLA_START_UP = re.compile(
    r"(?m)^(WARNING: All log messages before absl.*|I0000 .* (service\.cc|device_compiler\.h):.*)\n"
)


def avoidable(stderr):
    """XLA's first compilation writes four lines whatever the log level in TensorFlow 2.16, and none in 2.22."""
    return stderr if int(tf.__version__.split(".")[1]) >= 22 else _XLA_START_UP.sub("", stderr)
