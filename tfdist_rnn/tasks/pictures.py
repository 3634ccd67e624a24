"""The pictures of a run, as PNG. Matplotlib is imported only to draw one, and without `pyplot`'s global state."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tfdist_rnn.tasks.series.frames import Frame
    from tfdist_rnn.tasks.series_data import Part

_COLOURS = {"train": "#0072B2", "valid": "#D55E00", "test": "#009E73"}  # Distinct to colour-blind eyes too.
_MAX_PANELS = 4
_STEPS_SHOWN = 240


def loss_curves(reports: Sequence[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = _plain(figure.subplots())
    for split, colour in _COLOURS.items():
        points = [
            (each["step"], each["loss"]) for each in reports if each["split"] == split and each["loss"] is not None
        ]
        if points:
            marker = "o" if len(points) < 40 else None
            label = f"{split}, last {points[-1][1]:.4g}"
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=4, label=label)
    losses = [each["loss"] for each in reports if each["loss"] is not None]
    if losses:
        axes.legend(frameon=False)
        if max(losses) > 30 * min(losses) > 0:
            axes.set_yscale("log")
    axes.set(xlabel="step", ylabel="loss", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _png(figure)


def origins_to_show(part: "Part", most_series: int) -> np.ndarray:
    """Rows a horizon apart, towards the end of a few series spread over the table."""
    frame, horizon = part.frame, part.frame.encoding.horizon
    scored = np.flatnonzero(frame.bounds[1:] - 1 > part.first)
    origins = []
    for series in np.unique(scored[np.linspace(0, len(scored) - 1, most_series).astype(int)]):
        last, first = frame.bounds[series + 1] - 1, part.first[series]
        origins += list(range(max(last - horizon, first), first - 1, -horizon))[: max(_STEPS_SHOWN // horizon, 3)]
    return np.array(origins)


def forecast_against_truth(frame: "Frame", forecasts: dict[int, np.ndarray], split: str) -> bytes:
    """`forecasts` maps the rows of `origins_to_show` to what was forecast at them."""
    from matplotlib import dates
    from matplotlib.figure import Figure

    encoding, origins = frame.encoding, np.array(sorted(forecasts))
    panels = [
        (series, target) for target in range(len(encoding.targets)) for series in np.unique(frame.series[origins])
    ]
    panels = panels[:_MAX_PANELS]
    figure = Figure(figsize=(10, 1.6 + 2.2 * len(panels)), layout="constrained")
    for axes, (series, target) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        own = origins[frame.series[origins] == series]
        mean, scale, end = frame.mean[series, target], frame.scale[series, target], frame.bounds[series + 1]
        rows = np.arange(max(own[0] - max((end - own[0]) // 4, 16), frame.bounds[series]), end)
        truth = np.where(frame.known[rows, target], frame.values[rows, target] * scale + mean, np.nan)
        dots = {"marker": "o" if len(rows) < 80 else None, "markersize": 3}
        _plain(axes).plot(frame.times[rows], truth, color="#333333", linewidth=1.2, label="truth", **dots)
        pieces = [(np.arange(row + 1, min(row + 1 + encoding.horizon, end)), forecasts[row][target]) for row in own]
        if encoding.horizon == 1:
            pieces = [(own + 1, np.concatenate([values for _, values in pieces]))]
        for index, (later, values) in enumerate(pieces):
            label = None if index else "forecast"
            values = values[: len(later)] * scale + mean
            axes.plot(frame.times[later], values, color=_COLOURS["valid"], linewidth=1.8, label=label, **dots)
        axes.set_title(", ".join(frame.ids[series]), loc="left", fontsize=10, parse_math=False)
        axes.set_ylabel(encoding.targets[target], parse_math=False)
        if encoding.clock.unit != "number":
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    ahead = f"each covers the next {encoding.horizon} steps" if encoding.horizon > 1 else "each is one step ahead"
    figure.suptitle(f"Forecasts at the end of the {split} part; {ahead}")
    return _png(figure)


def _plain(axes: Any) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # An id may be in a script that the font lacks.
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
