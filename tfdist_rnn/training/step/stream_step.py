"""One replica's part of a step on `Streams`, for a model whose loss is the compiled one."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn._compat.shadowing import shadowed_in_replica
from tfdist_rnn.checkpoint.variables import optimized_variables
from tfdist_rnn.data.batch_source import StreamWindow
from tfdist_rnn.shapes import dimension
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.training import inspection
from tfdist_rnn.training.rows.findings import Findings
from tfdist_rnn.training.rows.replica_rows import ReplicaRows
from tfdist_rnn.training.rows.spanning import AcrossReplicas
from tfdist_rnn.training.rows.survey import needs_survey, survey
from tfdist_rnn.training.step.gpu_forms import gpu_forms
from tfdist_rnn.training.step.metric_sums import MetricSums
from tfdist_rnn.training.step.objective import Objective
from tfdist_rnn.training.step.own_code import traceable
from tfdist_rnn.training.step.padding import Padding
from tfdist_rnn.training.step.sampled_softmax import SampledSoftmax
from tfdist_rnn.training.step.staging import targets_on_device
from tfdist_rnn.training.step.updates import Updater


class StreamStep:
    """`Scores`: its vector is an `Objective`'s. `KerasStep` describes the other attributes.

    Args:
        example: A resolved window.
        has_filler: Whether a replica may hold filler rows.
        has_parts: Whether the batch is split among replicas or lanes.
    """

    is_own = False

    def __init__(
        self,
        step: PureStep,
        padding: Padding,
        strategy: tf.distribute.Strategy,
        example: StreamWindow,
        training: bool,
        has_filler: bool,
        has_parts: bool,
    ) -> None:
        self.step, self._padding, self._training, model = step, padding, training, step.model
        self._objective = Objective(model, example, inspection.output_specs(model, example.inputs, strategy))
        self.losses, self.metrics = self._objective.losses, self._objective.metrics
        self.optimizers = {"optimizer": model.optimizer} if training else {}
        self.optimized = {id(each): (each, optimized_variables(model)) for each in self.optimizers.values()}
        self.updaters: dict[int, Updater] = {}
        self.sampled = SampledSoftmax.of(step.layers.values()) if training else None
        with shadowed_in_replica(traceable(step.layers.values())):
            is_surveyed = needs_survey(self, rows_matter=has_filler or has_parts)
            self.findings = survey(self, example, strategy, has_filler) if is_surveyed else Findings()
        self._metric_sums = sums = MetricSums(self.metrics(), self.findings)
        self._first = first = self._objective.loss_size
        self.size, self.start = first + sums.size, np.append(np.zeros(first), sums.start)
        self.replaced = self.of_first_replica = np.append(np.zeros(first, bool), sums.replaced)

    def results(self, sums: np.ndarray) -> dict[str, float]:
        with self._metric_sums.holding(sums[self._first :]):
            return self._objective.loss_results(sums) | self._objective.metric_results()

    def rehearse(self, window: StreamWindow) -> None:
        state = self.step.zero_state(dimension(window.mask, 0))
        with self._padding.following(window) as inputs:
            outputs, _ = self.step(inputs, state, training=self._training, cursor=0, needs_gradient=self._training)
            self._objective.measure_loss(window, outputs)
            self._objective.update_metrics(window, outputs)

    def __call__(
        self,
        state: ModelState,
        window: StreamWindow,
        whole: StreamWindow,
        rows: ReplicaRows,
        cursor: tf.Tensor,
        earlier: tf.Tensor,
        **options: Any,
    ) -> tuple[ModelState, tf.Tensor, tf.Tensor]:
        """`whole` has the flags and weights of all replicas. The options are `share` and `streams`."""
        training, updater = self._training, next(iter(self.updaters.values()), None)
        window = window._replace(targets=targets_on_device(window.targets, self.metrics()))
        across = AcrossReplicas(self.findings, self.step, self.metrics(), rows)
        with contextlib.ExitStack() as stack:
            stack.enter_context(shadowed_in_replica(traceable(self.step.layers.values())))
            stack.enter_context(gpu_forms(self.step.layers.values(), self.metrics()))
            stack.enter_context(shadowed_in_replica(self.sampled.shadows() if self.sampled else []))
            recording = self._metric_sums.recording(rows, earlier[self._first :], options["share"])
            metric_vector = stack.enter_context(recording)
            stack.enter_context(across.tracing())
            with tf.GradientTape(watch_accessed_variables=training) as tape, self._padding.following(window) as inputs:
                outputs, state = self.step(
                    inputs,
                    state,
                    window.reset,
                    training=training,
                    cursor=cursor,
                    streams=options["streams"],
                    needs_gradient=training,
                    weight_gradients_only=isinstance(self.step.model, keras.Sequential | keras.Function),
                )
                sampled = functools.partial(self.sampled.losses, self.step.seed, cursor) if self.sampled else None
                loss, sums = self._objective.measure_loss(window, outputs, whole, across, sampled)
                scaled = updater.optimizer.scale_loss(loss) if updater else loss
            self._objective.update_metrics(window, outputs)
            sums = tf.concat([sums, metric_vector()], axis=0)
        if updater:
            updater.apply(tape.gradient(scaled, updater.variables))
        return state, loss, sums
