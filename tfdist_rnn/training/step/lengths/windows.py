"""Runs a layer that slides along a padded time axis, or resizes it, as it would run on each row's real steps alone."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfdist_rnn.shapes import dimension
from tfdist_rnn.training.step.lengths.timeline import Timeline, filled, in_place, packed, take_steps, unpacked


def _stock(*patterns: str) -> tuple[type[keras.Layer], ...]:
    names = (pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))
    return tuple(getattr(keras.layers, name) for name in names if hasattr(keras.layers, name))


_CONVOLUTIONS = _stock("Conv{}D", "SeparableConv{}D", "DepthwiseConv{}D")
_MAX_POOLING, _AVERAGE_POOLING = _stock("MaxPooling{}D"), _stock("AveragePooling{}D")
_CROPPING, _ZERO_PADDING, _UPSAMPLING = _stock("Cropping{}D"), _stock("ZeroPadding{}D"), _stock("UpSampling{}D")
_TRANSPOSED = _stock("Conv{}DTranspose")
_GLOBAL_MAX = _stock("GlobalMaxPooling{}D")

SLIDING = _CONVOLUTIONS + _MAX_POOLING + _AVERAGE_POOLING
RESIZING = _CROPPING + _ZERO_PADDING + _UPSAMPLING + _TRANSPOSED
GLOBAL_POOLING = _GLOBAL_MAX + _stock("GlobalAveragePooling{}D")

Call = Callable[[tf.Tensor], tf.Tensor]


def spatial_index(layer: keras.Layer, rank: int, axis: int) -> int | None:
    """Which of the axes that the layer slides along this one is. None for the channels."""
    first = 2 if getattr(layer, "data_format", None) == "channels_first" else 1
    return axis - first if first <= axis < first + rank - 2 else None


def reads_past_the_end(layer: keras.Layer) -> bool:
    """Whether an output that is real may be computed from steps that are not."""
    if isinstance(layer, SLIDING):
        return layer.padding == "same" and max(_sizes(layer)) > 1
    return not isinstance(layer, _CROPPING + _UPSAMPLING)


def along_time(layer: keras.Layer, call: Call, inputs: tf.Tensor, steps: Timeline, axis: int) -> tuple[Any, Timeline]:
    """For a layer of `SLIDING` or `RESIZING`: its output, and that one's steps."""
    index = spatial_index(layer, inputs.shape.rank, axis)
    inputs, steps = in_place(inputs, steps, axis)
    inputs, at_start = packed(inputs, steps, axis)
    run = _slide if isinstance(layer, SLIDING) else _resize
    outputs, lengths = run(layer, call, inputs, at_start, axis, index)
    if lengths is None:
        return unpacked(outputs, steps, axis), steps
    resized = at_start.resized(lengths, dimension(outputs, axis))
    if steps.trailing:
        return outputs, resized
    # A row that was padded at its start still is, as a target for it will be.
    padded_first = steps.mask[:, -1:] & ~steps.mask[:, :1]
    placed = Timeline(tf.where(padded_first, tf.reverse(resized.mask, [1]), resized.mask), steps.origins, False)
    return unpacked(outputs, placed, axis), placed


def pooled(layer: keras.Layer, call: Call, inputs: tf.Tensor, steps: Timeline, axis: int) -> tf.Tensor:
    """For a layer of `GLOBAL_POOLING`, or an average pooling. Where no step is real, it gives 0."""
    share = call(filled(tf.ones_like(inputs), steps, axis))
    if isinstance(layer, _GLOBAL_MAX):
        return tf.where(share > 0, call(filled(inputs, steps, axis, inputs.dtype.min)), tf.zeros([], share.dtype))
    return tf.math.divide_no_nan(call(filled(inputs, steps, axis)), share)


def _sizes(layer: keras.Layer) -> tuple[int, ...]:
    return layer.kernel_size if isinstance(layer, _CONVOLUTIONS) else layer.pool_size


def _slide(
    layer: keras.Layer, call: Call, inputs: tf.Tensor, steps: Timeline, axis: int, index: Any
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The output, and its lengths if they are not those of the input."""
    stride = layer.strides[index]
    span = (_sizes(layer)[index] - 1) * (layer.dilation_rate[index] if isinstance(layer, _CONVOLUTIONS) else 1) + 1
    if layer.padding == "valid" and span > 1:
        return call(inputs), (steps.lengths - span) // stride + 1
    lengths = None if stride == 1 else -(-steps.lengths // stride)
    if layer.padding != "same" or span == 1:
        return call(inputs), lengths
    width = -(-steps.width // stride)
    if lengths is not None:
        inputs, steps = _shifted_for_same_padding(inputs, steps, axis, span, stride)
    if isinstance(layer, _AVERAGE_POOLING):
        outputs = pooled(layer, call, inputs, steps, axis)
    elif isinstance(layer, _MAX_POOLING):
        outputs = call(filled(inputs, steps, axis, inputs.dtype.min))
        outputs = tf.where(outputs > outputs.dtype.min, outputs, tf.zeros([], outputs.dtype))
    else:
        outputs = call(filled(inputs, steps, axis))
    return (outputs if lengths is None else outputs[(slice(None),) * axis + (slice(width),)]), lengths


def _shifted_for_same_padding(
    inputs: tf.Tensor, steps: Timeline, axis: int, span: int, stride: int
) -> tuple[tf.Tensor, Timeline]:
    """With strides, how much "same" pads on the left depends on the length. It is least for a multiple of the stride.

    So the batch is widened to such a multiple, and each row moved right by what more it would get alone.
    """
    lengths = steps.lengths[:, None]
    shift = tf.maximum(span - 1 - (lengths - 1) % stride, 0) // 2 - max(span - stride, 0) // 2
    places = tf.range((-(-steps.width // stride) + 1) * stride) - shift
    moved = take_steps(inputs, tf.clip_by_value(places, 0, steps.width - 1), axis)
    return moved, Timeline((places >= 0) & (places < lengths), steps.origins, False)


def _resize(
    layer: keras.Layer, call: Call, inputs: tf.Tensor, steps: Timeline, axis: int, index: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    factor = 1
    if isinstance(layer, _TRANSPOSED):
        factor = layer.strides[index]
    elif isinstance(layer, _UPSAMPLING):
        factor = layer.size if isinstance(layer.size, int) else layer.size[index]
    if getattr(layer, "interpolation", "nearest") != "nearest":  # At an edge, it reads the last step again.
        inputs = take_steps(inputs, tf.minimum(tf.range(steps.width), tf.maximum(steps.lengths - 1, 0)[:, None]), axis)
    outputs = call(filled(inputs, steps, axis) if reads_past_the_end(layer) else inputs)
    return outputs, dimension(outputs, axis) - (steps.width - steps.lengths) * factor
