"""How each stock layer that reads time is kept from the padding, and which steps of its output are real."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn._compat.attention import as_value_mask
from tfdist_rnn._compat.keras_layers import mask_of
from tfdist_rnn._compat.shadowing import shadowed_in_replica
from tfdist_rnn._compat.time_distributed import on_every_step
from tfdist_rnn.layers.move import move_of
from tfdist_rnn.layers.naming import is_users_code, named_layers
from tfdist_rnn.layers.recurrent import Recurrent
from tfdist_rnn.shapes import dimension
from tfdist_rnn.training.step.lengths import windows
from tfdist_rnn.training.step.lengths.calls import LayerCall, tensors_in
from tfdist_rnn.training.step.lengths.flows import Flows
from tfdist_rnn.training.step.lengths.ops import reshaped
from tfdist_rnn.training.step.lengths.timeline import Doubt, Flow, Timeline, gravest

RECURRENT = (Recurrent, keras.layers.RNN, keras.layers.Bidirectional)
_HEADS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
# These work on the last axis or on single values, by ops that are many or that differ between strategies.
_ON_FEATURES = (keras.layers.Dense, keras.layers.CategoryEncoding)
_ON_VALUES = tuple(
    getattr(keras.layers, name)
    for name in (
        *("Embedding", "Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout", "Normalization"),
        *("StringLookup", "IntegerLookup", "Hashing"),
    )
)

Rule = Callable[[LayerCall], Any]


class LayerRules:
    """For one trace. With `spare`, a layer that only looks back gets no mask where the padding is at the end.

    Attributes:
        has_holes: Some fed tensor has padding before a real step, so even a layer that looks back needs lengths.
        refusals: Each layer that needed lengths which had been lost, with the reason.
    """

    def __init__(self, flows: Flows, layers: Iterable[keras.Layer], spare: bool) -> None:
        self.flows, self._spare = flows, spare
        self.has_holes = False
        self.refusals: list[tuple[str, Doubt]] = []
        # A stock layer passes for stateless while the step calls it.
        self._stateful = {id(layer) for layer in layers if getattr(layer, "stateful", False)}

    def rule_for(self, call: LayerCall) -> Rule | None:
        layer = call.layer
        if isinstance(layer, RECURRENT) and call.takes("mask"):
            return self._recurrent
        if type(layer) is keras.layers.Activation and layer.activation is keras.activations.softmax:
            return self._softmax
        rules: dict[Any, Rule] = {
            windows.SLIDING + windows.RESIZING: self._along_time,
            windows.GLOBAL_POOLING: self._global_pooling,
            _ON_FEATURES + _ON_VALUES: self._stepwise,
            keras.layers.BatchNormalization: self._batch_normalization,
            keras.layers.TimeDistributed: self._time_distributed,
            keras.layers.Reshape: self._reshape,
            keras.layers.Flatten: self._flatten,
            keras.layers.Softmax: self._softmax,
            keras.layers.Attention: self._attention,
            _HEADS: self._heads,
        }
        return next((rule for kinds, rule in rules.items() if isinstance(layer, kinds) and is_stock(layer)), None)

    def _time_of(self, tensor: tf.Tensor, needed: bool) -> tuple[int, Timeline] | None:
        """The tensor's time axis and steps. Notes a refusal if they are `needed` and have been lost."""
        flow = self.flows.of(tensor)
        found = flow.only_time()
        if (needed or (self.has_holes and tensor.shape.rank > 2)) and found is None and flow.is_padded:
            cause = "the rows and steps of its input have been rearranged"
            self.refusals.append((self.flows.place, flow.doubt or Doubt(cause, False, flow.origins)))
        return found

    def _all(self, outputs: Any, flow: Flow) -> Any:
        for each in tensors_in(outputs):
            self.flows.set(each, flow)
        return outputs

    def _lost(self, outputs: Any, flow: Flow, what: str = "cannot be followed", certain: bool = False) -> Any:
        doubt = Doubt(f"{self.flows.place} {what}", certain, flow.origins) if flow.is_padded else None
        return self._all(outputs, Flow(doubt=gravest([flow.doubt, doubt])))

    def _recurrent(self, call: LayerCall) -> Any:
        layer, sequences = call.layer, keras.tree.flatten(call.first)[0]
        flow, time_major = self.flows.of(sequences), getattr(layer, "time_major", False)
        own = keras.tree.flatten(call.get("mask"))[0]
        if own is None and isinstance(layer, Recurrent) and not move_of(layer):
            own = mask_of(sequences)
        axis, rows = (0, 1) if time_major else (1, 0)
        steps = flow.times.get(axis) if flow.rows == rows else None
        if steps is None:
            if flow.times:  # The padded axis is a feature here, or it has been merged with the rows.
                return self._across_steps(call, flow)
            self._time_of(
                sequences, needed=not (only_looks_back(layer) and (self._spare or id(layer) not in self._stateful))
            )
            return self._all(call.run(), Flow())
        masked = not (self._spare and steps.trailing and only_looks_back(layer))
        if masked and time_major:
            mask = tf.transpose(with_lengths(None if own is None else tf.transpose(own), steps))
        else:
            mask = with_lengths(own, steps) if masked else own
        # A moved layer warns that Keras would drop its mask, which is no news if the mask is only the lengths.
        moves = [] if own is not None else filter(None, map(move_of, named_layers(layer).values()))
        with shadowed_in_replica((move, "on_mask", lambda: None) for move in moves):
            outputs = self._all(call.run(mask=mask) if masked else call.run(), Flow())
        if layer.return_sequences:
            wraps = isinstance(layer, keras.layers.Bidirectional)
            zeros = wraps or layer.zero_output_for_mask or getattr(layer, "bidirectional", False)
            steps = steps.reversed() if not wraps and layer.go_backwards else steps
            filler: Any = None if mask is None else "zero" if zeros else "last"
            for each in tensors_in(outputs)[: 2 if wraps and layer.merge_mode is None else 1]:
                self.flows.set(each, Flow({axis: steps}, rows, filler=filler))
        return outputs

    def _across_steps(self, call: LayerCall, flow: Flow) -> Any:
        """For a layer whose own time axis is not the padded one."""
        if set(flow.times) == {0} and flow.rows == 0:  # Each step is a row of its own.
            return self._all(call.run(), Flow(flow.times))
        return self._lost(call.run(), flow, "takes the padded steps for features", certain=not flow.guarded)

    def _along_time(self, call: LayerCall) -> Any:
        layer, flow = call.layer, self.flows.of(call.first)
        if set(flow.times) == {0}:
            return self._across_steps(call, flow)
        found = self._time_of(call.first, needed=windows.reads_past_the_end(layer))
        if found is None:
            return self._lost(call.run(), flow)
        axis, steps = found
        if windows.spatial_index(layer, call.first.shape.rank, axis) is None:
            return self._across_steps(call, flow)
        outputs, steps = windows.along_time(layer, call.run, call.first, steps, axis)
        return self._all(outputs, Flow({axis: steps}))

    def _global_pooling(self, call: LayerCall) -> Any:
        layer, flow = call.layer, self.flows.of(call.first)
        if set(flow.times) == {0}:
            return self._across_steps(call, flow)
        found = self._time_of(call.first, needed=True)
        if found is None:
            return self._all(call.run(), Flow())
        axis, steps = found
        if windows.spatial_index(layer, call.first.shape.rank, axis) is None:
            return self._all(call.run(), Flow({axis if layer.keepdims else 1: steps}))
        steps = Timeline(with_lengths(call.get("mask"), steps), steps.origins, False)
        unmasked = {"mask": None} if call.takes("mask") else {}
        return self._all(windows.pooled(layer, lambda x: call.run(x, **unmasked), call.first, steps, axis), Flow())

    def _stepwise(self, call: LayerCall) -> Any:
        layer, flow = call.layer, self.flows.of(call.first)
        mode = getattr(layer, "output_mode", "int")
        on_features = mode in ("multi_hot", "count", "tf_idf") or isinstance(layer, keras.layers.Dense)
        if on_features and call.first.shape.rank - 1 in flow.times:  # The model is made for this one width.
            return self._lost(call.run(), flow, "reads the padded steps by their place")
        guarded = flow.guarded and not isinstance(layer, keras.layers.Dense | keras.layers.Embedding)
        return self._all(call.run(), dataclasses.replace(flow, guarded=guarded, filler=None))

    def _batch_normalization(self, call: LayerCall) -> Any:
        inputs, flow = call.first, dataclasses.replace(self.flows.of(call.first), filler=None)
        rank = inputs.shape.rank
        if not (call.get("training") and call.layer.trainable):
            return self._all(call.run(), flow)
        if set(flow.times) == {0} and flow.rows == 0:
            mask = tf.reshape(flow.times[0].mask, [-1] + [1] * (rank - 2))
        else:
            found = self._time_of(inputs, needed=rank > 2)
            if found is None:
                return self._all(call.run(), flow)
            if found[0] == rank - 1:
                return self._across_steps(call, flow)
            mask = found[1].spread(rank - 1, found[0])
        mask = tf.ensure_shape(tf.broadcast_to(mask, tf.shape(inputs)[:-1]), inputs.shape[:-1])
        own = call.get("mask")
        return self._all(call.run(mask=mask if own is None else mask & tf.cast(own, tf.bool)), flow)

    def _time_distributed(self, call: LayerCall) -> Any:
        flow, inner = self.flows.of(call.first), named_layers(call.layer.layer).values()
        if any(axis > 1 for axis in flow.times):
            return self._lost(call.run(), flow)
        replaced = {}
        if call.get("training") and any(isinstance(each, keras.layers.BatchNormalization) for each in inner):
            found = flow.only_time()
            if found and isinstance(call.layer.layer, keras.layers.BatchNormalization) and call.first.shape.rank == 3:
                replaced["mask"] = with_lengths(call.get("mask"), found[1])
            elif any(isinstance(each, keras.layers.BatchNormalization) and each.trainable for each in inner):
                cause = f"{self.flows.place} passes no mask to the BatchNormalization inside it"
                flow = flow.doubting(Doubt(cause, False, flow.origins))
        if call.first.shape[1] is None:
            outputs = on_every_step(
                call.layer, call.first, replaced.get("mask", call.get("mask")), call.get("training")
            )
        else:
            outputs = call.run(**replaced)
        return self._all(outputs, dataclasses.replace(flow, filler=None))

    def _reshape(self, call: LayerCall) -> Any:
        flow, outputs = self.flows.of(call.first), call.run()
        found = reshaped(call.first, outputs, flow)
        if found is None or (found[0] == 0 and 0 not in flow.times):
            return self._lost(outputs, flow, "reads the padded steps by their place")
        return self._all(outputs, Flow(dict([found]), guarded=flow.guarded))

    def _flatten(self, call: LayerCall) -> Any:
        flow = self.flows.of(call.first)
        if set(flow.times) == {0} or (set(flow.times) == {1} and call.first.shape[2:].num_elements() == 1):
            return self._all(call.run(), flow)
        return self._lost(call.run(), flow, "reads the padded steps by their place")

    def _softmax(self, call: LayerCall) -> Any:
        flow, rank = self.flows.of(call.first), call.first.shape.rank
        axes = [
            axis % rank for axis in keras.tree.flatten(getattr(call.layer, "axis", -1)) if axis % rank in flow.times
        ]
        if not axes or flow.rows is None or flow.rows in axes:
            return self._all(call.run(), dataclasses.replace(flow, filler=None))
        own = call.get("mask")
        mask = tf.ones_like(call.first, tf.bool) if own is None else tf.cast(own, tf.bool)
        for axis in axes:
            mask &= flow.times[axis].spread(rank, axis, flow.rows)
        outputs = (
            call.run(mask=mask) if call.takes("mask") else call.run(tf.where(mask, call.first, call.first.dtype.min))
        )
        return self._all(outputs, dataclasses.replace(flow, guarded=True, filler="zero"))

    def _attention(self, call: LayerCall) -> Any:
        query, *memory = call.first
        own = list(call.get("mask") or [None, None])
        keys = self._attended(memory, causal=call.get("use_causal_mask"))
        for steps in keys:
            own[1] = with_lengths(own[1], steps)
        if keys:
            own[1] = as_value_mask(own[1], call.get("use_causal_mask"))
        return self._after_attention(call.run(mask=own) if keys else call.run(), query, keys)

    def _heads(self, call: LayerCall) -> Any:
        query, memory = call.get("query"), tensors_in([call.get("value"), call.get("key")])
        if query.shape.rank != 3:
            flows = [self.flows.of(each) for each in (query, *memory)]
            return self._lost(call.run(), next((each for each in flows if each.is_padded), Flow()))
        keys, own = self._attended(memory, causal=call.get("use_causal_mask")), call.get("attention_mask")
        if not keys:
            return self._after_attention(call.run(), query, keys)
        mask = tf.ones([dimension(query, 0), dimension(query, 1), 1], tf.bool)
        for steps in keys:
            mask &= steps.mask[:, None]
        if own is not None:
            mask = tf.cast(own, tf.bool) & (mask[:, None] if len(own.shape) == 4 else mask)
        return self._after_attention(call.run(attention_mask=mask), query, keys)

    def _attended(self, memory: list[tf.Tensor], causal: bool) -> list[Timeline]:
        found = (self._time_of(each, needed=not causal) for each in memory)
        return list(dict.fromkeys(each[1] for each in found if each))

    def _after_attention(self, outputs: Any, query: tf.Tensor, keys: list[Timeline]) -> Any:
        flow = self.flows.of(query)
        result, *scores = tensors_in(outputs)
        self.flows.set(result, Flow(flow.times, flow.rows))
        for each in scores:
            both = {each.shape.rank - 2: flow.times.get(1), each.shape.rank - 1: keys[0] if keys else None}
            self.flows.set(each, Flow({axis: steps for axis, steps in both.items() if steps}, guarded=True))
        return outputs


def with_lengths(own: tf.Tensor | None, steps: Timeline) -> tf.Tensor:
    """The model's own mask and the lengths, in one."""
    return steps.mask if own is None else tf.cast(own, tf.bool) & steps.spread(own.shape.rank, 1)


def only_looks_back(layer: keras.Layer) -> bool:
    """Whether a recurrent layer gives every step, and each from the steps before it alone."""
    if isinstance(layer, keras.layers.Bidirectional) or not layer.return_sequences:
        return False
    return not (layer.go_backwards or layer.return_state or getattr(layer, "bidirectional", False))


def is_stock(layer: keras.Layer) -> bool:
    """Whether its `call` runs none of the user's code."""
    return not (is_users_code(type(layer).call) or isinstance(layer, keras.Model | keras.layers.Lambda))
