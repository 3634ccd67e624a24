"""Text to token ids and back, by character or by word."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

UNKNOWN = "<unk>"
UNKNOWN_ID = 0
END_OF_LINE = "<eos>"
KINDS = ("char", "word")


def tokenize(text: str, kind: str) -> Iterator[str]:
    """Characters; or words between white space, with `<eos>` for each line end."""
    if kind == "char":
        return iter(text)
    return (END_OF_LINE if match[0] == "\n" else match[0] for match in re.finditer(r"\S+|\n", text))


class Vocabulary:
    """Id 0 stands for every token that training did not see, and for a corpus's own `<unk>`."""

    def __init__(self, kind: str, tokens: Sequence[str]) -> None:
        self.kind = kind
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def fit(cls, kind: str, tokens: Iterable[str], max_size: int) -> Self:
        """The most frequent tokens, in that order."""
        counts = collections.Counter(tokens)
        del counts[UNKNOWN]
        return cls(kind, [UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))[: max_size - 1]])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> np.ndarray:
        ids = map(self._ids.get, tokenize(text, self.kind), itertools.repeat(UNKNOWN_ID))
        return np.fromiter(ids, np.min_scalar_type(len(self)))

    def decode(self, ids: Iterable[int]) -> str:
        tokens = [self.tokens[index] for index in ids]
        if self.kind == "char":
            return "".join(tokens)
        return re.sub(f" ?{END_OF_LINE} ?", "\n", " ".join(tokens))
