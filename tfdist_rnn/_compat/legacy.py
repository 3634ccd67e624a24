"""Keras 2, which lives on as `tf_keras`, and is `tf.keras` under `TF_USE_LEGACY_KERAS=1`."""

from tfdist_rnn.errors import InputError


def require_keras_3(model: object) -> None:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        raise InputError(
            f"This {type(model).__name__} is from Keras 2 (tf_keras, or tf.keras under TF_USE_LEGACY_KERAS=1), and "
            "tfdist_rnn works with Keras 3. Build the model with `import keras` in place of `tf.keras`; or save it "
            'with model.save("model.h5"), and open that with tfdist_rnn.load_model("model.h5").'
        )
