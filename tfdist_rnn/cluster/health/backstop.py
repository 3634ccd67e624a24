"""A small process that ends a task whose watchdog cannot run.

TensorFlow holds Python's interpreter lock while a coordinator sends a new function to its servers, and while workers
first connect. If a peer is lost just then, every thread of the task stops for good, so only another process can act.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from tfdist_rnn.cluster.address import Address
from tfdist_rnn.cluster.health.liveness import RESUME_HINT, Answer, probe

_SECONDS_TO_DIE = 3.0


class Backstop:
    """It acts once there has been no `beat` for `seconds` and one of the `peers`, given by name, does not answer."""

    def __init__(self, peers: Mapping[str, Address], seconds: float) -> None:
        package_parent = Path(__file__).resolve().parents[3]
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([os.getpid(), peers, seconds])],
            cwd=package_parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Out of Ctrl-C's reach. It ends when our pipe closes.
        )

    def beat(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(b".")

    def close(self) -> None:
        self._process.communicate()


def _guard(pid: int, peers: Mapping[str, Address], seconds: float) -> None:
    def heartbeat_arrives(within: float) -> bool:
        return bool(select.select([sys.stdin], [], [], within)[0])

    while os.getppid() == pid:
        if heartbeat_arrives(seconds):
            if not os.read(sys.stdin.fileno(), 4096):
                return
        elif lost := [name for name, address in peers.items() if probe(Address(*address)) is not Answer.ALIVE]:
            with contextlib.suppress(OSError):
                print(
                    f"error: {', '.join(lost)} does not answer, and has blocked this task for {seconds:g} "
                    f"seconds. {RESUME_HINT}",
                    file=sys.stderr,
                )
            os.kill(pid, signal.SIGUSR1)  # On Linux, shells and containers report this death as status 138.
            if not heartbeat_arrives(_SECONDS_TO_DIE):
                os.kill(pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    _guard(*json.loads(sys.argv[1]))
