"""Quantized or complex numbers never pass for weights. The oracles are Keras's own quantization, and PyTorch."""

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import tfdist_rnn
from tests.support.checkpoints import assert_within, inspect, randomise, refusal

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
    assert "from before that" in note and "leave out" not in note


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


def torch_file(path, narrowed, dtype="float8_e4m3fn", scale_name=None):
    """An LSTM and its head, with one matrix in 8-bit floats. Returns the file's tensors, an input, and the output."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(3, 4, batch_first=True), "head": torch.nn.Linear(4, 2)})
    stored, scale = dict(model.state_dict()), 0.01 if scale_name else 1
    stored[narrowed] = (stored[narrowed] / scale).to(getattr(torch, dtype))
    model.load_state_dict(stored | {narrowed: stored[narrowed].float() * scale})
    stored |= {scale_name: torch.tensor(scale)} if scale_name else {}
    (torch.save if path.suffix == ".pt" else pytest.importorskip("safetensors.torch").save_file)(stored, path)
    x = torch.randn(2, 5, 3)
    return stored, x.numpy(), model["head"](model["rnn"](x)[0]).detach().numpy()


def regressor():
    return keras.Sequential([keras.Input((None, 3)), layers.LSTM(4, return_sequences=True), layers.Dense(2)])


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize(("narrowed", "dtype"), [("head.weight", "float8_e4m3fn"), ("rnn.bias_hh_l0", "float8_e5m2")])
def test_8_bit_floats_without_scales_are_read_as_they_are_with_a_warning(narrowed, dtype, name, tmp_path):
    _, x, y = torch_file(tmp_path / name, narrowed, dtype)
    assert_within(tfdist_rnn.load_model(tmp_path / name, regressor())(x), y, 1e-5)
    assert "only rounded" in str(inspect(tmp_path / name))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize(
    ("narrowed", "scale_name"),
    [("head.weight", "head.weight_scale"), ("head.weight", "Scales.head"), ("rnn.weight_hh_l0", "rnn.scale")],
)
def test_8_bit_floats_with_scales_are_refused(narrowed, scale_name, name, tmp_path):
    torch_file(tmp_path / name, narrowed, scale_name=scale_name)
    with pytest.raises(tfdist_rnn.CheckpointError, match="quantized"):
        tfdist_rnn.load_model(tmp_path / name, regressor())
    assert "quantized" in refusal(tmp_path / name, "--to=tf1", f"--output={tmp_path / 'model.ckpt'}")


def test_8_bit_floats_stay_quantized_in_a_copy(tmp_path):
    stored, _, _ = torch_file(path := tmp_path / "model.safetensors", "head.weight", scale_name="head.weight_scale")
    copy = pytest.importorskip("torch").load(tfdist_rnn.export(path, tmp_path / "copy.pt", "torch").output)
    for name in ("head.weight", "head.weight_scale"):
        assert copy[name].dtype == stored[name].dtype and copy[name].float().equal(stored[name].float())
    with pytest.raises(tfdist_rnn.CheckpointError, match="quantized"):
        tfdist_rnn.load_model(tfdist_rnn.export(path, tmp_path / "canonical", "canonical").output, regressor())


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "INT4", "INT16"])
@pytest.mark.parametrize(("to", "name"), [("torch", "model.safetensors"), ("canonical", "copy")])
def test_a_head_that_an_onnx_graph_dequantizes_is_not_exported_without_its_scale(kind, to, name, tmp_path):
    onnx = pytest.importorskip("onnx")
    tfdist_rnn.export(regressor(), path := tmp_path / "model.onnx", "onnx")
    graph = (model := onnx.load(path)).graph
    (kernel,) = (each for each in graph.initializer if list(each.dims) == [4, 2])
    graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", ["q", "s"], [kernel.name]))
    kernel.CopyFrom(onnx.helper.make_tensor("q", getattr(onnx.TensorProto, kind), [4, 2], range(8)))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(0.1, np.float32), "s"))
    onnx.save(model, path)
    assert "q is quantized" in refusal(path, f"--to={to}", f"--output={tmp_path / name}")
