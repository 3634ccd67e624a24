"""Saves and restores a live model, its optimizer and its streams' state."""

import contextlib
import json
import weakref
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn import storage
from tfdist_rnn.checkpoint import variables
from tfdist_rnn.checkpoint.format import CURSOR, Arrays, Checkpoint
from tfdist_rnn.checkpoint.lock import locked
from tfdist_rnn.checkpoint.store import Store, open_checkpoint
from tfdist_rnn.errors import CheckpointError, InputError, NonFiniteLossError, require_count
from tfdist_rnn.layers.naming import join, named_layers
from tfdist_rnn.log import logger
from tfdist_rnn.state.host_state import HostState
from tfdist_rnn.state.manager import StateManager, strategy_of


class CheckpointHandler(keras.callbacks.Callback):
    """Canonical checkpoints in `model_dir`, from a hand-written loop or as a callback of `model.fit`.

    Used in a `with` block it holds the directory throughout; otherwise during each save. As a callback it restores
    when `fit` begins, skips the epochs already done, and saves after each epoch.

    Args:
        model_dir: A local directory, or any path that `tf.io.gfile` can write.
        model: A built Keras model. A callback gets it from `fit`.
        state: The `StateManager` of a hand-written loop. Without one, the layers' own state is saved.
        optimizer: By default, the one that the model was compiled with.
        keep: How many of the last checkpoints to keep, besides the one with the lowest validation loss.
    """

    def __init__(
        self,
        model_dir: storage.PathLike,
        model: keras.Layer | None = None,
        *,
        state: StateManager | HostState | None = None,
        optimizer: keras.Optimizer | None = None,
        keep: int = 3,
    ) -> None:
        super().__init__()
        self.set_model(model)
        self._store = Store(model_dir)
        self._state = state
        self._given_optimizer = optimizer
        self._keep = require_count("keep", keep)
        self._held: contextlib.ExitStack | None = None
        if model is not None and self._optimizer is not None:
            _configured_rate(self._optimizer)

    def __enter__(self) -> Self:
        held = contextlib.ExitStack()
        held.enter_context(self._lock())
        self._held = held
        return self

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None

    def latest(self) -> str | None:
        """The path of the newest checkpoint that is not damaged."""
        return self._store.latest()

    def best(self) -> str | None:
        """The path of the checkpoint with the lowest `valid_loss`."""
        return self._store.best()

    def save(
        self, step: int, *, valid_loss: float | None = None, metadata: Mapping[str, Any] | None = None
    ) -> str | None:
        """Writes a checkpoint and returns its path. `metadata` is anything that JSON can hold.

        Every worker of a cluster must call it. One writes, and the others get `None`.
        """
        return self._save(step, valid_loss, {"metadata": metadata})

    def restore(self, path: storage.PathLike | None = None) -> Checkpoint | None:
        """Loads the latest good checkpoint, or the one at `path`, and returns it for its `step` and `metadata`.

        Returns `None` where the directory has no checkpoint yet. If it raises, nothing has been changed.
        """
        checkpoint = self._store.read_latest() if path is None else open_checkpoint(path)
        if checkpoint is not None:
            self._apply(checkpoint)
        return checkpoint

    # As a Keras callback

    def on_train_begin(self, logs: Any = None) -> None:
        if self._optimizer is not None:
            _configured_rate(self._optimizer)
        if not self.model.built and self.latest():
            raise InputError("To resume, the model must be built before `fit`: give it a keras.Input.")
        checkpoint = self.restore()
        if checkpoint is not None and "epoch" in checkpoint.details:
            self.model._initial_epoch = checkpoint.details["epoch"]  # As keras.callbacks.BackupAndRestore does.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save(int(np.asarray(self.model.optimizer.iterations)), (logs or {}).get("val_loss"), {"epoch": epoch + 1})

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None

    # Saving

    @property
    def _optimizer(self) -> keras.Optimizer | None:
        return self._given_optimizer or getattr(self.model, "optimizer", None)

    @property
    def _writes(self) -> bool:
        return self.model is None or writes_files(strategy_of(self.model))

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return locked(self._store.model_dir) if self._writes and self._held is None else contextlib.nullcontext()

    def _require_model(self) -> None:
        if self.model is None or not self.model.built:
            raise InputError("CheckpointHandler needs a built model: pass `model`, and give it a keras.Input.")

    def _optimizer_parts(self) -> variables.Parts:
        if self._optimizer is None:
            return {}
        variables.build_optimizer(self.model, self._optimizer, strategy_of(self.model))
        return variables.optimizer_parts(self.model, self._optimizer)

    def _save(self, step: int, valid_loss: float | None, details: dict[str, Any]) -> str | None:
        self._require_model()
        checkpoint = Checkpoint(
            step=require_count("step", step, minimum=0),
            weights=variables.read(variables.weight_parts(self.model)),
            optimizer=variables.read(self._optimizer_parts()),
            state=self._gather_state(),
            details={
                "valid_loss": float(valid_loss) if valid_loss is not None and np.isfinite(valid_loss) else None,
                "optimizer": _describe(self._optimizer),
                **details,
                "model": _config_of(self.model),
            },
        )
        for name, array in (checkpoint.weights | checkpoint.optimizer).items():
            if not np.isfinite(array).all():
                raise NonFiniteLossError(
                    f"Step {step} is not saved, because {name} is not finite: training has diverged. Earlier "
                    "checkpoints are kept. Lower the learning rate or clip the gradients."
                )
        require_json(checkpoint.details)
        if not self._writes:
            return None
        with self._lock():
            return self._store.add(checkpoint, self._keep)

    def _carrying_layers(self) -> dict[str, keras.Layer]:
        return {path: layer for path, layer in named_layers(self.model).items() if getattr(layer, "_carried", None)}

    def _gather_state(self) -> Arrays:
        if self._state is not None:
            return self._state.gather() | {CURSOR: np.full(self._state.batch_size, self._state.cursor, np.int64)}
        return {
            join(path, name): part.numpy()
            for path, layer in self._carrying_layers().items()
            for name, part in zip(layer._state_sizes(), layer._carried.read(training=True), strict=True)
            if len(part)
        }

    # Restoring

    def _apply(self, checkpoint: Checkpoint) -> None:
        self._require_model()
        weights = variables.weight_parts(self.model)
        variables.require_same_shapes(variables.shapes(weights), checkpoint.weights, checkpoint.path)
        self._restore_state(checkpoint)
        variables.assign(weights, checkpoint.weights)
        self._restore_optimizer(checkpoint)

    def _restore_state(self, checkpoint: Checkpoint) -> None:
        state = {name: part for name, part in checkpoint.state.items() if name != CURSOR}
        if self._state is None:
            for path, layer in self._carrying_layers().items():
                parts = [state.get(join(path, name)) for name in layer._state_sizes()]
                if all(part is not None for part in parts):
                    layer._carried.write(tuple(parts), training=True)
                else:
                    layer.reset_state()
            return
        streams = {len(part) for part in checkpoint.state.values()} - {self._state.batch_size}
        if streams:
            raise CheckpointError(
                f"The checkpoint {checkpoint.path} holds {streams.pop()} streams, and this run has "
                f"{self._state.batch_size}. Use the same batch size, or another model directory."
            )
        if state:
            wanted = {name: part.shape for name, part in self._state.zero_state().items()}
            variables.require_same_shapes(wanted, state, checkpoint.path)
        self._state.scatter(state or self._state.zero_state())
        self._state.cursor = int(checkpoint.state[CURSOR].min()) if CURSOR in checkpoint.state else checkpoint.step

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        parts = self._optimizer_parts()
        saved, wanted = checkpoint.details.get("optimizer") or {}, _describe(self._optimizer) or {}
        # Two optimizers may mean different things by one slot name.
        available = checkpoint.optimizer if saved.get("class") == wanted.get("class") else {}
        shapes = variables.shapes(parts)
        found = {
            name: each for name, each in parts.items() if name in available and available[name].shape == shapes[name]
        }
        if saved.get("learning_rate") != wanted.get("learning_rate"):
            # Asked for anew, the rate wins. Otherwise the saved one does, since a callback may have lowered it.
            found.pop("learning_rate", None)
        variables.assign(found, checkpoint.optimizer)
        fresh = [name for name in parts if name not in found and name != "learning_rate"]
        if fresh:
            logger.warning(
                "The checkpoint has no optimizer values for %s%s, so they start afresh (it was saved with %s).",
                ", ".join(fresh[:4]),
                f" and {len(fresh) - 4} more" if len(fresh) > 4 else "",
                saved.get("class", "no optimizer"),
            )


