"""`convert`: an existing Keras model, with our layers in place of its stock LSTM, GRU and Dropout."""

from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat import compiled
from tfdist_rnn._compat.legacy import require_keras_3
from tfdist_rnn._compat.optimizers import rate_source
from tfdist_rnn.errors import InputError
from tfdist_rnn.layers.cells import CudnnGRU, CudnnLSTM
from tfdist_rnn.layers.dropout import Dropout
from tfdist_rnn.layers.naming import custom_objects_in, named_layers
from tfdist_rnn.layers.recurrent import Recurrent
from tfdist_rnn.log import logger

_OURS = {keras.layers.LSTMCell: CudnnLSTM, keras.layers.GRUCell: CudnnGRU}
_LAYER_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")


def convert(model: keras.Model) -> keras.Model:
    """A copy of a Sequential or Functional model that `Trainer` can run on any number of replicas.

    It has the same weights, names and compilation, and no fixed batch size. Call this inside the strategy's scope;
    `model` itself may come from anywhere, and is not changed.

    Examples:
        >>> stock = keras.Sequential([keras.Input((10, 3), batch_size=4), keras.layers.LSTM(8, stateful=True)])
        >>> model = tfdist_rnn.convert(stock)
        >>> type(model.layers[0]).__name__, model.input_shape
        ('CudnnLSTM', (None, 10, 3))
    """
    require_keras_3(model)
    if not _is_graph(model):
        raise InputError(
            f"convert takes a Sequential or Functional model, and cannot see inside a {type(model).__name__}. In its "
            "code, use tfdist_rnn.CudnnLSTM, CudnnGRU and Dropout, which take the stock layers' arguments and weights."
        )
    copies = _Copies()
    converted = copies.of(model)
    for original, copy in copies.pairs.values():
        if not _is_graph(original) and copy is not original and original.built and copy.built:
            copy.set_weights([_as_on_the_chief(each) for each in original.get_weights()])
            if hasattr(copy, "finalize_state"):  # `Normalization` computes with constants made from its weights.
                copy.finalize_state()
    _warn_of_differences(converted)
    if model.compiled:
        _compile_like(converted, model)
    return converted


def _as_on_the_chief(value: Any) -> Any:
    """Each worker may have drawn its own weights for the original. A new variable starts from the chief's value."""
    in_step = isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)
    return tf.Variable(value, trainable=False).numpy() if in_step else value


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Sequential | keras.Function)


