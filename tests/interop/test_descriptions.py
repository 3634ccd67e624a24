"""A model's JSON or YAML beside its weights, and the files of Keras 1."""

import json
import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import yaml
from keras import layers

import tfdist_rnn
from tests.support import stock_runner
from tests.support.checkpoints import assert_within, copy_of, fixture, inspect, predict, randomise, refusal
from tests.support.common import reference_path

KERAS1 = Path(__file__).with_name("keras1")
X = np.random.default_rng(0).normal(size=(2, 6, 3)).astype("float32")


def build(activation="relu", units=4):
    recurrent = (
        layers.LSTM(units, activation, return_sequences=True),
        layers.GRU(4, recurrent_activation="hard_sigmoid"),
    )
    return keras.Sequential([keras.Input((6, 3)), *recurrent, layers.Dense(4, "tanh"), layers.Dense(4)])


@pytest.fixture
def pair(tmp_path):
    """Writes model.json and model.weights.h5, and gives the model's result."""
    model = randomise(build())
    (tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(tmp_path / "model.weights.h5")
    return model(X).numpy()


@pytest.mark.parametrize("given", ["model.h5", "model.json", "."])
def test_the_case_json_plus_weights(given):
    folder = reference_path("cases", "files", "json_plus_weights")
    assert_within(predict(folder / given, np.load(folder / "x.npy")), np.load(folder / "want.npy"))
    assert inspect(folder / given)["assumptions"] == []


def test_the_case_keras1_weights():
    facts = inspect(reference_path("cases", "files", "keras1_weights", "weights.h5"))
    (layer,) = facts["recurrent_layers"]
    assert (facts["format"], layer["cell"], layer["units"], layer["reset_after"]) == ("keras1_h5", "gru", 4, False)


def test_either_file_opens_and_exports_the_model(pair, tmp_path):
    for name in ("model.json", "model.weights.h5"):
        assert_within(predict(tmp_path / name, X), pair)
        assert inspect(tmp_path / name)["description"] == str(tmp_path / "model.json")
    result = tfdist_rnn.export(tmp_path / "model.weights.h5", tmp_path / "out.keras", "keras")
    assert_within(stock_runner.run("keras", result.output, {"x": X})["sequence"], pair)
    flags = "--to=tflite", f"--output={tmp_path / 'model.json'}", "--overwrite"
    assert "is being read" in refusal(tmp_path / "model.weights.h5", *flags)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("model.json", lambda text: json.dumps(text).encode()),
        ("model.json", lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode("utf-16")),
        ("model_architecture.json", lambda text: text.encode("utf-8-sig")),
        ("model.yml", lambda text: yaml.dump(json.loads(text), encoding="utf-8")),
    ],
)
def test_the_ways_in_which_people_store_a_description(name, encode, pair, tmp_path):
    text = (tmp_path / "model.json").read_text()
    (tmp_path / "model.json").unlink()
    (tmp_path / name).write_bytes(encode(text))
    for given in (name, "model.weights.h5"):
        assert [each["activation"] for each in inspect(tmp_path / given)["recurrent_layers"]] == ["relu", "tanh"]


def test_layers_go_by_order_where_their_numbers_have_shifted(tmp_path):
    def named(first):
        dense = [layers.Dense(3, "tanh", name=f"dense_{first + index}") for index in range(2)]
        return keras.Sequential([keras.Input((6, 3)), layers.GRU(3, name=f"gru_{first}"), *dense])

    model = randomise(named(2))
    model.save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.json").write_text(named(1).to_json())
    assert_within(predict(tmp_path / "model.json", X), model(X))


def test_a_keras2_description_keeps_keras2s_hard_sigmoid(tmp_path):
    path, expected = copy_of("keras2_lstm_hard_sigmoid", tmp_path), fixture("keras2_lstm_hard_sigmoid").expected
    with h5py.File(path, "r+") as file:
        path.with_suffix(".json").write_text(json.dumps(json.loads(file.attrs.pop("model_config"))))
    assert_within(predict(path, expected["model_x"]), expected["model_y"])


def test_a_description_that_may_be_another_models_is_not_used_silently(pair, tmp_path):
    weights = (tmp_path / "model.weights.h5").rename(tmp_path / "best.weights.h5")
    (tmp_path / "wider.json").write_text(build(units=5).to_json())
    (tmp_path / "history.json").write_text('{"loss": [1]}')
    assert "model.json is taken to describe best.weights.h5" in " ".join(inspect(weights)["assumptions"])
    assert "no weights beside it fit" in (message := refusal(tmp_path / "wider.json")) and "LSTM(5)" in message

    (tmp_path / "other.json").write_text(build("tanh").to_json())
    facts = inspect(weights)
    assert facts["model"] is None and "Several descriptions" in " ".join(facts["assumptions"])
    assert_within(predict(tmp_path / "model.json", X), pair)  # As that message advises.

    shutil.copy(weights, tmp_path / "last.weights.h5")
    assert "Several files may hold the weights" in refusal(tmp_path / "model.json")
    (tmp_path / "model.json").rename(tmp_path / "best.json")
    assert_within(predict(weights, X), pair)


