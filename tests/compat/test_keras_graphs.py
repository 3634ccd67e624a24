import keras
import numpy as np
import pytest

from tfdist_rnn._compat import keras_graphs


def test_replay_makes_each_call_in_order():
    x, seen = keras.Input((2,)), []
    model = keras.Model(x, {"y": keras.layers.Rescaling(3.0)(x) + x})

    def call(operation, *arguments, **options):
        seen.append(type(operation).__name__)
        return operation(*arguments, **options)

    assert np.ravel(keras_graphs.replay(model, np.ones((1, 2), "float32"), call)["y"]).tolist() == [4, 4]
    assert seen == ["Rescaling", "Add"]


def test_a_layer_knows_what_it_was_called_on():
    layer, x, other = keras.layers.Dense(1), keras.Input((2,)), keras.Input((2,))
    layer(x)
    assert keras_graphs.is_called_on(layer, x) and not keras_graphs.is_called_on(layer, other)


def test_operations_are_found_as_configs_name_them():
    x = keras.Input((2,))
    model = keras.Model(x, keras.ops.relu(x * 2))
    for described, operation in zip(model.get_config()["layers"][1:], model.operations[1:], strict=True):
        assert keras_graphs.operation_class(described["module"], described["class_name"]) is type(operation)
    assert keras_graphs.operation_class("", "Multiply") is type(model.operations[1])
    assert keras_graphs.operation_class("os", "system") is None
    assert keras_graphs.operation_class("keras.src.ops.numpy", "backend") is None


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (keras.layers.Dense, {"units": 2, "quantization_config": None}),
        (keras.layers.MultiHeadAttention, {"num_heads": 1, "key_dim": 2, "use_gate": False, "sliding_window": None}),
        (keras.layers.LayerNormalization, {"axis": -1, "rms_scaling": False}),
        (keras_graphs.operation_class("", "Sum"), {"axis": 1, "name": "sum"}),
    ],
)
def test_a_config_of_any_version_is_accepted(kind, config):
    key = next(iter(config))
    assert np.ravel(kind.from_config(keras_graphs.config_for(kind, config)).get_config()[key]) == [config[key]]


def test_an_argument_that_changes_the_result_is_never_dropped():
    config = {"num_heads": 1, "key_dim": 2, "use_gate": True, "unheard_of": None}
    assert keras_graphs.config_for(keras.layers.MultiHeadAttention, config) == config
