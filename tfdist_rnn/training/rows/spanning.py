"""Makes one replica's trace compute, for whatever a survey has found to span rows, what one device would."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat import replica_tracing
from tfdist_rnn._compat.global_seed import own_global_seed
from tfdist_rnn._compat.shadowing import Shadow, shadowed_in_replica
from tfdist_rnn.layers import context
from tfdist_rnn.layers.naming import named_layers
from tfdist_rnn.shapes import dimension
from tfdist_rnn.state.pure_step import PureStep
from tfdist_rnn.training.rows.findings import Findings, Method, Treatment
from tfdist_rnn.training.rows.noise import DRAWS_OF_A_SHAPE, GlobalNoise
from tfdist_rnn.training.rows.replica_rows import ReplicaRows


class AcrossReplicas:
    """Every added loss becomes an estimate: its mean over the replicas, by `rows.fraction`, is the global batch's.

    Attributes:
        is_global: Whether the code that is being traced has the whole batch, and so needs no help.
    """

    def __init__(self, findings: Findings, step: PureStep, metrics: list[keras.Metric], rows: ReplicaRows) -> None:
        self.findings, self.rows = findings, rows
        self.is_global = rows.replicas == 1 and rows.active is None
        self._step, self._metrics = step, metrics
        self._calls = collections.Counter[Method]()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with own_global_seed(self._step.model), contextlib.nullcontext() if self.is_global else self._joined():
            yield

    @contextlib.contextmanager
    def _joined(self) -> Iterator[None]:
        noise = GlobalNoise(self.findings.draws, self._step.layers.values(), self.rows)

        def draw(kind: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
            return [noise.replaced(kind, inputs, outputs[0], self.is_global)] if kind in DRAWS_OF_A_SHAPE else None

        draws = self.findings.draws and self.rows.replicas > 1
        with (
            shadowed_in_replica([*self._shadows(), *noise.seeds.shadows]),
            replica_tracing.watching_ops(draw) if draws else contextlib.nullcontext(),
        ):
            yield

    def _shadows(self) -> Iterator[Shadow]:
        def wrapped(owner: Any, name: str, wrap: Callable[..., Any], *first: Any) -> Shadow:
            return owner, name, functools.partial(wrap, *first, owner, getattr(owner, name))

        found, layers = self.findings, self._step.layers.values()
        owners = {id(each): each for each in (*layers, *self._metrics)}
        for owner, name in found.gathered:
            yield wrapped(owners[owner], name, self._gathered, name)
        for layer in layers:
            yield replica_tracing.own_losses(layer)
            if id(layer) in found.summed and (id(layer), "call") not in found.gathered:
                yield wrapped(layer, "call", self._summing)
            if id(layer) in found.activity:
                yield wrapped(layer, "activity_regularizer", self._activity)
            if isinstance(layer, keras.layers.BatchNormalization):
                yield from replica_tracing.moments_wrapped(layer, functools.partial(self._moments, layer))
            if isinstance(layer, keras.layers.TextVectorization):
                yield wrapped(layer, "call", self._as_wide_as_the_widest)

    @contextlib.contextmanager
    def on_global_batch(self) -> Iterator[None]:
        was_global, self.is_global = self.is_global, True
        try:
            yield
        finally:
            self.is_global = was_global

    def _gathered(self, name: str, owner: Any, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        calls = self.findings.gathered[id(owner), name]
        self._calls[id(owner), name] += 1
        if self.is_global or not calls:
            return call(*arguments, **options)
        axes = calls[(self._calls[id(owner), name] - 1) % len(calls)]
        if name == "compute_loss":
            for layer in self._step.layers.values():  # It may use them in any way, so estimates will not do.
                added = replica_tracing.added_losses(layer)
                added[:] = [self.rows.mean(tf.reduce_sum(each)) for each in added]
        whole = functools.partial(self._whole, drops_strings=name == "compute_loss")
        arguments, options = _treated(whole, (arguments, options), axes.arguments)
        with self.on_global_batch(), self._global_state(owner if name == "call" else None):
            results = call(*arguments, **options)
        return _treated(self.rows.own, results, axes.results) if axes.results else results

    def _whole(self, value: tf.Tensor, treatment: Treatment, drops_strings: bool) -> tf.Tensor | None:
        if value.dtype == tf.string and drops_strings:  # Keras always passes the inputs, which are seldom read.
            return None
        if isinstance(treatment, int):
            return self.rows.gather(value, treatment)
        if treatment == "sum":
            return self.rows.sum(tf.where(self.rows.fraction > 0, value, tf.zeros_like(value)))
        return self.rows.mean(value if value.dtype.is_floating else tf.cast(value, tf.float32))

    @contextlib.contextmanager
    def _global_state(self, layer: keras.Layer | None) -> Iterator[None]:
        """The layers within `layer` get the state and the stream numbers of all rows."""
        step = context.current()
        if step is None:
            yield
            return
        within = [id(each) for each in named_layers(layer).values()] if layer is not None else []
        stateful = [key for key in within if key in step.state]
        streams = step.streams
        if len(within) != 1 or stateful:
            step.streams = self.rows.gather(streams)

        def move(function: Callable[[tf.Tensor], tf.Tensor]) -> None:
            for held in (step.state, step.started):
                held.update({key: tf.nest.map_structure(function, held[key]) for key in stateful if key in held})

        move(self.rows.gather)
        yield
        move(self.rows.own)
        step.streams = streams

    def as_estimate(self, total: tf.Tensor) -> tf.Tensor:
        """For a sum over this replica's rows."""
        return total if self.is_global else tf.math.divide_no_nan(total, tf.cast(self.rows.fraction, total.dtype))

    def _summing(self, layer: keras.Layer, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        earlier = len(replica_tracing.added_losses(layer))
        results = call(*arguments, **options)
        added = replica_tracing.added_losses(layer)
        added[earlier:] = map(self.as_estimate, added[earlier:])
        return results

    def _activity(self, layer: keras.Layer, regularizer: Callable[..., Any], output: tf.Tensor) -> tf.Tensor:
        combination = self.findings.activity[id(layer)]
        if self.is_global or combination == "mean":
            return regularizer(output)
        if combination == "sum":
            return self.as_estimate(regularizer(output))
        whole = self.rows.gather(output)
        value = regularizer(whole)
        if replica_tracing.activity_loss_is_per_row():  # Keras will divide by this replica's rows.
            value *= tf.cast(dimension(output, 0) / dimension(whole, 0), value.dtype)
        return value

    def _moments(
        self, layer: keras.Layer, own: replica_tracing.Moments, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each replica's count, mean and spread, joined in one exchange."""
        if self.is_global:
            return own(inputs, mask)
        rank = inputs.shape.rank
        axes = [axis for axis in range(rank) if axis != layer.axis % rank]
        counted = tf.reshape(self.rows.real(dimension(inputs, 0)), [-1] + [1] * (rank - 1))
        counted = counted if mask is None else counted & tf.cast(mask, tf.bool)[..., None]
        counted = tf.broadcast_to(counted, tf.shape(inputs))
        count = tf.reduce_sum(tf.cast(counted, inputs.dtype), axes, keepdims=True)
        mean = tf.math.divide_no_nan(tf.reduce_sum(tf.where(counted, inputs, 0), axes, keepdims=True), count)
        spread = tf.reduce_sum(tf.square(tf.where(counted, inputs - mean, 0)), axes, keepdims=True)
        own_parts = tf.reshape(tf.stack([count, mean, spread]), [3, inputs.shape[layer.axis]])
        counts, means, spreads = tf.unstack(self.rows.stacked(own_parts), axis=1)
        shares = tf.math.divide_no_nan(counts, tf.reduce_sum(counts, axis=0))
        mean = tf.reduce_sum(shares * means, axis=0)
        within = tf.math.divide_no_nan(tf.reduce_sum(spreads, axis=0), tf.reduce_sum(counts, axis=0))
        return mean, within + tf.reduce_sum(shares * tf.square(means - mean), axis=0)

    def _as_wide_as_the_widest(self, _: keras.Layer, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Without an `output_sequence_length`, texts are padded to the longest in the batch."""
        ids = call(*arguments, **options)
        if self.is_global or not isinstance(ids, tf.Tensor) or ids.shape[-1] is not None:
            return ids
        width = tf.shape(ids)[-1]
        missing = tf.reduce_max(self.rows.stacked(width)) - width
        return tf.pad(ids, [*[[0, 0]] * (ids.shape.rank - 1), [0, missing]])


def _treated(function: Callable[[tf.Tensor, Any], Any], values: Any, treatments: list[Treatment]) -> Any:
    """A number that the survey saw as a tensor, such as the batch size, is a Python one where the trace knows it."""
    pairs = zip(keras.tree.flatten(values), treatments, strict=True)
    treated = [value if how is None else function(tf.convert_to_tensor(value), how) for value, how in pairs]
    return keras.tree.pack_sequence_as(values, treated)