def test_an_activation_that_is_given_sets_the_description_aside(pair, tmp_path):
    facts = inspect(tmp_path / "model.weights.h5", "--activation=elu")
    assert facts["recurrent_layers"][0]["activation"] == "elu" and "model.json is not used" in facts["assumptions"][-1]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40))
CHAIN = "a0: &a0 []\n" + "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(99))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "config: !!python/object/apply:pathlib.Path.touch [!!python/object/apply:pathlib.Path [MARKER]]",
            "plain data",
        ),
        ("config: !!python/name:os.getcwd", "plain data"),
        (BOMB, "aliases expanded"),
        (CHAIN, "nested more than 64"),
        ("config: " + "[" * 500, "nested more than 64"),
        ("config: &self [*self]", "inside itself"),
        ("config: " + "1:" * 100_000 + "1", "100 digits"),
        ("config: [1", "not valid YAML"),
    ],
    ids=range(8),
)
def test_yaml_is_only_data_and_of_bounded_size(body, cause, tmp_path):
    (tmp_path / "m.yaml").write_text(f"class_name: Sequential\n{body.replace('MARKER', str(tmp_path / 'marker'))}")
    assert cause in refusal(tmp_path / "m.yaml")
    assert not (tmp_path / "marker").exists()


def test_a_damaged_description_is_named_when_the_weights_are_given(pair, tmp_path):
    (tmp_path / "model.json").write_text((tmp_path / "model.json").read_text()[:-9])
    with pytest.raises(tfdist_rnn.CheckpointError, match=r"model\.json is not used: it is not valid JSON"):
        tfdist_rnn.load_model(tmp_path / "model.weights.h5")


@pytest.mark.parametrize("name", sorted(path.name for path in KERAS1.glob("t*_*")))
def test_keras1_models_give_what_keras1_gave(name):
    *x, y = (arrays := np.load(KERAS1 / name / "expected.npz"))["arr_0"], arrays.get("arr_1"), arrays["y"]
    model = tfdist_rnn.load_model(KERAS1 / name / "model.h5")
    assert_within(model(x[0] if x[1] is None else x), y, 1e-5)


def test_keras1_weights_alone_have_its_defaults_and_fill_a_model(tmp_path):
    path = shutil.copy(KERAS1 / "theano_convolved" / "model.h5", tmp_path)
    facts = inspect(path)
    assert facts["recurrent_layers"][0]["recurrent_activation"] == "hard_sigmoid"
    assert "the defaults of Keras 1" in facts["assumptions"][0]
    front = layers.Embedding(9, 5), layers.Conv1D(4, 3, padding="same", activation="tanh"), layers.MaxPooling1D(2)
    both = layers.Bidirectional(layers.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True))
    head = layers.Dense(4), layers.Dense(2), layers.Flatten(), layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((6,)), *front, both, layers.BatchNormalization(), *head])
    arrays = np.load(KERAS1 / "theano_convolved" / "expected.npz")
    assert_within(tfdist_rnn.load_model(path, model)(arrays["arr_0"]), arrays["y"], 1e-5)


@pytest.mark.parametrize("dtype", ["S2", "complex64", "int8"])
def test_each_gate_of_a_keras1_layer_must_hold_floats(dtype, tmp_path):
    path = shutil.copy(KERAS1 / "theano_convolved" / "model.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        last_gate = next(name for name in names if name.endswith("_W_o"))
        file[last_gate] = np.ones(file.pop(last_gate).shape, dtype)
    assert f"{Path(last_gate).name} holds" in refusal(path, "--rnn=all")


def test_a_keras1_layer_without_an_equal_is_named(tmp_path):
    folder = shutil.copytree(KERAS1 / "tensorflow_cells", tmp_path / "model")
    (folder / "model.json").write_text((folder / "model.json").read_text().replace('"Dropout"', '"Highway"'))
    with pytest.raises(tfdist_rnn.CheckpointError, match="Highway of Keras 1"):
        tfdist_rnn.load_model(folder)
    assert tfdist_rnn.load_rnn(folder)(X).shape == (2, 6, 3)
