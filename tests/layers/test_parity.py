"""Every kernel against stock Keras: outputs, final state and all gradients."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.common import assert_close
from tests.support.cudnn_interpreter import interpreted_cudnn
from tests.support.oracle import OURS, StockStack, masks, results_and_gradients

KERNELS = ["fused", "reference", "cudnn"]
UNITS, FEATURES = 4, 3


def check(cell, kernels, all_masks, shape=(5, 6), time_major=False, dtype=None, wrap=None, tolerance=1e-5, **options):
    options.setdefault("return_sequences", True)
    stock = StockStack(cell, UNITS, FEATURES, **options)
    layers = [
        OURS[cell](UNITS, return_state=True, time_major=time_major, kernel=kernel, dtype=dtype, **options)
        for kernel in kernels
    ]
    for layer in layers:
        layer.build((None, None, FEATURES))
        layer.set_weights([weight.numpy() for weight in stock.weights])
    random = np.random.default_rng(0)
    x = tf.constant(random.normal(size=(*shape, FEATURES)), tf.float32)
    state = [tf.constant(random.normal(size=(shape[0], size)), tf.float32) for size in layers[0].state_size]

    def ours(layer, x, state, mask):
        def call(x, state):
            if not time_major:
                return layer(x, initial_state=state, mask=mask)
            output, *final = layer(
                tf.transpose(x, [1, 0, 2]), initial_state=state, mask=None if mask is None else tf.transpose(mask)
            )
            return tf.transpose(output, [1, 0, 2]) if layer.return_sequences else output, *final

        return results_and_gradients(call, x, state, layer.weights)

    for mask in all_masks:
        mask = None if mask is None else tf.constant(mask)
        expected = results_and_gradients(lambda x, state, mask=mask: stock(x, state, mask), x, state, stock.weights)
        for layer in layers:
            with interpreted_cudnn() if layer.kernel == "cudnn" else contextlib.nullcontext() as op:
                assert_close((wrap(ours, layer) if wrap else ours)(layer, x, state, mask), expected, tolerance)
            assert op is None or op.called


@pytest.mark.parametrize("cell", OURS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sequences": False},
        {"go_backwards": True},
        {"bidirectional": True, "return_sequences": False},
    ],
    ids=str,
)
def test_every_mask(cell, options):
    check(cell, KERNELS, masks().values(), **options)


@pytest.mark.parametrize("cell", OURS)
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 3},
        {"num_layers": 2, "bidirectional": True, "time_major": True},
        {"num_layers": 2, "go_backwards": True, "return_sequences": False},
        {"time_major": True, "return_sequences": False},
        {"zero_output_for_mask": True},
        {"zero_output_for_mask": True, "return_sequences": False},
        {"use_bias": False},
    ],
    ids=str,
)
def test_options(cell, options):
    check(cell, KERNELS, [None, masks()["holes"]], **options)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("lstm", {"activation": "relu", "recurrent_activation": "hard_sigmoid"}),
        ("gru", {"activation": "softsign"}),
        ("gru", {"reset_after": False}),
        ("gru", {"reset_after": False, "use_bias": False}),
        ("lstm", {"unroll": True, "activation": "elu"}),
    ],
    ids=str,
)
def test_what_only_the_reference_computes(cell, options):
    check(cell, ["auto"], [None, masks()["holes"]], **options)


@pytest.mark.parametrize("cell", OURS)
def test_traced_with_known_shapes(cell):
    """19 rows are enough for the fused kernel to run them in uneven groups."""
    options = {"num_layers": 2, "bidirectional": cell == "gru"}
    check(cell, KERNELS, [masks(19)["holes"]], (19, 6), wrap=lambda function, _: tf.function(function), **options)


@pytest.mark.parametrize("cell", OURS)
def test_traced_with_unknown_shapes(cell):
    def wrap(function, layer):
        states = [tf.TensorSpec([None, size]) for size in layer.state_size]
        signature = [tf.TensorSpec([None, None, FEATURES]), states, tf.TensorSpec([None, None], tf.bool)]
        traced = tf.function(lambda *arguments: function(layer, *arguments), input_signature=signature)
        return lambda _, *arguments: traced(*arguments)

    check(cell, KERNELS, [masks()["holes"]], wrap=wrap)


def test_inside_xla():
    check("lstm", ["auto"], [masks()["holes"]], wrap=lambda function, _: tf.function(function, jit_compile=True))


@pytest.mark.parametrize("cell", OURS)
@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(cell, dtype):
    check(cell, KERNELS, [masks()["holes"]], dtype=dtype, tolerance=5e-2, num_layers=2)


@pytest.mark.parametrize("shape", [(1, 1), (1, 17), (3, 40)])
def test_edge_sizes_and_padded_capacities(shape):
    check("lstm", KERNELS, [None], shape)


@settings(max_examples=12)
@given(st.sampled_from(list(OURS)), st.booleans(), st.booleans(), arrays(bool, (5, 6), fill=st.nothing()))
def test_any_mask(cell, bidirectional, return_sequences, mask):
    check(cell, KERNELS, [mask], bidirectional=bidirectional, return_sequences=return_sequences)


def test_projection_follows_its_equations():
    layer = OURS["lstm"](5, proj_size=2, return_sequences=True)
    x = np.random.default_rng(0).normal(size=(3, 4, FEATURES)).astype("float32")
    found = layer(x)
    kernel, recurrent, bias, projection = layer.get_weights()
    h, c, expected = np.zeros((3, 2)), np.zeros((3, 5)), []
    for step in x.transpose(1, 0, 2):
        i, f, g, o = np.split(step @ kernel + h @ recurrent + bias, 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = (np.tanh(c) / (1 + np.exp(-o))) @ projection
        expected.append(h)
    assert_close(found, np.stack(expected, axis=1))
