"""`metrics.jsonl`: one JSON line per report."""

import json
import math
from collections.abc import Callable
from typing import Any

from tfdist_rnn import storage
from tfdist_rnn.errors import Error

Report = dict[str, Any]


class ReportLog:
    """The reports of a run, kept in memory, and in `model_dir` if there is one and this process `writes`."""

    def __init__(self, model_dir: str | None, writes: bool, name: str = "metrics.jsonl") -> None:
        self._path = None if model_dir is None else storage.join(model_dir, name)
        self._writes = writes
        self.reports: list[Report] = []
        self.last_was_new = True  # False after a report that only repeats an earlier one.

    def rewind(self, step: int) -> None:
        """Goes back to a checkpoint: drops later reports, which will be made again, and a line cut off by a crash."""
        if self._path is not None and storage.exists(self._path):
            self.reports = [report for report in map(_parse, storage.read_bytes(self._path).splitlines()) if report]
        self.reports = [report for report in self.reports if report["step"] <= step]
        self._write(storage.replace_bytes, self.reports)

    def add(self, report: Report) -> None:
        """A report of the same step and split replaces the earlier one."""
        report = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in report.items()
        }
        key = report["step"], report["split"]
        earlier = [each for each in self.reports[-3:] if (each["step"], each["split"]) == key]
        self.last_was_new = report not in earlier
        if earlier:
            self.reports[self.reports.index(earlier[0])] = report
            self._write(storage.replace_bytes, self.reports)
        else:
            self.reports.append(report)
            self._write(storage.append_bytes, [report])

    def _write(self, how: Callable[[str, bytes], None], reports: list[Report]) -> None:
        if self._path is None or not self._writes:
            return
        try:
            how(self._path, "".join(json.dumps(report) + "\n" for report in reports).encode())
        except OSError as error:
            raise Error(
                f"Cannot write {self._path}: {error.strerror or error}. Checkpoints are intact; free some space or fix "
                "the directory, and run the same command to go on from the last one."
            ) from error


def _parse(line: bytes) -> Report | None:
    try:
        report = json.loads(line)
    except ValueError:
        return None
    return report if isinstance(report, dict) and isinstance(report.get("step"), int) and "split" in report else None
