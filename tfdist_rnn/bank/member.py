"""One member's run: where it stands, what it reports and saves, and when it ends."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfdist_rnn.bank.architecture import Builder, Start
from tfdist_rnn.bank.template import Template, Values
from tfdist_rnn.bank.terms import DIVERGED, FINISHED, STOPPED_EARLY
from tfdist_rnn.checkpoint.format import CURSOR, Checkpoint
from tfdist_rnn.checkpoint.lock import locked
from tfdist_rnn.checkpoint.store import Store, open_checkpoint
from tfdist_rnn.training.fit_arguments import Plan
from tfdist_rnn.training.ledger import Ledger
from tfdist_rnn.training.reports import Report, ReportLog


@dataclass(frozen=True, kw_only=True)
class MemberResult:
    """How one member's run ended."""

    name: str
    seed: int
    status: str  # "finished", "stopped early" or "diverged"
    step: int
    learning_rate: float
    reports: list[Report]  # The lines of its `metrics.jsonl`.
    model_dir: str | None
    note: str = ""  # Why it diverged.

    def loss(self, split: str) -> float | None:
        """The last one reported for "train", "valid" or "test"."""
        return next((report["loss"] for report in reversed(self.reports) if report["split"] == split), None)

    @property
    def best(self) -> Report | None:
        """The validation report with the lowest loss."""
        scored = [report for report in self.reports if report["split"] == "valid" and report["loss"] is not None]
        return min(scored, key=lambda report: report["loss"], default=None)


