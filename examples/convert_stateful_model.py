"""Moves a stateful Keras model (batch 512, 75 steps, 39 classes per step) to 2 replicas, with the same losses."""

import keras
import numpy as np

import tfdist_rnn

BATCH, STEPS, CLASSES, WINDOWS = 512, 75, 39, 3

strategy = tfdist_rnn.create_strategy("mirrored", replicas=2)  # First, because it sets up the devices.

# One long series, in which each label is the symbol of 2 steps before: the state must cross the windows.
symbols = np.random.default_rng(0).integers(CLASSES, size=BATCH * STEPS * WINDOWS)
x, y = np.eye(CLASSES, dtype="float32")[symbols], np.roll(symbols, 2)

# The model that you already have, for one device and one batch size.
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((STEPS, CLASSES), batch_size=BATCH),
        keras.layers.LSTM(32, stateful=True, return_sequences=True),
        keras.layers.TimeDistributed(keras.layers.Dense(CLASSES, activation="softmax")),
    ]
)
model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")

with strategy.scope():
    distributed = tfdist_rnn.convert(model)
streams = tfdist_rnn.Streams.from_series(x, y, batch_size=BATCH, window=STEPS)
history = tfdist_rnn.Trainer(distributed, log_every=1).fit(streams, epochs=2)

# For comparison, the original on the same windows.
original_losses = []
for _ in range(2):
    model.layers[0].reset_state()
    for window in streams:
        model.reset_metrics()
        original_losses.append(float(model.train_on_batch(window.inputs, window.targets)))

print("step  original  2 replicas")
for report, loss in zip(history.reports, original_losses, strict=True):
    print(f"{report['step']:4}  {loss:.6f}  {report['loss']:.6f}")
