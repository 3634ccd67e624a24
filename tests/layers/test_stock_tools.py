"""The layers under Keras's and TensorFlow's own `fit`, saving and export."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.common import assert_close, python
from tests.support.models import strategy_for
from tfdist_rnn import CudnnGRU, CudnnLSTM, Dropout

X, Y = (np.random.default_rng(seed).normal(size=(32, 5, 3)).astype("float32") for seed in (0, 1))


def stateful_model(strategy, recurrent=None, batch_size=None):
    with strategy.scope():
        recurrent = recurrent or CudnnLSTM(4, stateful=True, return_sequences=True)
        model = keras.Sequential([keras.Input((None, 3), batch_size), recurrent, keras.layers.Dense(3)])
        model.compile(keras.optimizers.SGD(0.3), "mse")
    model.set_weights([np.random.default_rng(7).normal(0, 0.5, each.shape) for each in model.weights])
    return model


@pytest.mark.parametrize("replicas", [0, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_plain_fit_matches_a_stock_stateful_model_and_ignores_validation(replicas):
    stock_layer = keras.layers.LSTM(4, stateful=True, return_sequences=True)
    stock, ours = stateful_model(tf.distribute.get_strategy(), stock_layer, 8), stateful_model(strategy_for(replicas))
    expected = stock.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    found = ours.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, validation_data=(Y[:8], X[:8]))
    assert_close(ours.get_weights(), stock.get_weights())
    assert_close(found.history["loss"], expected.history["loss"])


def test_plain_fit_survives_a_last_batch_that_leaves_a_replica_empty():
    model = stateful_model(strategy_for(2))
    model.fit(X[:9], Y[:9], batch_size=8, shuffle=False, verbose=0)
    assert all(np.isfinite(each).all() for each in model.get_weights())


def test_a_stock_checkpoint_keeps_every_replicas_state(tmp_path):
    saved, restored = stateful_model(strategy_for(4)), stateful_model(strategy_for(2))
    saved.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "stock"))
    tf.train.Checkpoint(model=restored).read(path).expect_partial()
    assert saved.layers[0].states[0].shape == (8, 4)
    assert_close(restored.layers[0].states, saved.layers[0].states, 0)
    for model in (saved, restored):
        model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    assert_close(restored.get_weights(), saved.get_weights())


def all_ops(saved_model_dir):
    meta_graph = tf.compat.v1.saved_model.load(tf.compat.v1.Session(graph=tf.Graph()), ["serve"], str(saved_model_dir))
    functions = meta_graph.graph_def.library.function
    return {node.op for node in [*meta_graph.graph_def.node, *(node for each in functions for node in each.node_def)]}


@pytest.mark.parametrize(("replicas", "how"), [(0, "export"), (2, "export"), (0, "saved_model")])
def test_exports_hold_no_cudnn_op_and_carry_state(tmp_path, replicas, how):
    model = stateful_model(strategy_for(replicas), CudnnGRU(4, stateful=True, return_sequences=True, kernel="cudnn"))
    if how == "export":
        model.export(tmp_path, verbose=False)
    else:
        tf.saved_model.save(model, str(tmp_path))
    ops = all_ops(tmp_path)
    assert "Tanh" in ops
    assert not [op for op in ops if op.startswith(("Cudnn", "Xla"))]
    loaded = tf.saved_model.load(str(tmp_path))
    halves = [keras.tree.flatten(loaded.signatures["serving_default"](tf.constant(x)))[0] for x in (X[:, :2], X[:, 2:])]
    model.layers[0].kernel = "auto"
    assert_close(tf.concat(halves, axis=1), model(X))


def test_keras_file_opens_after_a_bare_import_and_forgets_the_kernel(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((None, 3)),
            CudnnLSTM(4, num_layers=2, bidirectional=True, return_sequences=True, kernel="reference", dropout=0.1),
            Dropout(0.2, noise_shape=(None, 1, None)),
            CudnnGRU(3, stateful=True, reset_after=False, kernel_regularizer="l2"),
        ]
    )
    model.save(tmp_path / "model.keras")
    assert '"kernel"' not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json").decode()
    assert keras.models.load_model(tmp_path / "model.keras").to_json() == model.to_json()
    script = (
        "import sys, tfdist_rnn; assert 'tensorflow' not in sys.modules; import keras, numpy;"
        "model = keras.models.load_model(sys.argv[1]); assert model.layers[0].kernel == 'auto';"
        "print(model(numpy.ones((2, 5, 3))).numpy().tolist())"
    )
    result = python("-c", script, tmp_path / "model.keras")
    assert result.returncode == 0, result.stderr
    assert_close(np.array(json.loads(result.stdout)), model(np.ones((2, 5, 3))))
