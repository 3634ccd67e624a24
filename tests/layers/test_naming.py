import keras

from tfdist_rnn import CudnnGRU
from tfdist_rnn.layers.naming import named_weights


def test_names_ignore_automatic_numbering_and_keep_the_users_own():
    def names():
        inner = keras.Sequential([keras.layers.Dense(2, use_bias=False), keras.layers.Dense(2, use_bias=False)])
        wrapped = keras.layers.Bidirectional(keras.layers.SimpleRNN(2, use_bias=False, return_sequences=True))
        stack = CudnnGRU(2, num_layers=2, use_bias=False, name="stage_7")
        return list(named_weights(keras.Sequential([keras.Input((None, 3)), inner, wrapped, stack])))

    assert names() == names()
    assert names()[:3] == [
        "sequential/dense/kernel",
        "sequential/dense_1/kernel",
        "bidirectional/forward_simple_rnn/simple_rnn_cell/kernel",
    ]
    assert names()[-2:] == ["stage_7/kernel_l1", "stage_7/recurrent_kernel_l1"]


def test_a_shared_layer_is_named_once():
    x, dense = keras.Input((2,)), keras.layers.Dense(2)
    assert list(named_weights(keras.Model(x, keras.Sequential([dense])(dense(x))))) == ["dense/kernel", "dense/bias"]
