"""Every checkpoint that another library wrote gives the outputs that the library computed."""

import keras
import numpy as np
import pytest

import tfdist_rnn
from tests.support.checkpoints import GENERATED, assert_within, fixture, inspect, predict, refusal, restore

PUBLISHED = [
    "textgenrnn",
    "deepzip_lstm",
    "deepzip_bigru",
    "deepzip_gru_float16",
    "dtln",
    "metapredict_lightning",
    "metapredict_dataparallel",
    "gtcrn",
]
WHOLE = [name for name in GENERATED if name.endswith(("model", "_h5", "archive", "frozen", "opaque_bidi"))]
WHOLE += ["keras2_lstm_hard_sigmoid", "keras2_gru_reset_before"]


@pytest.mark.parametrize("name", GENERATED + PUBLISHED)
def test_recurrent_layers_give_the_expected_sequence(name):
    path, meta, expected = found = fixture(name)
    names = meta.get("rnn_names") or [meta.get("scope") or "all"]
    assert_within(predict(path, expected["x"], f"--rnn={','.join(names)}", *found.flags), expected["y"])
    facts = inspect(path, *found.flags)
    assert facts["format"] == meta["format"].removeprefix("tf1_" if "frozen" in name else "")
    if name not in ("dtln", "gtcrn"):
        layers = facts["recurrent_layers"]
        assert names == ["all"] or [layer["name"] for layer in layers] == names
        assert [layer["units"] for layer in layers for _ in range(layer["num_layers"])] == meta["units"]
        assert {layer["cudnn_compatible"] for layer in layers} == {meta["cudnn_equivalent"]}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_models_give_the_expected_output(name):
    path, _, expected = fixture(name)
    model = tfdist_rnn.load_model(path)
    for prefix in ("", "padded_")[: 1 + ("padded_model_x" in expected)]:
        assert_within(predict(path, expected[f"{prefix}model_x"]), expected[f"{prefix}model_y"])
        assert_within(model(expected[f"{prefix}model_x"]), expected[f"{prefix}model_y"])


def rebuilt(meta, stock):
    """The model that a fixture's `model` entry spells out, without its names."""
    layers = [keras.Input((None, 5))]
    if "front" in meta["model"]:
        layers = [keras.Input((None, 4)), keras.layers.Dense(5, "tanh")]
    for units in meta["units"]:
        options = {"return_sequences": True, "use_bias": meta.get("use_bias", True)}
        if stock:
            layer = getattr(keras.layers, meta["cell"].upper())(units, **options)
            layers.append(keras.layers.Bidirectional(layer) if meta["bidirectional"] else layer)
        else:
            options |= {"proj_size": meta["proj_size"]} if "proj_size" in meta else {}
            ours = getattr(tfdist_rnn, f"Cudnn{meta['cell'].upper()}")
            layers.append(ours(units, bidirectional=meta["bidirectional"], kernel="reference", **options))
    return keras.Sequential([*layers, keras.layers.Dense(3)])


@pytest.mark.parametrize(
    "name", [name for name in GENERATED if name.startswith("torch") or name.endswith(("weights", "checkpoint"))]
)
def test_weights_alone_load_into_a_rebuilt_model(name):
    path, meta, expected = fixture(name)
    for stock in (False, True)[: 1 + ("proj_size" not in meta)]:
        assert_within(tfdist_rnn.load_model(path, rebuilt(meta, stock))(expected["model_x"]), expected["model_y"])


@pytest.mark.parametrize("name", ["deepzip_lstm", "deepzip_bigru", "deepzip_gru_float16"])
def test_deepzip_models_get_every_label_right(name):
    path, meta, expected = fixture(name)
    recurrent = tfdist_rnn.CudnnLSTM if meta["cell"] == "lstm" else tfdist_rnn.CudnnGRU
    both = meta["bidirectional"]
    model = keras.Sequential(
        [
            keras.Input((64,), dtype="int32"),
            keras.layers.Embedding(2, 32),
            recurrent(32, num_layers=2, bidirectional=both, return_sequences=not both),
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    found = tfdist_rnn.load_model(path, model)(expected["model_x"])
    assert_within(found, expected["model_y"])
    assert (np.argmax(found, axis=1) == expected["labels"]).sum() == 256


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("tf1_lstm_sharded_partitioned", ["", "model.ckpt.index", "model.ckpt.data-00001-of-00002"]),
        ("tf1_gru_opaque_bidi", ["model.ckpt.meta"]),
        ("keras3_lstm_cudnn_savedmodel", ["", "saved_model/saved_model.pb", "saved_model/variables/variables.index"]),
        ("keras2_cudnngru_model", [""]),
    ],
)
def test_any_part_of_a_checkpoint_opens_it(name, parts):
    path = fixture(name).path
    for part in parts:
        assert inspect(path.parent / part) == inspect(path)


def test_content_decides_the_format(tmp_path):
    for name in ("keras2_cudnngru_model", "keras3_lstm_archive", "torch_gru_bidi_safetensors", "tf1_gru_frozen"):
        path = fixture(name).path
        (tmp_path / "model [1].bin").write_bytes(path.read_bytes())
        assert inspect(tmp_path / "model [1].bin")["recurrent_layers"] == inspect(path)["recurrent_layers"]


def test_an_assumption_is_printed_with_the_flag_that_changes_it():
    path, _, expected = fixture("tf1_lstmcell_forget_bias")
    assert "assuming --forget_bias=1" in restore(path).stdout
    assert "forget" not in restore(path, "--forget_bias=0").stdout.partition("\n")[2]
    assert np.abs(predict(path, expected["x"], "--rnn=all", "--forget_bias=0") - expected["y"]).max() > 0.01


def test_the_sizes_of_a_buffer_are_never_guessed(tmp_path):
    path = fixture("tf1_lstm_opaque_stack").path
    assert "give --cell, --units, --input_size" in restore(path).stdout
    assert "give --units" in refusal(path, "--rnn=all", "--cell=lstm", "--input_size=5")
    assert "do not fit the buffer" in refusal(path, "--cell=lstm", "--units=7", "--input_size=5")
