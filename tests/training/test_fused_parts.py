"""The faster forms of Keras's loss and optimizers, against Keras's own."""

import contextlib
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.common import assert_close
from tfdist_rnn.training.step.cross_entropy import fused_values
from tfdist_rnn.training.step.fused_optimizers import fused_updates

CrossEntropy = keras.losses.SparseCategoricalCrossentropy
CAN_SMOOTH = "label_smoothing" in inspect.signature(CrossEntropy).parameters  # Older versions of Keras cannot.


def op_types(function):
    return {op.type for op in function.get_concrete_function().graph.get_operations()}


@pytest.mark.parametrize(
    ("loss", "activation", "scale", "is_fused"),
    [
        (CrossEntropy(from_logits=True), "linear", 1, True),
        (CrossEntropy(from_logits=True), "linear", 300, True),  # Probabilities underflow.
        (CrossEntropy(), "softmax", 300, True),
        (CrossEntropy(), "sigmoid", 1, True),  # Keras reads the logits behind this one too.
        (CrossEntropy(), "softplus", 1, False),
        (CrossEntropy(from_logits=True, ignore_class=2), "linear", 1, False),
        *([(CrossEntropy(from_logits=True, label_smoothing=0.1), "linear", 1, False)] if CAN_SMOOTH else []),
    ],
)
def test_cross_entropy_and_its_gradient_are_those_of_keras(loss, activation, scale, is_fused):
    random = np.random.default_rng(0)
    logits = tf.constant(random.normal(0, scale, (4, 5, 7)), tf.float32)
    labels, upstream = (
        tf.constant(each, tf.float32) for each in (random.integers(0, 7, (4, 5)), random.random((4, 5)))
    )

    def traced(values_of):
        @tf.function(autograph=False)
        def compute():
            with tf.GradientTape() as tape:
                tape.watch(logits)
                values = values_of(labels, keras.activations.get(activation)(tf.identity(logits)))
            return values, tape.gradient(values, logits, upstream)

        return compute

    ours = traced(lambda *arguments: fused_values(loss, *arguments))
    assert_close(ours(), traced(loss.call)())
    assert ("SparseSoftmaxCrossEntropyWithLogits" not in op_types(ours)) == is_fused


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_classes_is_refused(label):
    compute = tf.function(lambda y: fused_values(CrossEntropy(from_logits=True), y, tf.zeros((1, 3))))
    with pytest.raises(tf.errors.InvalidArgumentError, match="label_among_the_classes"):
        compute(tf.constant([label]))


class HalvedAdam(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (lambda: keras.optimizers.Adam(0.1, beta_1=0.8, beta_2=0.9, epsilon=0.01, global_clipnorm=1), True),
        (lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 9), weight_decay=0.3), True),
        (lambda: keras.optimizers.SGD(0.1), True),
        (lambda: keras.optimizers.SGD(0.1, momentum=0.5), False),
        (lambda: keras.optimizers.Adam(0.1, amsgrad=True), False),
        (lambda: HalvedAdam(0.1), False),
    ],
)
def test_updates_are_those_of_keras(make, is_fused):
    def train(fused):
        optimizer, weight = make(), keras.Variable(np.linspace(-2, 2, 12, dtype=np.float32))
        optimizer.build([weight])

        @tf.function(autograph=False)
        def step():
            with fused_updates(optimizer) if fused else contextlib.nullcontext():
                optimizer.apply([tf.sin(weight)], [weight])

        for _ in range(8):
            step()
        return [weight, *optimizer.variables], any(each.startswith("ResourceApply") for each in op_types(step))

    found, used_one_op = train(fused=True)
    assert_close(found, train(fused=False)[0], 5e-5)
    assert used_one_op == is_fused
