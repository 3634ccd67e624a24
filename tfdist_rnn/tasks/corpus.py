"""Reads, splits and encodes a text corpus. It imports no TensorFlow, so that bad input is refused at once."""

import itertools
import pydoc_data.topics
from dataclasses import dataclass

import numpy as np

from tfdist_rnn.data.text_files import clean, read_text
from tfdist_rnn.data.vocabulary import UNKNOWN_ID, Vocabulary, tokenize
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.settings import Settings


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: np.ndarray
    valid: np.ndarray | None
    test: np.ndarray | None


def read_corpus(settings: Settings) -> Corpus:
    """The vocabulary comes from the training part alone."""
    name = settings.data or "Python's help topics"
    text = _whole_lines(read_text(settings.data, settings.encoding) if settings.data else _python_help())
    total = len(text) if settings.tokens == "char" else sum(1 for _ in tokenize(text, settings.tokens))
    held_out = (
        0 if settings.valid_data or not settings.valid_fraction else max(2, round(total * settings.valid_fraction))
    )
    if total - held_out <= settings.batch_size:
        raise InputError(
            f"{name} is too short: {max(total - held_out, 0)} tokens are left to train on, and "
            f"--batch_size={settings.batch_size} needs more than that. Use more text or a smaller --batch_size."
        )
    training_tokens = itertools.islice(tokenize(text, settings.tokens), total - held_out)
    vocabulary = Vocabulary.fit(settings.tokens, training_tokens, settings.max_vocabulary)
    train, valid = np.split(vocabulary.encode(text), [total - held_out])
    logger.info("%s: %s tokens to train on, and a vocabulary of %s", name, f"{len(train):,}", f"{len(vocabulary):,}")

    def read_other(path: str | None) -> np.ndarray | None:
        return encode_file(path, vocabulary, settings.encoding) if path else None

    return Corpus(
        vocabulary, train, valid if held_out else read_other(settings.valid_data), read_other(settings.test_data)
    )


def encode_file(path: str, vocabulary: Vocabulary, encoding: str | None) -> np.ndarray:
    ids = vocabulary.encode(_whole_lines(read_text(path, encoding)))
    unknown = float(np.mean(ids == UNKNOWN_ID))
    if unknown > 0.25:
        logger.warning(
            "%.0f%% of the tokens in %s were not seen in training, and count as unknown.", 100 * unknown, path
        )
    return ids


def _whole_lines(text: str) -> str:
    """Editors differ on how a file ends; here it is with exactly one line end."""
    return text.rstrip("\n") + "\n"


def _python_help() -> str:
    return clean("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())))  # Some topics share a text.
