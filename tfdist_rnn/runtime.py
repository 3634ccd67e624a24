"""Imports TensorFlow for a command: with the backend that we need, and without its start-up noise."""

import contextlib
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

from tfdist_rnn.log import logger


def import_tensorflow() -> None:
    """TensorFlow stays quiet unless our logger is at debug level."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    quiet = not logger.isEnabledFor(logging.DEBUG)
    if quiet:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with quietly():
        importlib.import_module("keras")
    if quiet:
        logging.getLogger("tensorflow").setLevel(logging.CRITICAL)
        logging.getLogger("absl").setLevel(logging.ERROR)


def quietly() -> contextlib.AbstractContextManager[None]:
    """Hides what TensorFlow writes to stderr, unless our logger is at debug level."""
    return contextlib.nullcontext() if logger.isEnabledFor(logging.DEBUG) else _held_back_stderr()


@contextlib.contextmanager
def _held_back_stderr() -> Iterator[None]:
    """Some of TensorFlow's lines bypass every log setting. They are shown only if the block fails."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            original.write(held.read())
            raise
        finally:
            os.dup2(original.fileno(), 2)
