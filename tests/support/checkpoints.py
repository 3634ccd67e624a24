"""The checkpoints that other libraries wrote, and running `restore` on them."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tfdist_rnn
from tests.support.common import ROOT, command, reference_path
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.layers.recurrent import Recurrent

FOREIGN = ROOT / "tests" / "fixtures" / "foreign"
GENERATED = sorted(path.name for path in FOREIGN.iterdir() if path.is_dir())


class Fixture(NamedTuple):
    path: Path
    meta: dict
    expected: dict

    @property
    def hints(self):
        """The sizes of an opaque buffer that has no graph beside it."""
        meta = self.meta
        if meta.get("holds") != "opaque" or "graph_input" in meta:
            return {}
        return {
            "cell": meta["cell"],
            "units": meta["units"][0],
            "num_layers": meta["layers"],
            "input_size": meta["input_size"],
        }

    @property
    def flags(self):
        return [f"--{name}={value}" for name, value in self.hints.items()]


def fixture(name):
    """One of `GENERATED`, or a published model from the reference data."""
    folder = FOREIGN / name if name in GENERATED else reference_path("checkpoints", "public", name)
    meta = json.loads((folder / "meta.json").read_text())
    if meta["format"] == "torch":
        pytest.importorskip("torch")
    return Fixture(folder / meta["path"], meta, dict(np.load(folder / "expected.npz")))


def copy_of(name, directory):
    """A fixture's path in a copy that a test may damage."""
    shutil.copytree(FOREIGN / name, directory / name, ignore=shutil.ignore_patterns("meta.json", "expected.npz"))
    return directory / name / fixture(name).meta["path"]


def restore(path, *flags):
    result = command("restore", f"--checkpoint={path}", *flags)
    assert result.returncode == 0, result.stderr
    return result


def refusal(path, *flags):
    result = command("restore", f"--checkpoint={path}", *flags)
    assert result.returncode == 1 and "error: " in result.stderr, result
    return result.stderr


def inspect(path, *flags):
    return json.loads(restore(path, "--json", *flags).stdout)


def predict(path, inputs, *flags, kernel="reference"):
    """The reference kernel needs no compiling."""
    with tempfile.TemporaryDirectory() as directory:
        given, written = Path(directory, "x.npz"), Path(directory, "y.npy")
        np.savez(given, **(inputs if isinstance(inputs, dict) else {"x": inputs}))
        restore(path, f"--inputs={given}", f"--predictions={written}", f"--kernel={kernel}", *flags)
        return np.load(written)


def assert_within(found, expected, tolerance=1e-4):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def randomise(model):
    """Biases start at zero, where a misplaced one would not show."""
    random = np.random.default_rng(1)
    for weight in model.weights:
        weight.assign(random.uniform(0.5 if "variance" in weight.name else -0.6, 0.6, weight.shape))
    for layer in named_layers(model).values():
        if isinstance(layer, Recurrent):
            layer.kernel = "reference"
    return model


def saved(model, directory):
    """Our checkpoint of the model, with random weights."""
    return tfdist_rnn.CheckpointHandler(directory / "run", randomise(model)).save(1)
