"""A command is quiet, whatever its environment, and leaves its caller's process as it found it."""

import json
import logging
import os
import signal
import sys

import pytest

from tests.commands.stderr import avoidable
from tests.support.clusters import tiny_run
from tests.support.common import child_environment, command, python
from tfdist_rnn import runtime

VARIABLES = ("KERAS_BACKEND", "TF_CPP_MIN_LOG_LEVEL", "GRPC_VERBOSITY")


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "tfdist_rnn", "tensorflow", "absl")]
    settings = [(each.level, each.propagate, list(each.handlers), list(each.filters)) for each in loggers]
    return dict(os.environ), settings, signal.getsignal(signal.SIGTERM), sys.excepthook, runtime.hides_noise.get()


@pytest.mark.parametrize(("flag", "status"), [("--verbosity=error", 0), ("--verbosity=1", 0), ("--data=absent", 1)])
def test_a_command_puts_back_what_it_changed(tmp_path, monkeypatch, flag, status):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    before = process_state()
    assert command("train", *tiny_run(tmp_path), "--describe", flag).returncode == status
    assert process_state() == before


def test_outside_a_command_nothing_is_hidden_or_changed(capfd, monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    before = process_state()
    runtime.import_tensorflow()
    with runtime.quietly():
        os.write(2, b"the caller's own line")
    assert process_state() == before
    assert capfd.readouterr().err == "the caller's own line"


def test_commands_are_quiet_under_another_backend_and_legacy_keras(tmp_path):
    train = ["train", *tiny_run(tmp_path, steps=2, num_layers=1), "--noplots", "--notensorboard", "--model_dir=run"]
    commands = [[*each, "--verbosity=warning"] for each in (train, ["predict", "--checkpoint=run", "--length=3"])]
    script = (
        "import json, logging, os, sys; from tfdist_rnn.__main__ import main\n"
        f"statuses = [main(each) for each in {commands}]\n"
        f"variables = [os.environ.get(name) for name in {VARIABLES}]\n"
        "print(json.dumps([statuses, variables, logging.getLogger('tensorflow').level, sys.stdout.errors]))"
    )
    variables = child_environment(KERAS_BACKEND="jax", TF_USE_LEGACY_KERAS="1", PYTHONIOENCODING="utf-8:strict")
    variables.pop("GRPC_VERBOSITY", None)
    result = python("-c", script, env=variables, cwd=tmp_path)
    assert avoidable(result.stderr) == ""
    assert json.loads(result.stdout.splitlines()[-1]) == [[0, 0], ["jax", None, None], logging.NOTSET, "strict"]


def test_a_launched_program_keeps_its_own_backend(tmp_path):
    spec = tmp_path / "spec.json"
    spec.write_text(json.dumps({"cluster": {"worker": ["localhost:0"]}}))
    script = "import os; print('backend', os.environ['KERAS_BACKEND'])"
    arguments = ["-m", "tfdist_rnn.launch", f"--cluster_spec={spec}", "--", sys.executable, "-c", script]
    assert "backend jax" in python(*arguments, env=child_environment(KERAS_BACKEND="jax"), cwd=tmp_path).stdout
