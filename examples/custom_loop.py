"""A hand-written `strategy.run` loop with only the layers, `StateManager` and `CheckpointHandler`.

Run it again with more steps, on any number of replicas, and it goes on where it stopped.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import tfdist_rnn

STREAMS, WINDOW, WINDOWS_PER_EPOCH = 10, 20, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model_dir", default="runs/custom_loop")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--replicas", type=int, default=2)
arguments = parser.parse_args()

strategy = tfdist_rnn.create_strategy("mirrored", replicas=arguments.replicas)  # Or a MirroredStrategy of your own.

# Each stream is a sine wave of its own frequency, and the target is its next value.
waves = np.sin(np.outer(np.linspace(0.1, 0.5, STREAMS), np.arange(WINDOW * WINDOWS_PER_EPOCH + 1)))
waves = waves[..., None].astype("float32")

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((None, 1)),
            tfdist_rnn.CudnnLSTM(16, stateful=True, return_sequences=True),
            keras.layers.Dense(1),
        ]
    )
    optimizer = keras.optimizers.Adam(0.02)
    optimizer.build(model.trainable_variables)
state = tfdist_rnn.StateManager(model, STREAMS)


def replica_step(x, y, reset):
    with tf.GradientTape() as tape:
        errors = tf.reduce_mean((state(x, reset, training=True) - y) ** 2, axis=[1, 2])
        # Divided by the global batch. Rows that only even out the replicas have a weight of 0.
        loss = tf.reduce_sum(errors * state.row_weights()) / STREAMS
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function
def train_step(batch):
    return strategy.reduce("SUM", strategy.run(replica_step, batch), axis=None)


with tfdist_rnn.CheckpointHandler(arguments.model_dir, model, state=state, optimizer=optimizer) as checkpoints:
    checkpoints.restore()
    while state.cursor < arguments.steps:
        start = state.cursor % WINDOWS_PER_EPOCH * WINDOW
        window = waves[:, start : start + WINDOW + 1]
        loss = train_step(state.split((window[:, :-1], window[:, 1:], np.full(STREAMS, start == 0))))
        if state.cursor % 10 == 0 or state.cursor == arguments.steps:
            checkpoints.save(state.cursor)
            print(f"step {state.cursor} loss {loss:.6f}")
