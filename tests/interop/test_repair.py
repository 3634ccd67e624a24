"""Graphs with cuDNN nodes, built here node by node, against PyTorch's layout and stock Keras's arithmetic."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tfdist_rnn
from tests.support import stock_runner
from tests.support.checkpoints import assert_within, fixture, inspect, predict, refusal, restore

UNITS, WIDTH = 3, 4
random = np.random.default_rng(0)
X = random.normal(size=(3, 5, WIDTH)).astype("float32")


class Stack:
    """Stock Keras layers, and the cuDNN buffer that holds their weights."""

    def __init__(self, mode, layers, directions):
        self.mode, self.layers, self.directions = mode, layers, directions
        self.stock, matrices, biases = [], [], []
        order = [0, 1, 2, 3] if mode == "lstm" else [1, 0, 2]
        for index in range(layers * directions):
            width = WIDTH if index < directions else directions * UNITS
            w, r, b = (
                random.normal(0, 0.5, shape)
                for shape in ((len(order), UNITS, width), (len(order), UNITS, UNITS), (2, len(order), UNITS))
            )
            matrices += [w, r]
            biases.append(b)
            layer = getattr(keras.layers, mode.upper())(UNITS, return_sequences=True, return_state=True)
            layer.build((None, None, width))
            bias = b[:, order].reshape(2, -1)
            layer.set_weights(
                [
                    *(each[order].reshape(-1, each.shape[2]).T for each in (w, r)),
                    bias.sum(0) if mode == "lstm" else bias,
                ]
            )
            self.stock.append(layer)
        self.buffer = np.concatenate([each.ravel() for each in matrices + biases]).astype("float32")
        self.attributes = {"rnn_mode": mode, "direction": "bidirectional" if directions == 2 else "unidirectional"}

    def expected(self, lengths=(5, 5, 5)):
        """The outputs, and the last `h` of each layer and direction."""
        outputs, last = np.zeros((3, 5, self.directions * UNITS)), np.zeros((3, len(self.stock), UNITS))
        for row, length in enumerate(lengths):
            hidden = X[row : row + 1, :length]
            for start in range(0, len(self.stock), self.directions):
                halves = []
                for index, step in zip(range(start, start + self.directions), (1, -1), strict=False):
                    sequence, h, *_ = self.stock[index](hidden[:, ::step])
                    halves.append(sequence.numpy()[:, ::step])
                    last[row, index] = h[0]
                hidden = np.concatenate(halves, axis=-1)
            outputs[row, :length] = hidden[0]
        return outputs, last

    def time_major(self, op, x, buffer):
        zeros = tf.zeros([len(self.stock), tf.shape(x)[0], UNITS])
        outputs = op(input=tf.transpose(x, [1, 0, 2]), input_h=zeros, input_c=zeros, params=buffer, **self.attributes)
        return tf.transpose(outputs[0], [1, 0, 2], name="y")


def ops_in(path):
    graph = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    return {node.op for nodes in (graph.node, *(each.node_def for each in graph.library.function)) for node in nodes}


@pytest.mark.parametrize(("mode", "layers", "directions"), [("lstm", 2, 2), ("gru", 3, 1)])
def test_nodes_inside_functions_and_branches_with_lengths(mode, layers, directions, tmp_path):
    stack, module = Stack(mode, layers, directions), tf.Module()
    module.buffer = tf.Variable(stack.buffer)

    @tf.function(autograph=False)
    def inner(x, lengths):
        zeros = tf.zeros([tf.shape(x)[0], layers * directions, UNITS])
        state = {"input_h": zeros, "input_c": zeros, "time_major": False}
        return tf.raw_ops.CudnnRNNV3(
            input=x, params=module.buffer, sequence_lengths=lengths, **state, **stack.attributes
        )[:2]

    @tf.function(
        input_signature=[tf.TensorSpec([None, None, WIDTH], name="x"), tf.TensorSpec([None], tf.int32, "lengths")],
        autograph=False,
    )
    def masked(x, lengths):
        y, h = tf.cond(tf.size(x) > 0, lambda: inner(x, lengths), lambda: inner(-x, lengths))
        return {"y": y, "h": h}

    whole = tf.function(lambda x: {"y": stack.time_major(tf.raw_ops.CudnnRNNV2, x, module.buffer)}, autograph=False)
    signatures = {"masked": masked, "serving_default": whole.get_concrete_function(tf.TensorSpec([None, None, WIDTH]))}
    tf.saved_model.save(module, str(tmp_path / "gpu"), signatures)
    assert inspect(tmp_path / "gpu")["graph"]["needs_repair"]

    assert "repaired" in restore(tmp_path / "gpu", "--to=saved_model", f"--output={tmp_path / 'cpu'}").stdout
    assert not any(op.startswith("Cudnn") for op in ops_in(tmp_path / "cpu"))
    loaded = tf.saved_model.load(str(tmp_path / "cpu"))
    assert set(loaded.signatures) == set(signatures)
    found = loaded.signatures["masked"](x=tf.constant(X), lengths=tf.constant([5, 2, 4]))
    for name, expected in zip("yh", stack.expected([5, 2, 4]), strict=True):
        assert_within(found[name], expected)
    assert_within(loaded.signatures["serving_default"](x=tf.constant(X))["y"], stack.expected()[0])


def test_a_frozen_graph_pinned_to_a_gpu_with_an_unknown_input_width(tmp_path):
    stack = Stack("gru", 2, 2)
    with tf.Graph().as_default() as graph, tf.device("GPU:0"):
        x = tf.compat.v1.placeholder(tf.float32, [None, None, None], "x")
        stack.time_major(tf.raw_ops.CudnnRNN, x, tf.constant(stack.buffer, name="encoder/params"))
    (tmp_path / "gpu.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert_within(predict(tmp_path / "gpu.pb", X, "--rnn=encoder"), stack.expected()[0])
    for to in ("frozen_graph", "saved_model"):
        restore(tmp_path / "gpu.pb", f"--to={to}", f"--output={tmp_path / to}", "--graph_outputs=y")
        assert_within(*stock_runner.run(to, tmp_path / to, {"x": X}).values(), stack.expected()[0])


def test_the_ops_that_pack_and_unpack_a_buffer(tmp_path):
    stack = Stack("lstm", 2, 2)
    sizes = {"num_layers": 2, "num_units": UNITS, "input_size": WIDTH, **stack.attributes}
    with tf.Graph().as_default() as graph:
        weights, biases = tf.raw_ops.CudnnRNNParamsToCanonical(params=stack.buffer, num_params=32, **sizes)
        buffer = tf.raw_ops.CudnnRNNCanonicalToParams(weights=weights, biases=biases, **sizes)
        size = tf.raw_ops.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, **sizes)
        x = tf.compat.v1.placeholder(tf.float32, [None, None, WIDTH], "x")
        stack.time_major(tf.raw_ops.CudnnRNN, x, tf.reshape(buffer, tf.reshape(size, [1])))
    (tmp_path / "gpu.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert_within(predict(tmp_path / "gpu.pb", X), stack.expected()[0])


def test_a_keras_saved_model_becomes_a_frozen_graph(tmp_path):
    path, _, expected = fixture("keras3_gru_bidi_cudnn_savedmodel")
    notes = json.loads(restore(path, "--to=frozen_graph", f"--output={tmp_path / 'cpu.pb'}", "--json").stdout)[
        "conversion"
    ]["notes"]
    assert not inspect(tmp_path / "cpu.pb")["graph"]["needs_repair"]
    output = notes[-1].removeprefix("outputs: ")
    assert_within(predict(tmp_path / "cpu.pb", expected["model_x"], f"--graph_outputs={output}"), expected["model_y"])


def test_a_frozen_keras_graph_gives_its_layers(tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    path, _, expected = fixture("keras3_gru_bidi_cudnn_savedmodel")
    loaded = tf.saved_model.load(str(path))
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"]).graph.as_graph_def()
    (tmp_path / "gpu.pb").write_bytes(frozen.SerializeToString())
    assert_within(predict(tmp_path / "gpu.pb", expected["x"], "--rnn=rnn_a"), expected["y"])
    assert_within(predict(tmp_path / "gpu.pb", expected["model_x"]), expected["model_y"])


def test_a_model_with_cpu_twins_needs_no_repair():
    assert "needs no repair" in restore(fixture("tfkeras_savedmodel").path).stdout


def test_a_loaded_graph_trains():
    path, _, expected = fixture("keras3_lstm_cudnn_savedmodel")
    model = tfdist_rnn.load_model(path)
    model.compile(keras.optimizers.SGD(0.05), "mse", run_eagerly=True)
    losses = [model.train_on_batch(expected["model_x"], expected["model_y"] + 1) for _ in range(2)]
    assert len(model.trainable_weights) == 10
    assert losses[1] < losses[0] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("op", ["WriteFile", "ReadFile", "EagerPyFunc", "PrintV2"])
def test_a_graph_with_effects_is_inspected_but_not_run(op, tmp_path):
    marker = str(tmp_path / "marker")
    effect = {
        "WriteFile": lambda: tf.io.write_file(marker, "ran"),
        "ReadFile": lambda: tf.debugging.assert_equal(tf.io.read_file(marker), ""),
        "EagerPyFunc": lambda: tf.py_function(lambda: (tmp_path / "marker").touch(), [], []),
        "PrintV2": lambda: tf.print("ran", output_stream=f"file://{marker}"),
    }[op]
    inner = tf.function(lambda x: (effect(), x + 1)[1], autograph=False)
    signature = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(
        tf.TensorSpec([None, None, WIDTH])
    )
    model = tmp_path / "model"
    tf.saved_model.save(tf.Module(), str(model), signature)
    np.save(tmp_path / "x.npy", X)
    assert inspect(model)["graph"]["refused_ops"] == [op]
    assert op in refusal(model, f"--inputs={tmp_path / 'x.npy'}", f"--predictions={tmp_path / 'y.npy'}")
    assert op in refusal(model, "--to=frozen_graph", f"--output={tmp_path / 'frozen.pb'}")
    assert "not checked" in restore(model, "--to=saved_model", f"--output={tmp_path / 'copy'}").stdout
    with pytest.raises(tfdist_rnn.CheckpointError, match=op):
        tfdist_rnn.load_model(model)
    assert not (tmp_path / "marker").exists()
