"""Keras callbacks in a distributed run: every worker calls them, and all then act on one decision."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfdist_rnn.cluster.consensus import Consensus

_PATH_OF_WRITER = {
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.TensorBoard: "log_dir",
}
_COUNTERS = ("best", "wait", "best_epoch", "cooldown_counter")
_COUNTING = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau)


class Callbacks(keras.callbacks.CallbackList):
    """The workers see the same logs. Should they still differ, any may stop the run, and the chief's rate holds."""

    def __init__(
        self,
        given: Sequence[keras.callbacks.Callback],
        history: keras.callbacks.History,
        model: keras.Model,
        workers: Consensus,
        is_chief: bool,
        **params: int,
    ) -> None:
        self._workers, self._is_chief, self._any_given = workers, is_chief, bool(given)
        (self.watch_batches,) = workers.any([any(map(_watches_batches, given))])
        # Of the workers that would write one file, the chief does.
        shared = {
            kind: workers.is_same([os.fspath(getattr(each, name)) for each in given if isinstance(each, kind)])
            for kind, name in _PATH_OF_WRITER.items()
            if given
        }
        left_out = tuple(kind for kind, same in shared.items() if same and not is_chief)
        own = [each for each in given if not isinstance(each, left_out)]
        self._counting = [each for each in given if isinstance(each, _COUNTING)]
        super().__init__([*own, history], model=model, verbose=0, **params)

    def sync(self) -> None:
        """After a hook in which a callback may have stopped training or changed the learning rate."""
        if not self._any_given:
            return
        rate = self.model.optimizer.learning_rate
        own = np.array([rate.numpy() if isinstance(rate, keras.Variable) else 0], np.float32)
        bits = np.unpackbits(own.view(np.uint8)).astype(bool) & self._is_chief
        self.model.stop_training, *agreed = self._workers.any([bool(self.model.stop_training), *bits.tolist()])
        (chiefs,) = np.packbits(agreed).view(np.float32)
        if chiefs != own[0]:
            rate.assign(chiefs)

    def counters(self) -> list[dict[str, Any]]:
        """As JSON: what early stopping and the plateau rule have counted, which Keras forgets when a run begins."""
        return [
            {"class": type(each).__name__, "monitor": each.monitor}
            | {name: np.asarray(getattr(each, name)).tolist() for name in _COUNTERS if hasattr(each, name)}
            for each in self._counting
        ]

    def resume(
        self, counters: list[dict[str, Any]], weights_with_loss: Callable[[float], list[np.ndarray] | None]
    ) -> None:
        """`weights_with_loss` gives the saved weights that had a validation loss, or None."""
        for callback, saved in zip(self._counting, counters, strict=False):
            if (saved["class"], saved["monitor"]) != (type(callback).__name__, callback.monitor):
                continue
            if getattr(callback, "restore_best_weights", False):
                callback.best_weights = weights_with_loss(saved["best"])
                if callback.best_weights is None:
                    continue  # It must not promise a best epoch whose weights are gone.
            for name in set(_COUNTERS) & set(saved):
                setattr(callback, name, saved[name])


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in hooks
    )
