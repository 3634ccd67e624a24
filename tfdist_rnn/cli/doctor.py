"""Prints versions, devices and the kernel choice, and checks and times the fast kernel against the plain equations.

It exits with 1 if the two disagree.
"""

from collections.abc import Sequence

from tfdist_rnn import runtime
from tfdist_rnn.cli.command import Command


def _examine(_: list[str]) -> int:
    runtime.import_tensorflow()
    from tfdist_rnn.cli import diagnosis

    return 0 if diagnosis.examine() else 1


def main(argv: Sequence[str] | None = None) -> int:
    return Command("doctor", __doc__).run(_examine, argv)
