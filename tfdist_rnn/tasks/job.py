"""The `train` command after its flags: read the data, make the strategy and the model, train, and summarise."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfdist_rnn import runtime
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.cluster import lifecycle
from tfdist_rnn.cluster.membership import find_membership
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.corpus import Corpus, read_corpus
from tfdist_rnn.tasks.settings import Settings

if TYPE_CHECKING:
    import tensorflow as tf

    from tfdist_rnn.tasks.task import Task

DEMO_STEPS = 1000
DEFAULT_EPOCHS = 10


def train(settings: Settings) -> None:
    membership = find_membership(settings.strategy)
    # A cluster comes together first: its servers need no data, and reading it must not run down their deadline.
    make_task = _read_data(settings) if membership is None else None
    if membership is not None and not membership.is_leader and membership.task.role != "evaluator":
        logger.setLevel(max(logger.level, logging.WARNING) if logger.level > logging.DEBUG else logger.level)
    runtime.import_tensorflow()
    from tfdist_rnn.training.strategies import create_strategy

    try:
        strategy = create_strategy(
            settings.strategy,
            replicas=settings.replicas,
            partition_bytes=settings.partition_bytes,
            startup_timeout=settings.startup_timeout,
            peer_timeout=settings.peer_timeout,
        )
        lines = _train(settings, strategy, (make_task or _read_data(settings))())
    except Exception as error:
        raise lifecycle.as_cluster_error(error) or error from error.__cause__
    for line in lines:
        print(line)


def _read_data(settings: Settings) -> Callable[[], "Task"]:
    """Reads the files now, while an error is quick. What it returns needs TensorFlow."""
    return functools.partial(_text_task, settings, read_corpus(settings))


def _text_task(settings: Settings, corpus: Corpus) -> "Task":
    from tfdist_rnn.tasks.text import TextTask

    return TextTask(settings, corpus)


def _train(settings: Settings, strategy: "tf.distribute.Strategy", task: "Task") -> list[str]:
    import keras

    from tfdist_rnn.tasks.optimizers import make_optimizer
    from tfdist_rnn.training.trainer import Trainer

    last_step = _last_step(settings, len(task.train))
    keras.utils.set_random_seed(settings.seed)
    with strategy.scope():
        optimizer = make_optimizer(settings, len(task.train), last_step)
        if settings.precision == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model = task.compiled_model(optimizer)
    model_dir = settings.run_dir
    logger.info(
        "%s with %d replica(s); %s parameters; %d steps of %d an epoch; writing to %s",
        type(strategy).__name__.removesuffix("V2").replace("CollectiveAllReduce", "MultiWorkerMirrored"),
        strategy.num_replicas_in_sync,
        f"{model.count_params():,}",
        last_step,
        len(task.train),
        model_dir,
    )
    trainer = Trainer(
        model,
        model_dir,
        seed=settings.seed,
        log_every=settings.log_every,
        eval_every=settings.eval_every,
        checkpoint_every=settings.checkpoint_every,
        keep_checkpoints=settings.keep_checkpoints,
        metadata=task.metadata,
        lanes=settings.lanes,
    )
    history = trainer.fit(task.train, steps=last_step, validation_data=task.valid, test_data=task.test)
    if not lifecycle.is_leader():
        return []
    store = Store(model_dir)
    latest, best = store.latest() or model_dir, store.best()
    lines = [f"step {history.step} (epoch {history.step / len(task.train):.2f})", f"checkpoint {latest}"]
    if best not in (None, latest):
        lines.append(f"lowest validation loss at {best}")
    return lines + task.summary(history, latest)


def _last_step(settings: Settings, steps_per_epoch: int) -> int:
    limits = [settings.steps, None if settings.epochs is None else settings.epochs * steps_per_epoch]
    default = DEFAULT_EPOCHS * steps_per_epoch if settings.data else DEMO_STEPS
    return min((limit for limit in limits if limit is not None), default=default)
