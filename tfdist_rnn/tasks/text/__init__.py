"""Language modelling, by character or by word."""

from dataclasses import dataclass
from typing import Literal

from tfdist_rnn.tasks.settings import flag
from tfdist_rnn.tasks.task import Task

TokenKind = Literal["char", "word"]


@dataclass(frozen=True)
class TextSettings:
    """Text"""

    tokens: TokenKind = flag("char", "Words are split at white space, with <eos> for a line end.")
    max_vocabulary: int = flag(50_000, "Rarer tokens than these count as unknown.", minimum=2)
    sample_length: int = flag(300, "Tokens to generate for the closing summary.", minimum=0)


@dataclass(frozen=True)
class SamplingSettings:
    """Generating text"""

    prompt: str | None = flag(None, "The text to continue.")
    length: int = flag(400, "Tokens to generate.")
    temperature: float = flag(0.8, "Lower is more predictable; 0 always takes the likeliest token.")
    top_k: int = flag(0, "Draw from only this many of the likeliest tokens; 0 for all.", minimum=0)


TASK = Task(
    package=__name__, noun="text", train_flags=TextSettings, predict_flags=SamplingSettings, data_flags=("encoding",)
)
