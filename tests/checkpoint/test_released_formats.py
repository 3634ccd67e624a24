"""Runs that a release has stored still predict as they did, and resume to what the unbroken run gave."""

import json
import re
import shutil

import pytest

from tests.support.common import ROOT, command, read_metrics
from tfdist_rnn.checkpoint.format import FORMAT_VERSION

NUMBER = r"-?\d+\.\d+(?:e-?\d+)?"


@pytest.mark.parametrize("run", ["text", "series", "arrays", "bank"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_predicts_and_resumes(version, run, tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests" / "fixtures" / f"format_v{version}", tmp_path / "copy")
    monkeypatch.chdir(directory)
    expected = json.loads((directory / "expected.json").read_text())[run]

    predicted = command("predict", f"--checkpoint={run}", *expected["predict"]).stdout
    assert re.sub(NUMBER, "", predicted) == re.sub(NUMBER, "", expected["predicted"])
    found, wanted = (list(map(float, re.findall(NUMBER, text))) for text in (predicted, expected["predicted"]))
    assert found == pytest.approx(wanted, rel=1e-4, abs=1e-6)

    result = command("train", *expected["train"], "--steps=6", f"--model_dir={run}")
    assert "Resuming" in result.stderr
    last = read_metrics(directory / run / ("members/1" if run == "bank" else ""), "valid")[-1]
    assert (last["step"], last["loss"]) == (6, pytest.approx(expected["unbroken_valid_loss_at_step_6"], rel=1e-4))
