"""Classifies padded sequences of token ids on 2 replicas, with validation, early stopping and predictions."""

import keras
import numpy as np

import tfdist_rnn

SEQUENCES, STEPS, VOCABULARY = 1200, 20, 12

strategy = tfdist_rnn.create_strategy("mirrored", replicas=2)

# The class says whether a sequence's last real token is odd. Id 0 is padding.
random = np.random.default_rng(0)
lengths = random.integers(3, STEPS + 1, SEQUENCES)
x = random.integers(1, VOCABULARY, (SEQUENCES, STEPS)) * (np.arange(STEPS) < lengths[:, None])
y = x[np.arange(SEQUENCES), lengths - 1] % 2

keras.utils.set_random_seed(0)
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(VOCABULARY, 8, mask_zero=True),
            tfdist_rnn.CudnnLSTM(16, bidirectional=True, dropout=0.1),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])

train, valid, test = (
    tfdist_rnn.Streams.from_sequences(x[part], y[part], mask_value=0, batch_size=50)
    for part in (slice(800), slice(800, 1000), slice(1000, None))
)
trainer = tfdist_rnn.Trainer(model)
stopping = keras.callbacks.EarlyStopping(patience=1, min_delta=0.01, restore_best_weights=True)
history = trainer.fit(train, epochs=30, validation_data=valid, callbacks=[stopping])

predicted = trainer.predict(test).argmax(axis=1)  # In the order of the data, however it is shuffled.
print(f"epochs {len(history.history['loss'])}")
print(f"test accuracy {np.mean(predicted == y[1000:]):.3f}")
