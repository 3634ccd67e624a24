"""One replica's part of a step as Keras defines it: `train_step`, `test_step` or `predict_step` on the global batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfdist_rnn._compat import keras_steps, replica_tracing
from tfdist_rnn._compat.keras_layers import mask_of
from tfdist_rnn._compat.shadowing import Shadow, shadowed_in_replica
from tfdist_rnn.checkpoint.variables import optimized_variables
from tfdist_rnn.errors import InputError
from tfdist_rnn.layers.context import where_leading
from tfdist_rnn.nested import Nested, flat, map_present
from tfdist_rnn.shapes import dimension
from tfdist_rnn.state.pure_step import ModelState, PureStep
from tfdist_rnn.training.rows.replica_rows import ReplicaRows
from tfdist_rnn.training.rows.spanning import AcrossReplicas
from tfdist_rnn.training.rows.survey import survey
from tfdist_rnn.training.step.compiled_loss import loss_estimate
from tfdist_rnn.training.step.gpu_forms import gpu_forms
from tfdist_rnn.training.step.masks import Lengths
from tfdist_rnn.training.step.metric_sums import MetricSums
from tfdist_rnn.training.step.own_code import optimizers_of, overrides, traceable
from tfdist_rnn.training.step.staging import targets_on_device
from tfdist_rnn.training.step.updates import Updater

Mode = Literal["train", "test", "predict"]
Logs = dict[str, Any]

_RAGGED_MEMBERS = ("to_tensor", "row_", "values", "nrows", "merge_dims")


class KerasStep:
    """`Scores`: its vector has the variables of the model's metrics, and then whatever else the step returns.

    Attributes:
        is_own: Whether the model has a method of its own for the step.
        optimized: By its id, each optimizer that the step applies, with its variables.
        updaters: One for each of those. The loop makes them.
    """

    def __init__(self, step: PureStep, strategy: tf.distribute.Strategy, mode: Mode, example: Nested) -> None:
        self.step, self.mode, self._model, self._strategy = step, mode, step.model, strategy
        self.is_own = overrides(self._model, f"{mode}_step")
        self.updaters: dict[int, Updater] = {}
        self.optimized: dict[int, tuple[keras.Optimizer, list[Any]]] = {}
        self._log_shapes: dict[str, tuple[int, ...]] = {}
        self._notes: list[str] = []
        self._lengths = Lengths(step)
        if (
            self.is_own
            and mode == "train"
            and len(optimized_variables(self._model)) > len(self._model.trainable_weights)
        ):
            raise InputError(
                "A train_step cannot take the gradient of a partitioned weight. Pass partition_bytes=0 to "
                "create_strategy."
            )
        with shadowed_in_replica(traceable(step.layers.values())), _ragged_use_explained(example):
            self.findings = survey(self, example, strategy, has_filler=False)
        self.findings.inexact += self._notes
        self.metric_sums = sums = MetricSums(self.metrics(), self.findings)
        logged = sum(int(np.prod(shape)) for shape in self._log_shapes.values())
        self.size = sums.size + logged
        self.replaced, self.start = np.append(sums.replaced, np.ones(logged, bool)), np.append(sums.start, [0] * logged)
        self.of_first_replica = np.append(sums.replaced, np.zeros(logged, bool))

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        return {name: each for name, each in optimizers_of(self._model).items() if id(each) in self.optimized}

    def publish(self, sums: np.ndarray, is_chief: bool) -> None:
        """Puts the sums in the metrics' own variables."""
        self.metric_sums.assign(sums[: self.metric_sums.size], self._strategy, is_chief)

    def losses(self) -> list[keras.Loss]:
        return [] if self.mode == "predict" else keras_steps.built_losses(self._model)

    def metrics(self) -> list[keras.Metric]:
        return keras_steps.single_metrics(self._model.metrics)

    def results(self, sums: np.ndarray) -> dict[str, float]:
        if self._log_shapes:  # As in Keras, a step that returns other things than its metrics is taken at its word.
            sizes = np.cumsum([int(np.prod(shape)) for shape in self._log_shapes.values()])
            parts = zip(self._log_shapes.items(), np.split(sums[self.metric_sums.size :], sizes), strict=False)
            return {name: _plain(part.reshape(shape)) for (name, shape), part in parts}
        with self.metric_sums.holding(sums[: self.metric_sums.size]):
            return {name: _plain(value) for name, value in _flattened(self._model.get_metrics_result()).items()}

    # In a survey

    def rehearse(self, batch: Nested) -> None:
        def note(optimizer: keras.Optimizer, gradients: list[Any], variables: list[Any] | None = None) -> None:
            if tf.compat.v1.get_default_graph() is not graph and self._strategy.num_replicas_in_sync > 1:
                raise InputError(
                    "train_step applies an optimizer inside a branch or a loop, where replicas cannot add up their "
                    "gradients. Apply it at every step; to update less often, give it gradient_accumulation_steps."
                )
            _, known = self.optimized.setdefault(id(optimizer), (optimizer, []))
            known += [each for each in variables or [] if id(each) not in set(map(id, known))]
            if any("clip_by" in getattr(each, "name", "") for each in gradients):
                self._notes[:] = ["train_step clips each replica's gradients; an optimizer would clip their mean"]

        def run(data: Nested) -> None:
            logs = self._own_step(data) if self.is_own or self.mode == "predict" else self._stock_step(data, None)[1]
            if self.mode != "predict":
                self._note_logs(logs)

        self.optimized, graph = {}, tf.compat.v1.get_default_graph()
        optimizers = optimizers_of(self._model).values()
        with shadowed_in_replica((each, "apply", functools.partial(note, each)) for each in optimizers):
            self._in_context(run, batch, self.step.zero_state(dimension(flat(batch)[0], 0)), cursor=0)

    def _note_logs(self, logs: Logs) -> None:
        if not isinstance(logs, dict):
            raise InputError(f"{self.mode}_step must return a dict of losses and metrics, not {type(logs).__name__}.")
        is_stock = not self.is_own and not overrides(self._model, "compute_metrics")
        are_metrics = is_stock or set(logs) == set(self._model.get_metrics_result())
        shapes = {name: tf.convert_to_tensor(value).shape for name, value in _flattened(logs).items()}
        self._log_shapes = (
            {} if are_metrics else {k: tuple(v) if v.is_fully_defined() else () for k, v in shapes.items()}
        )

    # In a replica

    def __call__(
        self,
        state: ModelState,
        batch: Nested,
        rows: ReplicaRows,
        cursor: tf.Tensor | None,
        earlier: tf.Tensor,
        *,
        share: tf.Tensor,
        streams: tf.Tensor,
        reset: tf.Tensor | None = None,
    ) -> tuple[ModelState, Nested, tf.Tensor]:
        """Returns the state, the replica's part of the loss (or its predictions), and its vector.

        `MetricSums.recording` describes `earlier` and `share`.
        """
        metrics, earlier = self.metrics(), earlier[: self.metric_sums.size]
        across = AcrossReplicas(self.findings, self.step, metrics, rows)

        def run(data: Nested) -> tuple[Nested, Logs]:
            if self.mode == "predict":
                outputs = self._own_step(data)
                return map_present(_zero_on_padding, outputs) if flat(batch.masks) else outputs, {}
            if not self.is_own:
                return self._stock_step(data, rows)
            logs = self._own_step(data)
            return tf.reduce_mean(tf.cast(logs.get("loss", 0.0), tf.float32)) * rows.fraction, logs

        with (
            shadowed_in_replica(traceable(self.step.layers.values())),
            gpu_forms(self.step.layers.values(), metrics, may_wait=self.mode == "predict"),
            self.metric_sums.recording(rows, earlier, share) as metric_vector,
            across.tracing(),
            shadowed_in_replica(self._shadows(across, lambda: self._sums_so_far(rows, earlier, metric_vector()))),
        ):
            (result, logs), state = self._in_context(run, batch, state, cursor=cursor, streams=streams, reset=reset)
            vector = metric_vector()
        logged = [tf.cast(_flattened(logs)[name], tf.float32) for name in self._log_shapes]
        pairs = zip(logged, self._log_shapes.values(), strict=True)
        logged = [tf.reshape(value if shape else tf.reduce_mean(value), [-1]) for value, shape in pairs]
        return state, result, tf.concat([vector, *(each * rows.fraction * share for each in logged)], axis=0)

    def _shadows(self, across: AcrossReplicas, sums_so_far: Callable[[], tf.Tensor]) -> Iterator[Shadow]:
        def averaged(updater: Updater, gradients: list[Any], variables: list[Any] | None = None) -> None:
            updater.apply([_scaled(each, across.rows) for each in gradients], variables)

        def of_all_replicas(result: Callable[[], Any]) -> Any:
            with self.metric_sums.as_tensors(sums_so_far()):
                return result()

        yield from replica_tracing.as_if_alone(self._strategy)
        yield from keras_steps.losses_wrapped(self._model, functools.partial(loss_estimate, across))
        for updater in self.updaters.values() if self.is_own else ():
            yield updater.optimizer, "apply", functools.partial(averaged, updater)
        for metric in self.metrics() if self._log_shapes else ():
            yield metric, "result", functools.partial(of_all_replicas, metric.result)

    def _sums_so_far(self, rows: ReplicaRows, earlier: tf.Tensor, now: tf.Tensor) -> tf.Tensor:
        return rows.sum(tf.stop_gradient(tf.where(self.metric_sums.replaced, now, earlier + now)))

    def following(self, batch: Any) -> contextlib.AbstractContextManager[Nested]:
        """Yields what the step takes, for a `Batch`."""
        return self._lengths.following(batch.data, batch.masks)

    def _in_context(self, run: Callable[[Nested], Any], batch: Nested, state: ModelState, **options: Any) -> Any:
        def call() -> Any:
            with self.following(batch) as data:
                return run(data)

        training = self.mode == "train"
        # A step of the user's own may take gradients, or turn dropout on, in any mode.
        needs_gradient = training or self.is_own
        options |= {} if training else {"cursor": None}
        return self.step(flat(batch), state, training=training, needs_gradient=needs_gradient, call=call, **options)

    def _own_step(self, data: Nested) -> Any:
        return getattr(self._model, f"{self.mode}_step")(data)

    def _stock_step(self, data: Nested, rows: ReplicaRows | None) -> tuple[tf.Tensor, Logs]:
        """Keras's, but for weights that may be partitioned. Without `rows`, it takes no gradients."""
        model, training = self._model, self.mode == "train"
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if y is None and model.loss is not None and not overrides(model, "compute_loss"):
            raise InputError(
                "The model is compiled with a loss, and the data has no targets. Give y, or batches of (x, y)."
            )
        if not overrides(model, "compute_loss", "compute_metrics"):
            y = targets_on_device(y, self.metrics())
        updater = self.updaters.get(id(model.optimizer)) if rows else None
        with tf.GradientTape(watch_accessed_variables=bool(updater)) as tape:
            outputs = keras_steps.forward(model, x, training)
            loss = keras_steps.loss_of(model, x, y, outputs, weights, training)
            part = tf.cast(tf.reduce_sum(loss), tf.float32) * (rows.fraction if rows else 1)
            scaled = model.optimizer.scale_loss(part) if updater else part
        if training and not rows:
            self.optimized[id(model.optimizer)] = model.optimizer, optimized_variables(model)
        if updater:
            updater.apply(tape.gradient(scaled, updater.variables))
        keras_steps.loss_tracker(model).update_state(loss, sample_weight=tf.shape(flat(x)[0])[0])
        with self._without_results():
            return part, model.compute_metrics(x, y, outputs, sample_weight=weights)

    def _without_results(self) -> contextlib.AbstractContextManager[None]:
        """The host works them out. A result such as the area under a curve takes longer to trace than a layer."""
        is_stock = not overrides(self._model, "compute_metrics")
        return shadowed_in_replica([(self._model, "get_metrics_result", dict)] if is_stock else [])


@contextlib.contextmanager
def _ragged_use_explained(example: Nested) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if flat(getattr(example, "masks", None)) and any(f"attribute '{e}" in str(error) for e in _RAGGED_MEMBERS):
            raise InputError(
                "The model reads its input as a RaggedTensor, and gets it padded, with a Keras mask. Use the tensor as "
                "it is; or call to_tensor() in the input pipeline, to treat the padding as data."
            ) from error
        raise


def _scaled(gradient: Any, rows: ReplicaRows) -> Any:
    if gradient is None or tf.get_static_value(rows.fraction) == 1:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_scaled(gradient.values, rows), gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(rows.fraction, gradient.dtype)


def _zero_on_padding(output: tf.Tensor) -> tf.Tensor:
    mask = mask_of(output)
    return output if mask is None else where_leading(mask, output, tf.zeros([], output.dtype))


def _flattened(logs: Logs) -> Logs:
    """A metric's result may itself be a dict."""
    parts = (_flattened(value) if isinstance(value, dict) else {name: value} for name, value in logs.items())
    return {name: value for part in parts for name, value in part.items()}


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 else array
