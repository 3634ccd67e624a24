"""A model's traced functions for training, evaluation and prediction, each kept for as long as it is right."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tfdist_rnn._compat.compiled import compilation_of
from tfdist_rnn._compat.optimizers import innermost, rate_source
from tfdist_rnn.cluster.strategies import replica_devices
from tfdist_rnn.data.batch_source import BatchSource
from tfdist_rnn.nested import Nested
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training import inspection
from tfdist_rnn.training.loops.loop import Loop
from tfdist_rnn.training.loops.parameter_server.asynchronous import AsynchronousLoop
from tfdist_rnn.training.loops.synchronous import SynchronousLoop
from tfdist_rnn.training.predictions import Predictor
from tfdist_rnn.training.step.objective import Objective

_MAX_KEPT = 4  # Traces of one kind, so that memory stays flat over data of ever new shapes.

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
        self._training: Loop | None = None
        self._traced_for: object = None
        self._run: object = None
        self._evaluating: dict[object, Loop] = {}
        self._predicting: dict[object, Predictor] = {}

    def training_loop(self, source: BatchSource) -> Loop:
        """With the same data, optimizer, loss and trainable weights as before, it has the same cursor and state."""
        model, previous = self.model, self._training
        if previous is None or self._traced_for != self._baked_into_the_step(source):
            self._training = self._new_loop(source, training=True)
            self._traced_for = self._baked_into_the_step(source)  # The model may just have been built.
        loop = self._training
        assert loop is not None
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
        key = source.signature, compilation_of(self.model)
        return _kept(self._evaluating, key, functools.partial(self._new_loop, source, training=False))

    def evaluate(self, source: BatchSource) -> dict[str, float]:
        loop = self.evaluation_loop(source)
        return loop.objective.results(loop.evaluate(source))

    def predict(self, source: BatchSource) -> Nested:
        return _kept(self._predicting, source.signature, lambda: Predictor(self.model, self._strategy, source))(source)

    def _baked_into_the_step(self, source: BatchSource) -> tuple[Any, ...]:
        model, optimizer = self.model, innermost(self.model.optimizer)
        settings = {name: value for name, value in vars(optimizer).items() if isinstance(value, float | int | None)}
        settings.pop("built", None)
        trainable = list(map(id, model.trainable_weights))
        return source.signature, compilation_of(model), model.optimizer, id(rate_source(optimizer)), settings, trainable

    def _new_loop(self, source: BatchSource, training: bool) -> Loop:
        example = source.window_at(0)
        objective = Objective(self.model, example, inspection.output_specs(self.model, example, self._strategy))
        step = PureStep(self.model, self._seed)
        if isinstance(self._strategy, tf.distribute.ParameterServerStrategy):
            return AsynchronousLoop(
                step, objective, self._strategy, source, training, self._lanes if training else None
            )
        return SynchronousLoop(step, objective, self._strategy, source, training)


def _kept(cache: dict[object, Traced], key: object, make: Callable[[], Traced]) -> Traced:
    """Drops the one that has gone unused for longest."""
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > _MAX_KEPT:
        del cache[next(iter(cache))]
    return cache[key]
