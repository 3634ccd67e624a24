"""A converted Keras model with callbacks and predictions, in any role of a cluster. Writes what each task saw."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

import tfdist_rnn

directory = Path(sys.argv[1])
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
strategy = tfdist_rnn.create_strategy(partition_bytes=16)

random = np.random.default_rng(0)
lengths = random.integers(1, 7, 11)
x = random.integers(1, 9, (11, 6)) * (np.arange(6) < lengths[:, None])
y = x[:, 0] % 2


def stock():
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.GRU(3), keras.layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Contrary(keras.callbacks.Callback):
    """A second worker wants another rate than the chief, and it alone wants to stop."""

    def on_epoch_end(self, epoch, logs):
        if index == 1:
            self.model.optimizer.learning_rate = 5.0
            self.model.stop_training |= epoch == 2


original = stock()
with strategy.scope():
    model = tfdist_rnn.convert(original)
train, valid = (tfdist_rnn.Streams.from_sequences(x, each, mask_value=0, batch_size=5) for each in (y, 1 - y))
callbacks = [
    keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
    keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
    keras.callbacks.CSVLogger(directory / "log.csv", append=True),
    Contrary(),
]
trainer = tfdist_rnn.Trainer(model)
history = trainer.fit(train, epochs=30, validation_data=valid, callbacks=callbacks)
original.set_weights(model.get_weights())
seen = {"history": history.history, "predicted": trainer.predict(train).tolist(), "stock": original(x).numpy().tolist()}
(directory / f"seen-{index}.json").write_text(json.dumps(seen))
