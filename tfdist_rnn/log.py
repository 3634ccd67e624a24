"""The package's messages. Nothing here configures `logging`, which belongs to the caller.

A message goes to the handlers of `logging.getLogger("tfdist_rnn")` and of the root logger. Unless the first has
handlers, or the root writes to stderr, it is also printed there, so that progress shows in a script that has set up no
logging. The named logger's level, by default INFO, says which messages there are.
"""

import contextlib
import logging
import sys

NAME = "tfdist_rnn"


class _Logger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        named = logging.getLogger(NAME)
        return level >= (named.level or logging.INFO) and level > named.manager.disable and not named.disabled

    def callHandlers(self, record: logging.LogRecord) -> None:
        named = logging.getLogger(NAME)
        if not named.filter(record):
            return
        handlers = [*named.handlers, *(logging.root.handlers if named.propagate else ())]
        handlers = [handler for handler in handlers if record.levelno >= handler.level]
        for handler in handlers:
            handler.handle(record)
        if not named.handlers and not any(map(_writes_to_stderr, handlers)):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            with contextlib.suppress(OSError):  # A closed terminal or a full log disk must not end a run.
                print(prefix + logging.Formatter().format(record), file=sys.stderr, flush=True)


def _writes_to_stderr(handler: logging.Handler) -> bool:
    stream = getattr(getattr(handler, "python_handler", handler), "stream", None)  # absl wraps its handler.
    return stream is not None and stream in (sys.stderr, sys.__stderr__)


logger = _Logger(NAME)
