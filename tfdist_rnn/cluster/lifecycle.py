"""This process as a task of a cluster, from joining it to exiting with the right status. A process joins only once."""

import atexit
import os
import sys
from dataclasses import dataclass
from types import TracebackType
from typing import NoReturn

from tfdist_rnn.cluster.liveness import require_free_port
from tfdist_rnn.cluster.membership import EXPOSURE_WARNING, LAUNCHED_VARIABLE, Deadlines, Membership, without_proxy
from tfdist_rnn.cluster.watchdog import Watchdog, exit_now
from tfdist_rnn.errors import ClusterError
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
    status: int = 0  # For the servers, if the script ends without saying.


joined: JoinedTask | None = None


def join(membership: Membership, deadlines: Deadlines) -> JoinedTask:
    global joined
    cluster, task = membership.cluster, membership.task
    os.environ.update(without_proxy(cluster, os.environ))
    sys.excepthook = _exit_for_a_lost_peer
    if task.role == "evaluator":
        joined = JoinedTask(membership, deadlines, None)
        return joined
    require_free_port(task, cluster.addresses[task])
    if membership.is_leader and LAUNCHED_VARIABLE not in os.environ:
        logger.warning("%s", EXPOSURE_WARNING)
    joined = JoinedTask(membership, deadlines, Watchdog(membership, deadlines))
    atexit.register(lambda: _leave(1 if hasattr(sys, "last_value") else joined.status))
    return joined


def is_evaluator() -> bool:
    return joined is not None and joined.membership.task.role == "evaluator"


def is_leader() -> bool:
    """Whether this process writes the job's files and results. Outside a cluster it does."""
    return joined is None or joined.membership.is_leader


def note_status(status: int) -> None:
    if joined is not None:
        joined.status = status


def as_cluster_error(error: BaseException) -> ClusterError | None:
    """The error in our words, if it is TensorFlow's for a peer that is gone."""
    if isinstance(error, ClusterError):
        return error
    if joined is None or joined.watchdog is None or not type(error).__module__.startswith("tensorflow"):
        return None
    # A task that restarts at once leaves other errors behind, such as a variable that no longer exists.
    if (
        type(error).__name__ in _CONNECTION_ERRORS
        or "grpc_status" in str(error).lower()
        or "ollective ops" in str(error)
    ):
        return joined.watchdog.explain(type(error).__name__)
    return None


def exit_task(status: int, message: str | None = None) -> NoReturn:
    if message:
        print(message, file=sys.stderr, flush=True)
    _leave(status)
    exit_now(status)


def _leave(status: int) -> None:
    if joined is None or joined.watchdog is None:
        return
    joined.watchdog.stop()
    if joined.membership.is_leader and joined.membership.cluster.has_parameter_servers:
        from tfdist_rnn.cluster.server import dismiss_servers

        dismiss_servers(joined.membership.cluster, status)


_usual_excepthook = sys.excepthook


def _exit_for_a_lost_peer(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    lost = as_cluster_error(error)
    if lost is not None:
        exit_task(lost.exit_status, f"error: {lost}")
    _usual_excepthook(kind, error, traceback)
