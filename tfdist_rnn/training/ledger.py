"""What a run has measured so far: the source of its reports, and the part of its checkpoints that restores them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdist_rnn.checkpoint.format import Checkpoint
from tfdist_rnn.data.streams import Streams
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.training.objective import Objective
from tfdist_rnn.training.reports import Report, ReportLog


class Ledger:
    def __init__(self, streams: Streams, objective: Objective, log: ReportLog, step: int = 0) -> None:
        self._streams, self._objective, self.log = streams, objective, log
        self.step = step
        self.validation: dict[str, float] | None = None  # At the current step.
        self.best_loss = math.inf
        self.stale = 0  # Validations since the best one.
        # Sums since the last report, and since the epoch began. They are saved, so a resume reports the same means.
        self._pending: dict[str, np.ndarray | None] = {"report": None, "epoch": None}

    def is_due(self, interval: int) -> bool:
        return interval > 0 and self.step % interval == 0

    def steps_until(self, end: int, *intervals: int) -> int:
        """To `end`, or to the next step at which one of the intervals is due."""
        return min([end - self.step, *(interval - self.step % interval for interval in intervals if interval)])

    def advance(self, steps: int, sums: np.ndarray) -> None:
        self.step += steps
        self.validation = None
        for name, earlier in self._pending.items():
            self._pending[name] = sums if earlier is None else earlier + sums

    def epoch_results(self) -> dict[str, float]:
        sums = self._pending["epoch"]
        return {} if sums is None else self._objective.results(sums)

    def close_epoch(self) -> None:
        if self.is_due(len(self._streams)):
            self._pending["epoch"] = None

    def report_training(self, rate: float) -> Report | None:
        """The mean since the last report, if any step has been taken since."""
        sums, self._pending["report"] = self._pending["report"], None
        return None if sums is None else self.report("train", self._objective.results(sums) | {"learning_rate": rate})

    def report(self, split: str, results: dict[str, float]) -> Report:
        report = {"step": self.step, "split": split, **results, "epoch": round(self.step / len(self._streams), 4)}
        self.log.add(report)
        return report

    @property
    def valid_loss(self) -> float | None:
        return None if self.validation is None else self.validation["loss"]

    @property
    def has_improved(self) -> bool:
        return self.validation is not None and self.validation["loss"] < self.best_loss

    def keep_if_best(self) -> bool:
        """Whether this step's validation has the lowest loss so far, which it then records."""
        improved = self.has_improved
        if self.validation and improved:
            self.best_loss, self.stale = self.validation["loss"], 0
        return improved

    def details(self, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
        """For the manifest of a checkpoint at this step."""
        progress = {
            "best_valid_loss": self.best_loss if math.isfinite(self.best_loss) else None,
            "stale_validations": self.stale,
            "pending": {name: None if sums is None else sums.tolist() for name, sums in self._pending.items()},
        }
        return {"data": self._streams._fingerprint, "progress": progress, "metadata": metadata}

    def resume(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint of other data. The caller sets `step`."""
        _require_same_data(checkpoint, self._streams._fingerprint)
        progress = checkpoint.details.get("progress") or {}
        if progress.get("best_valid_loss") is not None:
            self.best_loss = progress["best_valid_loss"]
        self.stale = progress.get("stale_validations", 0)
        for name, sums in progress.get("pending", {}).items():
            self._pending[name] = np.array(sums) if sums and len(sums) == self._objective.size else None


def _require_same_data(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> None:
    saved = checkpoint.details.get("data") or wanted
    for key in ("batch_size", "window"):
        if saved[key] != wanted[key]:
            raise CheckpointError(
                f"The checkpoint {checkpoint.path} was trained with {key}={saved[key]}, and this run has "
                f"{key}={wanted[key]}, which cuts the data into other streams. Use the same value to resume, or "
                "another model directory to start again."
            )
    if saved["sha256"] != wanted["sha256"]:
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} was trained on other data, or on data that was read or split another "
            "way. Use the same data to resume, or another model directory to start again."
        )
