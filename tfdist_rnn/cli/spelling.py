"""Makes the messages of `interop` name a command's flags, where they would name Python's arguments."""

import contextlib

from tfdist_rnn.interop.arguments import spelled_by


def arguments_as_flags() -> contextlib.AbstractContextManager[None]:
    return spelled_by(_as_flag)


def _as_flag(name: str, value: object) -> str:
    if value is None or value is True:
        return f"--{name}"
    return f"--no{name}" if value is False else f"--{name}={value}"
