"""`load_rnn` and `load_model`. See docs/restore.md."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Never

import keras

from tfdist_rnn import storage
from tfdist_rnn._compat.legacy import require_keras_3
from tfdist_rnn.errors import InputError
from tfdist_rnn.interop.arguments import ACTIVATIONS, Activation, Hints
from tfdist_rnn.interop.models import assembly, matching
from tfdist_rnn.interop.models.graph_model import GraphModel
from tfdist_rnn.interop.models.layer_configs import NotRebuildableError
from tfdist_rnn.interop.opening import opened
from tfdist_rnn.weights.canonical import CellKind


def load_rnn(
    path: storage.PathLike,
    rnn: str | Sequence[str] = "all",
    *,
    cell: CellKind | None = None,
    units: int | None = None,
    num_layers: int | None = None,
    input_size: int | None = None,
    bidirectional: bool | None = None,
    forget_bias: float | None = None,
    activation: Activation | None = None,
    recurrent_activation: Activation | None = None,
    reset_after: bool | None = None,
    **unknown: Never,
) -> keras.Sequential:
    """The recurrent layers of any checkpoint, as a chain from `[batch, time, features]` to the last one's sequence.

    The keyword arguments give what a file does not record. Where it does, they have no effect.

    Args:
        path: A file, a directory or a prefix.
        rnn: The layers' names in the file, in the order wanted, or "all".
        cell: The cell of an opaque cuDNN buffer.
        units: Its units.
        num_layers: Its depth, if more than 1.
        input_size: Its input width.
        bidirectional: Whether it runs both ways.
        forget_bias: What a TensorFlow 1 `LSTMCell` adds to its forget gate; by default 1.
        activation: Of the candidate and the output, in a file of weights alone.
        recurrent_activation: Of the gates, in such a file.
        reset_after: Whether a GRU without biases resets after its recurrent product, as cuDNN's does.
        **unknown: Any other argument is refused.

    Returns:
        A model whose `layers` are `CudnnLSTM` and `CudnnGRU`. Where the file has Adam's moments, so has its optimizer.

    Raises:
        CheckpointError: The file is missing, damaged or unsafe, or has no recurrent layer that can be used.
        InputError: An argument is unknown, or does not fit the file.

    Examples:
        >>> keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(4), keras.layers.Dense(1)]).save("gru.keras")
        >>> tfdist_rnn.load_rnn("gru.keras")(np.zeros((2, 5, 3))).shape
        TensorShape([2, 5, 4])
    """
    _refuse(unknown)
    hints = Hints(
        cell, units, num_layers, input_size, bidirectional, forget_bias, activation, recurrent_activation, reset_after
    )
    with opened(path, hints) as source:
        rnns = source.select(rnn)
        source.log_assumptions()
        loaded = assembly.chain(rnns, must_connect=False)
        assembly.restore_adam(source, loaded)
        return loaded.model


def load_model(
    path: storage.PathLike,
    model: keras.Model | None = None,
    *,
    custom_objects: Mapping[str, object] | None = None,
    cell: CellKind | None = None,
    units: int | None = None,
    num_layers: int | None = None,
    input_size: int | None = None,
    bidirectional: bool | None = None,
    forget_bias: float | None = None,
    activation: Activation | None = None,
    recurrent_activation: Activation | None = None,
    reset_after: bool | None = None,
    **unknown: Never,
) -> keras.Model:
    """The whole model of any checkpoint, on our recurrent layers.

    Args:
        path: A file, a directory or a prefix.
        model: A built model to fill and return, for a file that holds weights alone. Layers are matched by name, and
            otherwise by order and shape. If a layer finds no weights, nothing is changed.
        custom_objects: Your own layer classes by name. No code is ever taken from the file.
        cell, units, num_layers, input_size, bidirectional, forget_bias, activation, recurrent_activation, reset_after:
            What a file does not record, as for `load_rnn`.
        **unknown: Any other argument is refused.

    Returns:
        The model, for any batch size. Where the file has Adam's moments, so has its optimizer.

    Raises:
        CheckpointError: The file is missing, damaged or unsafe, or its model cannot be rebuilt or does not fit `model`.
        InputError: An argument is unknown or does not fit the file, or `model` is not built.

    Examples:
        >>> keras.Sequential([keras.Input((None, 3)), keras.layers.LSTM(4), keras.layers.Dense(1)]).save("lstm.keras")
        >>> [type(layer).__name__ for layer in tfdist_rnn.load_model("lstm.keras").layers]
        ['CudnnLSTM', 'Dense']
    """
    _refuse(unknown)
    if model is not None:
        require_keras_3(model)
        if not isinstance(model, keras.Model) or not model.built:
            raise InputError("load_model fills a built Keras model: give it a keras.Input, or call it once.")
        activation = activation or _activation_in(model, "activation")
        recurrent_activation = recurrent_activation or _activation_in(model, "recurrent_activation")
    hints = Hints(
        cell, units, num_layers, input_size, bidirectional, forget_bias, activation, recurrent_activation, reset_after
    )
    with opened(path, hints) as source:
        source.custom_objects = custom_objects or {}
        try:
            loaded = assembly.whole_model(source) if model is None else assembly.into(source, model)
        except NotRebuildableError:
            if source.graph is None:
                raise
            return GraphModel(source, source.graph)
        assembly.restore_adam(source, loaded, with_loss=model is None)
        return loaded.model


def _refuse(unknown: Mapping[str, object]) -> None:
    for name in unknown:
        known = ", ".join(field.name for field in dataclasses.fields(Hints))
        raise InputError(f"There is no argument {name!r}. What a file does not record is given as: {known}.")


def _activation_in(model: keras.Model, which: str) -> Activation | None:
    """That of the first recurrent layer. The model says what a file of weights alone cannot."""
    names = (getattr(level.spec, which) for target in matching.targets_in([("", model)]) for level in target.levels)
    return name if (name := next(names, None)) in ACTIVATIONS else None
