"""Times the training step of the character model against stock Keras, with and without XLA, side by side.

    python benchmarks/training_step.py

All three train through their own `fit`, from the same weights on the same tokens, and must reach the same loss before
they are timed. They then take turns, so that a busy moment costs each the same.
"""

import argparse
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


def ours(model, streams):
    trainer = tfdist_rnn.Trainer(model, verbose=False)
    epochs = iter(range(1, 10**6))
    return lambda: trainer.fit(streams, epochs=next(epochs)).history["loss"][-1]


def stock(weights, streams, jit_compile):
    layers = [keras.layers.LSTM(UNITS, stateful=True, return_sequences=True) for _ in range(LAYERS)]
    model = compiled(layers, jit_compile=jit_compile, steps_per_execution=10)
    model.set_weights(weights)
    windows = (np.stack([window.inputs for window in streams]), np.stack([window.targets for window in streams]))
    dataset = tf.data.Dataset.from_tensor_slices(windows)
    return lambda: model.fit(dataset, verbose=0, shuffle=False).history["loss"][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds

    keras.utils.set_random_seed(0)
    tokens = np.cumsum(np.random.default_rng(0).integers(1, 3, BATCH * WINDOW * STEPS + 1)) % VOCABULARY
    streams = tfdist_rnn.Streams.from_tokens(tokens.astype(np.int32), batch_size=BATCH, window=WINDOW)
    model = compiled([tfdist_rnn.CudnnLSTM(UNITS, num_layers=LAYERS, stateful=True, return_sequences=True)])
    contenders = {
        "tfdist_rnn": ours(model, streams),
        "Keras": stock(model.get_weights(), streams, jit_compile=False),
        "Keras with XLA": stock(model.get_weights(), streams, jit_compile=True),
    }
    losses = {name: epoch() for name, epoch in contenders.items()}
    if max(losses.values()) - min(losses.values()) > 1e-3:
        raise SystemExit(f"The contenders do not compute the same thing: {losses}")

    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, epoch in contenders.items():
            start = time.perf_counter()
            epoch()
            times[name].append((time.perf_counter() - start) / STEPS * 1000)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{name:<16}{medians[name]:7.1f} ms a step ({min(each):.1f} to {max(each):.1f})")
    print(
        f"speed-up over the better Keras: {min(medians['Keras'], medians['Keras with XLA']) / medians['tfdist_rnn']:.2f}"
    )


if __name__ == "__main__":
    main()