class _Copies:
    """Each layer is copied once, so that one that is shared stays shared."""

    def __init__(self) -> None:
        self.pairs: dict[int, tuple[Any, Any]] = {}

    def of(self, layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # An operation such as `a + b`.
            return layer
        if id(layer) not in self.pairs:
            self.pairs[id(layer)] = layer, self._model(layer) if _is_graph(layer) else self._layer(layer)
        return self.pairs[id(layer)][1]

    def _model(self, model: keras.Model) -> keras.Model:
        def any_batch(given: Any) -> Any:
            return keras.Input(given.shape[1:], dtype=given.dtype, name=given.name)

        if isinstance(model, keras.Sequential):
            inputs = [any_batch(each) for each in getattr(model, "inputs", None) or []]
            return keras.Sequential([*inputs[:1], *map(self.of, model.layers)], name=model.name)
        inputs = keras.tree.map_structure(any_batch, model.input)
        return keras.models.clone_model(model, input_tensors=inputs, clone_function=self.of)

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        kind = type(layer)  # A subclass may compute anything, so it is copied as it is.
        if _is_convertible(layer):
            return _OURS[type(layer.cell)](**_recurrent_options(layer), **_common(layer))
        if kind is keras.layers.Bidirectional:
            return self._bidirectional(layer)
        if kind in (keras.layers.Dropout, keras.layers.SpatialDropout1D):
            return Dropout(layer.rate, layer.noise_shape, layer.seed, **_common(layer))
        if kind is keras.layers.TimeDistributed:
            if type(layer.layer) is keras.layers.Dropout and layer.layer.noise_shape is None:
                return Dropout(layer.layer.rate, seed=layer.layer.seed, **_common(layer))
            return kind(self.of(layer.layer), **_common(layer))
        for inner in named_layers(layer).values():
            if isinstance(inner, keras.layers.RNN) and inner.stateful:
                raise InputError(
                    f"convert cannot replace the stateful {type(inner).__name__} {inner.name}: it replaces a plain "
                    "LSTM or GRU that is a layer of the model. Use tfdist_rnn.CudnnLSTM or CudnnGRU there."
                )
        # Without variables it belongs to no strategy, and a `Lambda` keeps the closure that a copy would lose.
        return _copy(layer) if layer.variables or not layer.built else layer

    def _bidirectional(self, layer: keras.layers.Bidirectional) -> keras.Layer:
        forward, backward = layer.forward_layer, layer.backward_layer
        if layer.stateful:
            raise InputError(
                f"The layer {layer.name} is a stateful Bidirectional: a backward pass has no state to carry into the "
                "next window. Drop stateful=True, or the Bidirectional wrapper."
            )
        if layer.merge_mode == "concat" and not forward.go_backwards and _are_twins(forward, backward):
            options: dict[str, Any] = _recurrent_options(forward) | {"zero_output_for_mask": False}
            return _OURS[type(forward.cell)](**options, bidirectional=True, **_common(layer))
        wrapper = keras.layers.Bidirectional(
            self._layer(forward), layer.merge_mode, backward_layer=self._layer(backward), **_common(layer)
        )
        wrapper.supports_jit = False
        return wrapper


def _is_convertible(layer: keras.Layer) -> bool:
    return type(layer) in (keras.layers.LSTM, keras.layers.GRU, keras.layers.RNN) and type(layer.cell) in _OURS


def _are_twins(forward: keras.Layer, backward: keras.Layer) -> bool:
    if not (_is_convertible(forward) and _is_convertible(backward)) or forward.trainable != backward.trainable:
        return False
    first, second = ({**each.cell.get_config(), "name": None} for each in (forward, backward))
    return first == second


def _common(layer: keras.Layer) -> dict[str, Any]:
    options = {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy}
    return options | ({"activity_regularizer": layer.activity_regularizer} if layer.activity_regularizer else {})


def _recurrent_options(layer: keras.layers.RNN) -> dict[str, Any]:
    names = [name for name in layer.cell.get_config() if name not in ("name", "trainable", "dtype")]
    options = {name: getattr(layer.cell, name) for name in names if hasattr(layer.cell, name)}
    options |= {name: getattr(layer, name) for name in _LAYER_OPTIONS}
    return options | {"use_cudnn": False if getattr(layer, "use_cudnn", None) is False else "auto"}


def _copy(layer: keras.Layer) -> keras.Layer:
    try:
        config = layer.get_config()
        if callable(getattr(layer, "activation", None)) and "activation" in config:
            config["activation"] = layer.activation
        with keras.saving.custom_object_scope(custom_objects_in(layer)):
            return type(layer).from_config(config)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"convert cannot copy the layer {layer.name}, a {type(layer).__name__}. Give it a get_config that its "
            f"constructor accepts. Keras said: {error}"
        ) from error


def _warn_of_differences(model: keras.Model) -> None:
    layers = named_layers(model)
    for path, layer in layers.items():
        if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
            logger.warning("%s stays a stock layer, because it is a subclass or is inside a custom layer.", path)
    masks = any(isinstance(each, keras.layers.Masking) or getattr(each, "mask_zero", False) for each in layers.values())
    passing = [path for path, layer in layers.items() if isinstance(layer, Recurrent) and layer.return_sequences]
    if masks and passing and not keras.layers.LSTM(1).supports_masking:
        logger.warning(
            "%s will pass the mask on, which this Keras's stock layers do not. On padded input, later layers and the "
            "loss will now skip the padding, so results may differ from the original's.",
            ", ".join(passing),
        )


def _compile_like(converted: keras.Model, model: keras.Model) -> None:
    """Optimizers and metrics hold variables, so they are made anew under the current strategy."""

    def anew(given: Any) -> Any:
        if type(given) is keras.metrics.MeanMetricWrapper:
            function, options = compiled.wrapped_function(given)
            return type(given)(function, given.name, given.dtype, **options)
        return type(given).from_config(given.get_config()) if isinstance(given, keras.Metric) else given

    given = compiled.compile_arguments(model)
    optimizer = model.optimizer and _optimizer_like(model.optimizer, converted)
    converted.compile(optimizer, model.loss, **{name: keras.tree.map_structure(anew, given[name]) for name in given})


def _optimizer_like(optimizer: keras.Optimizer, model: keras.Model) -> keras.Optimizer:
    schedule = type(rate_source(optimizer))
    with keras.saving.custom_object_scope({schedule.__name__: schedule}):
        copy = type(optimizer).from_config(optimizer.get_config())
    if optimizer.built and model.built:
        copy.build(model.trainable_variables)
        if [each.shape for each in copy.variables] == [each.shape for each in optimizer.variables]:
            for ours, theirs in zip(copy.variables, optimizer.variables, strict=True):
                ours.assign(_as_on_the_chief(theirs.numpy()))
    return copy
