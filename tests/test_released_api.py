"""A program written against a release keeps working. `released_api.json` gains entries at a release, and loses none."""

import json

import keras
import numpy as np
import pytest

import tfdist_rnn
from tests.support.common import ROOT
from tests.support.public_api import describe_commands, describe_names

RELEASED = json.loads((ROOT / "tests/fixtures/released_api.json").read_text())


def breaks(released, current):
    """Why a call that fitted the `released` parameters would not fit the `current` ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    problems = []
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in current]:
                problems.append(f"{name} is gone")
        elif name not in now:
            problems.append(f"{name} is gone")
        elif kind == "POSITIONAL_OR_KEYWORD" and now[name][:2] != (place, kind):
            problems.append(f"{name} has moved")
        elif default is not None and now[name][2] != default:
            problems.append(f"{name} has another default")
    known = [each[0] for each in released]
    required = [name for name, kind, default in current if default is None and not kind.startswith("VAR_")]
    return problems + [f"{name} is new and required" for name in required if name not in known]


@pytest.mark.parametrize(
    ("current", "problem"),
    [
        ([["a", "POSITIONAL_OR_KEYWORD", None]], "b is gone"),
        ([["a", "KEYWORD_ONLY", None], ["b", "KEYWORD_ONLY", "1"]], "a has moved"),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "2"]], "b has another default"),
    ],
)
def test_the_comparison_sees_a_break(current, problem):
    assert breaks([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]], current) == [problem]


def test_released_names_and_arguments_remain():
    current, problems = describe_names(), []
    for name, released in RELEASED["names"].items():
        if name not in current:
            problems.append(f"{name} is gone")
        elif isinstance(released, dict):
            problems += [f"{name} is no {base}" for base in released["bases"] if base not in current[name]["bases"]]
        elif released is not None:
            problems += [f"{name}: {problem}" for problem in breaks(released, current[name])]
    assert not problems


def test_released_flags_remain():
    current = describe_commands()
    for name, released in RELEASED["flags"].items():
        assert name in current
        assert (current[name]["switch"], current[name]["default"]) == (released["switch"], released["default"]), name
        assert set(released["choices"]) <= set(current[name]["choices"]), name


def test_released_attributes_of_instances_and_results_remain(tmp_path):
    def build():
        layer = tfdist_rnn.CudnnLSTM(2, stateful=True, return_sequences=True)
        model = keras.Sequential([keras.Input((None, 1)), layer, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    series = np.linspace(0, 1, 8, dtype=np.float32)[:, None]
    streams, model = tfdist_rnn.Streams.from_series(series, series, batch_size=2, window=2), build()
    trainer, bank = tfdist_rnn.Trainer(model, tmp_path, verbose=False), tfdist_rnn.ModelBank(build, 1, verbose=False)
    shared = (
        "units activation recurrent_activation use_bias kernel_initializer recurrent_initializer bias_initializer "
        "kernel_regularizer recurrent_regularizer bias_regularizer kernel_constraint recurrent_constraint "
        "bias_constraint dropout recurrent_dropout seed return_sequences return_state go_backwards stateful unroll "
        "use_cudnn zero_output_for_mask num_layers bidirectional time_major kernel"
    )
    expected = [
        (model.layers[0], f"{shared} unit_forget_bias proj_size"),
        (tfdist_rnn.CudnnGRU(2), f"{shared} reset_after"),
        (model.layers[0].kernel_choice(), "name reason"),
        (tfdist_rnn.Dropout(0.5), "rate noise_shape seed batch_axis"),
        (streams, "batch_size window steps_per_epoch"),
        (streams.window_at(0), "inputs targets counted weights mask reset holes"),
        (trainer, "model model_dir strategy"),
        (trainer.fit(streams), "history epoch reports step"),
        (tfdist_rnn.CheckpointHandler(tmp_path, model).restore(), "step metadata weights optimizer state details path"),
        (tfdist_rnn.StateManager(model, 2), "batch_size strategy cursor"),
        (bank, "names model_dir strategy modes"),
        (bank.fit(streams)[0], "name seed status step learning_rate reports model_dir note loss best"),
        (tfdist_rnn.Interrupted(15, 3), "signal step code"),
    ]
    missing = [(type(each), name) for each, names in expected for name in names.split() if not hasattr(each, name)]
    assert not missing
