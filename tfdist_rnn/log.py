"""The package's logger. It writes plain lines to stderr, and `logging.getLogger("tfdist_rnn")` configures it."""

import contextlib
import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, because a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):  # A closed terminal or a full log disk must not end a run.
            print(prefix + self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("tfdist_rnn")
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False
