"""Times the training step of the character model against stock Keras, with and without XLA, side by side.

    python benchmarks/training_step.py

All three train through their own `fit`, with Adam, on the same tokens. They must give the same loss from the same
trained weights before they are timed. They then take turns, so that a busy moment costs each the same.
"""

import argparse
import functools
import itertools
import statistics
import time

import numpy as np

from tfdist_rnn import runtime

runtime.import_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

import tfdist_rnn  # noqa: E402

BATCH, WINDOW, VOCABULARY, UNITS, LAYERS = 50, 50, 65, 128, 2
STEPS = 30


def compiled(recurrent_layers, **options):
    model = keras.Sequential(
        [
            keras.Input((WINDOW,), batch_size=BATCH, dtype="int32"),
            keras.layers.Embedding(VOCABULARY, UNITS),
            *recurrent_layers,
            keras.layers.Dense(VOCABULARY),
        ]
    )
    model.compile(keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def ours(streams):
    """Returns a function that trains for an epoch, and the weights and the loss after the first."""
    model = compiled([tfdist_rnn.CudnnLSTM(UNITS, num_layers=LAYERS, stateful=True, return_sequences=True)])
    trainer = tfdist_rnn.Trainer(model, verbose=False)
    trainer.fit(streams, epochs=1)
    epochs = itertools.count(2)
    return lambda: trainer.fit(streams, epochs=next(epochs)), model.get_weights(), trainer.evaluate(streams)["loss"]


def stock(streams, weights, expected_loss, jit_compile):
    layers = [keras.layers.LSTM(UNITS, stateful=True, return_sequences=True) for _ in range(LAYERS)]
    model = compiled(layers, jit_compile=jit_compile, steps_per_execution=10)
    model.set_weights(weights)
    windows = (np.stack([window.inputs for window in streams]), np.stack([window.targets for window in streams]))
    dataset = tf.data.Dataset.from_tensor_slices(windows)
    loss = model.evaluate(dataset, verbose=0)
    if abs(loss - expected_loss) > 1e-4:
        raise SystemExit(f"Keras gives a loss of {loss} where we give {expected_loss}.")
    epoch = functools.partial(model.fit, dataset, verbose=0, shuffle=False)
    epoch()
    return epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds

    keras.utils.set_random_seed(0)
    tokens = np.cumsum(np.random.default_rng(0).integers(1, 3, BATCH * WINDOW * STEPS + 1)) % VOCABULARY
    streams = tfdist_rnn.Streams.from_tokens(tokens.astype(np.int32), batch_size=BATCH, window=WINDOW)
    our_epoch, weights, loss = ours(streams)
    contenders = {
        "tfdist_rnn": our_epoch,
        "Keras": stock(streams, weights, loss, jit_compile=False),
        "Keras with XLA": stock(streams, weights, loss, jit_compile=True),
    }

    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, epoch in contenders.items():
            start = time.perf_counter()
            epoch()
            times[name].append((time.perf_counter() - start) / STEPS * 1000)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{name:<16}{medians[name]:7.1f} ms a step ({min(each):.1f} to {max(each):.1f})")
    better_keras = min(medians["Keras"], medians["Keras with XLA"])
    print(f"speed-up over the better Keras: {better_keras / medians['tfdist_rnn']:.2f}")


if __name__ == "__main__":
    main()
