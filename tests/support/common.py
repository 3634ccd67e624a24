"""What most tests need: comparing arrays, running commands, and finding the reference data."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest

from tfdist_rnn.__main__ import main

ROOT = Path(__file__).resolve().parents[2]


def reference_path(*parts):
    """A path in the reference data that sits beside some checkouts. Skips the test where it does not."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"the reference data {'/'.join(parts)} is not beside this checkout")
    return path


def assert_close(found, expected, tolerance=1e-5):
    """Each array of a structure, relative to the largest value of the expected one."""
    found, expected = keras.tree.flatten(found), keras.tree.flatten(expected)
    for index, pair in enumerate(zip(found, expected, strict=True)):
        ours, right = (np.asarray(keras.ops.convert_to_numpy(each), np.float64) for each in pair)
        assert ours.shape == right.shape, f"array {index}"
        scale = max(np.abs(right).max(initial=0), 1e-3)
        np.testing.assert_allclose(
            ours, right, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=f"array {index}"
        )


def read_metrics(model_dir, split=None):
    reports = [json.loads(line) for line in (Path(model_dir) / "metrics.jsonl").read_text().splitlines()]
    return [report for report in reports if split in (None, report["split"])]


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def command(verb, *arguments):
    """Runs a command in this process, which saves importing TensorFlow again."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main([verb, *map(str, arguments)])
    return Result(status, stdout.getvalue(), stderr.getvalue())


def child_environment(**extra):
    """As a user's shell would have it, without a GPU, and finding this checkout."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("TF_", "TF2_"))}
    return inherited | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "-1"} | extra


def python(*arguments, timeout=300, env=None, **options):
    """Runs Python in a process of its own."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=env or child_environment(),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


@contextlib.contextmanager
def started_python(*arguments, env=None, **options):
    """A process that is killed, at the latest, when the block ends."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=env or child_environment(), text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert process is None or process.poll() is None, f"the process ended first: {process.communicate()}"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value
