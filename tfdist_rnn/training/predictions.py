"""A model's outputs for one epoch of streams, under any strategy. The state travels with each call."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn.data.streams import Streams, Window
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.state.shares import Shares
from tfdist_rnn.training import inspection
from tfdist_rnn.training.padding import Padding
from tfdist_rnn.training.steps import flat, unflat


class Predictor:
    """Traced once, for all streams whose windows have the `signature` of these."""

    def __init__(self, model: keras.Model, strategy: tf.distribute.Strategy, streams: Streams) -> None:
        example = _without_targets(streams.window_at(0))
        specs = inspection.output_specs(model, example, strategy)
        self._strategy, self._step = strategy, PureStep(model)
        self._per_step = _which_are_per_step(model, example, specs)
        self._padding = Padding(self._step)
        shares = Shares(strategy, streams.batch_size)

        @tf.autograph.experimental.do_not_convert
        def replica_window(state: ModelState, window: Window) -> tuple[Any, ModelState]:
            inputs, mask = self._padding.applied(window)
            return self._step(inputs, state, window.reset, mask=mask, needs_gradient=False)

        def run(state: ModelState, parts: list[tf.Tensor]) -> tuple[Any, ModelState]:
            return shares.gather(strategy.run(replica_window, shares.split((state, unflat(parts, example)))))

        self._function = tf.function(run, autograph=False)

    @staticmethod
    def signature(streams: Streams) -> str:
        window = _without_targets(streams.window_at(0))
        return str(tf.nest.map_structure(lambda part: part is not None and f"{part.dtype}{part.shape}", window))

    def __call__(self, streams: Streams) -> Any:
        self._padding.check(streams, per_sequence=not all(self._per_step))
        state, windows = self._step.zero_state(streams.batch_size), []
        for window in streams:
            outputs, state = self._call(*tf.nest.map_structure(tf.constant, (state, flat(_without_targets(window)))))
            windows.append([np.asarray(part) for part in tf.nest.flatten(outputs)])
        arranged = [
            streams._in_data_order(np.stack(parts, axis=1), per_step)
            for parts, per_step in zip(zip(*windows, strict=True), self._per_step, strict=True)
        ]
        return tf.nest.pack_sequence_as(outputs, arranged)

    def _call(self, *arguments: Any) -> tuple[Any, ModelState]:
        if isinstance(self._strategy, tf.distribute.ParameterServerStrategy):
            coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
            return coordinator.schedule(self._function, arguments).fetch()
        return self._function(*arguments)


def _without_targets(window: Window) -> Window:
    return window._replace(targets=None, counted=None, weights=None)


def _which_are_per_step(model: keras.Model, example: Window, specs: Any) -> list[bool]:
    """20 classes for a sequence have the shape of one value for each of 20 steps. An open time axis tells which."""
    steps = example.mask.shape[1]

    def open_ended(part: np.ndarray) -> keras.KerasTensor:
        time = [None if size == steps else size for size in part.shape[1:2]]
        return keras.KerasTensor((None, *time, *part.shape[2:]), part.dtype)

    shapes = [each.shape for each in tf.nest.flatten(specs)]
    with contextlib.suppress(ValueError, TypeError):  # A model for one length only.
        if any(shape[1:] == (steps,) for shape in shapes):
            specs = model.compute_output_spec(tf.nest.map_structure(open_ended, example.inputs))
    return [
        len(shape) > 1 and shape[1] in (None, steps) and (len(shape) > 2 or spec.shape[1] is None)
        for shape, spec in zip(shapes, tf.nest.flatten(specs), strict=True)
    ]
