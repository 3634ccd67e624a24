import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.common import assert_close, reference_path
from tests.support.oracle import OURS
from tfdist_rnn import InputError
from tfdist_rnn.weights import cudnn_buffer
from tfdist_rnn.weights.canonical import Cell, Weights

REAL_BUFFERS = ["metapredict_lightning", "metapredict_dataparallel", "gtcrn"]


def real_buffer(name):
    folder = reference_path("checkpoints", "public", name)
    return json.loads((folder / "meta.json").read_text()), np.load(folder / "expected.npz")


@pytest.mark.parametrize("name", REAL_BUFFERS)
def test_packing_reproduces_a_real_buffer(name):
    """The weights are cut out at the offsets that cuDNN itself gave PyTorch."""
    meta, arrays = real_buffer(name)
    buffer, units, is_gru = arrays["cudnn_buffer"], meta["units"][0], meta["cell"] == "gru"
    rows = (3 if is_gru else 4) * units
    order = np.r_[units : 2 * units, :units, 2 * units : rows] if is_gru else np.arange(rows)
    expected, stack = buffer.copy(), []
    for layer in range(meta["layers"]):
        for direction in ("", "_reverse"):
            w, r, bw, br = (
                meta["buffer_offsets"][f"{part}_l{layer}{direction}"]
                for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            width = 2 * units if layer else meta["input_size"]
            biases = np.stack([buffer[bw : bw + rows], buffer[br : br + rows]])[:, order]
            kernel = buffer[w : w + rows * width].reshape(rows, width)[order].T
            recurrent = buffer[r : r + rows * units].reshape(rows, units)[order].T
            stack.append(Weights(kernel, recurrent, biases if is_gru else biases.sum(axis=0)))
            if not is_gru:  # cuDNN only ever uses the sum of an LSTM's two biases.
                expected[bw : bw + rows], expected[br : br + rows] = biases.sum(axis=0), 0
    np.testing.assert_array_equal(cudnn_buffer.pack(meta["cell"], stack), expected)


@pytest.mark.parametrize("name", REAL_BUFFERS)
def test_a_real_buffer_computes_what_its_framework_does(name):
    meta, arrays = real_buffer(name)
    cell = Cell(meta["cell"], meta["units"][0])
    stack = cudnn_buffer.unpack(arrays["cudnn_buffer"], cell, meta["input_size"], meta["layers"], directions=2)
    layer = OURS[cell.kind](cell.units, num_layers=meta["layers"], bidirectional=True, return_sequences=True)
    layer.build(arrays["x"].shape)
    layer.set_weights([array for weights in stack for array in weights[:3]])
    assert_close(layer(arrays["x"]), arrays["y"], 1e-4)


@given(st.sampled_from(["lstm", "gru"]), st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2))
def test_unpack_reverses_pack(kind, units, features, layers, directions):
    cell, random = Cell(kind, units), np.random.default_rng(0)
    stack = [
        Weights(*(random.normal(size=shape) for shape in cell.weight_shapes(width)[:3]))
        for width in cell.input_sizes(features, layers, directions)
    ]
    unpacked = cudnn_buffer.unpack(cudnn_buffer.pack(kind, stack), cell, features, layers, directions)
    assert_close([weights[:3] for weights in unpacked], [weights[:3] for weights in stack], 0)


def test_a_buffer_of_the_wrong_size_names_both_sizes():
    with pytest.raises(InputError, match=r"\(56,\).*\(55,\)"):
        cudnn_buffer.unpack(np.zeros(55), Cell("lstm", 2), 3)
