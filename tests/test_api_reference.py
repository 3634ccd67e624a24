"""The docstrings of the public names: their examples run, they name every argument, and `docs/api.md` repeats them."""

import doctest
import inspect
import re
import runpy
import typing

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdist_rnn
from tests.support.common import ROOT

REFERENCE = runpy.run_path(str(ROOT / "docs/make_api.py"))
DOCUMENTED = dict(REFERENCE["documented"]())


@pytest.mark.parametrize("name", [name for name, value in DOCUMENTED.items() if ">>>" in value.__doc__])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tfdist_rnn": tfdist_rnn, "keras": keras, "np": np, "tf": tf}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(DOCUMENTED[name]), names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", ["CudnnLSTM", "Dropout", "Trainer", "ModelBank", "StateManager", "CheckpointHandler"])
def test_a_class_describes_every_argument(name):
    kind = getattr(tfdist_rnn, name)
    arguments = list(inspect.signature(kind.__init__).parameters)[1:]
    assert not [each for each in arguments if not re.search(rf"\b{each}\b", kind.__doc__.split("Args:")[1])]


def test_the_two_layers_have_the_same_shared_arguments():
    lstm, gru = (
        dict(inspect.signature(each.__init__).parameters) for each in (tfdist_rnn.CudnnLSTM, tfdist_rnn.CudnnGRU)
    )
    del lstm["unit_forget_bias"], lstm["proj_size"], gru["reset_after"]
    assert lstm == gru


def test_every_type_of_ours_that_is_returned_is_exported():
    def classes(annotation):
        yield from [annotation] if inspect.isclass(annotation) else []
        for each in typing.get_args(annotation):
            yield from classes(each)

    returned = [typing.get_type_hints(each).get("return") for each in DOCUMENTED.values() if inspect.isfunction(each)]
    ours = {kind.__name__ for each in returned for kind in classes(each) if kind.__module__.startswith("tfdist_rnn")}
    assert {"History", "Checkpoint"} <= ours <= set(tfdist_rnn.__all__)


def test_the_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == REFERENCE["render"](), "run `make docs`"