class Archive:
    """A member's checkpoints and reports: in an ordinary model directory, or else the last and the best in memory."""

    def __init__(self, model_dir: str | None, keep: int) -> None:
        self.model_dir, self._keep = model_dir, keep
        self.log = ReportLog(model_dir, writes=True)
        self._store = None if model_dir is None else Store(model_dir)
        self._latest: Checkpoint | None = None
        self._best: Checkpoint | None = None

    def held(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.model_dir is None else locked(self.model_dir)

    def add(self, checkpoint: Checkpoint, is_best: bool) -> None:
        if self._store is None:
            self._latest, self._best = checkpoint, checkpoint if is_best else self._best
            return
        with self.held():
            self._store.add(checkpoint, self._keep)

    def latest(self) -> Checkpoint | None:
        return self._latest if self._store is None else self._store.read_latest()

    def best(self) -> Checkpoint | None:
        if self._store is None:
            return self._best
        path = self._store.best()
        return None if path is None else open_checkpoint(path)


@dataclass(frozen=True, kw_only=True)
class Seat:
    """What a member is from one `fit` to the next."""

    name: str
    seed: int
    build: Builder
    rate: float | None
    archive: Archive


class Member:
    """It is trained for up to `steps_wanted`, validated if it `needs_validation`, and then told to `conclude`."""

    def __init__(
        self,
        seat: Seat,
        plan: Plan,
        patience: int | None,
        template: Template,
        start: Start,
        config: dict[str, Any] | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.seat, self.plan, self._patience, self._template = seat, plan, patience, template
        self.constants = start.constants
        self._described = {"optimizer": start.optimizer, "model": config}
        self.rate_at = start.rate_at
        self.ledger = Ledger(plan.streams, template.objective, seat.archive.log)
        self.values = template.initial_values(start, plan.streams.batch_size)
        self.status: str | None = None
        self.note = ""
        self._unsaved = True
        self._unsaved_best: Checkpoint | None = None
        self._unaveraged = False
        if checkpoint is not None:
            self.ledger.resume(checkpoint)
            self.values = template.restored_values(checkpoint, self.values, plan.streams.batch_size)
            self.ledger.step, self._unsaved = checkpoint.step, False
        self.ledger.log.rewind(self.ledger.step)

    @property
    def steps_wanted(self) -> int:
        """Until it next needs its weights to itself. Reports of the training loss need no pause."""
        plan = self.plan
        validations = plan.eval_every if plan.validation_data else 0
        return 0 if self._is_over else self.ledger.steps_until(plan.last_step, validations, plan.checkpoint_every)

    @property
    def needs_validation(self) -> bool:
        due = self._is_over or (self.ledger.step > 0 and self._unsaved and self.ledger.is_due(self.plan.eval_every))
        return due and self.status is None and self.plan.validation_data is not None and not self.ledger.validation

    @property
    def _is_over(self) -> bool:
        return self.ledger.step >= self.plan.last_step or self.ledger.stale >= (self._patience or math.inf)

    def trained(self, values: Values, records: np.ndarray, finite: bool) -> None:
        """`records` has a `Measured.record` for each step taken. `finite` says whether all the `values` are."""
        ledger, sound = self.ledger, np.isfinite(records[:, 0])
        if not sound.all():
            self._diverged(f"the loss is not finite at step {ledger.step + 1 + sound.argmin()}")
            return
        if not finite:
            self._diverged(f"the weights or the optimizer's slots are not finite at step {ledger.step + len(records)}")
            return
        self.values, self._unsaved, self._unaveraged = values, True, True
        for sums in records[:, 1:].astype(np.float64):
            ledger.advance(1, sums)
            ledger.close_epoch()
            if ledger.is_due(self.plan.log_every):
                ledger.report_training(self.rate_at(ledger.step))
        self._wind_up()

    def validated(self, results: dict[str, float]) -> None:
        ledger = self.ledger
        if not math.isfinite(results["loss"]):
            self._diverged(f"the validation loss is not finite at step {ledger.step}")
            return
        ledger.validation = results
        ledger.report("valid", results)
        if ledger.keep_if_best():
            # It waits for the next save: early on, every member improves at every validation.
            self._unsaved_best = self._checkpoint()
        elif self._unsaved and ledger.is_due(self.plan.eval_every):
            ledger.stale += 1
        self._wind_up()

    def _wind_up(self) -> None:
        if not self._is_over:
            return
        self.ledger.report_training(self.rate_at(self.ledger.step))
        slots, weights = self.values.optimizer, self.values.weights
        averages = {name: slots[f"{name}/average"] for name in weights if f"{name}/average" in slots}
        if averages and self._unaveraged:  # With `use_ema`, a run ends on the moving average of its weights.
            self.values, self.ledger.validation = self.values._replace(weights=weights | averages), None
        self._unaveraged = False

    def _diverged(self, note: str) -> None:
        """It keeps the values from before the steps that failed."""
        self.status, self.note = DIVERGED, note
        self.ledger.report_training(self.rate_at(self.ledger.step))

    def conclude(self) -> None:
        if self.status is None and self._is_over and not self.needs_validation:
            self.status = FINISHED if self.ledger.step >= self.plan.last_step else STOPPED_EARLY
        if self.status or self.ledger.is_due(self.plan.checkpoint_every):
            self.save()

    def save(self) -> None:
        best, self._unsaved_best = self._unsaved_best, None
        if best is not None and (best.step < self.ledger.step or not self._unsaved):
            self.seat.archive.add(best, is_best=True)
        if self._unsaved:
            self.seat.archive.add(self._checkpoint(), is_best=best is not None and best.step == self.ledger.step)
        self._unsaved = False

    def _checkpoint(self) -> Checkpoint:
        ledger = self.ledger
        # Copies, since each is a row of an array that holds the whole group.
        weights, slots, state = ({name: np.array(part) for name, part in each.items()} for each in self.values)
        return Checkpoint(
            step=ledger.step,
            weights=weights,
            optimizer=slots,
            state=state | {CURSOR: np.full(self.plan.streams.batch_size, ledger.step, np.int64)},
            details={"valid_loss": ledger.valid_loss} | ledger.details(self.plan.metadata) | self._described,
        )

    def result(self) -> MemberResult:
        return MemberResult(
            name=self.seat.name,
            seed=self.seat.seed,
            status=self.status or "",
            step=self.ledger.step,
            learning_rate=self.rate_at(self.ledger.step),
            reports=list(self.ledger.log.reports),
            model_dir=self.seat.archive.model_dir,
            note=self.note,
        )
