"""Each private use of Keras's layers, compilation and optimizers. A failure here says that Keras has moved one."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.common import assert_close
from tests.support.models import strategy_for
from tfdist_rnn._compat import compiled, keras_layers, optimizers
from tfdist_rnn._compat.shadowing import shadowed
from tfdist_rnn._compat.stateless_optimizer import without_side_effects

SCHEDULE = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)


def built(optimizer):
    variable = keras.Variable([1.0, 2.0])
    optimizer.build([variable])
    return optimizer, variable


def test_shadowing_is_undone_and_refuses_a_name_that_is_gone():
    layer = keras.layers.Dense(2)
    with shadowed(layer, units=3, call=abs):
        assert (layer.units, layer.call) == (3, abs)
    assert (layer.units, layer.call.__func__) == (2, keras.layers.Dense.call)
    with pytest.raises(AttributeError, match="no _moved in this version of Keras"), shadowed(layer, _moved=1):
        pass


def test_masks_and_logits_are_attributes_of_tensors():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    assert keras_layers.mask_of(embedded).numpy().tolist() == [[True, False]]
    values = keras_layers.set_mask(tf.constant([[[1.0], [9.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(values).numpy().tolist() == [[1.0]]
    assert_close(keras_layers.logits_of(keras.activations.softmax(embedded)), embedded)


def test_a_layer_lists_its_sublayers_and_seed_generators():
    inner = keras.layers.Dropout(0.5)
    assert keras_layers.sublayers(keras.layers.TimeDistributed(inner)) == [inner]
    assert keras_layers.seed_generators(inner) == [inner.seed_generator]


def test_the_layer_that_makes_a_variable_is_known():
    makers, layer = [], keras.layers.Dense(2)

    def creator(make, **options):
        makers.append(keras_layers.layer_being_built())
        return make(**options)

    with tf.variable_creator_scope(creator):
        layer.build((None, 3))
        tf.Variable(0.0)
    assert makers == [layer, layer, None]


def test_names_can_start_afresh_and_then_go_on():
    before = int([keras.layers.Dense(1).name for _ in range(2)][1].split("_")[1])
    with keras_layers.fresh_names():
        assert keras.layers.Dense(1).name == "dense"
    assert keras.layers.Dense(1).name == f"dense_{before + 1}"


def test_what_compile_was_given_can_be_read():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", loss_weights=[3.0], metrics=["mae"], weighted_metrics=["mse"])
    assert compiled.compile_arguments(model) == {"loss_weights": [3.0], "metrics": ["mae"], "weighted_metrics": ["mse"]}
    targets = outputs = tf.ones((4, 1))
    (loss,) = compiled.compiled_losses(model, targets, outputs)
    assert (loss.path, loss.weight, float(loss.loss(targets, 3 * outputs))) == ((), 3.0, 4.0)
    plain, weighted = compiled.compiled_metrics(model, targets, outputs)
    assert (list(plain.result()), list(weighted.result())) == (["mae"], ["mse"])
    before = compiled.compilation_of(model)
    model.compile(model.optimizer, "mse")
    assert compiled.compilation_of(model) is not before


def test_a_wrapper_gives_its_function():
    function, options = compiled.wrapped_function(keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert (function, options["from_logits"]) == (keras.losses.sparse_categorical_crossentropy, True)
    metric = keras.metrics.MeanMetricWrapper(keras.losses.huber, delta=2.0)
    assert compiled.wrapped_function(metric) == (keras.losses.huber, {"delta": 2.0})


def test_a_callback_can_skip_epochs():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    skip = keras.callbacks.LambdaCallback(on_train_begin=lambda _: compiled.set_initial_epoch(model, 2))
    assert model.fit(np.ones((1, 1)), np.ones((1, 1)), epochs=3, callbacks=[skip], verbose=0).epoch == [2]


def test_an_optimizers_counters_and_slots_can_be_read():
    optimizer, variable = built(keras.optimizers.Adam(SCHEDULE, gradient_accumulation_steps=2))
    for _ in range(3):
        optimizer.apply([tf.constant([1.0, -2.0])], [variable])
    assert optimizers.rate_source(keras.optimizers.LossScaleOptimizer(optimizer)) is SCHEDULE
    assert (optimizers.step_counter(optimizer).numpy(), optimizers.variable_index(optimizer, variable)) == (3, 0)
    assert_close(optimizers.adam_slots(optimizer, variable), (np.array([0.1, -0.2]), np.array([0.001, 0.004])), 1e-4)
    assert_close(optimizers.gradient_accumulators(optimizer), [np.array([1.0, -2.0])])


def test_apply_goes_through_the_steps_that_we_replace():
    optimizer, variable = built(keras.optimizers.SGD(SCHEDULE))
    with (
        optimizers.clipping_replaced(optimizer, lambda gradients: [2 * each for each in gradients]),
        optimizers.update_wrapped(optimizer, lambda update, gradients, targets: update([3 * gradients[0]], targets)),
        optimizers.counts_given(optimizer, step=tf.constant(2), updates=tf.constant(7)),
    ):
        optimizer.apply([tf.ones(2)], [variable])
        assert optimizer.iterations == 7
    assert variable.numpy().tolist() == [1 - 6 * 0.25, 2 - 6 * 0.25]


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2}, {"use_ema": True, "ema_overwrite_frequency": 2}]
)
def test_replicas_can_apply_a_gradient_without_summing_it(options):
    def after_two_steps(strategy):
        with strategy.scope():
            optimizer, variable = built(keras.optimizers.SGD(1.0, **options))
        step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(2)], [variable])), autograph=False)
        with optimizers.gradients_already_reduced(optimizer, strategy):
            step(), step()
        return strategy.experimental_local_results(variable.value)

    stock, expected = built(keras.optimizers.SGD(1.0, **options))
    stock.apply([tf.ones(2)], [expected]), stock.apply([tf.ones(2)], [expected])
    assert_close(after_two_steps(strategy_for(2)), (expected, expected))


def test_the_loss_scale_can_be_raised_by_our_own_step():
    optimizer, variable = built(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 4.0, 1))
    with optimizers.loss_scale_raised_once(optimizer):
        optimizer.apply([tf.constant([4.0, 8.0])], [variable])
    assert (variable.numpy().tolist(), optimizer.dynamic_scale.numpy()) == ([0, 0], 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.AdamW(0.1, gradient_accumulation_steps=2, clipnorm=1.0),
        lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 4.0, dynamic_growth_steps=2),
    ],
)
def test_a_stateless_apply_equals_the_stock_one(make):
    (stock, expected), (optimizer, variable) = built(make()), built(make())
    variables = [variable, *optimizer.variables]

    @tf.function(autograph=False)
    def pure(values, gradient):
        with (
            keras.StatelessScope(zip(variables, values, strict=True)) as scope,
            without_side_effects(optimizer, tf.constant(0.1)),
        ):
            optimizer.apply([gradient], [variable])
        return [scope.get_current_value(each) for each in variables]

    values = [tf.constant(each.numpy()) for each in variables]
    for gradient in tf.constant([[3.0, -1.0], [0.5, 2.0], [1.0, 1.0]]):
        values = pure(values, gradient)
        stock.apply([gradient], [expected])
    assert_close(values, [expected, *stock.variables])
    assert variable.numpy().tolist() == [1, 2]


def test_a_stateless_apply_leaves_other_optimizers_alone():
    (optimizer, _), (other, variable) = (built(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)) for _ in "ab")
    with without_side_effects(optimizer, tf.constant(0.1)):
        thread = threading.Thread(target=lambda: [other.apply([tf.ones(2)], [variable]) for _ in range(2)])
        thread.start()
        thread.join()
    assert variable.numpy().tolist() == [0, 1]
