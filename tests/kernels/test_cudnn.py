"""The graph of the real op, and the interpreter that stands in for it. `test_parity.py` has the numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.common import assert_close
from tests.support.cudnn_interpreter import cudnn_rnn_v3, interpreted_cudnn
from tests.support.models import losses, strategy_for, token_model, token_streams
from tests.support.oracle import OURS
from tfdist_rnn import CudnnLSTM, Error, InputError, Trainer
from tfdist_rnn.data.streams import source_of
from tfdist_rnn.kernels import selfcheck
from tfdist_rnn.weights import cudnn_buffer


@pytest.mark.parametrize("cell", OURS)
def test_the_real_op_and_its_gradient_are_inline_once_per_level_with_any_mask(cell):
    layer = OURS[cell](4, num_layers=2, bidirectional=True, kernel="cudnn")
    layer.build((None, None, 3))

    def gradients(x, mask):
        with tf.GradientTape() as tape:
            outputs = layer(x, mask=mask, training=False)
        return tape.gradient(outputs, layer.weights)

    traced = tf.function(gradients).get_concrete_function(
        tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, None], "bool")
    )
    types = [op.type for op in traced.graph.get_operations()]
    assert types.count("CudnnRNNV3") == types.count("CudnnRNNBackpropV3") == 4
    assert not {"If", "StatelessIf", "While", "StatelessWhile", "Assert", "StatefulPartitionedCall"} & set(types)
    assert [each.shape for each in traced.structured_outputs] == [each.shape for each in layer.weights]


def test_a_replica_without_rows_never_reaches_cudnn():
    layer = CudnnLSTM(4, kernel="cudnn")
    with interpreted_cudnn():
        assert layer(tf.zeros((0, 5, 3))).shape == (0, 4)


def test_training_on_cudnn_equals_fused_and_evaluation_uses_inference_mode():
    def train(kernel):
        model = token_model(strategy_for(2), kernel=kernel, dropout=0.2, num_layers=1)
        history = Trainer(model, log_every=1).fit(token_streams(), steps=12, validation_data=token_streams(seed=1))
        return model.get_weights(), losses(history), losses(history, "valid")

    with interpreted_cudnn() as op:
        found = train("cudnn")
    assert [call.kwargs["is_training"] for call in op.call_args_list] == [True, True, False, False]
    assert_close(found, train("fused"))


def test_the_trainer_explains_a_missing_gpu():
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        Trainer(token_model(strategy_for(0), kernel="cudnn")).fit(token_streams(), steps=1)


@pytest.mark.parametrize("kernel", ["cudnn", "fused"])
def test_no_control_edge_joins_two_replicas(kernel):
    optimizer = lambda: keras.optimizers.Adam(global_clipnorm=1.0)  # noqa: E731
    trainer = Trainer(token_model(strategy_for(2), optimizer, kernel=kernel, dropout=0.2))
    graph = trainer._engine.training_loop(source_of(token_streams())).function.get_concrete_function().graph
    (body,) = (each for each in graph.as_graph_def().library.function if any("Softmax" in n.op for n in each.node_def))
    device_of = {node.name: node.device for node in body.node_def}
    recurrences = [node for node in body.node_def if node.op in ("CudnnRNNV3", "PartitionedCall")]
    assert len({node.device for node in recurrences}) == 2
    crossing = [
        (source, node.name)
        for node in body.node_def
        for source in (name[1:] for name in node.input if name.startswith("^"))
        if node.op != "NoOp" and node.device and device_of.get(source) not in (None, "", node.device)
    ]
    assert crossing == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sequence_lengths": tf.constant([2, 0])}, "zero length"),
        ({"sequence_lengths": tf.constant([2, 6])}, "beyond the input"),
        ({"sequence_lengths": tf.constant([2])}, "number of lengths"),
        ({"params": tf.zeros([5])}, "params size"),
        ({"input_h": tf.zeros([2, 1, 4])}, "state shape"),
    ],
)
def test_the_interpreter_refuses_what_cudnn_refuses(change, message):
    arguments = {
        "input": tf.zeros([5, 2, 3]),
        "input_h": tf.zeros([1, 2, 4]),
        "input_c": tf.zeros([1, 2, 4]),
        "params": tf.zeros([16 * 9]),
        "sequence_lengths": tf.constant([5, 1]),
    }
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        cudnn_rnn_v3(**arguments | change, rnn_mode="lstm", is_training=True, time_major=True)


def test_the_start_up_check_passes_a_right_layout_and_stops_a_wrong_one(monkeypatch):
    with interpreted_cudnn():
        assert selfcheck.difference("cudnn", selfcheck.sample("gru")) < 1e-5
        monkeypatch.setattr(cudnn_buffer, "swap_gate_order", lambda kind, array, ops=np: array)
        with pytest.raises(Error, match="differs from the plain equations"):
            selfcheck.require_cudnn_agrees("gru")
