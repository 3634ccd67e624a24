"""The `train` command after its flags: read the data, make the strategy and the model, train, and summarise."""

import functools
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING

from tfdist_rnn import runtime, storage
from tfdist_rnn.checkpoint.store import Store
from tfdist_rnn.log import logger
from tfdist_rnn.tasks.corpus import Corpus, read_corpus
from tfdist_rnn.tasks.settings import Settings

if TYPE_CHECKING:
    from tfdist_rnn.tasks.task import Task

DEMO_STEPS = 1000
DEFAULT_EPOCHS = 10


def train(settings: Settings) -> None:
    make_task = _read_data(settings)
    runtime.import_tensorflow()
    for line in _train(settings, make_task):
        print(line)


def _read_data(settings: Settings) -> Callable[[], "Task"]:
    """Reads the files now, while an error is quick. What it returns needs TensorFlow."""
    return functools.partial(_text_task, settings, read_corpus(settings))


def _text_task(settings: Settings, corpus: Corpus) -> "Task":
    from tfdist_rnn.tasks.text import TextTask

    return TextTask(settings, corpus)


def _train(settings: Settings, make_task: Callable[[], "Task"]) -> list[str]:
    import keras

    from tfdist_rnn.tasks.optimizers import make_optimizer
    from tfdist_rnn.training.strategies import create_strategy
    from tfdist_rnn.training.trainer import Trainer

    strategy = create_strategy(settings.strategy, replicas=settings.replicas)
    task = make_task()
    last_step = _last_step(settings, len(task.train))
    keras.utils.set_random_seed(settings.seed)
    with strategy.scope():
        optimizer = make_optimizer(settings, len(task.train), last_step)
        if settings.precision == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model = task.compiled_model(optimizer)
    model_dir = model_dir_of(settings)
    logger.info(
        "%s with %d replica(s); %s parameters; %d steps of %d an epoch; writing to %s",
        type(strategy).__name__,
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
    )
    history = trainer.fit(task.train, steps=last_step, validation_data=task.valid, test_data=task.test)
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


def model_dir_of(settings: Settings) -> str:
    stem = re.sub(r"[^\w-]+", "_", PurePath(settings.data).name.split(".")[0]) if settings.data else "demo"
    return storage.normalise(settings.model_dir or f"runs/{stem or 'data'}")
