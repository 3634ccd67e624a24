"""A converted model whose layers have Keras's automatic numbers. `fixtures/numbered_names` is two steps of it."""

import keras
import numpy as np

import tfdist_rnn


def converted_model(first_number):
    def name(stem, offset=0):
        return f"{stem}_{first_number + offset}" if first_number + offset else stem

    layers = [
        keras.layers.GRU(2, return_sequences=True, stateful=True, name=name("gru")),
        keras.layers.GRU(2, return_sequences=True, stateful=True, name=name("gru", 1)),
        keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True, name=name("lstm")), "sum"),
        keras.layers.Dense(1),
    ]
    stock = keras.Sequential([keras.Input((4, 2), batch_size=2), *layers])
    random = np.random.default_rng(0)
    stock.set_weights([random.normal(0, 0.5, each.shape) for each in stock.weights])
    stock.compile(keras.optimizers.Adam(0.1), "mse")
    return tfdist_rnn.convert(stock)


def trained(first_number, model_dir, steps):
    x = np.sin(np.arange(160) / 5).reshape(80, 2)
    model = converted_model(first_number)
    streams = tfdist_rnn.Streams.from_series(x, x[:, :1], batch_size=2, window=4)
    tfdist_rnn.Trainer(model, model_dir, verbose=False, tensorboard=False).fit(streams, steps=steps)
    return model
