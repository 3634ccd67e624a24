"""The pictures of a run, as PNG. Matplotlib is imported only to draw one, and without `pyplot`'s global state."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Drawing = Callable[["Figure"], None]
COLOURS = {"train": "#0072B2", "valid": "#D55E00", "test": "#009E73"}  # Distinct to colour-blind eyes too.


def as_png(draw: Drawing) -> bytes:
    from matplotlib.figure import Figure

    figure, buffer = Figure(figsize=(8, 4.5), layout="constrained"), io.BytesIO()
    draw(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # An id may be in a script that the font lacks.
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def loss_curves(reports: Sequence[dict[str, Any]], figure: "Figure") -> None:
    scored = [each for each in reports if each["loss"] is not None]
    axes = plain(figure.subplots())
    for split, colour in COLOURS.items():
        points = [(each["step"], each["loss"]) for each in scored if each["split"] == split]
        if points:
            marker = "o" if len(points) < 40 else None
            label = f"{split}, last {points[-1][1]:.4g}"
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=4, label=label)
    if losses := [each["loss"] for each in scored]:
        axes.legend(frameon=False)
        if max(losses) > 30 * min(losses) > 0:
            axes.set_yscale("log")
    axes.set(xlabel="step", ylabel="loss", xlim=(0, None))
    axes.locator_params(axis="x", integer=True)


def plain(axes: "Axes") -> "Axes":
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes
