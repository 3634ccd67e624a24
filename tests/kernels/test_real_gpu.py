"""Real cuDNN. Each test runs in a process of its own, where the GPU is visible."""

import os

import pytest

from tests.support.common import ROOT, python, read_metrics

pytestmark = pytest.mark.gpu

PARITY = """
import tensorflow as tf
from tests.support.common import assert_close
from tests.support.oracle import OURS, StockStack, masks, results_and_gradients

tf.config.experimental.enable_tensor_float_32_execution(False)
for cell in OURS:
    stock = StockStack(cell, 8, 3, num_layers=2, bidirectional=True)
    layer = OURS[cell](8, num_layers=2, bidirectional=True, return_sequences=True, return_state=True)
    assert layer.kernel_choice().name == "cudnn"
    layer.build((None, None, 3))
    layer.set_weights([weight.numpy() for weight in stock.weights])
    # Faults in masked cuDNN have been sporadic, and tied to lengths that alternate within one process.
    for steps in [6, 11, 3] * 7:
        for mask in masks(5, steps).values():
            x, state = tf.random.normal((5, steps, 3)), [tf.random.normal((5, size)) for size in layer.state_size]
            mask = None if mask is None else tf.constant(mask)
            with tf.device("CPU"):
                expected = results_and_gradients(lambda x, state: stock(x, state, mask), x, state, stock.weights)
            found = results_and_gradients(lambda x, state: layer(x, state, mask), x, state, layer.weights)
            assert_close(found, expected, 1e-4)
"""


def on_gpu(*arguments):
    result = python(*arguments, env=os.environ | {"PYTHONPATH": str(ROOT), "NVIDIA_TF32_OVERRIDE": "0"}, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def test_cudnn_matches_stock_keras_on_every_mask():
    on_gpu("-c", PARITY)


def test_doctor_accepts_cudnn():
    assert "cudnn, because" in on_gpu("-m", "tfdist_rnn.doctor").stdout


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("mixed_float16", 5e-2)])
def test_a_gpu_run_equals_a_cpu_run_and_opens_on_a_cpu(tmp_path, precision, tolerance):
    train = ["-m", "tfdist_rnn.train", "--steps=20", "--log_every=5", "--dropout=0.1", "--optimizer=sgd"]
    result = on_gpu(*train, "--strategy=mirrored", f"--precision={precision}", f"--model_dir={tmp_path}/gpu")
    assert "cudnn kernel" in result.stderr
    assert python(*train, f"--model_dir={tmp_path}/cpu").returncode == 0
    found, expected = ([report["loss"] for report in read_metrics(tmp_path / name)] for name in ("gpu", "cpu"))
    assert found == pytest.approx(expected, rel=tolerance)
    assert python("-m", "tfdist_rnn.predict", f"--checkpoint={tmp_path}/gpu").returncode == 0
