"""A run's step, and the running sums that its reports are made from."""

from collections.abc import Callable, Mapping

import numpy as np

from tfdist_rnn.training.reporting.reports import Report, ReportLog

Results = dict[str, float]


class Ledger:
    """`results` turns a vector of `size` sums into a mean loss and metrics."""

    def __init__(
        self, log: ReportLog, results: Callable[[np.ndarray], Results], size: int, steps_per_epoch: int, step: int
    ) -> None:
        self.log, self.steps_per_epoch, self.step = log, steps_per_epoch, step
        self._results, self._size = results, size
        # Sums since the last report, and since the epoch began. They are saved, so a resume reports the same means.
        self._pending: dict[str, np.ndarray | None] = {"report": None, "epoch": None}

    def add(self, steps: int, sums: np.ndarray) -> None:
        if self.step % self.steps_per_epoch == 0:
            self._pending["epoch"] = None
        self.step += steps
        for name, earlier in self._pending.items():
            self._pending[name] = sums if earlier is None else earlier + sums

    def epoch_results(self) -> Results:
        sums = self._pending["epoch"]
        return {} if sums is None else self._results(sums)

    def report_training(self, rate: Callable[[], float]) -> Report | None:
        """The mean since the last report, if any step has been taken since."""
        sums, self._pending["report"] = self._pending["report"], None
        return None if sums is None else self.report("train", self._results(sums) | {"learning_rate": rate()})

    def report(self, split: str, results: Results) -> Report:
        report = {"step": self.step, "split": split, **results, "epoch": round(self.step / self.steps_per_epoch, 4)}
        self.log.add(report)
        return report

    def pending_sums(self) -> dict[str, list[float] | None]:
        return {name: None if sums is None else sums.tolist() for name, sums in self._pending.items()}

    def resume(self, step: int, pending: Mapping[str, list[float] | None]) -> None:
        self.step = step
        for name, sums in pending.items():
            self._pending[name] = np.array(sums) if sums and len(sums) == self._size else None
