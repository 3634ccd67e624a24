"""The promise: the number of replicas, and stopping on the way, change nothing."""

import functools
import os
import signal

import keras
import numpy as np
import pytest

from tests.support.common import assert_close, read_metrics
from tests.support.models import losses, strategy_for, token_model, token_streams
from tfdist_rnn import Interrupted, Trainer


def train(replicas, clip=0.05, streams=None, **options):
    model = token_model(
        strategy_for(replicas), lambda: keras.optimizers.SGD(2.0, global_clipnorm=clip), dropout=0.3, **options
    )
    history = Trainer(model, log_every=1, seed=4).fit(streams or token_streams(), steps=50)
    return losses(history), model.get_weights()


@functools.cache
def one_device_run():
    return train(0)


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_any_replica_count_with_dropout_and_clipping(replicas):
    assert_close(train(replicas), one_device_run())


@pytest.mark.parametrize("change", [{"stateful": False}, {"clip": None}], ids=str)
def test_that_comparison_notices_dropped_state_and_a_missing_clip(change):
    with pytest.raises(AssertionError):
        assert_close(train(0, **change), one_device_run(), 1e-3)


def test_layers_equal_replicas_equal_rows():
    assert_close(train(2, streams=token_streams(2)), train(0, streams=token_streams(2)))


class SignalAt(keras.callbacks.Callback):
    def __init__(self, step, number):
        super().__init__()
        self.step, self.number = step, number

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.step:
            os.kill(os.getpid(), self.number)


def adam_model(replicas):
    schedule = keras.optimizers.schedules.CosineDecay(0.02, 40)
    return token_model(strategy_for(replicas), lambda: keras.optimizers.Adam(schedule, clipnorm=0.1), dropout=0.3)


def test_stopped_on_4_replicas_and_resumed_on_3_then_1_equals_an_unbroken_run(tmp_path):
    """The unbroken run neither validates nor saves, so this also shows that those change nothing."""
    unbroken = adam_model(0)
    expected = Trainer(unbroken, log_every=5).fit(token_streams(), steps=30)

    def resume(replicas, *callbacks):
        trainer = Trainer(adam_model(replicas), tmp_path, log_every=5, eval_every=4, checkpoint_every=3)
        history = trainer.fit(token_streams(), steps=30, validation_data=token_streams(7, seed=1), callbacks=callbacks)
        return trainer.model, history

    for replicas, step, number in [(4, 7, signal.SIGTERM), (3, 17, signal.SIGINT)]:
        with pytest.raises(Interrupted) as stop:
            resume(replicas, SignalAt(step, number))
        assert (stop.value.code, stop.value.step) == (128 + number, step)
    model, history = resume(1)
    assert_close(model.get_weights(), unbroken.get_weights(), 1e-4)
    assert_close(losses(history), losses(expected), 1e-4)
    assert_close(history.history["loss"], expected.history["loss"][1:], 1e-4)
    assert [report["step"] for report in read_metrics(tmp_path, "train")] == [5, 10, 15, 20, 25, 30]
    assert np.diff([report["step"] for report in read_metrics(tmp_path, "valid")]).min() > 0
