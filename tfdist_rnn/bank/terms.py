"""A bank's modes, statuses and limits. It imports no TensorFlow, so that a command can refuse its flags at once."""

from typing import Literal, get_args

from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.errors import CheckpointError

Mode = Literal["auto", "stacked", "side_by_side"]
_, STACKED, SIDE_BY_SIDE = MODES = get_args(Mode)
Status = Literal["finished", "stopped early", "diverged"]
FINISHED, STOPPED_EARLY, DIVERGED = get_args(Status)
MAX_MEMBERS = 100_000
NO_SERVERS = (
    "A bank's members share no weights, so it has no use for parameter servers or an evaluator. Use the one_device, "
    "mirrored or multi_worker strategy."
)


def require_no_single_run(model_dir: str) -> None:
    if Store(model_dir).paths():
        raise CheckpointError(f"{model_dir} holds the run of a single model. Use another directory for several.")
