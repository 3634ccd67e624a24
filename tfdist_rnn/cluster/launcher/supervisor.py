"""Watches a job's processes: passes signals on, restarts what dies, and reports the failure that came first."""

import contextlib
import json
import signal
import time
from collections.abc import Callable
from pathlib import Path

from tfdist_rnn import storage
from tfdist_rnn.cluster.health.liveness import INTERVAL_SECONDS, Answer, Liveness, probe_all
from tfdist_rnn.cluster.launcher.job import Job
from tfdist_rnn.cluster.launcher.process import TaskProcess
from tfdist_rnn.cluster.spec import TaskId
from tfdist_rnn.errors import ClusterError
from tfdist_rnn.log import logger

_LOST_PEER = ClusterError.exit_status
_SAVED_AND_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGINT)
_SSH_FAILED = 255
_FAILURE_SECONDS = 3.0  # For the task that caused a failure to exit too.
_SERVER_EXIT_SECONDS = 15.0  # For servers to exit by themselves after training.
_SAVE_SECONDS = 300.0  # For a save after a signal.


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job, self._cluster = job, job.cluster
        self._processes: dict[TaskId, TaskProcess] = {}
        self._liveness = Liveness({task: job.cluster.addresses[task] for task in job.tasks if task.role != "evaluator"})
        self._restarting: dict[TaskId, float] = {}  # Tasks to start again, and how long to wait for their hosts.
        self._signals: list[int] = []
        self._restarts = 0

    def run(self) -> int:
        def note(number: int, _: object) -> None:
            self._signals.append(number)

        handled = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            handled.append(signal.SIGHUP)
        previous = {number: signal.signal(number, note) for number in handled}
        try:
            while (status := self._attempt()) is None:
                self._restarts += 1
                logger.warning("Restarting the job from its last checkpoint (%s).", self._restart_count())
                self._wait_unless_signalled(min(self._restarts, 5), lambda: False)
                self._wait_unless_signalled(self._job.deadlines.startup, lambda: self._is_ready(*self._job.tasks))
            return status
        finally:
            self._kill_all()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _attempt(self) -> int | None:
        """Runs every task once. Returns the launcher's exit status, or `None` to try again."""
        self._processes, self._restarting = {}, {}
        for task in self._job.tasks if not self._signals else []:
            self._start(task)
        essential = [task for task in self._job.tasks if self._job.only or not self._is_auxiliary(task)]
        while not self._signals:
            failed = [process for process in self._processes.values() if process.status]
            if all(self._processes[task].status == 0 for task in essential):
                return self._finish()
            if any(process.task in essential and process.status in _SAVED_AND_STOPPED for process in failed):
                return self._stop(next(each.status for each in failed if each.status in _SAVED_AND_STOPPED) or 1)
            if not all(map(self._can_do_without, failed)):
                return self._fail()
            for process in failed:
                self._replace(process)
            self._restart_ready_tasks()
            self._liveness.poll()
            for task in self._processes.keys() & self._liveness.frozen(self._job.deadlines.peer):
                self._processes[task].kill(f"did not answer for {self._job.deadlines.peer:g} seconds, and was killed")
            self._wait_unless_signalled(INTERVAL_SECONDS, lambda: any(each.status for each in self._processes.values()))
        return self._stop(128 + (signal.SIGINT if self._signals[0] == signal.SIGINT else signal.SIGTERM))

    def _is_ready(self, *tasks: TaskId) -> bool:
        """After a cut link, a host must be back, and the task's last process gone from it, for a restart to work."""
        remote = [task for task in tasks if self._job.is_remote(task)]
        answers = probe_all({task: self._cluster.addresses[task] for task in remote})
        return all(answer is Answer.REFUSED for answer in answers.values())

    def _restart_ready_tasks(self) -> None:
        for task, deadline in list(self._restarting.items()):
            if self._is_ready(task) or time.monotonic() > deadline:
                del self._restarting[task]
                self._start(task)

    def _start(self, task: TaskId) -> None:
        self._liveness.forget(task)
        self._processes[task] = TaskProcess(self._job, task)
        if len(self._processes) == len(self._job.tasks) or self._restarts:
            self._write_tasks_json()

    def _write_tasks_json(self) -> None:
        path = Path(self._job.log_dir, "tasks.json")
        entries = {}
        if self._job.only or self._restarts:  # Other launchers may share the directory.
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                entries = {entry["task"]: entry for entry in json.loads(path.read_text())}
        for task, process in self._processes.items():
            entries[str(task)] = {"task": str(task), "pid": process.pid, "address": str(self._cluster.addresses[task])}
        with contextlib.suppress(OSError):
            storage.replace_bytes(str(path), json.dumps(list(entries.values()), indent=1).encode())

    def _is_auxiliary(self, task: TaskId) -> bool:
        return task.role == "evaluator" or self._cluster.only_serves(task)

    def _is_permanent(self, process: TaskProcess) -> bool:
        """The trainer's status 1 is bad input, a full disk or divergence, which another try would only repeat."""
        return self._job.runs_trainer and process.status == 1

    def _can_do_without(self, process: TaskProcess) -> bool:
        task = process.task
        if self._job.only or task.role == "ps" or not self._is_auxiliary(task):
            return False
        if task.role == "evaluator":
            return True
        others = [each for each in self._processes.values() if each.task.role == "worker" and each.status is None]
        can_restart = self._restarts < self._job.max_restarts
        has_joined = self._cluster.leader in self._liveness.seen
        return not self._is_permanent(process) and (can_restart or (bool(others) and has_joined))

    def _replace(self, process: TaskProcess) -> None:
        """Restarts a worker of parameter servers, or an evaluator, alone."""
        process.kill()
        what = f"{self._cluster.describe(process.task)} {process.outcome()}; its log is {process.log_path}."
        if self._restarts < self._job.max_restarts and not self._is_permanent(process):
            self._restarts += 1
            logger.warning("%s Restarting it alone (%s).", what, self._restart_count())
            self._restarting[process.task] = time.monotonic() + self._job.deadlines.startup
        else:
            logger.warning("%s The job goes on without it.", what)
        self._liveness.forget(process.task)
        del self._processes[process.task]

    def _finish(self) -> int:
        evaluators = [process for task, process in self._processes.items() if task.role == "evaluator"]
        self._wait_unless_signalled(_SERVER_EXIT_SECONDS, self._all_ended)
        seconds = self._job.deadlines.startup + _SAVE_SECONDS
        if not self._wait_unless_signalled(seconds, lambda: all(each.status is not None for each in evaluators)):
            logger.warning("The evaluator had not finished %g seconds after training, and was killed.", seconds)
        return 0

    def _stop(self, status: int) -> int:
        """Tells the trainers to save, and waits for them, unless a second Ctrl-C comes. Their servers must stay."""
        saving = [each for task, each in self._processes.items() if self._job.only or not self._is_auxiliary(task)]
        for process in saving:
            # Forward only the launcher's own signal: a second SIGINT would abort a task's save.
            process.send(signal.Signals(status - 128) if self._signals else signal.SIGTERM)
        self._wait(
            _SAVE_SECONDS,
            lambda: self._signals.count(signal.SIGINT) > 1 or all(each.status is not None for each in saving),
        )
        return status

    def _fail(self) -> int | None:
        def causes() -> list[TaskProcess]:
            return [process for process in self._processes.values() if process.status not in (None, 0, _LOST_PEER)]

        self._wait(_FAILURE_SECONDS, lambda: bool(causes()))
        failed = [process for process in self._processes.values() if process.status]
        first = min(causes() or failed, key=lambda each: each.ended_at or 0)
        for process in self._processes.values():
            process.send(signal.SIGTERM)
        self._wait(_FAILURE_SECONDS, self._all_ended)
        self._kill_all()
        self._report(first, [each for each in failed if each is not first])
        if self._restarts < self._job.max_restarts and not self._is_permanent(first):
            return None
        lost = first.status in (_LOST_PEER, _SSH_FAILED) or (first.status or 0) < 0
        return _LOST_PEER if lost else 1

    def _report(self, first: TaskProcess, later: list[TaskProcess]) -> None:
        lines = [f"First failure: {self._cluster.describe(first.task)} {first.outcome()}. Its log is {first.log_path}."]
        if (first.status or 0) > 0:
            lines += [f"    {line}" for line in first.last_errors()]
        if later:
            lines.append("After it: " + "; ".join(f"{each.task} {each.outcome()}" for each in later) + ".")
        logger.error("%s", "\n".join(lines))

    def _restart_count(self) -> str:
        return f"restart {self._restarts} of {self._job.max_restarts}"

    def _all_ended(self) -> bool:
        return None not in [process.status for process in self._processes.values()]

    def _kill_all(self) -> None:
        for process in self._processes.values():
            process.kill()

    def _wait_unless_signalled(self, seconds: float, done: Callable[[], bool]) -> bool:
        return self._wait(seconds, lambda: bool(self._signals) or done())

    def _wait(self, seconds: float, done: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._all_ended()  # Notes when each one ends.
            time.sleep(0.05)
        return done()
