"""Callbacks and predictions on clusters of real processes."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.clusters import launched, write_spec
from tests.support.common import assert_close

pytestmark = pytest.mark.slow


def run(directory, **roles):
    script = Path(__file__).parent / "scripts" / "own_model.py"
    with launched(directory, write_spec(directory, **roles), "--max_restarts=0", "--", script, directory) as job:
        job.ends_with(0)
    seen = [json.loads(path.read_text()) for path in sorted(directory.glob("seen-*.json"))]
    assert_close(np.array(seen[0]["predicted"]), np.array(seen[0]["stock"]))
    assert len((directory / "log.csv").read_text().splitlines()) == 1 + len(seen[0]["history"]["loss"])
    return seen


def test_workers_act_on_one_decision(tmp_path):
    chief, other = run(tmp_path, worker=2)
    assert chief == other
    assert len(chief["history"]["loss"]) == 3
    assert max(chief["history"]["learning_rate"]) < 0.11


def test_callbacks_and_predictions_with_partitioned_variables(tmp_path):
    (seen,) = run(tmp_path, chief=1, worker=1, ps=2)
    assert len(seen["history"]["loss"]) < 30
    assert seen["history"]["learning_rate"][-1] < 0.06
