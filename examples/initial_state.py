"""Passes an initial state for the global batch, in cuDNN's [layers, batch, units], to 8 replicas."""

import keras
import numpy as np
import tensorflow as tf

import tfdist_rnn

LAYERS, BATCH, STEPS, FEATURES, UNITS = 2, 32, 10, 5, 16

strategy = tfdist_rnn.create_strategy("mirrored", replicas=8)
random = np.random.default_rng(0)
h, c = random.normal(size=(2, LAYERS, BATCH, UNITS)).astype("float32")
batch = random.normal(size=(BATCH, STEPS, FEATURES)).astype("float32")


def stock_keras(weights):
    """The same stack on one device, for comparison."""
    outputs = batch
    for index in range(LAYERS):
        layer = keras.layers.LSTM(UNITS, return_sequences=True)
        layer.build(outputs.shape)
        layer.set_weights(weights[3 * index : 3 * index + 3])
        outputs = layer(outputs, initial_state=[tf.constant(h[index]), tf.constant(c[index])])
    return outputs.numpy()


def on_replicas(time_major):
    with strategy.scope():
        lstm = tfdist_rnn.CudnnLSTM(UNITS, num_layers=LAYERS, return_sequences=True, time_major=time_major)
        lstm.build((None, None, FEATURES))
    manager = tfdist_rnn.StateManager(lstm, BATCH)
    batch_axis = 1 if time_major else 0

    # The state's batch axis is its second in both cases, and `split_state` knows that.
    inputs = manager.split(batch.swapaxes(0, batch_axis), batch_axis=batch_axis)
    state = manager.split_state((h, c))

    @tf.function
    def run(inputs, state):
        return strategy.run(lambda rows, start: lstm(rows, initial_state=start), (inputs, state))

    outputs = manager.merge(run(inputs, state), batch_axis=batch_axis).numpy()
    return outputs.swapaxes(0, batch_axis), lstm.get_weights()


for name, time_major in (("batch-major", False), ("time-major", True)):
    outputs, weights = on_replicas(time_major)
    print(f"{name}: largest difference from stock Keras {np.abs(outputs - stock_keras(weights)).max():.1e}")
