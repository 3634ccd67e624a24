"""A task is a package and an entry in the registry; the commands know nothing else of it."""

import dataclasses
import json

import numpy as np
import pytest

from tests.support.common import command, python
from tests.support.tables import saved, weather
from tests.tasks import digits
from tfdist_rnn.cli import train
from tfdist_rnn.tasks.output import as_table
from tfdist_rnn.tasks.registry import TASKS


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "digits", digits.TASK)
    (tmp_path / "count").write_text("DIGITS " + "012" * 30)
    return f"--data={tmp_path / 'count'}"


@pytest.mark.parametrize(("flags", "closing"), [([], "digits in base 3"), (["--models=2"], "2 finished")])
def test_a_fourth_task_trains_and_predicts(data, tmp_path, flags, closing):
    tiny = ["--units=4", "--num_layers=1", "--steps=40", "--learning_rate=0.1", "--noplots", "--notensorboard"]
    result = command("train", data, "--base=3", f"--model_dir={tmp_path / 'run'}", *tiny, *flags)
    assert closing in result.stdout, result.stderr
    result = command("predict", data, f"--checkpoint={tmp_path / 'run'}", "--joiner=-")
    assert result.stdout == "-".join("120" * 30), result.stderr
    refused = command("predict", data, f"--checkpoint={tmp_path / 'run'}", "--top_k=2")
    assert "--top_k is for a model of text" in refused.stderr


def test_a_fourth_task_has_its_own_flags(data):
    assert json.loads(command("train", data, "--describe", "--base=3").stdout) == {"digits": 90, "base": 3}
    assert "Digits:\n  --base " in command("train", "--help").stdout
    assert "--base is for digits" in command("train", "--base=3").stderr
    assert "--horizon is for a table" in command("train", data, "--horizon=2").stderr
    assert "--data is required to train on digits" in command("train", "--task=digits").stderr


def test_the_resolved_settings_are_plain_json():
    settings = train.parse(["--data=a b.npz", "--mask_value=NaN", "--learning_rate=1,2e-1"])
    stored = json.loads(json.dumps(dataclasses.asdict(settings), allow_nan=False))
    assert (stored["task"], stored["run"]["model_dir"], stored["own"]["mask_value"]) == ("arrays", "runs/a_b", "nan")
    assert stored["optimizer"]["learning_rate"] == [1, 0.2]


def test_bad_data_is_refused_before_tensorflow_loads(tmp_path):
    (tmp_path / "short.txt").write_text("abc")
    np.savez(tmp_path / "in.npz", x=np.zeros((4, 3, 1)))
    saved(weather(), tmp_path / "in.csv")
    commands = [["train", f"--data={name}"] for name in ("short.txt", "in.npz", "in.csv")]
    commands.append(["train", "--data=in.csv", "--models=2", "--target=absent"])
    script = (
        "import sys; from tfdist_rnn.__main__ import main\n"
        f"print([main(each) for each in {commands}], {{'tensorflow', 'keras'}} & set(sys.modules))"
    )
    assert python("-c", script, cwd=tmp_path).stdout == "[1, 1, 1, 1] set()\n"


def test_a_table_shows_its_cells_as_they_are(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    rows = [["[bold]:smile:", "1.5"], ["x" * 200, "10000"]]
    assert as_table(["[/name]", "n"], rows) == [f"{name:<200}  {n:>5}" for name, n in [["[/name]", "n"], *rows]]
