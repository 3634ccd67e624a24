"""Integers without their scales, or complex numbers, never pass for weights. The oracle is Keras's own quantization."""

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import tfdist_rnn
from tests.support.checkpoints import assert_within, randomise, refusal

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz")
TOKENS = np.arange(10).reshape(2, 5)


def tagger():
    stack = layers.Embedding(11, 3, name="embedding"), layers.LSTM(4), layers.Dense(2, name="dense")
    return randomise(keras.Sequential([keras.Input((5,), dtype="int32"), *stack]))


def quantized():
    model = tagger()
    model.quantize("int8")
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = quantized(), tmp_path_factory.mktemp("quantized") / "model.weights.h5"
    model.save_weights(path)
    return model, path


def test_a_float_model_refuses_them_and_keeps_its_weights(saved):
    model = tagger()
    model.set_weights([each / 2 for each in model.get_weights()])
    before = model(TOKENS)
    with pytest.raises(tfdist_rnn.CheckpointError, match=r"holds int8.*quantized"):
        tfdist_rnn.load_model(saved[1], model)
    np.testing.assert_array_equal(model(TOKENS), before)


def test_a_model_that_is_quantized_alike_takes_them(saved):
    model = quantized()
    model.set_weights([np.ones_like(each) for each in model.get_weights()])
    assert_within(tfdist_rnn.load_model(saved[1], model)(TOKENS), saved[0](TOKENS), 1e-6)


@pytest.mark.parametrize(("to", "name"), [("torch", "model.safetensors"), ("tf1", "model.ckpt")])
def test_an_export_of_weights_refuses_them_and_its_advice_names_what_is_left_out(saved, to, name, tmp_path):
    message = refusal(saved[1], f"--to={to}", f"--output={tmp_path / name}")
    assert "quantized" in message and "--rnn=all" in message and not list(tmp_path.iterdir())
    note = tfdist_rnn.export(saved[1], tmp_path / name, to, rnn="all").notes[0]
    assert note.startswith("not the whole model") and "embedding/0" in note and "dense/0" in note


def test_the_quantized_head_of_an_onnx_file_is_not_lost_in_an_export(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    model = keras.Sequential([keras.Input((None, 3)), layers.LSTM(4), layers.Dense(2)])
    tfdist_rnn.export(model, tmp_path / "float.onnx", "onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "small.onnx", op_types_to_quantize=["MatMul"])
    assert "is quantized" in refusal(tmp_path / "small.onnx", "--to=torch", f"--output={tmp_path / 'm.safetensors'}")


@pytest.mark.parametrize("dtype", ["complex64", "uint8", "S2"])
def test_a_dense_kernel_of_another_kind_is_refused(dtype, tmp_path):
    tagger().save_weights(path := tmp_path / "model.weights.h5")
    with h5py.File(path, "r+") as file:
        file["layers/dense/vars/0"] = np.ones(file.pop("layers/dense/vars/0").shape, dtype)
    with pytest.raises(tfdist_rnn.CheckpointError, match=r"dense/\w+ holds"):
        tfdist_rnn.load_model(path, tagger())
