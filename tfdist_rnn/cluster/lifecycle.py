"""This process as a task of a cluster, from joining it to exiting with the right status. A process joins only once."""

import atexit
import os
import sys
from dataclasses import dataclass

from tfdist_rnn.cluster.health.liveness import require_free_port
from tfdist_rnn.cluster.health.watchdog import Watchdog, exit_now
from tfdist_rnn.cluster.membership import EXPOSURE_WARNING, LAUNCHED_VARIABLE, Deadlines, Membership, without_proxy
from tfdist_rnn.errors import ClusterError, InputError
from tfdist_rnn.log import logger

# What TensorFlow raises when a connection fails. The names spare this module its import.
_CONNECTION_ERRORS = (
    "UnavailableError",
    "AbortedError",
    "DeadlineExceededError",
    "CancelledError",
    "PSUnavailableError",
)


@dataclass
class JoinedTask:
    membership: Membership
    deadlines: Deadlines
    watchdog: Watchdog | None  # An evaluator has none, since nothing can block it.
    status: int = 0  # What the servers are told to exit with, if the script ends without saying.


_joined: JoinedTask | None = None  # Only for what the process has one of: its port and its exit.


def join(membership: Membership, deadlines: Deadlines) -> JoinedTask:
    global _joined
    if _joined is not None:
        raise InputError("This process has joined its cluster already. Call create_strategy once, and keep its result.")
    cluster, task = membership.cluster, membership.task
    if task.role == "evaluator":
        _joined = JoinedTask(membership, deadlines, None)
        return _joined
    os.environ.update(without_proxy(cluster, os.environ))
    require_free_port(task, cluster.addresses[task])
    if membership.is_leader and LAUNCHED_VARIABLE not in os.environ:
        logger.warning("%s", EXPOSURE_WARNING)
    _joined = JoinedTask(membership, deadlines, Watchdog(membership, deadlines))
    atexit.register(_at_exit, _joined)
    return _joined


def as_cluster_error(error: BaseException) -> ClusterError | None:
    """The error in our words, if it is TensorFlow's for a peer that is gone."""
    if isinstance(error, ClusterError):
        return error
    if _joined is None or _joined.watchdog is None or not type(error).__module__.startswith("tensorflow"):
        return None
    # A task that restarts at once leaves other errors behind, such as a variable that no longer exists.
    if (
        type(error).__name__ in _CONNECTION_ERRORS
        or "grpc_status" in str(error).lower()
        or "ollective ops" in str(error)
    ):
        return _joined.watchdog.explain(type(error).__name__)
    return None


def exit_if_joined(status: int) -> None:
    """Ends a task of a cluster at once, because TensorFlow's shutdown would wait on its peers."""
    if _joined is not None:
        _leave(_joined, status)
        exit_now(status)


def _at_exit(task: JoinedTask) -> None:
    """A script that dies of a lost peer exits with the status that asks for a restart."""
    uncaught = getattr(sys, "last_value", None)
    lost = uncaught and as_cluster_error(uncaught)
    if lost:
        print(f"error: {lost}", file=sys.stderr, flush=True)
        exit_if_joined(lost.exit_status)
    _leave(task, 1 if uncaught else task.status)


def _leave(task: JoinedTask, status: int) -> None:
    if task.watchdog is None:
        return
    task.watchdog.stop()
    if task.membership.is_leader and task.membership.cluster.has_parameter_servers:
        from tfdist_rnn.cluster.server import dismiss_servers

        dismiss_servers(task.membership.cluster, status)
