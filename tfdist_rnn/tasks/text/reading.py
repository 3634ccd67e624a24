"""Reads, splits and encodes a text corpus, a piece at a time."""

import collections
import pydoc_data.topics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfdist_rnn.data.cache import cached
from tfdist_rnn.data.sources import Source, expand
from tfdist_rnn.data.text_files import BLOCK_BYTES, TextFile, clean
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.ensemble import Ensemble
from tfdist_rnn.tasks.settings import DataSettings, PredictSettings
from tfdist_rnn.tasks.text import SamplingSettings, TextSettings, TokenKind
from tfdist_rnn.tasks.text.vocabulary import UNKNOWN_ID, Vocabulary, count, tokenize

DEFAULT_BATCH_SIZE = 50
DEFAULT_VALID_FRACTION = 0.05


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: np.ndarray
    valid: np.ndarray | None
    test: np.ndarray | None
    files: int


def describe(settings: DataSettings, own: TextSettings) -> dict[str, Any]:
    corpus = read(settings, own)
    parts = {"train": corpus.train, "valid": corpus.valid, "test": corpus.test}
    return {
        "files": corpus.files,
        "tokens": {name: len(ids) for name, ids in parts.items() if ids is not None},
        "vocabulary": len(corpus.vocabulary),
        "most_frequent": corpus.vocabulary.tokens[1:21],
        "start": corpus.vocabulary.decode(corpus.train[:80]),
    }


def read(settings: DataSettings, own: TextSettings) -> Corpus:
    """The vocabulary comes from the training part alone."""
    name = settings.data or "Python's help topics"
    sources = [Source(path) for path in expand(settings.data)] if settings.data else []
    fraction = DEFAULT_VALID_FRACTION if settings.valid_fraction is None else settings.valid_fraction
    fraction = 0 if settings.valid_data else fraction

    def build(directory: Path) -> dict[str, Any]:
        texts: Sequence[Iterable[str]] = [TextFile(each, settings.encoding) for each in sources] or [[_python_help()]]
        total = _length(texts, own.tokens)
        training = max(total - (max(2, round(total * fraction)) if fraction else 0), 0)
        vocabulary = Vocabulary.fit(own.tokens, _counts(texts, own.tokens, training), own.max_vocabulary)
        _write_ids(directory, texts, vocabulary, total)
        return {"vocabulary": vocabulary.tokens, "training": training}

    options = ["corpus", settings.encoding, own.tokens, own.max_vocabulary, fraction]
    arrays, facts = cached(sources, options, build)
    vocabulary = Vocabulary(own.tokens, facts["vocabulary"])
    train, valid = np.split(arrays["ids"], [facts["training"]])
    batch_size = settings.batch_size or DEFAULT_BATCH_SIZE
    if len(train) <= batch_size and not settings.describe:
        raise InputError(
            f"{name} is too short: {len(train)} tokens are left to train on, and "
            f"--batch_size={batch_size} needs more than that. Use more text or a smaller --batch_size."
        )
    logger.info("%s: %s tokens to train on, and a vocabulary of %s", name, f"{len(train):,}", f"{len(vocabulary):,}")

    def read_other(path: str | None) -> np.ndarray | None:
        return _encode_file(path, vocabulary, settings.encoding) if path else None

    held_out = valid if fraction else read_other(settings.valid_data)
    return Corpus(vocabulary, train, held_out, read_other(settings.test_data), len(sources))


def read_input(settings: PredictSettings, own: SamplingSettings, ensemble: Ensemble) -> np.ndarray | None:
    """The tokens to score, if any."""
    if settings.data is not None and own.prompt is not None:
        raise InputError("Give --prompt to generate text or --data to score a file, not both.")
    metadata = ensemble.checkpoints[0].metadata
    vocabulary = Vocabulary(metadata["tokens"], metadata["vocabulary"])
    return None if settings.data is None else _encode_file(settings.data, vocabulary, settings.encoding)


def _encode_file(path: str, vocabulary: Vocabulary, encoding: str | None) -> np.ndarray:
    """`path` may name several files."""
    sources = [Source(each) for each in expand(path)]

    def build(directory: Path) -> dict[str, Any]:
        texts = [TextFile(source, encoding) for source in sources]
        _write_ids(directory, texts, vocabulary, _length(texts, vocabulary.kind))
        return {}

    ids = cached(sources, ["ids", encoding, vocabulary.kind, vocabulary.tokens], build).arrays["ids"]
    unknown = count_unknown(ids) / len(ids)
    if unknown > 0.25:
        logger.warning(
            "%.0f%% of the tokens in %s were not seen in training, and count as unknown.", 100 * unknown, path
        )
    return ids


def count_unknown(ids: np.ndarray) -> int:
    return sum(int((ids[start : start + BLOCK_BYTES] == UNKNOWN_ID).sum()) for start in range(0, len(ids), BLOCK_BYTES))


def _pieces(texts: Sequence[Iterable[str]]) -> Iterator[str]:
    """Editors differ on how a file ends; here each ends with exactly one line end."""
    for text in texts:
        line_ends = 0
        for piece in text:
            body = piece.rstrip("\n")
            if body:
                yield "\n" * line_ends + body
                line_ends = 0
            line_ends += len(piece) - len(body)
        yield "\n"


def _length(texts: Sequence[Iterable[str]], kind: TokenKind) -> int:
    return sum(len(tokenize(piece, kind)) for piece in _pieces(texts))


def _counts(texts: Sequence[Iterable[str]], kind: TokenKind, limit: int) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for piece in _pieces(texts):
        tokens = tokenize(piece, kind)[:limit]
        counts.update(count(tokens))
        limit -= len(tokens)
        if not limit:
            break
    return counts


def _write_ids(directory: Path, texts: Sequence[Iterable[str]], vocabulary: Vocabulary, total: int) -> None:
    with (directory / "ids.npy").open("wb") as file:
        header = {"descr": vocabulary.dtype.str, "fortran_order": False, "shape": (total,)}
        np.lib.format.write_array_header_1_0(file, header)
        written = sum(file.write(vocabulary.encode(piece).tobytes()) for piece in _pieces(texts))
    if written != total * vocabulary.dtype.itemsize:
        raise InputError("The text changed while it was being read. Wait until it is whole, and run the command again.")


def _python_help() -> str:
    return clean("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())))  # Some topics share a text.
