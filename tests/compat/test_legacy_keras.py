"""`TF_USE_LEGACY_KERAS=1` makes `tf.keras` Keras 2."""

import importlib.util

import pytest

from tests.support.common import child_environment, python

SCRIPT = """
import keras, numpy as np, tensorflow as tf, tfdist_rnn

legacy = tf.keras.Sequential([tf.keras.Input((None, 2)), tf.keras.layers.LSTM(3), tf.keras.layers.Dense(1)])
legacy.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(8, 4, 2)).astype("float32")
streams = tfdist_rnn.Streams.from_sequences(x, x[:, 0, :1], batch_size=4)
for use in (
    tfdist_rnn.convert,
    tfdist_rnn.Trainer,
    lambda model: tfdist_rnn.StateManager(model, 2),
    lambda model: tfdist_rnn.CheckpointHandler("unused", model),
    lambda model: tfdist_rnn.ModelBank(lambda: model, 1).fit(streams),
    lambda model: tfdist_rnn.export(model, "unused.onnx", to="onnx"),
):
    try:
        use(legacy)
    except tfdist_rnn.InputError as error:
        print("Keras 2" in str(error) and "load_model" in str(error))

legacy.save("model.h5")
model = tfdist_rnn.load_model("model.h5")
print(np.allclose(model(x), legacy(x), atol=1e-5))
model.compile("sgd", "mse")
print(tfdist_rnn.Trainer(model, "run", verbose=False).fit(streams).step == 2)
"""


@pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs tf_keras")
def test_a_keras_2_model_is_shown_the_way_in_and_that_way_works(tmp_path):
    result = python("-c", SCRIPT, cwd=tmp_path, env=child_environment(TF_USE_LEGACY_KERAS="1"))
    assert result.stdout.split() == ["True"] * 8, result.stderr
