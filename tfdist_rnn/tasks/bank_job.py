"""The `train` command for several models."""

import dataclasses
import functools
from typing import TYPE_CHECKING

from tfdist_rnn.bank.names import member_directories
from tfdist_rnn.bank.terms import DIVERGED, require_no_single_run
from tfdist_rnn.errors import CheckpointError, InputError, NonFiniteLossError
from tfdist_rnn.log import logger
from tfdist_rnn.tasks import bank_manifest, job
from tfdist_rnn.tasks.bank_manifest import SKIPPED, TRAINING, Entry, Manifest
from tfdist_rnn.tasks.bank_members import BankSettings, Candidate, read_candidates, require_some
from tfdist_rnn.tasks.settings import Settings

if TYPE_CHECKING:
    import tensorflow as tf

    from tfdist_rnn.bank.member import MemberResult
    from tfdist_rnn.tasks.task import Task

_MAX_SKIPS_SHOWN = 10


def train(settings: Settings, bank: BankSettings) -> None:
    require_no_single_run(settings.run_dir)
    if bank_manifest.is_bank(settings.run_dir):
        earlier = bank_manifest.read_manifest(settings.run_dir).one_model_per
        if earlier != bank.one_model_per:
            made = f"with --one_model_per={earlier}" if earlier else "without --one_model_per"
            raise CheckpointError(f"The models in {settings.run_dir} were trained {made}. Use another directory.")
    job.under_strategy(settings, lambda: read_candidates(settings, bank), functools.partial(_train, settings, bank))


def _train(
    settings: Settings, bank: BankSettings, candidates: list[Candidate], strategy: "tf.distribute.Strategy"
) -> list[str]:
    from tfdist_rnn.cluster.role import role_of
    from tfdist_rnn.tasks import bank_summary

    candidates, tasks = _with_tasks(candidates, needs_validation=bank.patience is not None)
    names = list(tasks)
    directories = dict(zip(names, member_directories(names), strict=True))

    def manifest(statuses: dict[str, str]) -> Manifest:
        entries = [
            Entry(name=each.name, directory=directories[each.name], source=each.source, status=statuses[each.name])
            for each in candidates
            if each.name in tasks
        ]
        return Manifest(model_dir=settings.run_dir, one_model_per=bank.one_model_per, members=entries)

    # An earlier one stays until this run has shown itself to be the same.
    if role_of(strategy).is_chief and not bank_manifest.is_bank(settings.run_dir):
        manifest(dict.fromkeys(names, TRAINING)).write()
    logger.info(
        "%d model(s) on %d device(s); writing to %s", len(names), strategy.num_replicas_in_sync, settings.run_dir
    )
    results = _fit(settings, bank, tasks, strategy)
    if not role_of(strategy).is_chief:
        return []
    manifest({name: result.status for name, result in results.items()}).write()
    lines = bank_summary.close_bank(settings, candidates, results)
    if all(result.status == DIVERGED for result in results.values()):
        print(*lines, sep="\n")
        raise NonFiniteLossError(
            "Every model has diverged. Lower the learning rate, clip the gradients, or look for NaN and infinity in "
            "the data."
        )
    return lines


def _with_tasks(candidates: list[Candidate], needs_validation: bool) -> tuple[list[Candidate], dict[str, "Task"]]:
    """A member whose data does not suit its task is skipped, like one whose data cannot be read."""
    checked, tasks = [], {}
    for candidate in candidates:
        try:
            if isinstance(candidate.data, InputError):
                raise candidate.data
            task = job.make_task(candidate.settings, candidate.data)
            if needs_validation and task.valid is None:
                raise InputError("It has no validation data, which --patience needs.")
            tasks[candidate.name] = task
        except InputError as error:
            candidate = dataclasses.replace(candidate, data=error)
        checked.append(candidate)
    require_some(checked)
    skipped = [each for each in checked if each.name not in tasks]
    for each in skipped[:_MAX_SKIPS_SHOWN]:
        logger.warning("Member %r is %s. %s", each.name, SKIPPED, each.data)
    if len(skipped) > _MAX_SKIPS_SHOWN:
        logger.warning("So are %d more; members.csv will say why.", len(skipped) - _MAX_SKIPS_SHOWN)
    return checked, tasks


def _fit(
    settings: Settings, bank: BankSettings, by_name: dict[str, "Task"], strategy: "tf.distribute.Strategy"
) -> dict[str, "MemberResult"]:
    from tfdist_rnn.bank.model_bank import ModelBank

    tasks = list(by_name.values())
    models = ModelBank(
        [task.initial_model for task in tasks],
        list(by_name),
        settings.run_dir,
        seed=[task.settings.seed for task in tasks],
        patience=bank.patience,
        strategy=strategy,
        mode=bank.mode,
        group_size=bank.group_size,
        pad=True,
        log_every=[task.log_every for task in tasks],
        eval_every=[task.eval_every for task in tasks],
        checkpoint_every=settings.checkpoint_every,
        keep_checkpoints=settings.keep_checkpoints,
        metadata=[task.metadata for task in tasks],
    )
    results = models.fit(
        [task.train for task in tasks],
        steps=[task.last_step for task in tasks],
        validation_data=[task.valid for task in tasks],
        test_data=[task.test for task in tasks],
    )
    return {result.name: result for result in results}