def require_json(metadata: Any) -> Any:
    try:
        json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise InputError(f"Checkpoint metadata must be plain JSON values: {error}.") from error
    return metadata


def writes_files(strategy: tf.distribute.Strategy) -> bool:
    """Of the workers that train in step, all take part in a save and one writes."""
    return not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) or strategy.extended.should_checkpoint


_configured_rates: "weakref.WeakKeyDictionary[keras.Optimizer, float | None]" = weakref.WeakKeyDictionary()


def _configured_rate(optimizer: keras.Optimizer) -> float | None:
    """The constant rate that the optimizer had when first seen, before any callback or restore changed it."""
    if optimizer not in _configured_rates:
        rate = optimizer.learning_rate
        _configured_rates[optimizer] = float(rate.numpy()) if isinstance(rate, keras.Variable) else None
    return _configured_rates[optimizer]


def _describe(optimizer: keras.Optimizer | None) -> dict[str, Any] | None:
    if optimizer is None:
        return None
    inner = variables.innermost(optimizer)
    return {"class": type(inner).__name__, "learning_rate": _configured_rate(optimizer), "config": _config_of(inner)}


def _config_of(saveable: Any) -> dict[str, Any] | None:
    """Keras's JSON description, or `None` for an object that has none, such as a subclass without `get_config`."""
    try:
        config = keras.saving.serialize_keras_object(saveable)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config))
    except (NotImplementedError, TypeError, ValueError):
        return None
