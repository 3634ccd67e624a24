"""Our checkpoints from the oldest and the newest supported Keras load under whichever is installed.

`python -m tests.interop.test_keras_versions` writes the fixture of the installed version.
"""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import tfdist_rnn
from tests.support.checkpoints import assert_within, saved

FIXTURES = Path(__file__).with_name("keras_versions")
TOKENS = np.array([[1, 2, 3, 4], [4, 0, 2, 1]], "int32")


@pytest.mark.parametrize("version", ["3.10", "3.16"])
def test_a_checkpoint_from_another_keras_computes_the_same(version):
    model = tfdist_rnn.load_model(FIXTURES / version)
    for layer in model.layers:
        if isinstance(layer, tfdist_rnn.CudnnLSTM | tfdist_rnn.CudnnGRU):
            layer.kernel = "reference"
    assert_within(model(TOKENS), np.load(FIXTURES / version / "expected.npy"), 1e-5)


def write_fixture():
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.BatchNormalization()(layers.Conv1D(2, 2, padding="causal")(layers.Embedding(5, 2)(tokens)))
    hidden = layers.Bidirectional(layers.GRU(1, return_sequences=True))(hidden) + hidden
    hidden = tfdist_rnn.CudnnLSTM(2, return_sequences=True)(hidden)
    hidden = layers.LayerNormalization()(layers.MultiHeadAttention(1, 2)(hidden, hidden) + hidden)
    model = keras.Model(tokens, layers.Dense(2)(keras.ops.sum(hidden[:, 1:] * 2, axis=1)))
    target = FIXTURES / keras.__version__.rpartition(".")[0]
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(saved(model, Path(directory)), target, dirs_exist_ok=True)
    np.save(target / "expected.npy", model(TOKENS))


if __name__ == "__main__":
    write_fixture()
