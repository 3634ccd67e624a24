"""A run's reports as TensorBoard scalars, in `MODEL_DIR/tensorboard/SPLIT`."""

import importlib.util
from typing import Any

import tensorflow as tf

from tfdist_rnn import storage
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.training.reporting.reports import Report


def wanted(tensorboard: bool | None) -> bool:
    """`None` means: if TensorBoard is installed."""
    installed = importlib.util.find_spec("tensorboard") is not None
    if tensorboard and not installed:
        raise InputError("TensorBoard events need its package: pip install 'tfdist-rnn[tensorboard]'")
    return installed and tensorboard is not False


class Events:
    """Without a `model_dir` it writes nothing."""

    def __init__(self, model_dir: str | None) -> None:
        self._model_dir = model_dir
        self._writers: dict[str, Any] = {}

    def add(self, report: Report) -> None:
        if self._model_dir is None:
            return
        split = report["split"]
        try:
            with tf.device("CPU:0"):
                if split not in self._writers:
                    directory = storage.join(self._model_dir, "tensorboard", split)
                    self._writers[split] = tf.summary.create_file_writer(directory)
                with self._writers[split].as_default(step=report["step"]):
                    for name, value in report.items():
                        if isinstance(value, float) and name != "epoch":
                            tf.summary.scalar(name, value)
                self._writers[split].flush()
        except tf.errors.OpError as error:  # They only repeat metrics.jsonl, so training goes on.
            logger.warning("No more TensorBoard events will be written: %s", error.message)
            self._model_dir = None
