"""The other Kerases: version 2, which is `tf.keras` under `TF_USE_LEGACY_KERAS=1`, and version 3 on other backends."""

import keras

from tfdist_rnn.errors import InputError


def require_tensorflow_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise InputError(
            f"tfdist_rnn needs Keras's TensorFlow backend, and this process has {keras.backend.backend()}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )


def require_keras_3(model: object) -> None:
    require_tensorflow_backend()
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        raise InputError(
            f"This {type(model).__name__} is from Keras 2 (tf_keras, or tf.keras under TF_USE_LEGACY_KERAS=1), and "
            "tfdist_rnn works with Keras 3. Build the model with `import keras` in place of `tf.keras`; or save it "
            'with model.save("model.h5"), and open that with tfdist_rnn.load_model("model.h5").'
        )
