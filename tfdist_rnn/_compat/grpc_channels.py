"""The options of TensorFlow's gRPC channels, which it reads from the environment once, for its first channel."""

import os

import tensorflow as tf

_OPTIONS = "TF_GRPC_DEFAULT_OPTIONS"
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def bypass_http_proxy(own_address: str) -> None:
    """Makes the process's channels connect directly. The variable that says so is set only during this call."""
    if not any(map(os.environ.get, _PROXY_VARIABLES)):
        return
    before = os.environ.get(_OPTIONS)
    os.environ[_OPTIONS] = ",".join(filter(None, [before, "grpc.enable_http_proxy=0"]))
    try:
        # A session makes its channel at once, and connects only when it first runs.
        tf.compat.v1.Session(f"grpc://{own_address}", tf.Graph(), tf.compat.v1.ConfigProto()).close()
    finally:
        if before is None:
            del os.environ[_OPTIONS]
        else:
            os.environ[_OPTIONS] = before
