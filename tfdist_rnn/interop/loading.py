"""`load_rnn` and `load_model`. See docs/restore.md."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfdist_rnn import storage
from tfdist_rnn.errors import InputError
from tfdist_rnn.interop.models import assembly, matching
from tfdist_rnn.interop.models.graph_model import GraphModel
from tfdist_rnn.interop.models.layer_configs import NotRebuildableError
from tfdist_rnn.interop.opening import opened
from tfdist_rnn.interop.source import ACTIVATIONS, Hints
from tfdist_rnn.log import logger


def load_rnn(path: storage.PathLike, rnn: str | Sequence[str] = "all", **hints: Any) -> keras.Sequential:
    """The recurrent layers of any checkpoint, as a chain from `[batch, time, features]` to the last one's sequence.

    Its `layers` are `CudnnLSTM` and `CudnnGRU`. Where the file has Adam's moments, its `optimizer` has them.

    Args:
        path: A file, a directory or a prefix.
        rnn: The layers' names in the file, in the order wanted, or "all".
        **hints: What the file does not record, named as `restore`'s flags are: `cell`, `units`, `num_layers`,
            `input_size`, `bidirectional`, `forget_bias`, `activation`, `recurrent_activation`, `reset_after`.
    """
    with opened(path, _hints(hints)) as source:
        rnns = source.select(rnn)
        source.say_assumptions()
        loaded = assembly.chain(rnns, must_connect=False)
        if problem := assembly.why_no_chain(rnns):
            logger.warning("%s Each of `.layers` works alone.", problem.replace("--rnn=NAME,NAME", "rnn=[NAME, NAME]"))
        assembly.restore_adam(source, loaded)
        return loaded.model


def load_model(
    path: storage.PathLike,
    model: keras.Model | None = None,
    *,
    custom_objects: Mapping[str, Any] | None = None,
    **hints: Any,
) -> keras.Model:
    """The whole model of any checkpoint, on our recurrent layers.

    Where the file has Adam's moments, its `optimizer` has them.

    Args:
        path: A file, a directory or a prefix.
        model: A built model to fill and return, for a file that holds weights alone. Layers are matched by name, and
            otherwise by order and shape. If a layer finds no weights, nothing is changed.
        custom_objects: Your own layer classes by name. No code is ever taken from the file.
        **hints: As for `load_rnn`.
    """
    if model is not None:
        if not isinstance(model, keras.Model) or not model.built:
            raise InputError("load_model fills a built Keras model: give it a keras.Input, or call it once.")
        hints = _activations_of(model) | hints
    with opened(path, _hints(hints)) as source:
        if model is None and source.graph is not None and source.config is None:
            return GraphModel(source, source.graph)
        try:
            loaded = assembly.whole_model(source, custom_objects) if model is None else assembly.into(source, model)
        except NotRebuildableError:
            if source.graph is None:
                raise
            return GraphModel(source, source.graph)
        assembly.restore_adam(source, loaded, with_loss=model is None)
        return loaded.model


def _hints(given: Mapping[str, Any]) -> Hints:
    names = [field.name for field in dataclasses.fields(Hints)]
    for name in given.keys() - set(names):
        raise InputError(f"There is no argument {name!r}. What a file does not record is given as: {', '.join(names)}.")
    return Hints(**given)


def _activations_of(model: keras.Model) -> dict[str, Any]:
    """The model says what a weights-only file cannot."""
    specs = [level.spec for target in matching.targets_in([("", model)]) for level in target.levels]
    found = {key: getattr(specs[0], key) for key in ("activation", "recurrent_activation")} if specs else {}
    return {key: name for key, name in found.items() if name in ACTIVATIONS}
