"""What `CudnnLSTM` and `CudnnGRU` share: options, weights, masking, stacking and state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import ArrayLike

from tfdist_rnn._compat.keras_layers import mask_of
from tfdist_rnn._compat.legacy import require_tensorflow_backend
from tfdist_rnn._compat.tracing import records_gradients
from tfdist_rnn.errors import InputError, require_count
from tfdist_rnn.kernels import choice
from tfdist_rnn.kernels.lengths import SAME_SHAPE
from tfdist_rnn.kernels.recurrence import Lookup, Recurrence, State
from tfdist_rnn.kernels.stack import Level, Stack, in_time_order, reverse
from tfdist_rnn.layers import context
from tfdist_rnn.layers.carried_state import CarriedState
from tfdist_rnn.layers.dropout import require_rate
from tfdist_rnn.layers.kernel_options import calls_for, kernel_for, needs_reference
from tfdist_rnn.layers.lookup import embedding_lookup_behind
from tfdist_rnn.layers.move import MOVED_FROM, Move, move_of
from tfdist_rnn.layers.noise import dropout_noise, weight_noise
from tfdist_rnn.layers.state_layout import flat_state
from tfdist_rnn.layers.stock_cells import STOCK_KINDS
from tfdist_rnn.layers.stock_state import StockState
from tfdist_rnn.layers.stream_start import note_initial_state
from tfdist_rnn.shapes import dimension
from tfdist_rnn.weights.canonical import Cell, RecurrentSpec, Weights

Shape = tuple[int | None, ...]

_SAVED_OPTIONS = (
    "units use_bias dropout recurrent_dropout seed return_sequences return_state go_backwards stateful unroll "
    "zero_output_for_mask num_layers bidirectional time_major"
)
_OBJECT_OPTIONS = {
    keras.activations: ("activation", "recurrent_activation"),
    keras.initializers: ("kernel_initializer", "recurrent_initializer", "bias_initializer"),
    keras.regularizers: ("kernel_regularizer", "recurrent_regularizer", "bias_regularizer"),
    keras.constraints: ("kernel_constraint", "recurrent_constraint", "bias_constraint"),
}


class Recurrent(keras.Layer):
    """A stack of recurrent layers. `options` has a subclass's arguments by name, and `kwargs` among them."""

    def __init__(self, cell: Cell, options: Mapping[str, Any]) -> None:
        require_tensorflow_backend()
        # `implementation` is Keras's choice between two equal formulas.
        super().__init__(**{name: value for name, value in options["kwargs"].items() if name != "implementation"})
        for name in (*_SAVED_OPTIONS.split(), "use_cudnn", "kernel", "stack_calls"):
            setattr(self, name, options[name])
        for module, names in _OBJECT_OPTIONS.items():
            for name in names:
                setattr(self, name, module.get(options[name]))
        self.units = cell.units
        self.dropout = require_rate("dropout", options["dropout"])
        self.recurrent_dropout = require_rate("recurrent_dropout", options["recurrent_dropout"])
        self.weight_dropout = require_rate("weight_dropout", options["weight_dropout"])
        self.num_layers = require_count("num_layers", options["num_layers"])
        self.supports_masking = True
        self.supports_jit = False
        self.input_spec = keras.InputSpec(ndim=3)
        self._spec = RecurrentSpec(cell, self.num_layers, 2 if self.bidirectional else 1)
        self._carried: CarriedState | StockState | None = None
        if self.bidirectional and self.stateful:
            raise InputError(
                "stateful=True cannot go with bidirectional=True: a backward pass has no state to carry into the "
                "next window. Drop one of the two."
            )
        if self.bidirectional and self.go_backwards:
            raise InputError("go_backwards=True cannot go with bidirectional=True, which already runs both ways.")

    def kernel_choice(self, training: bool = True) -> choice.KernelChoice:
        """The kernel that a call on the current device would use, and the reason."""
        return kernel_for(self, self._spec, training)

    # Weights

    def build(self, sequences_shape: Shape, initial_state_shape: object = None) -> None:
        features = sequences_shape[-1]
        if len(sequences_shape) != 3 or features is None:
            raise InputError(f"{self.name} needs sequences of rank 3 with a known width, got shape {sequences_shape}.")
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: features})
        input_sizes = self._spec.cell.input_sizes(features, self.num_layers, self._spec.directions)
        for suffix, input_size in zip(self._spec.suffixes, input_sizes, strict=True):
            shapes = self._spec.cell.weight_shapes(input_size)
            for role, shape, prefix in zip(
                shapes._fields, shapes, ("kernel", "recurrent", "bias", "kernel"), strict=True
            ):
                if shape is not None and (role != "bias" or self.use_bias):
                    weight = self.add_weight(
                        name=role + suffix,
                        shape=shape,
                        initializer=self._initializer(prefix),
                        regularizer=getattr(self, f"{prefix}_regularizer"),
                        constraint=getattr(self, f"{prefix}_constraint"),
                        autocast=False,
                    )
                    setattr(self, f"_{role}{suffix}", weight)  # `tf.train.Checkpoint` finds only attributes.
        if self.stateful:
            self._carried = CarriedState(self.state_size, state_dtype_of(self))

    def _initializer(self, prefix: str) -> Any:
        initializer = getattr(self, f"{prefix}_initializer")
        # One Keras initializer draws the same values on every call; a copy without a seed draws new ones.
        if type(initializer).__module__.startswith("keras.") and isinstance(initializer, keras.Initializer):
            return initializer.clone()
        return initializer

    # State

    @property
    def state_size(self) -> list[int]:
        """The width of each part of the state: `h, c, h, c, ...` for each layer and direction."""
        return list(self._spec.state_sizes.values())

    @property
    def states(self) -> list[tf.Tensor] | None:
        """The state that a stateful layer has carried so far outside a `StateManager`, for the whole batch."""
        if isinstance(self._carried, StockState):
            return self._carried.variables
        return None if self._carried is None else list(self._carried.read(training=False))

    def get_initial_state(self, batch_size: int) -> list[tf.Tensor]:
        """A zero state for that many rows."""
        return [tf.zeros([batch_size, size], self.compute_dtype) for size in self.state_size]

    def reset_state(self) -> None:
        """Zeroes `states`."""
        step = context.current()
        if step is not None and id(self) in step.state:
            step.restart(self)
        elif self._carried is not None:
            self._carried.reset()

    def reset_states(self) -> None:
        """Zeroes `states`."""
        self.reset_state()

    def _starting_state(self, given: Any, sequences: tf.Tensor, training: bool) -> State:
        step = context.current()
        rows = sequences.shape[1 - self._time_axis]
        if given is not None:
            note_initial_state(self)
            given = flat_state(given, self._spec, rows, self.name)
        if step is not None and id(self) in step.state:
            own_start = id(self) in step.started and given is None
            start = self.get_initial_state(self._rows(sequences)) if own_start else given
            state = step.resume(self, keras.tree.flatten(start), is_initial_state=given is not None)
            return flat_state(state, self._spec, rows, self.name)
        if given is not None:
            return given
        if self._carried is not None:
            return self._carried.read(training, self._rows(sequences))
        return tuple(keras.tree.flatten(self.get_initial_state(self._rows(sequences))))

    def _keep_state(self, state: State, training: bool) -> None:
        step = context.current()
        if step is not None and id(self) in step.state:
            step.keep(self, state)
        elif self._carried is not None:
            self._carried.write(state, training)

    # Calling

    def call(
        self,
        sequences: tf.Tensor,
        initial_state: Sequence[ArrayLike] | ArrayLike | None = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor | tuple[tf.Tensor, ...]:
        """Runs the stack. Returns its output, followed with `return_state` by the final state, batch first.

        Args:
            sequences: `[batch, time, features]`.
            initial_state: `h, c, h, c, ...` for each layer and direction (a GRU has no `c`), each `[batch, units]`.
                Or cuDNN's layout: `h` and `c`, each `[layers x directions, batch, units]`.
            mask: `[batch, time]`, False at steps to skip, in any pattern.
            training: Turns dropout on.
        """
        mask = self._effective_mask(sequences, mask)
        lookup = embedding_lookup_behind(sequences)
        if self.go_backwards:
            sequences, mask, lookup = reverse(sequences, mask, lookup, self._time_axis)
        state = self._starting_state(initial_state, sequences, training)

        kernel = self.kernel_choice(training).name
        # Only cuDNN gains from 16 bits. The others round their result once, at the end.
        sequences = tf.cast(sequences, self.compute_dtype if kernel == "cudnn" else state_dtype_of(self))
        stack = self._stack(sequences, lookup, state, mask, training)
        if kernel != "reference" and needs_reference(self, stack, training):
            kernel = "reference"
        if kernel == "cudnn":
            sizes = (sequences.shape[axis] for axis in (1 - self._time_axis, self._time_axis, 2))
            calls = calls_for(self, self._spec, training, *sizes)
            stack = dataclasses.replace(stack, in_one_call=bool(calls and calls.is_one))
        outputs, state = context.stack_runner.get()(kernel, stack)
        if self.stateful:
            self._keep_state(state, training)

        outputs = tf.cast(self._visible_output(outputs, mask), self.compute_dtype)
        if not self.return_state:
            return outputs
        parts, move = [tf.cast(part, self.compute_dtype) for part in state], move_of(self)
        return (outputs, *(move.nested_state(parts, initial_state) if move else parts))

    @property
    def _time_axis(self) -> int:
        return 0 if self.time_major else 1

    def _rows(self, sequences: tf.Tensor) -> int | tf.Tensor:
        return dimension(sequences, 1 - self._time_axis)

    def _effective_mask(self, sequences: tf.Tensor, mask: Any) -> tf.Tensor | None:
        """The caller's mask and the pure step's padding mask in one, laid out like `sequences`."""
        if sequences.shape[self._time_axis] == 0:
            raise InputError(f"{self.name} needs at least one time step, got sequences of shape {sequences.shape}.")
        mask = keras.tree.flatten(mask)[0]
        # Keras does not pass an upstream mask to a call that also has an `initial_state`.
        upstream = mask_of(sequences) if mask is None else mask
        if (move := move_of(self)) is None:
            mask = upstream
        elif upstream is not None:
            move.on_mask()
        if mask is not None:
            if mask.shape.rank == 3 and mask.shape[2] == 1:
                mask = mask[:, :, 0]
            if not mask.shape.is_compatible_with(sequences.shape[:2]):
                raise InputError(
                    f"The mask for {self.name} has shape {tuple(mask.shape)}, but sequences of shape "
                    f"{tuple(sequences.shape)} need one of shape {tuple(sequences.shape[:2])}."
                )
            # Where sizes are unknown, the reshape fails at run time on a mask that would otherwise broadcast.
            mask = tf.reshape(tf.cast(mask, tf.bool), [dimension(sequences, 0), dimension(sequences, 1)], SAME_SHAPE)
        step = context.current()
        return mask if step is None else step.with_padding(mask, sequences, self.time_major)

    def _stack(
        self, sequences: tf.Tensor, lookup: Lookup | None, state: State, mask: tf.Tensor | None, training: bool
    ) -> Stack:
        dtype = sequences.dtype
        step = context.current()

        def noise(rate: float, width: int) -> tf.Tensor | None:
            return dropout_noise(self, rate, [self._rows(sequences), width], dtype) if training and rate else None

        parts = len(self._spec.cell.state_sizes)
        levels = []
        for index, variables in enumerate(stack_weights(self)):
            weights = Weights(
                *(None if each is None else tf.cast(tf.convert_to_tensor(each), dtype) for each in variables)
            )
            if not self.use_bias:
                weights = weights._replace(bias=tf.zeros(self._spec.cell.weight_shapes(0).bias, dtype))
            if training and self.weight_dropout:
                kept = weight_noise(self, self.weight_dropout, index, weights.recurrent_kernel.shape, dtype)
                weights = weights._replace(recurrent_kernel=weights.recurrent_kernel * kept)
            own_state = tuple(tf.cast(part, dtype) for part in state[index * parts : (index + 1) * parts])
            input_noise = noise(self.dropout, weights.kernel.shape[0])
            levels.append(
                Level(weights, own_state, input_noise, noise(self.recurrent_dropout, self._spec.cell.output_size))
            )
        return Stack(
            levels=levels,
            directions=self._spec.directions,
            time_major=self.time_major,
            inputs=sequences if mask is None else _zero_unless(mask, sequences),  # Padding may hold NaN.
            mask=mask,
            lookup=lookup if lookup and lookup.table.dtype == dtype else None,
            recurrence=functools.partial(
                Recurrence,
                cell=self._spec.cell,
                needs_gradient=step is None or step.needs_gradient,
                expects_gradient=bool(training) or records_gradients(),
                needs_input_gradient=step is None or (step.needs_gradient and not step.weight_gradients_only),
                may_be_saved=step is None or step.may_be_saved,
                activation=self.activation,
                recurrent_activation=self.recurrent_activation,
                unroll=self.unroll,
            ),
        )

    def _visible_output(self, outputs: list[tf.Tensor], mask: tf.Tensor | None) -> tf.Tensor:
        """At a masked step Keras repeats the last output, which starts as 0. `Bidirectional` gives 0 throughout."""
        time_axis = self._time_axis
        if self.return_sequences:
            output = in_time_order(outputs, time_axis)
            if mask is not None and not (self.zero_output_for_mask or self.bidirectional):
                mask = tf.cumsum(tf.cast(mask, tf.float32), axis=time_axis) > 0
            elif mask is not None and self.unroll and self.go_backwards and move_of(self):
                # Keras's unrolled loop zeroes its reversed outputs with the mask in forward order.
                mask = (tf.cumsum(tf.cast(mask, tf.float32), axis=time_axis) > 0) & tf.reverse(mask, [time_axis])
        else:
            last = (slice(None),) * time_axis + (-1,)
            output = tf.concat([each[last] for each in outputs], axis=-1)
            if mask is not None:
                only_last = self.zero_output_for_mask and not self.bidirectional
                mask = mask[last] if only_last else tf.reduce_any(mask, axis=time_axis)
        return output if mask is None else _zero_unless(mask, output)

    # Keras's protocol

    def compute_output_shape(
        self, sequences_shape: Shape, initial_state_shape: object = None
    ) -> Shape | tuple[Shape, ...]:
        rows = sequences_shape[1 - self._time_axis]
        leading = tuple(sequences_shape[:2]) if self.return_sequences else (rows,)
        output = (*leading, self._spec.directions * self._spec.cell.output_size)
        return (output, *((rows, size) for size in self.state_size)) if self.return_state else output

    def compute_mask(self, sequences: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | list[tf.Tensor | None] | None:
        output_mask = keras.tree.flatten(mask)[0] if self.return_sequences else None
        return [output_mask, *(None for _ in self.state_size)] if self.return_state else output_mask

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {name: getattr(self, name) for name in _SAVED_OPTIONS.split()}
        for module, names in _OBJECT_OPTIONS.items():
            config |= {name: module.serialize(getattr(self, name)) for name in names}
        return config | ({"weight_dropout": self.weight_dropout} if self.weight_dropout else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recurrent":
        if MOVED_FROM not in config:
            return super().from_config(config)
        stock = {name: value for name, value in config.items() if name != MOVED_FROM}
        layer = STOCK_KINDS[config[MOVED_FROM]].from_config(stock)
        Move(layer, cls)
        return layer


def spec_of(layer: Recurrent) -> RecurrentSpec:
    return layer._spec


def carried_state_of(layer: keras.Layer) -> CarriedState | StockState | None:
    """Where a stateful layer of ours keeps its state outside a `StateManager`."""
    return layer._carried if isinstance(layer, Recurrent) else None


def state_dtype_of(layer: keras.Layer) -> str:
    return "float64" if layer.compute_dtype == "float64" else "float32"


def stack_weights(layer: Recurrent) -> list[Weights]:
    """The variables of each layer and direction. One that the layer does not have is None."""
    if move := move_of(layer):
        return move.weights()
    found = {weight.name: weight for weight in layer.weights}
    return [Weights(*(found.get(role + suffix) for role in Weights._fields)) for suffix in layer._spec.suffixes]


def _zero_unless(mask: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.expand_dims(mask, -1), values, tf.zeros([], values.dtype))  # TFLite lacks `[..., None]`.
