"""Gets a job ready to run on this host: checks, a private network, ports and a log directory."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

from tfdist_rnn import storage
from tfdist_rnn.cluster.health.liveness import require_free_port
from tfdist_rnn.cluster.launcher.job import Job, task_variables, with_free_ports
from tfdist_rnn.cluster.launcher.namespace import enter_private_network
from tfdist_rnn.cluster.launcher.supervisor import Supervisor
from tfdist_rnn.cluster.membership import EXPOSURE_WARNING
from tfdist_rnn.errors import InputError
from tfdist_rnn.log import logger


def launch(job: Job) -> int:
    """Runs the job to its end, and returns the status to exit with."""
    _check(job)
    private = _isolate(job)
    with contextlib.ExitStack() as stack:
        job = dataclasses.replace(job, cluster=with_free_ports(job.cluster, stack))
        for task in job.tasks:
            task_variables(job, task)  # Refuses a wrong GPU count before anything has started.
            if not job.is_remote(task) and task.role != "evaluator":
                require_free_port(task, job.cluster.addresses[task], wait_seconds=0)
        Path(job.log_dir).mkdir(parents=True, exist_ok=True)
        network = " in a private network" if private else ""
        logger.info("Starting %s%s. Logs are in %s", job.cluster.describe(*job.tasks), network, job.log_dir)
        if not private:
            hint = (
                " On Linux, --isolate runs this job in a network of its own."
                if job.cluster.is_local and not job.only
                else ""
            )
            logger.warning("%s%s", EXPOSURE_WARNING, hint)
        return Supervisor(job).run()


def _check(job: Job) -> None:
    remote = list(filter(job.is_remote, job.tasks))
    if remote and job.ssh is None:
        raise InputError(
            f"{job.cluster.describe(remote[0])} is on another host. Add --ssh to start it from here, or run each "
            "task on its own host with --only=ROLE:INDEX."
        )
    if job.only and any(address.port == 0 for address in job.cluster.addresses.values()):
        raise InputError("--only needs fixed ports: with port 0, tasks that start apart cannot find each other.")
    programs = [job.ssh[0]] if remote and job.ssh else []
    for program in programs + ([job.command[0]] if len(remote) < len(job.tasks) else []):
        if shutil.which(program) is None:
            raise InputError(f"There is no program {program!r} to run. Flags for `train` start with --.")
    script = job.command[1] if len(job.command) > 1 and Path(job.command[0]).name.startswith("python") else ""
    if script.endswith(".py") and len(remote) < len(job.tasks) and not Path(script).exists():
        raise InputError(f"There is no script {script} to run.")


def _isolate(job: Job) -> bool:
    possible = job.cluster.is_local and job.only is None
    if job.isolate and not possible:
        raise InputError("--isolate needs a spec whose hosts are all localhost, started whole, without --only.")
    reads_remote_paths = not all(storage.is_local(word.partition("=")[2] or word) for word in job.command)
    wanted = job.isolate if job.isolate is not None else possible and job.runs_trainer and not reads_remote_paths
    private = wanted and enter_private_network()
    if job.isolate and not private:
        raise InputError("This system does not allow a private network namespace. Drop --isolate, and use a firewall.")
    return private
