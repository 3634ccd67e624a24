"""Text to token ids and back, by character or by word."""

import collections
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from tfdist_rnn.tasks.text import TokenKind

UNKNOWN = "<unk>"
UNKNOWN_ID = 0
END_OF_LINE = "<eos>"


def tokenize(text: str, kind: TokenKind) -> Sequence[str]:
    """Characters; or words between white space, with `<eos>` for each line end."""
    return text if kind == "char" else text.replace("\n", f" {END_OF_LINE} ").split()


def count(tokens: Sequence[str]) -> collections.Counter[str]:
    if not isinstance(tokens, str):
        return collections.Counter(tokens)
    counts = np.bincount(_code_points(tokens))
    return collections.Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts)})


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), "<u4")


class Vocabulary:
    """Id 0 stands for every token that training did not see, and for a corpus's own `<unk>`."""

    def __init__(self, kind: TokenKind, tokens: Sequence[str]) -> None:
        self.kind = kind
        self.tokens = list(tokens)
        self.dtype = np.min_scalar_type(len(self.tokens))
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def fit(cls, kind: TokenKind, tokens: Iterable[str], max_size: int) -> Self:
        """The most frequent tokens, in that order. `tokens` may be a `Counter` of them."""
        counts = collections.Counter(tokens)
        del counts[UNKNOWN]
        return cls(kind, [UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))[: max_size - 1]])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> np.ndarray:
        if self.kind == "char":
            return self._id_by_code_point[_code_points(text)]
        ids = map(self._ids.get, tokenize(text, self.kind), itertools.repeat(UNKNOWN_ID))
        return np.fromiter(ids, self.dtype)

    @functools.cached_property
    def _id_by_code_point(self) -> np.ndarray:
        table = np.full(sys.maxunicode + 1, UNKNOWN_ID, self.dtype)
        table[[ord(token) for token in self.tokens[1:]]] = np.arange(1, len(self))
        return table

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[index] for index in ids]
        if self.kind == "char":
            return "".join(tokens)
        return re.sub(f" ?{END_OF_LINE} ?", "\n", " ".join(tokens))
