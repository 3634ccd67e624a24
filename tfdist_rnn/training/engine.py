"""A model's traced functions for training, evaluation and prediction, each kept for as long as it is right."""

import numbers
import re
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist_rnn._compat.compiled import compilation_of
from tfdist_rnn._compat.optimizers import innermost, rate_source
from tfdist_rnn.cluster.strategies import replica_devices
from tfdist_rnn.data.batch_source import BatchSource
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.nested import Nested
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training import inspection
from tfdist_rnn.training.loops.loop import Loop
from tfdist_rnn.training.loops.parameter_server.asynchronous import AsynchronousLoop
from tfdist_rnn.training.loops.synchronous import SynchronousLoop
from tfdist_rnn.training.predictions import Predictor
from tfdist_rnn.training.step.objective import Objective

_MAX_KEPT = 4  # Traces of one kind, so that memory stays flat over data of ever new shapes.
_NOT_A_SETTING = re.compile(r"_|(built|stop_training|history|\w+_function)$")  # Keras changes these as it runs.

Traced = TypeVar("Traced")


class Engine:
    def __init__(
        self,
        model: keras.Model,
        strategy: tf.distribute.Strategy,
        seed: int,
        lanes: int | None,
        is_chief: bool,
        verbose: bool,
    ) -> None:
        self.model, self._strategy, self._seed, self._lanes = model, strategy, seed, lanes
        self._is_chief, self._verbose = is_chief, verbose
        self._settings: list[object] = []
        self._training: Loop | None = None
        self._training_signature: str | None = None  # None once the loop's trace is out of date.
        self._run: object = None
        self._evaluating: dict[str, Loop] = {}
        self._predicting: dict[str, Predictor] = {}

    def drop_stale_traces(self) -> None:
        """As a public call begins, since the user may have changed the model after the last."""
        settings = _baked_into_traces(self.model)
        if settings != self._settings:
            self._settings, self._training_signature, self._evaluating, self._predicting = settings, None, {}, {}

    def training_loop(self, source: BatchSource) -> Loop:
        """With the same data, optimizer, loss and trainable weights as before, it has the same cursor and state."""
        model, previous = self.model, self._training
        loop = previous if previous and self._training_signature == source.signature else self._new_loop(source, True)
        self._training, self._training_signature = loop, source.signature
        run = source.fingerprint, model.optimizer, model.loss, list(map(id, model.trainable_weights))
        if previous is None:
            step = PureStep(model)
            inspection.check_kernels(step, replica_devices(self._strategy)[0], self._verbose)
            if self._is_chief:
                inspection.warn_of_replica_dependence(step)
        elif run != self._run:
            loop.state.scatter(loop.state.zero_state())
            loop.state.cursor = 0
        elif loop is not previous:
            loop.state.scatter(previous.state.gather())
            loop.state.cursor = previous.state.cursor
        self._run = run
        return loop

    def evaluation_loop(self, source: BatchSource) -> Loop:
        return _kept(self._evaluating, source.signature, lambda: self._new_loop(source, training=False))

    def evaluate(self, source: BatchSource) -> dict[str, float]:
        loop = self.evaluation_loop(source)
        return loop.objective.results(loop.evaluate(source))

    def predict(self, source: BatchSource) -> Nested:
        return _kept(self._predicting, source.signature, lambda: Predictor(self.model, self._strategy, source))(source)

    def _new_loop(self, source: BatchSource, training: bool) -> Loop:
        example = source.window_at(0)
        objective = Objective(self.model, example, inspection.output_specs(self.model, example, self._strategy))
        step = PureStep(self.model, self._seed)
        if isinstance(self._strategy, tf.distribute.ParameterServerStrategy):
            return AsynchronousLoop(
                step, objective, self._strategy, source, training, self._lanes if training else None
            )
        return SynchronousLoop(step, objective, self._strategy, source, training)


def _baked_into_traces(model: keras.Model) -> list[object]:
    """What a trace reads once: the compilation, which weights train, and plain attributes such as a dropout rate."""
    owners = [*named_layers(model).values(), *(weight.regularizer for weight in model.weights)]
    found: list[object] = [id(weight) for weight in model.trainable_weights]
    if model.compiled:
        owners += keras.tree.flatten(model.loss)
        found += [compilation_of(model), model.optimizer]
    if model.compiled and model.optimizer is not None:
        owners.append(innermost(model.optimizer))
        rate = rate_source(model.optimizer)
        found.append(None if isinstance(rate, keras.Variable) else rate)
    for owner in owners:
        found += [
            (name, value)
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, numbers.Real | str | FunctionType | None) and not _NOT_A_SETTING.match(name)
        ]
    return found


def _kept(cache: dict[str, Traced], key: str, make: Callable[[], Traced]) -> Traced:
    """Drops the one that has gone unused for longest."""
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > _MAX_KEPT:
        del cache[next(iter(cache))]
    return cache[key]
