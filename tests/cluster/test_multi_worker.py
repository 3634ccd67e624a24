"""Synchronous workers, with real processes, against one device."""

import json
import signal

import pytest

from tests.support.clusters import (
    SPECS,
    assert_same_checkpoint,
    has_checkpoint,
    launched,
    orchestrated,
    running,
    tiny_run,
    train_here,
    write_spec,
)
from tests.support.common import assert_close, read_metrics
from tfdist_rnn.checkpoint.store import Store

slow = pytest.mark.slow
TRAIN = ("-m", "tfdist_rnn.train", "--model_dir=run")


def assert_same_run(tmp_path, flags):
    alone = train_here(tmp_path / "alone", flags)
    assert_same_checkpoint(tmp_path / "run", alone)
    assert_close(*([(each["step"], each["loss"]) for each in read_metrics(run)] for run in (tmp_path / "run", alone)))


def test_two_workers_of_two_replicas_match_one_device(tmp_path):
    flags = tiny_run(tmp_path)
    with running(tmp_path / "train", *TRAIN, *flags, "--strategy=multi_worker", "--replicas=2") as job:
        job.ends_with(0)
    assert "with 4 replica(s)" in job.stderr
    assert job.stdout.count("step 30") == 1
    assert_same_run(tmp_path, flags)


@slow
@pytest.mark.parametrize("victim", ["worker:1", "worker:0"])
def test_sigterm_to_any_worker_makes_all_save_at_one_step(tmp_path, victim):
    with orchestrated(tmp_path, SPECS / "local_workers2.json", *TRAIN, *tiny_run(tmp_path, steps=10**6)) as tasks:
        tasks["worker:0"].until(lambda: "step 10/" in tasks["worker:0"].stderr)
        tasks[victim].process.terminate()
        for task in tasks.values():
            task.ends_with(143)
    (_,) = Store(tmp_path / "run").paths()
    step = Store(tmp_path / "run").read_latest().step
    assert_same_checkpoint(tmp_path / "run", train_here(tmp_path / "alone", tiny_run(tmp_path, steps=step)))


@slow
@pytest.mark.parametrize(
    ("victim", "number"), [("worker:1", signal.SIGKILL), ("worker:0", signal.SIGKILL), ("worker:1", signal.SIGSTOP)]
)
def test_after_a_lost_peer_the_run_equals_an_unbroken_one(tmp_path, victim, number):
    flags = tiny_run(tmp_path, steps=200, checkpoint_every=20, learning_rate=0.1)
    with launched(tmp_path, SPECS / "local_workers2.json", "--peer_timeout=8", "--", *flags, "--model_dir=run") as job:
        job.until(lambda: has_checkpoint(tmp_path / "run"))
        job.send(victim, number)
        job.ends_with(0)
    assert "Resuming from" in job.stderr
    assert f"First failure: {victim}" in job.stderr
    assert_same_run(tmp_path, flags)


@slow
def test_ctrl_c_to_the_launcher_saves(tmp_path):
    flags = tiny_run(tmp_path, steps=10**6)
    with launched(tmp_path, write_spec(tmp_path, master=1, worker=1), "--", *flags, "--model_dir=run") as job:
        job.until(lambda: "step 10/" in job.stderr)
        job.process.send_signal(signal.SIGINT)
        job.ends_with(130)
    assert f"at step {Store(tmp_path / 'run').read_latest().step} and saved" in job.stderr


@slow
@pytest.mark.parametrize("roles", [{"worker": 1}, {"ps": 1, "worker": 1}], ids=str)
def test_the_evaluator_scores_each_checkpoint_as_validation_does(tmp_path, roles):
    flags = tiny_run(tmp_path, eval_every=10, checkpoint_every=10)
    with launched(tmp_path, write_spec(tmp_path, **roles, evaluator=1), "--", *flags, "--model_dir=run") as job:
        job.ends_with(0)
    scores = [json.loads(line) for line in (tmp_path / "run" / "evaluator.jsonl").read_text().splitlines()]
    assert [each["step"] for each in scores] == [10, 20, 30]
    assert_close(*([each["loss"] for each in reports] for reports in (scores, read_metrics(tmp_path / "run", "valid"))))
