"""The `train` command after its flags: read the data, make the strategy and the model, train, and summarise."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tfdist_rnn import log, runtime, storage
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.cluster.membership import find_membership
from tfdist_rnn.errors import CheckpointError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.bank_manifest import is_bank
from tfdist_rnn.tasks.reading import Data, read_data
from tfdist_rnn.tasks.settings import Settings

if TYPE_CHECKING:
    import tensorflow as tf

    from tfdist_rnn.tasks.task import Task

Read = TypeVar("Read")


def train(settings: Settings) -> None:
    if is_bank(settings.run_dir):
        raise CheckpointError(
            f"{settings.run_dir} holds several models. To go on with them all, repeat the flags that made them. For "
            f"one alone, say --model_dir={storage.join(settings.run_dir, 'members', 'NAME')}."
        )
    under_strategy(
        settings, lambda: read_data(settings), lambda data, strategy: _train(make_task(settings, data), strategy)
    )


def under_strategy(
    settings: Settings, read: Callable[[], Read], run: Callable[[Read, "tf.distribute.Strategy"], list[str]]
) -> None:
    """Reads the data, makes the strategy, gives both to `run`, and prints the lines that it returns."""
    membership = find_membership(settings.strategy)
    # A cluster comes together first: its servers need no data, and reading it must not run down their deadline.
    data = read() if membership is None else None
    if membership is not None and not membership.is_leader and membership.task.role != "evaluator":
        named = logging.getLogger(log.NAME)
        named.setLevel(max(named.level, logging.WARNING) if named.level > logging.DEBUG else named.level)
    runtime.import_tensorflow()
    from tfdist_rnn.cluster.strategies import create_strategy

    try:
        strategy = create_strategy(
            settings.strategy,
            replicas=settings.replicas,
            partition_bytes=settings.partition_bytes,
            startup_timeout=settings.startup_timeout,
            peer_timeout=settings.peer_timeout,
        )
        lines = run(data or read(), strategy)
    except Exception as error:
        raise lifecycle.as_cluster_error(error) or error from error.__cause__
    for line in lines:
        print(line)


def make_task(settings: Settings, data: Data) -> "Task":
    """For what `read_data` returned. This imports TensorFlow."""
    from tfdist_rnn.tasks.array_data import ArrayData
    from tfdist_rnn.tasks.arrays.task import ArraysTask
    from tfdist_rnn.tasks.corpus import Corpus
    from tfdist_rnn.tasks.text.task import TextTask

    if isinstance(data, Corpus):
        return TextTask(settings, data)
    if isinstance(data, ArrayData):
        return ArraysTask(settings, data)
    from tfdist_rnn.tasks.series.task import SeriesTask

    return SeriesTask(settings, data)


def _train(task: "Task", strategy: "tf.distribute.Strategy") -> list[str]:
    from tfdist_rnn.cluster.role import role_of
    from tfdist_rnn.tasks.closing import close_run
    from tfdist_rnn.training.trainer import Trainer

    settings = task.settings
    with strategy.scope():
        model = task.initial_model()
    logger.info(
        "%s with %d replica(s); %s parameters; %d steps of %d an epoch; writing to %s",
        type(strategy).__name__.removesuffix("V2").replace("CollectiveAllReduce", "MultiWorkerMirrored"),
        strategy.num_replicas_in_sync,
        f"{model.count_params():,}",
        task.last_step,
        len(task.train),
        settings.run_dir,
    )
    trainer = Trainer(
        model,
        settings.run_dir,
        seed=settings.seed,
        log_every=task.log_every,
        eval_every=task.eval_every,
        checkpoint_every=settings.checkpoint_every,
        keep_checkpoints=settings.keep_checkpoints,
        metadata=task.metadata,
        lanes=settings.lanes,
        tensorboard=settings.tensorboard,
    )
    history = trainer.fit(task.train, steps=task.last_step, validation_data=task.valid, test_data=task.test)
    return close_run(task, history) if role_of(strategy).is_chief else []
