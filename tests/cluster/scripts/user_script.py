"""What a user writes, the same for every role. Arguments: the model directory, and optionally a mode.

With `before`, it waits after building the model until a file `go` exists. With `leader` or `others`, those tasks are
still busy long after training, when the rest have left. With `endless`, it trains until it is stopped.
"""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfdist_rnn

SET_BY_PARAMETER_SERVER_STRATEGY = {"TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE", "TF_PS_DISABLE_ASYNC_EXECUTOR_GLOBALLY"}


def train(model_dir, before_training=lambda: None, epochs=3):
    variables, hook = set(os.environ.items()), sys.excepthook
    strategy = tfdist_rnn.create_strategy()
    assert {name for name, _ in variables ^ set(os.environ.items())} <= SET_BY_PARAMETER_SERVER_STRATEGY
    assert sys.excepthook is hook
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((None, 3)),
                tfdist_rnn.CudnnLSTM(6, num_layers=2, stateful=True, return_sequences=True),
                keras.layers.Dense(3),
            ]
        )
        model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    streams = tfdist_rnn.Streams.from_series(x, np.roll(x, 1, axis=0), batch_size=5, window=8)
    before_training()
    return tfdist_rnn.Trainer(model, model_dir=model_dir).fit(streams, epochs=epochs)


def wait_for_go():
    print("ready", flush=True)
    while not Path("go").exists():
        time.sleep(0.05)
    tf.function(tf.ones)([])  # A new function is sent to every server.


if __name__ == "__main__":
    model_dir, mode = [*sys.argv[1:], None][:2]
    history = train(model_dir, wait_for_go if mode == "before" else lambda: None, 10**6 if mode == "endless" else 3)
    if mode == ("others" if json.loads(os.environ["TF_CONFIG"])["task"]["index"] else "leader"):
        time.sleep(float(os.environ["TFDIST_RNN_PEER_TIMEOUT"]) + 15)
    print("reached step", history.step)
