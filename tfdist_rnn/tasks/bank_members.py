"""The members that `train` is asked for, each with the settings and data of a run alone. It imports no TensorFlow."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from tfdist_rnn.bank.terms import MAX_MEMBERS
from tfdist_rnn.data.sources import Source, expand
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.reading import Data, read_data
from tfdist_rnn.tasks.settings import Settings

_MAX_WARNINGS = 10


@dataclass(frozen=True, kw_only=True)
class BankSettings:
    rates: list[float]  # One for each model of a file, of a series, or of the whole data.
    one_model_per: str | None
    patience: int | None
    mode: str
    group_size: int | None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A member before it trains. Where its own data cannot be used, `data` is the error."""

    name: str
    source: Any  # What `predict` routes by: a file's name, a series' ids, or `None` for all the data.
    settings: Settings
    data: "Data | InputError"


class _Part(NamedTuple):
    name: str
    source: Any
    settings: Settings
    read: Callable[[], Data]


def read_candidates(settings: Settings, bank: BankSettings) -> list[Candidate]:
    if bank.one_model_per is None:
        parts = [_Part("", None, settings, functools.partial(read_data, settings))]
    else:
        parts = _files(settings) if bank.one_model_per == "file" else _series(settings)
    if len(parts) * len(bank.rates) > MAX_MEMBERS:
        raise InputError(f"That is {len(parts) * len(bank.rates):,} models, and a bank has at most {MAX_MEMBERS:,}.")
    candidates: list[Candidate] = []
    with _only_new_warnings() if len(parts) > 1 else contextlib.nullcontext():
        for part in parts:
            data = _attempt(part.read)
            for index, rate in enumerate(bank.rates):
                own = dataclasses.replace(part.settings, seed=settings.seed + len(candidates), learning_rate=rate)
                name = str(index) if bank.one_model_per is None else part.name + f"-{index}" * (len(bank.rates) > 1)
                candidates.append(Candidate(name=name, source=part.source, settings=own, data=data))
    require_some(candidates)
    return candidates


def require_some(candidates: list[Candidate]) -> None:
    if all(isinstance(each.data, InputError) for each in candidates):
        raise InputError(str(candidates[0].data))


def _attempt(read: Callable[[], Data]) -> "Data | InputError":
    try:
        return read()
    except InputError as error:
        return error


def file_stem(path: str) -> str:
    """The name without its directory and its type, compressed or not."""
    return PurePath(re.sub(r"(?i)\.(gz|bz2|xz|zip)$", "", path)).stem


def _files(settings: Settings) -> list[_Part]:
    paths = expand(settings.data or "")
    for path in paths:
        Source(path).head(1)  # A name that is mistyped is no fault of one member's data.
    names = _distinct([file_stem(path) for path in paths], paths)
    parts = []
    for name, path, valid, test in zip(
        names, paths, *(_one_each(settings, flag, len(paths)) for flag in ("valid_data", "test_data")), strict=True
    ):
        own = dataclasses.replace(settings, data=path, valid_data=valid, test_data=test)
        parts.append(_Part(name, name, own, functools.partial(read_data, own)))
    return parts


def _one_each(settings: Settings, flag: str, count: int) -> list[str | None]:
    given = getattr(settings, flag)
    paths: list[str | None] = [*expand(given)] if given else [None]
    if len(paths) not in (1, count):
        raise InputError(
            f"--{flag} names {len(paths)} files, and --data {count}. Give one for all, or one for each in order."
        )
    for path in filter(None, paths):
        Source(path).head(1)
    return paths * (count // len(paths))


def _distinct(stems: list[str], paths: list[str]) -> list[str]:
    """Files of one name are told apart by their directories and suffixes, and one file given twice by its place."""
    if len(set(stems)) == len(stems):
        return stems
    whole = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (`resolve` would follow links to other names)
    if len(set(whole)) < len(whole):
        return [f"{stem}-{index}" for index, stem in enumerate(stems)]
    return [os.path.relpath(path, os.path.commonpath(whole)) for path in whole]


def _series(settings: Settings) -> list[_Part]:
    from tfdist_rnn.tasks.series_data import each_series, prepare_series, read_series_table

    table = read_series_table(settings)
    names = ["_".join(ids) for ids in table.ids]
    if len(set(names)) < len(names):  # As for ("a_b", "c") and ("a", "b_c").
        names = [f"{name}-{index}" for index, name in enumerate(names)]
    return [
        _Part(name, list(own.ids[0]), settings, functools.partial(prepare_series, settings, own, only_its_series=True))
        for name, own in zip(names, each_series(table), strict=True)
    ]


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
