"""The end of a bank's run: a table of its members, printed and written as `members.csv`."""

import collections
from pathlib import PurePath
from typing import Any

from tfdist_rnn import storage
from tfdist_rnn.bank.member import MemberResult
from tfdist_rnn.bank.terms import DIVERGED
from tfdist_rnn.checkpoint.store import open_checkpoint
from tfdist_rnn.tasks import forecast_errors, pictures
from tfdist_rnn.tasks.bank_manifest import SKIPPED
from tfdist_rnn.tasks.bank_members import Candidate
from tfdist_rnn.tasks.csv_output import as_csv
from tfdist_rnn.tasks.forecaster import Forecasters
from tfdist_rnn.tasks.series_data import SeriesData
from tfdist_rnn.tasks.settings import Settings
from tfdist_rnn.training.reporting.events import Events

TABLE = "members.csv"
Row = dict[str, Any]
_NOT_METRICS = ("step", "split", "epoch", "learning_rate")
_LAST = ("directory", "note")


def close_bank(settings: Settings, candidates: list[Candidate], results: dict[str, MemberResult]) -> list[str]:
    """Writes the files, and returns the lines to print."""
    forecasters = Forecasters(settings.kernel)
    rows = [_row(each, results.get(each.name), forecasters) for each in candidates]
    columns = [*dict.fromkeys(name for row in rows for name in row if name not in _LAST), *_LAST]
    path = storage.join(settings.run_dir, TABLE)
    storage.replace_bytes(path, as_csv(columns, ([row.get(name) for name in columns] for row in rows)))
    for result in results.values():
        _write_extras(settings, result)
    counts = collections.Counter(row["status"] for row in rows)
    return [
        *_aligned([name for name in columns if name not in _LAST], rows),
        ", ".join(f"{count} {status}" for status, count in counts.items()),
        *_verdicts(rows, columns),
        f"wrote {path}",
    ]


def _row(candidate: Candidate, result: MemberResult | None, forecasters: Forecasters) -> Row:
    own = candidate.settings
    row: Row = {"name": candidate.name, "status": SKIPPED, "seed": own.seed, "learning_rate": own.learning_rate}
    if result is None:
        return row | {"note": str(candidate.data)}
    row |= {"status": result.status, "step": result.step}
    for split, report in {report["split"]: report for report in result.reports}.items():
        row |= {f"{split}_{name}": value for name, value in report.items() if name not in _NOT_METRICS}
    if result.best:
        row |= {"best_valid_loss": result.best["loss"], "best_step": result.best["step"]}
    if isinstance(candidate.data, SeriesData) and result.status != DIVERGED:
        row |= _forecast_errors(candidate.data, result.model_dir or "", forecasters)
    return row | {"directory": f"members/{PurePath(result.model_dir or '').name}", "note": result.note}


def _forecast_errors(data: SeriesData, model_dir: str, forecasters: Forecasters) -> Row:
    """In the data's own units, on the test part or else the validation part."""
    part = data.test or data.valid
    if part is None:
        return {}
    trained, frame = forecasters.load(open_checkpoint(model_dir)), part.frame
    errors = forecast_errors.measure(part, trained.run(frame, frame.bounds[:-1], trained.zero_state(len(frame.ids))))
    return {
        f"{target}_" * (len(data.encoding.targets) > 1) + f"{method}_mae": each["mae"]
        for target, methods in errors.items()
        for method, each in methods.items()
    }


def _verdicts(rows: list[Row], columns: list[str]) -> list[str]:
    lines = []
    for prefix in (name.removesuffix("model_mae") for name in columns if name.endswith("model_mae")):
        for baseline in ("last_value", "seasonal"):
            ours, theirs = f"{prefix}model_mae", f"{prefix}{baseline}_mae"
            if wins := [row[ours] < row[theirs] for row in rows if ours in row and theirs in row]:
                lines.append(f"{ours} is below {theirs} for {sum(wins)} of {len(wins)} models")
    return lines


def _write_extras(settings: Settings, result: MemberResult) -> None:
    """Only where they are asked for, since they take longer than training a small member."""
    if settings.plots and result.model_dir:
        storage.replace_bytes(storage.join(result.model_dir, "loss.png"), pictures.loss_curves(result.reports))
    if settings.tensorboard and result.model_dir:
        storage.remove(storage.join(result.model_dir, "tensorboard"))  # They are written whole, from the reports.
        events = Events(result.model_dir)
        for report in result.reports:
            events.add(report)


def _aligned(columns: list[str], rows: list[Row]) -> list[str]:
    cells = [[_shown(name) for name in columns], *([_shown(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = "<<" + ">" * (len(columns) - 2)
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True))
        for line in cells
    ]


def _shown(value: Any) -> str:
    """A series id may hold a line end or a terminal's escape code."""
    text = "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
