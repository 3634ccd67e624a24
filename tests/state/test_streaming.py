"""`StateManager.advance`, against a stock model that is given each whole sequence at once."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.common import assert_close
from tests.support.models import strategy_for
from tfdist_rnn import CudnnGRU, CudnnLSTM, InputError, StateManager

TOKENS = np.random.default_rng(0).integers(0, 7, (3, 9))


def language_model(layer, *head, **options):
    recurrent = layer(4, return_sequences=True, **options)
    return keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(7, 3), recurrent, *head])


@pytest.mark.parametrize("replicas", [0, 1, 2])
def test_single_steps_and_windows_continue_each_other(replicas):
    stock = language_model(keras.layers.LSTM)
    with strategy_for(replicas).scope():
        model = language_model(CudnnLSTM, stateful=True)
    model.set_weights(stock.get_weights())
    manager = StateManager(model, 3)
    pieces = [manager.advance(part) for part in np.split(TOKENS, [1, 2, 5, 6], axis=1)]
    assert all(isinstance(piece, np.ndarray) for piece in pieces)
    assert_close(np.concatenate(pieces, axis=1), stock(TOKENS))
    assert manager.cursor == 5

    before = manager.gather()
    found = manager.advance(TOKENS[:, :1], reset=[True, False, False], mask=[[True], [True], [False]])
    assert_close(found[0], stock(TOKENS)[0, :1])
    assert_close(*({name: part[2] for name, part in each.items()} for each in (manager.gather(), before)))


def test_several_inputs_and_outputs_and_new_weights():
    inputs = {name: keras.Input((None, 2), name=name) for name in "ab"}
    hidden = CudnnGRU(3, stateful=True, return_sequences=True)(inputs["a"] - 2 * inputs["b"])
    model = keras.Model(inputs, {"hidden": hidden, "sum": keras.layers.Dense(1)(hidden)})
    manager, x = StateManager(model, 1), np.random.default_rng(0).normal(size=(2, 1, 1, 2))
    for _ in range(2):
        expected, _ = manager.step({"a": x[0], "b": x[1]}, manager.gather())
        assert_close(manager.advance({"b": x[1], "a": x[0]}), expected)
        model.set_weights([2 * weight for weight in model.get_weights()])


def test_a_layer_that_xla_cannot_compile():
    through_text = keras.layers.Lambda(lambda x: tf.strings.to_number(tf.as_string(x)), output_shape=(None, 4))
    manager = StateManager(language_model(CudnnGRU, through_text, stateful=True), 3)
    expected, _ = manager.step(TOKENS[:, :2], manager.zero_state())
    assert_close(np.concatenate([manager.advance(TOKENS[:, [time]]) for time in (0, 1)], axis=1), expected)


@pytest.mark.parametrize(
    ("tokens", "message"), [([[7]], "from 0 to 6"), ([[-1]], "from 0 to 6"), ([[1], [2]], r"\[1, ")]
)
def test_bad_input_leaves_the_state_as_it_is(tokens, message):
    manager = StateManager(language_model(CudnnGRU, stateful=True), 1)
    with pytest.raises(InputError, match=message):
        manager.advance(np.array(tokens))
    assert manager.cursor == 0
