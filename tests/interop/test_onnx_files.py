"""ONNX files as a source. The oracles are PyTorch, ONNX Runtime and ONNX's reference implementation."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import tfdist_rnn
from tests.support import stock_runner
from tests.support.checkpoints import assert_within, inspect, predict, randomise, refusal
from tfdist_rnn.weights import layouts

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")


def one_node(path, op, extra=(), **options):
    """A file with one node of 4 units. `extra` names its optional inputs."""
    ways, rows, random = (
        1 + (options.get("direction") == "bidirectional"),
        16 if op == "LSTM" else 12,
        np.random.default_rng(1),
    )
    shapes = {"W": (rows, 3), "R": (rows, 4), "B": (2 * rows,), "lengths": None, "h": (2, 4), "c": None, "P": (12,)}
    names = [name if name in ("W", "R", *extra) else "" for name in shapes][: 7 if op == "LSTM" else 5]
    weights = {name: random.uniform(-1, 1, (ways, *shapes[name])).astype("float32") for name in names if name}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, ["x", *names], ["y"], "rnn", hidden_size=4, **options)],
        "graph",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, None, 3])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(each, name) for name, each in weights.items()],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 14)], ir_version=8), path)
    return path


def in_runtime(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


HARD = {"activations": ["HardSigmoid", "Relu", "Relu"]}
OPTIONS = [
    ("LSTM", ["B"], {"direction": "bidirectional"}),
    ("LSTM", [], HARD),
    (
        "LSTM",
        ["B"],
        {
            "activations": ["HardSigmoid", "Affine", "Affine"],
            "activation_alpha": [1 / 6, 1.0, 1.0],
            "activation_beta": [0.5, 0.0, 0.0],
        },
    ),
    ("GRU", ["B"], {"linear_before_reset": 1, "direction": "reverse"}),
    ("GRU", ["B"], {"direction": "bidirectional", "activations": ["Sigmoid", "Softsign"] * 2}),
    ("GRU", [], {}),
]


@pytest.mark.parametrize(("op", "extra", "options"), OPTIONS)
def test_a_nodes_options_are_kept(op, extra, options, tmp_path):
    path = one_node(tmp_path / "m.onnx", op, extra, **options)
    y = in_runtime(path, X.swapaxes(0, 1).copy()).transpose(2, 0, 1, 3).reshape(2, 5, -1)
    y = y[:, ::-1] if options.get("direction") == "reverse" else y
    assert_within(predict(path, X, "--rnn=all"), y)
    result = tfdist_rnn.export(path, tmp_path / "m.keras", "keras")
    assert "against the source's graph" in result.check and result.largest_difference < 1e-4


def test_a_batch_major_node(tmp_path):
    path = one_node(tmp_path / "m.onnx", "LSTM", ["B"], layout=1)
    y = in_runtime(one_node(tmp_path / "time_major.onnx", "LSTM", ["B"]), X.swapaxes(0, 1).copy()).transpose(2, 0, 1, 3)
    assert_within(predict(path, X), y)
    assert_within(predict(path, X, "--rnn=all"), y[:, :, 0])
    assert tfdist_rnn.export(path, tmp_path / "m.keras", "keras").largest_difference < 1e-4


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        (["P"], {}, "peepholes"),
        ([], {"clip": 0.5}, "clip"),
        ([], {"input_forget": 1}, "input_forget"),
        ([], {"activations": ["Sigmoid", "Tanh", "Relu"]}, "differ"),
        ([], {"activations": ["Sigmoid", "LeakyRelu", "LeakyRelu"]}, "LeakyRelu"),
        ([], {**HARD, "activation_alpha": [0.3]}, "HardSigmoid"),
    ],
)
def test_what_our_layers_cannot_compute_is_refused_and_still_runs_whole(extra, options, cause, tmp_path):
    path = one_node(tmp_path / "m.onnx", "LSTM", extra, **options)
    assert cause in refusal(path, "--to=keras", f"--output={tmp_path / 'm.keras'}")
    assert_within(predict(path, X), in_runtime(path, X))


def test_an_initial_state_is_not_dropped_silently(tmp_path):
    assert "initial state" in inspect(one_node(tmp_path / "m.onnx", "GRU", ["h"]))["assumptions"][0]


def test_a_misreading_is_caught_by_the_graph(tmp_path, monkeypatch):
    monkeypatch.setitem(layouts._ONNX_GATES, "lstm", (0, 1, 2, 3))
    assert "failed its own check" in refusal(
        one_node(tmp_path / "m.onnx", "LSTM"), "--to=keras", f"--output={tmp_path / 'm.keras'}"
    )


@pytest.mark.parametrize(("kind", "folded", "head"), [("LSTM", True, True), ("GRU", False, True), ("GRU", True, False)])
def test_pytorchs_exports(kind, folded, head, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True)
            self.head = torch.nn.Linear(8, 8) if head else torch.nn.Identity()

        def forward(self, x):
            y = self.rnn(x)[0]
            return self.head(y[:, -1] if head and folded else y)

    torch.manual_seed(0)
    net, path, x = Net().requires_grad_(False), tmp_path / "m.onnx", torch.tensor(X)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (x,), path, dynamo=False, do_constant_folding=folded)
    assert_within(predict(path, X), net(x))
    assert_within(predict(path, X, "--rnn=rnn"), net.rnn(x)[0])
    result = tfdist_rnn.export(path, tmp_path / "m.keras", "keras")
    assert any(note.startswith("not the whole model") and "head.weight" in note for note in result.notes) == head
    if head:  # The note's advice.
        stack = getattr(tfdist_rnn, f"Cudnn{kind}")(4, num_layers=2, bidirectional=True, return_sequences=True)
        last = [layers.Cropping1D((4, 0)), layers.Flatten()] if folded else []
        model = keras.Sequential([keras.Input((5, 3)), stack, *last, layers.Dense(8)])
        assert_within(tfdist_rnn.load_model(path, model)(X), net(x))
    else:
        assert not result.notes


def test_our_export_of_a_masked_backward_layer_is_read_as_backward(tmp_path):
    stack = layers.Embedding(7, 3, mask_zero=True), tfdist_rnn.CudnnLSTM(3, go_backwards=True)
    tfdist_rnn.export(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]), tmp_path / "m.onnx", "onnx")
    assert [each["go_backwards"] for each in inspect(tmp_path)["recurrent_layers"]] == [True]


def test_our_own_exports_come_back(tmp_path):
    def build():
        both = layers.Bidirectional(layers.GRU(4, recurrent_activation="hard_sigmoid", return_sequences=True))
        ours = tfdist_rnn.CudnnLSTM(3, go_backwards=True, return_sequences=True)
        front = layers.Embedding(7, 3, mask_zero=True)
        return keras.Sequential([keras.Input((None,), dtype="int32"), front, both, ours, layers.Dense(2)])

    model, tokens = randomise(build()), np.array([[1, 2, 6, 3], [4, 5, 1, 1]], "int32")
    tfdist_rnn.export(model, tmp_path / "m.onnx", "onnx")
    found = [(each["bidirectional"], each["go_backwards"]) for each in inspect(tmp_path)["recurrent_layers"]]
    assert found == [(True, False), (False, True)]
    assert_within(tfdist_rnn.load_model(tmp_path / "m.onnx", build())(tokens), model(tokens))
    result = tfdist_rnn.export(tmp_path / "m.onnx", tmp_path / "again.keras", "keras")
    assert_within(stock_runner.run("keras", result.output, {"x": X})["sequence"], model.layers[2](model.layers[1](X)))


@pytest.mark.parametrize("location", ["../secret", "ABSOLUTE", "link", "inner/../../secret"])
def test_external_data_is_confined_to_the_folder(location, tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = one_node(folder / "m.onnx", "GRU", ["B"])
    y, sequence = in_runtime(path, X), predict(path, X, "--rnn=all")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_within(predict(path, X), y)
    assert_within(predict(path, X, "--rnn=all"), sequence)
    assert "is being read" in refusal(path, "--to=tflite", f"--output={folder / 'm.data'}", "--overwrite")

    (folder / "link").symlink_to((folder / "m.data").rename(tmp_path / "secret"))
    assert "m.data is missing" in refusal(path)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.replace("ABSOLUTE", str(tmp_path / "secret"))
    path.write_bytes(model.SerializeToString())
    assert "leads out of its folder" in refusal(path)


def test_weights_that_double_at_each_node_are_refused(tmp_path):
    model = onnx.load(path := one_node(tmp_path / "m.onnx", "GRU"))
    names = ["W", *(f"W{level}" for level in range(40))]
    for below, above in zip(names, names[1:], strict=False):  # noqa: RUF007
        model.graph.node.insert(
            len(model.graph.node) - 1, onnx.helper.make_node("Concat", [below] * 2, [above], axis=2)
        )
    model.graph.node[-1].input[1] = names[-1]
    onnx.save(model, path)
    assert "far larger than the file" in refusal(path)


@pytest.mark.parametrize("place", ["bytes", "integers", "outside", "cast"])
def test_bfloat16_weights_keep_their_values(place, tmp_path):
    plain = onnx.load(one_node(tmp_path / "plain.onnx", "GRU", ["B"]))
    narrow, kinds = onnx.load(tmp_path / "plain.onnx"), onnx.TensorProto
    for rounded, stored in zip(plain.graph.initializer, narrow.graph.initializer, strict=True):
        # A bfloat16 is the upper half of a float32.
        bits = (onnx.numpy_helper.to_array(stored).view("uint32") + 0x8000) >> 16
        rounded.raw_data, stored.name = (bits << 16).tobytes(), f"{rounded.name}16"
        narrow.graph.node.insert(0, onnx.helper.make_node("Cast", [stored.name], [rounded.name], to=kinds.FLOAT))
        if place == "cast":
            stored.name = f"{rounded.name}32"
            cast = onnx.helper.make_node("Cast", [stored.name], [f"{rounded.name}16"], to=kinds.BFLOAT16)
            narrow.graph.node.insert(0, cast)
        elif place == "integers":
            stored.ClearField("raw_data")
            stored.data_type, stored.int32_data[:] = kinds.BFLOAT16, bits.ravel().tolist()
        else:
            stored.data_type, stored.raw_data = kinds.BFLOAT16, bits.astype("uint16").tobytes()
    onnx.save(plain, tmp_path / "plain.onnx")
    onnx.save(narrow, tmp_path / "narrow.onnx", save_as_external_data=place == "outside", size_threshold=0)
    y = in_runtime(tmp_path / "plain.onnx", X.swapaxes(0, 1).copy())[:, 0].swapaxes(0, 1)
    assert_within(predict(tmp_path / "narrow.onnx", X, "--rnn=all"), y)
