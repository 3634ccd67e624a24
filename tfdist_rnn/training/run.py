"""One call of `Trainer.fit`: between calls to the loop, it reports, validates, saves and decides to stop."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfdist_rnn.checkpoint.handler import CheckpointHandler
from tfdist_rnn.checkpoint.store import open_checkpoint
from tfdist_rnn.checkpoint.variables import innermost, optimized_variables
from tfdist_rnn.errors import Interrupted, NonFiniteLossError
from tfdist_rnn.layers.naming import named_weights
from tfdist_rnn.log import logger
from tfdist_rnn.training.agreement import Agreement
from tfdist_rnn.training.callbacks import Callbacks
from tfdist_rnn.training.events import Events
from tfdist_rnn.training.fit_arguments import Plan
from tfdist_rnn.training.ledger import Ledger
from tfdist_rnn.training.loop import Loop
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.progress import Progress
from tfdist_rnn.training.reports import Report, ReportLog
from tfdist_rnn.training.signals import STOP_SIGNALS, StopRequests


class History(keras.callbacks.History):
    """Keras's `history`, by epoch; `reports`, the lines of `metrics.jsonl`; and the `step` that the run reached."""

    def __init__(self) -> None:
        super().__init__()
        self.reports: list[Report] = []
        self.step = 0


@dataclass(frozen=True, kw_only=True)
class RunPlan(Plan):
    callbacks: Sequence[keras.callbacks.Callback]
    workers: Agreement
    is_chief: bool
    verbose: bool


