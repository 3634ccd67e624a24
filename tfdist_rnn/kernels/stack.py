"""Runs a kernel over the layers and directions of a stack."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tfdist_rnn.kernels import fused
from tfdist_rnn.kernels.choice import KERNELS
from tfdist_rnn.kernels.recurrence import Lookup, Recurrence, State
from tfdist_rnn.weights.canonical import Weights


class Level(NamedTuple):
    """One layer in one direction."""

    weights: Weights
    state: State
    input_noise: tf.Tensor | None  # [batch, inputs]
    recurrent_noise: tf.Tensor | None  # [batch, output size]


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Sequences are time-major. `levels` go up the stack, forward before backward."""

    levels: Sequence[Level]
    directions: int
    inputs: tf.Tensor
    mask: tf.Tensor | None
    lookup: Lookup | None
    recurrence: Callable[..., Recurrence]  # With the fields that all levels share filled in.


def run_stack(kernel: str, stack: Stack) -> tuple[list[tf.Tensor], State]:
    """Returns the top layer's outputs for each direction, in the order it computed them, and the final state."""
    sizes = fused.row_groups(stack.inputs, stack.levels[0].weights) if kernel == "fused" else []
    if len(sizes) < 2:
        return _run_levels(kernel, stack)
    outputs, states = zip(*(_run_levels(kernel, group) for group in _split_rows(stack, sizes)), strict=True)
    return (
        [tf.concat(parts, axis=1) for parts in zip(*outputs, strict=True)],
        tuple(tf.concat(parts, axis=0) for parts in zip(*states, strict=True)),
    )


def _run_levels(kernel: str, stack: Stack) -> tuple[list[tf.Tensor], State]:
    sequences = stack.inputs
    outputs: list[tf.Tensor] = []
    final_state: list[tf.Tensor] = []
    for index, level in enumerate(stack.levels):
        backward = index % stack.directions == 1
        if index and not backward:
            sequences, outputs = in_time_order(outputs), []
        orient = reverse if backward else lambda sequence: sequence
        lookup = stack.lookup if index < stack.directions and level.input_noise is None else None
        job = stack.recurrence(
            weights=level.weights,
            inputs=orient(sequences if level.input_noise is None else sequences * level.input_noise),
            lookup=lookup and lookup._replace(ids=orient(lookup.ids)),
            state=level.state,
            mask=orient(stack.mask),
            recurrent_noise=level.recurrent_noise,
        )
        output, last = KERNELS[kernel](job)
        outputs.append(output)
        final_state.extend(last)
    return outputs, tuple(final_state)


def _split_rows(stack: Stack, sizes: list[int]) -> list[Stack]:
    def split(tensor: tf.Tensor | None, axis: int) -> list[tf.Tensor | None]:
        return [None] * len(sizes) if tensor is None else tf.split(tensor, sizes, axis)

    def split_level(level: Level) -> list[Level]:
        columns = (split(part, 0) for part in (level.input_noise, level.recurrent_noise, *level.state))
        return [Level(level.weights, (*state,), first, second) for first, second, *state in zip(*columns, strict=True)]

    all_levels = zip(*map(split_level, stack.levels), strict=True)
    all_ids = split(stack.lookup and stack.lookup.ids, 1)
    return [
        dataclasses.replace(
            stack, levels=levels, inputs=inputs, mask=mask, lookup=stack.lookup and stack.lookup._replace(ids=ids)
        )
        for levels, inputs, mask, ids in zip(
            all_levels, split(stack.inputs, 1), split(stack.mask, 1), all_ids, strict=True
        )
    ]


def reverse(sequence: tf.Tensor | None) -> tf.Tensor | None:
    return None if sequence is None else tf.reverse(sequence, [0])


def in_time_order(outputs: list[tf.Tensor]) -> tf.Tensor:
    """Joins the directions of one layer."""
    return outputs[0] if len(outputs) == 1 else tf.concat([outputs[0], reverse(outputs[1])], axis=-1)
