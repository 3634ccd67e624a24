"""What a forecaster learns from the training rows besides its weights: its inputs, and how they are scaled."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.output import listed
from tfdist_rnn.tasks.series.clock import Clock
from tfdist_rnn.tasks.series.table.table import Table

MAX_LABELS = 64  # The most frequent of each column. The rest share one input.
MIN_LAGS, MAX_LAGS = 4, 168
_SEASONS_OF_LAGS = 4
_LAGS_OF_ALL_TARGETS = 1024


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """Plain JSON values, but for `clock`. Targets are scaled for each series, and other inputs over all series."""

    clock: Clock
    horizon: int
    season: int | None
    cycles: list[str]
    targets: list[str]
    numeric: list[str]  # Targets first.
    mean: list[float]
    scale: list[float]
    labels: dict[str, list[str]]
    ids: list[list[str]]
    series_mean: list[list[float]]
    series_scale: list[list[float]]

    @classmethod
    def fit(cls, training: Table, horizon: int, season: int | None) -> Self:
        """Given the training rows alone, so that no other can affect it."""
        columns = pd.DataFrame(np.asarray(training.numbers), columns=training.numeric_columns)
        for name in training.targets:
            if columns[name].count() < 2:
                raise InputError(
                    f"The target {name!r} has {columns[name].count()} value(s) in the training part of "
                    f"{training.path}. Choose another --target, or lower --valid_fraction and --test_fraction."
                )
        left_out = {name: _flaw(columns[name], training) for name in columns if name not in training.targets}
        labels = {}
        for name in training.labels:
            texts, codes = training.categories_of(name)
            counts = np.bincount(codes[codes >= 0], minlength=len(texts))
            seen = sorted(np.flatnonzero(counts), key=lambda code: (-counts[code], texts[code]))
            unique = len(seen) > MAX_LABELS and 2 * len(seen) > counts.sum()
            left_out[name] = "never changes" if len(seen) < 2 else "rarely repeats" if unique else None
            if not left_out[name]:
                labels[name] = [texts[code] for code in seen[:MAX_LABELS]]
        if any(left_out.values()):
            logger.info("Not inputs: %s", listed([f"{name} ({why})" for name, why in left_out.items() if why]))
        numeric = [*training.targets, *(name for name in columns if not left_out.get(name, "a target"))]
        mean, scale = columns[numeric].mean().to_numpy(), _usable(columns[numeric].std(ddof=0).to_numpy(), 1.0)
        series_mean, series_scale = series_scaling(training, training.targets, mean, scale)
        return cls(
            clock=training.clock,
            horizon=horizon,
            season=training.clock.season if season is None else season or None,
            cycles=training.clock.cycles(np.ptp(training.times)),
            targets=training.targets,
            numeric=numeric,
            mean=mean.tolist(),
            scale=scale.tolist(),
            labels=labels,
            ids=training.ids,
            series_mean=series_mean.tolist(),
            series_scale=series_scale.tolist(),
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{**values, "clock": Clock(**values["clock"])})

    @property
    def lags(self) -> int:
        """How many recent values of each target a forecast reads directly: a few seasons, or one of many targets."""
        season = max(self.season or 0, MIN_LAGS)
        return min(max(min(_SEASONS_OF_LAGS * season, _LAGS_OF_ALL_TARGETS // len(self.targets)), season), MAX_LAGS)

    @property
    def features(self) -> int:
        return 2 * len(self.numeric) + sum(len(labels) + 1 for labels in self.labels.values()) + 4 * len(self.cycles)

    def target_scaling(self, ids: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and scale, each `[series, targets]`. A series without training rows gets those of all together."""
        place = {tuple(each): index for index, each in enumerate(self.ids)}
        chosen, targets = [place.get(tuple(each), -1) for each in ids], len(self.targets)
        means, scales = [*self.series_mean, self.mean[:targets]], [*self.series_scale, self.scale[:targets]]
        return np.array(means)[chosen], np.array(scales)[chosen]


def series_scaling(table: Table, targets: list[str], mean: Any, scale: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each series' own mean and standard deviation, or the given ones where it has none."""
    by_series = pd.DataFrame(table.numbers_of(targets)).groupby(np.asarray(table.series))
    means = by_series.mean().to_numpy()
    means = np.where(np.isnan(means), mean[: len(targets)], means)
    deviations = by_series.std(ddof=0).to_numpy()
    return means, _usable(np.where(deviations > 1e-9 * np.abs(means), deviations, 0), scale[: len(targets)])


def _usable(deviations: np.ndarray, otherwise: Any) -> np.ndarray:
    return np.where(deviations > 1e-12, deviations, otherwise)


def _flaw(values: pd.Series, table: Table) -> str | None:
    """Why a column would teach nothing. A counter would also leave its training range for ever."""
    if values.nunique() < 2:
        return "never changes"
    if len(values) <= 10 or not values.is_unique or (values != values.round()).any():
        return None
    increments = values.groupby(np.asarray(table.series)).diff().value_counts(normalize=True)
    return "counts the rows" if np.ptp(values) == len(values) - 1 or increments.max() > 0.9 else None
