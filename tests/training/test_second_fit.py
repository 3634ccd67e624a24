"""What a user changes between two calls on one trainer holds, and repeated calls keep no more memory."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.banks import carried_model, plain_model, series
from tests.support.common import assert_close
from tests.support.models import strategy_for, token_model, token_streams
from tfdist_rnn import ModelBank, NonFiniteLossError, Streams, Trainer


def fitted(model_dir, optimizer=None):
    keras.utils.set_random_seed(0)
    trainer = Trainer(plain_model(optimizer or keras.optimizers.SGD(0.1)), model_dir, verbose=False, tensorboard=False)
    trainer.fit(series(0), steps=2)
    return trainer, trainer.model


def test_a_new_rate_and_new_weights_hold(tmp_path):
    trainer, model = fitted(tmp_path)
    model.optimizer.learning_rate = 0.0
    model.set_weights([np.full(each.shape, 0.5) for each in model.weights])
    assert trainer.fit(series(0), steps=4).step == 4
    assert all((each == 0.5).all() for each in model.get_weights())


@pytest.mark.parametrize("saves", [True, False])
def test_a_new_loss_weight_and_metric_hold_and_the_streams_go_on(saves, tmp_path):
    trainer, model = fitted(tmp_path if saves else None)
    before = trainer.evaluate(series(1))["loss"]
    model.compile(model.optimizer, "mse", loss_weights=[3.0], metrics=["mse"])
    assert trainer.evaluate(series(1)) == pytest.approx({"loss": 3 * before, "mse": before}, rel=1e-5)
    assert "mse" in trainer.fit(series(0), steps=4).history
    # Under plain SGD, three times the loss is three times the rate.
    other, expected = fitted(None)
    expected.optimizer.learning_rate = 0.3
    other.fit(series(0), steps=4)
    assert_close(model.get_weights(), expected.get_weights())


def test_a_new_clip_holds():
    trainer, model = fitted(None)
    before, model.optimizer.clipvalue = model.get_weights(), 1e-3
    trainer.fit(series(0), steps=3)
    changes = [np.abs(after - start).max() for after, start in zip(model.get_weights(), before, strict=True)]
    assert max(changes) == pytest.approx(0.1 * 1e-3, rel=1e-2)


def test_a_layers_new_setting_holds_on_new_data():
    trainer, model = fitted(None)
    fresh = plain_model(keras.optimizers.SGD(0.1))
    fresh.set_weights(model.get_weights())
    model.layers[0].dropout = fresh.layers[0].dropout = 0.9
    trainer.fit(series(1), steps=2)
    Trainer(fresh, verbose=False).fit(series(1), steps=2)
    assert_close(model.get_weights(), fresh.get_weights())


def test_evaluation_follows_frozen_layers_and_arrays_that_were_changed_in_place():
    model, x, y = carried_model(), np.ones((24, 3), "float32"), np.ones((24, 2), "float32")
    trainer, streams = Trainer(model), Streams.from_series(x, y, batch_size=2, window=6)
    seen = [trainer.evaluate(streams)["loss"]]
    y += 5
    seen.append(trainer.evaluate(streams)["loss"])
    assert seen[-1] == pytest.approx(Trainer(model).evaluate(streams)["loss"])
    model.layers[-1].trainable = False  # Its regularizer no longer counts.
    seen.append(trainer.evaluate(streams)["loss"])
    assert seen[-1] == pytest.approx(Trainer(model).evaluate(streams)["loss"])
    assert len(set(seen)) == 3


def test_a_script_of_two_calls_that_is_run_again_resumes_in_the_second(tmp_path):
    def script(model_dir, last_step):
        trainer, model = fitted(model_dir)
        model.optimizer.learning_rate = 0.02
        model.set_weights([0.5 * each for each in model.get_weights()])
        trainer.fit(series(0), steps=last_step)
        return model.get_weights()

    script(tmp_path, 4)
    assert_close(script(tmp_path, 6), script(None, 6))


def test_after_a_divergence_the_next_call_starts_from_the_checkpoint(tmp_path):
    trainer, model = fitted(tmp_path)
    saved = model.get_weights()
    model.set_weights([np.nan * each for each in saved])
    with pytest.raises(NonFiniteLossError, match="checkpoint of step 2 is kept"):
        trainer.fit(series(0), steps=4)
    trainer.fit(series(0), steps=2)
    assert_close(model.get_weights(), saved)


def test_new_data_starts_from_a_zero_state_without_a_new_trace():
    trainer, model = fitted(None)
    fresh = plain_model(keras.optimizers.SGD(0.1))
    fresh.set_weights(model.get_weights())
    Trainer(fresh, verbose=False).fit(series(1), steps=3)
    before = live_graphs()
    assert trainer.fit(series(1), steps=3).step == 3
    assert live_graphs() <= before
    assert_close(model.get_weights(), fresh.get_weights())


def test_a_bank_takes_new_data_without_a_new_trace():
    bank = ModelBank(plain_model, 2, verbose=False)
    bank.fit(series(0), steps=1, validation_data=series(1))
    before = live_graphs()
    assert [result.step for result in bank.fit(series(0), steps=2, validation_data=series(2))] == [2, 2]
    assert live_graphs() <= before


def live_graphs():
    gc.collect(), gc.collect()
    return {
        id(each) for each in gc.get_objects() if type(each).__name__.endswith("Graph") and isinstance(each, tf.Graph)
    }


@pytest.mark.parametrize(
    "fit",
    [
        lambda: Trainer(token_model(strategy_for(0), num_layers=1), verbose=False).fit(token_streams(), steps=1),
        lambda: ModelBank(plain_model, 2, verbose=False).fit(series(0), steps=1),
    ],
)
def test_a_model_that_is_dropped_takes_its_graphs_with_it(fit):
    fit()
    before = len(live_graphs())
    fit()
    assert len(live_graphs()) <= before
