"""Live models with a checkpoint's weights in them."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import keras

from tfdist_rnn.errors import CheckpointError, InputError
from tfdist_rnn.interop.models import building, matching, recurrent
from tfdist_rnn.interop.models.layer_configs import Custom
from tfdist_rnn.interop.opening import first_gap
from tfdist_rnn.interop.source import Rnn, Source
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.layers.recurrent import Recurrent
from tfdist_rnn.log import logger


class Loaded(NamedTuple):
    model: keras.Model
    matched: matching.Matching
    self_starting: list[Recurrent]  # See `building.Built`.


def whole_model(source: Source, custom: Custom | None = None) -> Loaded:
    if source.config is None:
        raise CheckpointError(
            f"{source.path} holds weights, but does not describe a model. --rnn=all and tfdist_rnn.load_rnn use its "
            "recurrent layers alone, and tfdist_rnn.load_model(path, model) fills a model that you have built."
        )
    built = building.build(source, custom)
    matched = matching.match(source, matching.targets_in(built.layers), same_names=True)
    _fill(source, built.model, matched)
    return Loaded(built.model, matched, built.self_starting)


def into(source: Source, model: keras.Model) -> Loaded:
    matched = matching.match(source, matching.targets_in([("", model)]))
    _fill(source, model, matched)
    return Loaded(model, matched, [])


def _fill(source: Source, model: keras.Model, matched: matching.Matching) -> None:
    if matched.unfilled:
        if any(target.levels for target in matched.unfilled) and source.unreadable:
            source.select()  # Says why.
        specs = {rnn.name: f"{rnn.name}, {rnn.spec}" for rnn in source.rnns}
        shapes = {tensor.name: f"{tensor.name} {tensor.shape}" for tensor in source.other_weights}
        left = "; ".join((specs | shapes)[name] for name in matched.unused[:6]) or "nothing"
        raise CheckpointError(
            f"{source.path} has no weights that fit {'; '.join(map(matching.describe, matched.unfilled[:4]))}. "
            f"Left over in the file: {left}. Build the model with the file's sizes and activations."
        )
    matched.assign()
    for layer in named_layers(model).values():
        if hasattr(layer, "finalize_state"):  # `Normalization` computes with constants made from its weights.
            layer.finalize_state()
    source.say_assumptions()
    if matched.unused:
        more = f" and {len(matched.unused) - 6} more" * (len(matched.unused) > 6)
        logger.warning("The model has no place for %s%s.", ", ".join(matched.unused[:6]), more)


def why_no_chain(rnns: Sequence[Rnn]) -> str | None:
    if gap := first_gap(rnns):
        return (
            f"{gap[0].name} gives {gap[0].spec.output_size} features and {gap[1].name} takes {gap[1].spec.input_size}, "
            "so these layers do not form a chain. Name those that do, in order, as in --rnn=NAME,NAME."
        )
    return None


def chain(rnns: Sequence[Rnn], *, must_connect: bool = True) -> Loaded:
    """The layers one after another, each giving its whole sequence."""
    problem = why_no_chain(rnns)
    if problem and must_connect:
        raise InputError(problem)
    layers, matched = [], matching.Matching()
    for rnn, name in zip(rnns, recurrent.layer_names(rnns), strict=True):
        layers.append(recurrent.make(*recurrent.class_and_options(rnn), name))
        layers[-1].build((None, None, rnn.spec.input_size))
        matched.recurrent.append((rnn, matching.targets_in([(name, layers[-1])])[0].levels))
    matched.assign()
    dtype = layers[0].variable_dtype
    inputs = [] if problem else [keras.Input((None, rnns[0].spec.input_size), dtype=dtype, name="inputs")]
    model = keras.Sequential([*inputs, *layers], name="recurrent_layers")
    return Loaded(model, matched, [layer for layer in layers if isinstance(layer, Recurrent)])


def use_kernel(model: keras.Model, kernel: str) -> None:
    for layer in named_layers(model).values():
        if isinstance(layer, Recurrent):
            layer.kernel = kernel


def restore_adam(source: Source, loaded: Loaded, with_loss: bool = False) -> None:
    """Gives the file's moments to the model's Adam optimizer. A model without any optimizer is compiled with one."""
    model, matched = loaded.model, loaded.matched
    has_moments = any(rnn.has_moments for rnn, _ in matched.recurrent) or any(each[0].moments for each in matched.plain)
    if not has_moments:
        return
    if getattr(model, "optimizer", None) is None:
        model.compile(keras.optimizers.Adam(**source.adam), _loss(source) if with_loss else None, auto_scale_loss=False)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if not isinstance(optimizer, keras.optimizers.Adam):
        return
    if not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
    index_of = {id(variable): index for index, variable in enumerate(optimizer._trainable_variables)}
    for order, slots in ((1, optimizer._momentums), (2, optimizer._velocities)):
        for variable, value in matched.values(order):
            if id(variable) in index_of:
                slots[index_of[id(variable)]].assign(value)
    optimizer.iterations.assign(source.adam_steps)


def _loss(source: Source) -> keras.Loss | str | None:
    """The file's loss, if it is one of Keras's own."""
    described = source.loss
    if isinstance(described, dict) and described.get("class_name") == "function":
        described = described.get("config")
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        if isinstance(described, str):
            return described if keras.losses.get(described) else None
        kind = getattr(keras.losses, described["class_name"])
        options = {key: value for key, value in described["config"].items() if key not in ("fn", "reduction", "dtype")}
        return kind(**options) if issubclass(kind, keras.Loss) else None
    return None
