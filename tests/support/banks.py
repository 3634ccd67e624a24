"""Small members, and the same run made alone by the ordinary trainer."""

import keras
import numpy as np

import tfdist_rnn
from tfdist_rnn import Streams, Trainer


def carried_model(optimizer=None, middle=()):
    """Masking, dropout, a clip that bites, and carried state."""
    model = keras.Sequential(
        [
            keras.Input((None, 3)),
            keras.layers.Masking(),
            tfdist_rnn.CudnnLSTM(5, num_layers=2, stateful=True, return_sequences=True, dropout=0.2),
            tfdist_rnn.Dropout(0.3),
            *middle,
            keras.layers.Dense(2, kernel_regularizer="l2"),
        ]
    )
    model.compile(optimizer or keras.optimizers.SGD(0.5, global_clipnorm=0.1), "mse", metrics=["mae"])
    return model


def plain_model(optimizer=None):
    layers = [
        keras.Input((None, 3)),
        tfdist_rnn.CudnnGRU(4, stateful=True, return_sequences=True),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential(layers)
    model.compile(optimizer or keras.optimizers.Adam(0.01), "mse")
    return model


def series(seed, length=200, batch_size=4, window=6, nan_at=None):
    random = np.random.default_rng(seed)
    x = random.normal(size=(length, 3)).astype(np.float32)
    y = np.roll(x[:, :2], 1, axis=0) + 1
    x[random.random(length) < 0.15] = 0
    if nan_at is not None:
        x[nan_at] = np.nan
    return Streams.from_series(x, y, batch_size=batch_size, window=window)


def alone(build, seed, streams, model_dir=None, fit=None, **options):
    """Returns the trained model and its reports."""
    keras.utils.set_random_seed(seed)
    model = build()
    trainer = Trainer(model, model_dir, seed=seed, verbose=False, tensorboard=False, **options)
    return model, trainer.fit(streams, **fit or {}).reports


def losses(reports):
    return {(report["step"], report["split"]): report["loss"] for report in reports}
