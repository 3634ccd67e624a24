"""The models that `train` is asked for, one or many, each with the settings and the data of a run alone."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tfdist_rnn.bank.terms import MAX_MEMBERS
from tfdist_rnn.data.sources import Source, expand
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.bank_manifest import file_stem
from tfdist_rnn.tasks.registry import TASKS
from tfdist_rnn.tasks.settings import DataSettings, TrainSettings

_MAX_WARNINGS = 10
# A share of the data that has models of its own: its name, its `MemberRecord.source`, its settings, and its reader.
_Share = tuple[str, str | list[str] | None, DataSettings, Callable[[], Any]]


@dataclass(kw_only=True)
class Candidate:
    """A model before it trains."""

    name: str
    source: str | list[str] | None
    settings: TrainSettings
    data: Any  # As its task read it.
    error: InputError | None  # Why its data cannot be used. It is then skipped.


def read_candidates(settings: TrainSettings) -> list[Candidate]:
    shares, rates = _shares(settings), settings.optimizer.learning_rate
    if len(rates) == 1:
        rates *= settings.bank.models or 1
    if len(shares) * len(rates) > MAX_MEMBERS:
        raise InputError(f"That is {len(shares) * len(rates):,} models, and a bank has at most {MAX_MEMBERS:,}.")
    candidates: list[Candidate] = []
    with _only_new_warnings() if len(shares) > 1 else contextlib.nullcontext():
        for stem, source, data_settings, read in shares:
            try:
                data, error = read(), None
            except InputError as refusal:
                data, error = None, refusal
            for index, rate in enumerate(rates):
                run = replace(settings.run, seed=settings.run.seed + len(candidates))
                optimizer = replace(settings.optimizer, learning_rate=(rate,))
                own = replace(settings, run=run, data=data_settings, optimizer=optimizer)
                name = str(index) if source is None else f"{stem}-{index}" if len(rates) > 1 else stem
                candidates.append(Candidate(name=name, source=source, settings=own, data=data, error=error))
    require_some(candidates)
    return candidates


def require_some(candidates: list[Candidate]) -> None:
    errors = [each.error for each in candidates if each.error]
    if len(errors) == len(candidates):
        raise errors[0]


def _shares(settings: TrainSettings) -> list[_Share]:
    reading, data, own = TASKS[settings.task].reading, settings.data, settings.own
    if settings.bank.one_model_per is None:
        return [("", None, data, functools.partial(reading.read, data, own))]
    if settings.bank.one_model_per == "file":
        return [(name, name, each, functools.partial(reading.read, each, own)) for name, each in _each_file(data)]
    series = reading.read_each_series(data, own)
    names = ["_".join(ids) for ids, _ in series]
    if len(set(names)) < len(names):  # As for ("a_b", "c") and ("a", "b_c").
        names = [f"{name}-{index}" for index, name in enumerate(names)]
    return [(name, ids, data, read) for name, (ids, read) in zip(names, series, strict=True)]


def _each_file(settings: DataSettings) -> Iterator[tuple[str, DataSettings]]:
    paths = _existing(settings.data or "")

    def one_each(flag: str, given: str | None) -> list[str | None]:
        others: list[str | None] = [*_existing(given)] if given else [None]
        if len(others) not in (1, len(paths)):
            raise InputError(
                f"--{flag} names {len(others)} files, and --data {len(paths)}. Give one for all, or one for each in "
                "order."
            )
        return others * (len(paths) // len(others))

    held_out = one_each("valid_data", settings.valid_data), one_each("test_data", settings.test_data)
    for name, path, valid, test in zip(_distinct_names(paths), paths, *held_out, strict=True):
        yield name, replace(settings, data=path, valid_data=valid, test_data=test)


def _existing(given: str) -> list[str]:
    """A mistyped name stops the whole run, since it is no fault of one member's data."""
    paths = expand(given)
    for path in paths:
        Source(path).head(1)
    return paths


def _distinct_names(paths: list[str]) -> list[str]:
    """Files of one name are told apart by their directories and suffixes, and one file given twice by its place."""
    stems = [file_stem(path) for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    whole = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (`resolve` would follow links to other names)
    if len(set(whole)) < len(whole):
        return [f"{stem}-{index}" for index, stem in enumerate(stems)]
    return [os.path.relpath(path, os.path.commonpath(whole)) for path in whole]


@contextlib.contextmanager
def _only_new_warnings() -> Iterator[None]:
    """Hundreds of members would each say the same of their data."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if logger.isEnabledFor(logging.DEBUG):
            return True
        if record.levelno < logging.WARNING or record.getMessage() in seen or len(seen) >= _MAX_WARNINGS:
            return False
        seen.add(record.getMessage())
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