class Run:
    def __init__(
        self,
        plan: RunPlan,
        model: keras.Model,
        loop: Loop,
        objective: Objective,
        log: ReportLog,
        events: Events,
        handler: CheckpointHandler | None,
    ) -> None:
        self._plan, self._model, self._loop, self._objective = plan, model, loop, objective
        self._events, self._handler = events, handler
        self._ledger = Ledger(plan.streams, objective, log, loop.manager.cursor)
        self._workers = plan.workers
        self._history = History()
        self._counters: list[dict[str, Any]] = []  # The callbacks', from a checkpoint.
        self._saved_step: int | None = None

    @property
    def _step(self) -> int:
        return self._ledger.step

    def __call__(self) -> History:
        plan = self._plan
        self._resume()
        epochs = math.ceil(plan.last_step / len(plan.streams))
        self._callbacks = Callbacks(
            plan.callbacks,
            self._history,
            self._model,
            self._workers,
            plan.is_chief,
            epochs=epochs,
            steps=len(plan.streams),
        )
        self._progress = Progress(
            self._step, plan.last_step, plan.streams.batch_size * plan.streams.window, plan.verbose
        )
        first_step = self._step
        self._model.stop_training = False
        with StopRequests() as self._signals, self._progress:
            self._callbacks.on_train_begin()
            self._callbacks.resume(self._counters, self._weights_with_loss)
            self._callbacks.settle()
            epoch_logs: dict[str, Any] = {}
            while self._step < plan.last_step and not self._model.stop_training:
                epoch_logs = self._train_epoch()
            self._report_training()
            self._finish(epoch_logs, trained=self._step > first_step)
        self._history.reports, self._history.step = self._ledger.log.reports, self._step
        return self._history

    def _resume(self) -> None:
        checkpoint = self._handler._store.read_latest() if self._handler else None
        if self._handler and checkpoint:
            self._ledger.resume(checkpoint)
            self._handler._apply(checkpoint)
            self._ledger.step = self._saved_step = self._loop.manager.cursor
            self._counters = (checkpoint.details.get("progress") or {}).get("callbacks", [])
            self._say("Resuming from %s", checkpoint.path)
        plan = self._plan
        intervals = (plan.last_step, plan.log_every, plan.eval_every, plan.checkpoint_every)
        self._workers.require_same(
            {
                "latest checkpoint (the model directory must be on storage that all share)": self._step,
                "data, batch size or window": plan.streams._fingerprint,
                "validation or test data": [
                    each and each._fingerprint for each in (plan.validation_data, plan.test_data)
                ],
                "number of steps or reporting intervals": intervals,
                "use of callbacks (give every worker the same ones)": bool(plan.callbacks),
            }
        )
        if self._workers.has_peers:
            digests = [hashlib.sha256(each.tobytes()).hexdigest() for each in self._model.get_weights()]
            self._workers.require_same({"weights (set or load the same ones on each)": digests})
        self._ledger.log.rewind(self._step)
        if self._step and self._step >= self._plan.last_step:
            self._say("The run is already at step %d. Ask for more steps or epochs to train further.", self._step)

    def _weights_with_loss(self, valid_loss: float | None) -> list[np.ndarray] | None:
        """As `get_weights` gave them, if they are those of the best checkpoint."""
        path = self._handler.best() if self._handler else None
        best = open_checkpoint(path) if path else None
        if best is None or best.details["valid_loss"] != valid_loss:
            return None
        name_of = {id(weight): name for name, weight in named_weights(self._model).items()}
        return [best.weights[name_of[id(weight)]] for weight in self._model.weights]

    def _train_epoch(self) -> dict[str, Any]:
        plan, per_epoch = self._plan, len(self._plan.streams)
        epoch = self._step // per_epoch
        end = min((epoch + 1) * per_epoch, plan.last_step)
        self._callbacks.on_epoch_begin(epoch)
        self._callbacks.settle()
        logs: dict[str, Any] = {}
        while self._step < end and not self._model.stop_training:
            self._advance(end)
            if self._ledger.is_due(plan.log_every) or self._step == plan.last_step:
                self._report_training()
            epoch_over = self._step == end or self._model.stop_training
            if self._ledger.is_due(plan.eval_every) or (
                epoch_over and (plan.callbacks or self._step == plan.last_step)
            ):
                self._validate_with_callbacks()
            if epoch_over:
                logs = self._end_epoch(epoch)
            if self._step < plan.last_step:  # The last step is saved after the callbacks have had their say.
                self._save_or_stop()
        return logs

    def _advance(self, end: int) -> None:
        plan = self._plan
        most = self._ledger.steps_until(end, plan.log_every, plan.eval_every, plan.checkpoint_every)
        batch = self._step % len(plan.streams)
        batch_hooks = self._callbacks.watch_batches
        if batch_hooks:
            self._callbacks.on_train_batch_begin(batch)
        outcome = self._loop.advance(1 if batch_hooks else most, lambda: bool(self._signals.received))
        if not np.isfinite(outcome.losses).all():
            self._diverged("loss", self._step + 1 + int(np.argmin(np.isfinite(outcome.losses))))
        self._ledger.advance(len(outcome.losses), outcome.sums)
        self._progress.advanced(self._step, float(outcome.losses.mean()))
        if batch_hooks:
            self._callbacks.on_train_batch_end(batch, self._ledger.epoch_results())
            self._callbacks.settle()

    def _end_epoch(self, epoch: int) -> dict[str, Any]:
        validation = self._ledger.validation or {}
        logs = self._ledger.epoch_results() | {f"val_{name}": value for name, value in validation.items()}
        self._ledger.close_epoch()
        self._callbacks.on_epoch_end(epoch, logs)
        self._callbacks.settle()
        return logs

    def _save_or_stop(self) -> None:
        raised = self._workers.agree([number in self._signals.received for number in STOP_SIGNALS])
        if any(raised) or self._ledger.has_improved or self._ledger.is_due(self._plan.checkpoint_every):
            self._save()
        if any(raised):
            stop = Interrupted(STOP_SIGNALS[raised.index(True)], self._step)
            saved = " and saved. Run the same command to go on" if self._handler else ""
            self._say("Stopped by %s at step %d%s.", stop.signal.name, self._step, saved)
            raise stop

    def _finish(self, epoch_logs: dict[str, Any], trained: bool) -> None:
        averaged = trained and innermost(self._model.optimizer).use_ema
        if averaged:
            self._model.optimizer.finalize_variable_values(optimized_variables(self._model))
        self._callbacks.on_train_end(epoch_logs)
        if averaged or self._plan.callbacks:
            # The weights may have changed, as when early stopping puts the best ones back.
            self._ledger.validation = None
        self._validate()
        if trained or self._saved_step is None:
            self._save(finished=True)
        if self._plan.test_data is not None:
            self._report("test", self._objective.results(self._loop.evaluate(self._plan.test_data)))
        self._workers.agree([False])  # No worker reports success before the last checkpoint is on disk.

    def _validate_with_callbacks(self) -> None:
        if self._plan.validation_data is not None:
            self._callbacks.on_test_begin()
            self._validate()
            self._callbacks.on_test_end(dict(self._ledger.validation or {}))
            self._callbacks.settle()

    def _validate(self) -> None:
        if self._plan.validation_data is not None and self._ledger.validation is None:
            self._ledger.validation = self._objective.results(self._loop.evaluate(self._plan.validation_data))
            if not math.isfinite(self._ledger.validation["loss"]):
                self._diverged("validation loss", self._step)
            self._report("valid", self._ledger.validation)

    def _report_training(self) -> None:
        if report := self._ledger.report_training(float(np.asarray(self._model.optimizer.learning_rate))):
            self._show(report)

    def _report(self, split: str, results: dict[str, float]) -> None:
        earlier = self._ledger.log.reports[-3:]
        report = self._ledger.report(split, results)
        self._show(report, is_new=report not in earlier)

    def _show(self, report: Report, is_new: bool = True) -> None:
        if is_new:
            self._events.add(report)
        self._progress.show(report)

    def _save(self, finished: bool = False) -> None:
        ledger = self._ledger
        ledger.keep_if_best()
        if self._handler:
            details = ledger.details(self._plan.metadata)
            # As in Keras, a new fit counts afresh.
            details["progress"]["callbacks"] = [] if finished else self._callbacks.counters()
            self._handler._save(self._step, ledger.valid_loss, details)
            self._saved_step = self._step

    def _diverged(self, what: str, step: int) -> None:
        kept = "Nothing was saved" if self._saved_step is None else f"The checkpoint of step {self._saved_step} is kept"
        raise NonFiniteLossError(
            f"The {what} is not finite at step {step}, so training has stopped. {kept}. Lower the learning rate, clip "
            "the gradients, or look for NaN and infinity in the data."
        )

    def _say(self, message: str, *values: object) -> None:
        if self._plan.verbose:
            logger.info(message, *values)
