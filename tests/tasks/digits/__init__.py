"""A fourth task, for `test_registry.py`: the next digit of a file that begins with DIGITS."""

from dataclasses import dataclass

from tfdist_rnn.tasks.settings import flag
from tfdist_rnn.tasks.task import Task


@dataclass(frozen=True)
class DigitSettings:
    """Digits"""

    base: int = flag(10, "How many digits there are.", minimum=2)


@dataclass(frozen=True)
class GuessSettings:
    """Guessing digits"""

    joiner: str = flag("", "What goes between the guesses.")


TASK = Task(
    package=__name__,
    noun="digits",
    train_flags=DigitSettings,
    predict_flags=GuessSettings,
    needs="a file of digits",
    recognises=lambda start: start.startswith(b"DIGITS"),
)
