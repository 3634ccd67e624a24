"""One running task, here or over ssh: its output, its log, and its end."""

import collections
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, TextIO

from tfdist_rnn.cluster.launcher.job import Job, task_variables
from tfdist_rnn.cluster.spec import TaskId

# The command takes the shell's place, and so its pid. Beside it, a watcher reads the launcher's pipe: a line is a
# signal to pass on, and the end of the pipe, however the launcher died, kills the task and all that it started.
_WRAPPER_SCRIPT = (
    "exec 3<&0 </dev/null; "
    '(trap "" HUP INT TERM; while read -r name <&3; do kill -s "$name" $$; done; kill -s KILL 0) >/dev/null 2>&1 & '
    'exec "$@" 3<&-'
)
_SENT_OVER_SSH = ("PYTHONPATH", "KERAS_BACKEND", "TFDIST_RNN_")
_MAX_LINE_BYTES = 2**16
_output_lock = threading.Lock()


class TaskProcess:
    def __init__(self, job: Job, task: TaskId) -> None:
        self.task = task
        self.log_path = Path(job.log_dir, f"{task.role}-{task.number}.log")
        self.ended_at: float | None = None
        self.killed_because: str | None = None
        self._stderr_tail: collections.deque[str] = collections.deque(maxlen=200)
        variables, command = task_variables(job, task), ["sh", "-c", _WRAPPER_SCRIPT, "sh", *job.command]
        if job.is_remote(task):
            command, variables = _over_ssh(job, task, variables, command), {}
        self._process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the tasks in the right order.
        )
        self.pid = self._process.pid
        prefix = f"[{task}] "
        plain = task == job.cluster.leader and not job.prefix_results
        self._relays = [
            threading.Thread(target=self._relay, args=arguments, daemon=True)
            for arguments in [
                (self._process.stdout, sys.stdout, "" if plain else prefix),
                (self._process.stderr, sys.stderr, prefix),
            ]
        ]
        for relay in self._relays:
            relay.start()

    @property
    def status(self) -> int | None:
        """`None` while it runs, and negative where a signal killed it."""
        status = self._process.poll()
        if status is not None and self.ended_at is None:
            self.ended_at = time.monotonic()
        return status

    def send(self, number: signal.Signals) -> None:
        if self.status is None and self._process.stdin is not None:
            with contextlib.suppress(OSError, ValueError):
                os.write(self._process.stdin.fileno(), number.name.removeprefix("SIG").encode() + b"\n")

    def kill(self, reason: str | None = None) -> None:
        """Ends whatever is left of the task, and waits for its last output."""
        if self._process.stdin is not None:
            self._process.stdin.close()
        if self.status is None:
            self.killed_because = reason
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        for relay in self._relays:
            relay.join(2)

    def outcome(self) -> str:
        status = self.status or 0
        if self.killed_because:
            return self.killed_because
        names = {-each.value: each.name for each in signal.Signals}
        return f"was killed by {names[status]}" if status in names else f"exited with status {status}"

    def last_errors(self) -> list[str]:
        """Its last traceback, or else its last lines on stderr."""
        lines = list(self._stderr_tail)
        starts = [index for index, line in enumerate(lines) if line.startswith(("Traceback (most recent", "error: "))]
        return lines[starts[-1] :] if starts else lines[-5:]

    def _relay(self, source: IO[bytes], target: TextIO, prefix: str) -> None:
        """Never stops reading: a task would block on a full pipe if our own output or disk failed."""
        with source:
            for data in iter(lambda: source.readline(_MAX_LINE_BYTES), b""):
                line = data.decode(errors="replace").rstrip("\r\n")
                if target is sys.stderr:
                    self._stderr_tail.append(line)
                with contextlib.suppress(OSError), self.log_path.open("ab") as log:
                    log.write(data)
                with contextlib.suppress(OSError, ValueError), _output_lock:
                    target.write(f"{prefix}{line}\n")
                    target.flush()


def _over_ssh(job: Job, task: TaskId, variables: dict[str, str], command: list[str]) -> list[str]:
    """ssh hands one string to the remote shell, so every word is quoted for it."""
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_SENT_OVER_SSH)}
    assignments = [f"{name}={value}" for name, value in (inherited | variables).items()]
    remote = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(['env', *assignments, *command])}"
    options = {
        "BatchMode": "yes",
        "RequestTTY": "no",
        "ConnectTimeout": round(job.deadlines.peer),
        "ServerAliveInterval": max(1, round(job.deadlines.peer / 3)),
    }
    flags = [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
    return [*(job.ssh or ["ssh"]), *flags, job.cluster.addresses[task].host, remote]
