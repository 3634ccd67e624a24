"""One call of `Trainer.fit`: between calls to the loop, it does what the `RunState` says is due."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfdist_rnn._compat.optimizers import innermost
from tfdist_rnn.checkpoint.snapshot import Snapshots
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.checkpoint.variables import optimized_variables
from tfdist_rnn.cluster.consensus import Consensus
from tfdist_rnn.errors import Interrupted
from tfdist_rnn.layers.naming import named_weights
from tfdist_rnn.training.callbacks import Callbacks
from tfdist_rnn.training.engine import Engine
from tfdist_rnn.training.plan import Plan
from tfdist_rnn.training.reporting.events import Events
from tfdist_rnn.training.reporting.progress import Progress, say
from tfdist_rnn.training.reporting.reports import Report, ReportLog
from tfdist_rnn.training.signals import StopRequests
from tfdist_rnn.weights.stable_names import renumbered


class History(keras.callbacks.History):
    """What `Trainer.fit` returns.

    Attributes:
        history: As in Keras: the loss and each metric, as a list over the epochs of this call.
        reports: The lines of `metrics.jsonl`, as dicts, from the start of the run.
        step: The step that the run has reached.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reports: list[Report] = []
        self.step = 0


@dataclass(kw_only=True)
class Outputs:
    """Where a trainer's runs write. It outlives a `fit`."""

    store: Store | None
    keep_checkpoints: int
    log: ReportLog
    events: Events
    is_chief: bool
    verbose: bool
    # The step of the checkpoint at which the last `fit` left the model. The user may have changed the model since.
    left_at: int | None = None


