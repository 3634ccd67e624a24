"""What a user writes, the same for every role. Arguments: the model directory, and optionally a pause.

With `before`, it waits after building the model until a file `go` exists. With `leader` or `others`, those tasks are
still busy long after training, when the rest have left.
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


def train(model_dir, before_training=lambda: None):
    strategy = tfdist_rnn.create_strategy()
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
    return tfdist_rnn.Trainer(model, model_dir=model_dir).fit(streams, epochs=3)


def wait_for_go():
    print("ready", flush=True)
    while not Path("go").exists():
        time.sleep(0.05)
    tf.function(tf.ones)([])  # A new function is sent to every server.


if __name__ == "__main__":
    model_dir, pause = [*sys.argv[1:], None][:2]
    history = train(model_dir, *[wait_for_go] * (pause == "before"))
    if pause == ("others" if json.loads(os.environ["TF_CONFIG"])["task"]["index"] else "leader"):
        time.sleep(float(os.environ["TFDIST_RNN_PEER_TIMEOUT"]) + 15)
    print("reached step", history.step)
