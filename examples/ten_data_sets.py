"""Ten data sets and ten models of one architecture (masking, a 150-unit LSTM, 20 outputs), trained in one step."""

import keras
import numpy as np

import tfdist_rnn

STEPS, FEATURES, OUTPUTS = 12, 4, 20


def build():
    model = keras.Sequential(
        [
            keras.Input((None, FEATURES)),
            keras.layers.Masking(),
            keras.layers.LSTM(150),
            keras.layers.Dense(OUTPUTS),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "mse")
    return model


def data_set(index):
    """Each has its own size, and its own rule for the targets: a linear function of the last real step."""
    random = np.random.default_rng(index)
    count = 160 + 16 * index
    lengths = random.integers(3, STEPS + 1, count)
    x = random.normal(size=(count, STEPS, FEATURES)) * (np.arange(STEPS) < lengths[:, None])[..., None]
    y = x[np.arange(count), lengths - 1] @ random.normal(size=(FEATURES, OUTPUTS)) / 2
    parts = slice(32, None), slice(32)
    return [tfdist_rnn.Streams.from_sequences(x[part], y[part], batch_size=16, seed=index) for part in parts]


train, valid = zip(*map(data_set, range(10)), strict=True)
bank = tfdist_rnn.ModelBank(build, 10, patience=2)
for result in bank.fit(train, epochs=6, validation_data=valid):
    print(f"{result.name}  {result.status} at step {result.step}  valid loss {result.best['loss']:.3f}")

best = bank.model(3, best=True)  # An ordinary Keras model.
