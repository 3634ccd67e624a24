import re

import keras
import pytest
import tensorflow as tf

from tests.support.common import assert_close
from tests.support.models import losses, strategy_for, token_streams
from tfdist_rnn import CudnnGRU, CudnnLSTM, Trainer
from tfdist_rnn.kernels import fused


def test_many_lengths_reach_xla_as_few_shapes(monkeypatch):
    """XLA compiles once for each shape that it is called with."""
    shapes, real_loops = set(), fused.loops

    def watched_loops(*key):
        forward, backward = real_loops(*key)
        return lambda steps, x, *rest: shapes.add(tuple(x.shape)) or forward(steps, x, *rest), backward

    monkeypatch.setattr(fused, "loops", watched_loops)
    layer, x = CudnnLSTM(3, return_sequences=True), tf.random.normal((2, 64, 3))
    whole = layer(x)
    for steps in range(1, 64):
        assert_close(layer(x[:, :steps]), whole[:, :steps])
    assert len(shapes) <= 6


def test_the_length_is_not_a_compile_time_constant():
    forward, _ = fused.loops(CudnnGRU(3)._cell, tf.float32, False, True)
    arguments = tf.zeros((16, 2, 9)), (), (tf.zeros((2, 3)),), tf.zeros((3, 9)), tf.zeros((2, 9))
    program = forward.experimental_get_compiler_ir(tf.constant(5), *arguments)("hlo")
    assert re.search(r"entry_computation_layout=\{\(s32\[\]", program)


@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"go_backwards": True}], ids=str)
def test_projecting_the_embedding_table_changes_nothing(options, monkeypatch):
    projected_tables, real_project = [], fused._project
    monkeypatch.setattr(fused, "_project", lambda job: projected_tables.append(bool(job.lookup)) or real_project(job))

    def train(kernel):
        keras.utils.set_random_seed(0)
        with strategy_for(0).scope():
            recurrent = CudnnGRU(7, return_sequences=True, kernel=kernel, **options)
            embedding = keras.layers.Embedding(7, 3, mask_zero=True)
            model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, recurrent])
            model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return losses(Trainer(model, log_every=1).fit(token_streams(17), steps=8)), model.get_weights()

    assert_close(train("fused"), train("reference"))
    assert set(projected_tables) == {True}