class Run:
    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        outputs: Outputs,
        workers: Consensus,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        self._plan, self._engine, self._outputs, self._workers = plan, engine, outputs, workers
        self._model, self._loop = engine.model, engine.training_loop(plan.train)
        self._state = plan.new_run(self._loop.objective, outputs.log, self._loop.state.cursor)
        self._snapshots = Snapshots(self._model, self._model.optimizer, self._loop.state)
        self._given_callbacks, self._history = callbacks, History()

    def __call__(self) -> History:
        plan, state, outputs = self._plan, self._state, self._outputs
        counters = self._resume()
        per_epoch, first_step = plan.train.steps_per_epoch, state.step
        self._callbacks = Callbacks(
            self._given_callbacks,
            self._history,
            self._model,
            self._workers,
            outputs.is_chief,
            epochs=math.ceil(plan.last_step / per_epoch),
            steps=per_epoch,
        )
        self._progress = Progress(
            state.step, plan.last_step, plan.train.batch_size * plan.train.window, outputs.verbose
        )
        self._model.stop_training = False
        with StopRequests() as self._signals, self._progress:
            self._callbacks.on_train_begin()
            self._callbacks.resume(counters, self._weights_with_loss)
            self._callbacks.sync()
            epoch_logs: dict[str, Any] = {}
            while not self._has_ended:
                epoch_logs = self._train_epoch()
            self._report_training()
            self._finish(epoch_logs, trained=state.step > first_step)
        # A checkpoint beyond this call's end is from a script that is being run again, and the next call resumes it.
        outputs.left_at = state.saved_step if state.step <= plan.last_step else None
        self._history.reports, self._history.step = outputs.log.reports, state.step
        return self._history

    @property
    def _has_ended(self) -> bool:
        return self._state.is_over or self._model.stop_training

    def _resume(self) -> list[dict[str, Any]]:
        """Returns the callbacks' counters from the checkpoint."""
        plan, state, outputs = self._plan, self._state, self._outputs
        checkpoint = outputs.store.read_latest() if outputs.store else None
        state.resume(checkpoint)
        if checkpoint:
            self._snapshots.apply(checkpoint, state_only=outputs.left_at == state.step)
            if outputs.left_at != state.step:
                say(outputs.verbose, f"Resuming from {checkpoint.path}")
        outputs.left_at = None
        self._workers.require_same(
            {
                "latest checkpoint (the model directory must be on storage that all share)": state.step,
                "data, batch size or window": plan.train.fingerprint,
                "validation or test data": [each and each.fingerprint for each in (plan.valid, plan.test)],
                "number of steps or reporting intervals": [plan.last_step, vars(plan.intervals)],
                "use of callbacks (give every worker the same ones)": bool(self._given_callbacks),
            }
        )
        if self._workers.has_peers:
            digests = [hashlib.sha256(each.tobytes()).hexdigest() for each in self._model.get_weights()]
            self._workers.require_same({"weights (set or load the same ones on each)": digests})
        outputs.log.rewind(state.step)
        if state.step and state.is_over:
            message = f"The run is already at step {state.step}. Ask for more steps or epochs to train further."
            say(outputs.verbose, message)
        return (checkpoint.details.get("progress") or {}).get("callbacks", []) if checkpoint else []

    def _weights_with_loss(self, valid_loss: float | None) -> list[np.ndarray] | None:
        """As `get_weights` gave them, if they are those of the best checkpoint."""
        best = self._outputs.store.read_best() if self._outputs.store else None
        if best is None or best.details["valid_loss"] != valid_loss:
            return None
        name_of = {id(weight): name for name, weight in named_weights(self._model).items()}
        saved = renumbered(best.weights, best.weights, name_of.values())
        return [saved[name_of[id(weight)]] for weight in self._model.weights]

    def _train_epoch(self) -> dict[str, Any]:
        state, per_epoch = self._state, self._plan.train.steps_per_epoch
        epoch = state.step // per_epoch
        self._callbacks.on_epoch_begin(epoch)
        self._callbacks.sync()
        logs: dict[str, Any] = {}
        while state.step // per_epoch == epoch and not self._has_ended:
            self._advance()
            if state.report_is_due:
                self._report_training()
            epoch_over = state.step % per_epoch == 0 or self._has_ended
            if state.validation_is_due or (epoch_over and self._given_callbacks and state.can_validate):
                self._callbacks.on_test_begin()
                self._validate()
                self._callbacks.on_test_end(dict(state.validation or {}))
                self._callbacks.sync()
            if epoch_over:
                logs = state.ledger.epoch_results() | {f"val_{k}": v for k, v in (state.validation or {}).items()}
                self._callbacks.on_epoch_end(epoch, logs)
                self._callbacks.sync()
            if not state.is_over:  # The last step is saved after the callbacks have had their say.
                self._save_or_stop()
        return logs

    def _advance(self) -> None:
        state, per_epoch = self._state, self._plan.train.steps_per_epoch
        batch, batch_hooks = state.step % per_epoch, self._callbacks.watch_batches
        if batch_hooks:
            self._callbacks.on_train_batch_begin(batch)
        most = 1 if batch_hooks else state.steps_until_due(per_epoch, self._plan.intervals.log_every)
        outcome = self._loop.advance(self._plan.train, most, lambda: bool(self._signals.received))
        state.require_finite(outcome.losses)
        state.advance(len(outcome.losses), outcome.sums)
        self._progress.advanced(state.step, float(outcome.losses.mean()))
        if batch_hooks:
            self._callbacks.on_train_batch_end(batch, state.ledger.epoch_results())
            self._callbacks.sync()

    def _save_or_stop(self) -> None:
        signal, state = self._signals.agreed(self._workers), self._state
        if signal or state.is_best or state.save_is_due:
            self._save(self._callbacks.counters())
        if signal:
            saved = " and saved. Run the same command to go on" if self._outputs.store else ""
            say(self._outputs.verbose, f"Stopped by {signal.name} at step {state.step}{saved}.")
            self._outputs.left_at = state.saved_step
            raise Interrupted(signal, state.step)

    def _finish(self, epoch_logs: dict[str, Any], trained: bool) -> None:
        state, optimizer = self._state, self._model.optimizer
        if state.take_average(innermost(optimizer).use_ema):
            optimizer.finalize_variable_values(optimized_variables(self._model))
        self._callbacks.on_train_end(epoch_logs)
        if self._given_callbacks:
            state.validation = None  # The weights may have changed, as when early stopping puts the best ones back.
        if state.can_validate:
            self._validate()
        if trained or not state.is_saved:
            self._save(counters=[])  # As in Keras, a new fit counts afresh.
        if self._plan.test is not None:
            self._show(state.ledger.report("test", self._engine.evaluate(self._plan.test)))
        self._workers.barrier()  # No worker reports success before the last checkpoint is on disk.

    def _validate(self) -> None:
        assert self._plan.valid is not None
        self._show(self._state.validated(self._engine.evaluate(self._plan.valid)))

    def _report_training(self) -> None:
        if report := self._state.ledger.report_training(lambda: float(np.asarray(self._model.optimizer.learning_rate))):
            self._show(report)

    def _show(self, report: Report) -> None:
        if self._outputs.log.last_was_new:
            self._outputs.events.add(report)
        self._progress.show(report)

    def _save(self, counters: list[dict[str, Any]]) -> None:
        outputs, details = self._outputs, self._state.checkpoint_details(callbacks=counters)
        if outputs.store:
            checkpoint = self._snapshots.capture(self._state.step, **details, metadata=self._plan.metadata)
            if outputs.is_chief:
                outputs.store.add(checkpoint, outputs.keep_checkpoints)
            self._state.mark_saved()
