import json
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy

from tests.support.common import assert_close
from tests.support.models import strategy_for, token_model, tokens
from tfdist_rnn import CheckpointHandler, InputError, NonFiniteLossError, StateManager


def filled(replicas, optimizer=keras.optimizers.Adam, seed=0, **options):
    """A model, an optimizer and a state in which no two values are the same."""
    model = token_model(strategy_for(replicas), optimizer, **options)
    manager, random = StateManager(model, 5), np.random.default_rng(seed)
    with manager.strategy.scope():
        model.optimizer.build(model.trainable_weights)
    for variable in [*model.weights, *model.optimizer.variables]:
        if variable.name != "learning_rate":
            variable.assign(random.uniform(1, 100, variable.shape).astype(variable.dtype))
    manager.scatter({name: random.normal(size=part.shape) for name, part in manager.zero_state().items()})
    manager.cursor = seed + 11
    return model, manager


def contents(model, manager):
    return model.get_weights(), [each.numpy() for each in model.optimizer.variables], manager.gather(), manager.cursor


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(amsgrad=True, use_ema=True),
        keras.optimizers.Nadam,
        keras.optimizers.Adafactor,
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(momentum=0.9, centered=True)),
    ],
)
def test_everything_comes_back_on_another_replica_count(tmp_path, optimizer):
    saved, restored = filled(4, optimizer), filled(3, optimizer, seed=1)
    CheckpointHandler(tmp_path, saved[0], state=saved[1]).save(11, metadata={"note": "é"})
    checkpoint = CheckpointHandler(tmp_path, restored[0], state=restored[1]).restore()
    assert (checkpoint.step, checkpoint.metadata) == (11, {"note": "é"})
    found, expected = contents(*restored), contents(*saved)
    if isinstance(saved[0].optimizer, keras.optimizers.LossScaleOptimizer):
        del found[1][0], expected[1][0]  # The wrapper's own counter, which nothing reads.
    assert_close(found, expected, 0)


def test_the_files_need_only_safetensors_and_hold_no_kernel(tmp_path):
    model, manager = filled(2, kernel="cudnn")
    path = Path(CheckpointHandler(tmp_path, model, state=manager).save(11))
    weights, slots, state = (
        safetensors.numpy.load_file(path / f"{name}.safetensors") for name in ("weights", "optimizer", "state")
    )
    np.testing.assert_array_equal(weights["cudnn_lstm/recurrent_kernel_l1"], model.get_weights()[5])
    np.testing.assert_array_equal(slots["dense/bias/velocity"], model.optimizer.variables[-1])
    assert set(slots) == {"iteration", "learning_rate"} | {
        f"{name}/{slot}" for name in weights for slot in ("momentum", "velocity")
    }
    assert state["cursor"].tolist() == [11] * 5
    assert state["cudnn_lstm/c_l0"].shape == (5, 6)
    assert '"cudnn"' not in (path / "manifest.json").read_text()
    rebuilt = keras.saving.deserialize_keras_object(json.loads((path / "manifest.json").read_text())["model"])
    assert [each.shape for each in rebuilt.weights] == [each.shape for each in model.weights]


def test_switching_on_mixed_precision_reports_what_starts_afresh(tmp_path, capsys):
    model, _ = filled(0)
    CheckpointHandler(tmp_path, model).save(1)
    scaled = lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())  # noqa: E731
    mixed = token_model(strategy_for(0), scaled, dtype="mixed_float16")
    CheckpointHandler(tmp_path, mixed).restore()
    assert_close(mixed.optimizer.inner_optimizer.variables, model.optimizer.variables, 0)
    assert "loss_scale, loss_scale_steps, so they start afresh" in capsys.readouterr().err


@pytest.mark.parametrize(("configured", "expected"), [(0.5, 0.125), (0.25, 0.25)])
def test_a_lowered_rate_is_restored_unless_another_is_asked_for(tmp_path, configured, expected):
    model = token_model(strategy_for(0))
    handler = CheckpointHandler(tmp_path, model)
    model.optimizer.learning_rate = 0.125
    handler.save(1)
    model = token_model(strategy_for(0), lambda: keras.optimizers.SGD(configured))
    CheckpointHandler(tmp_path, model).restore()
    assert float(model.optimizer.learning_rate) == expected


def test_nothing_bad_is_saved(tmp_path):
    model, _ = filled(0)
    handler = CheckpointHandler(tmp_path, model)
    with pytest.raises(InputError, match="JSON"):
        handler.save(1, metadata={"model": model})
    model.weights[-1].assign(np.full(7, np.inf))
    with pytest.raises(NonFiniteLossError, match="dense/bias"):
        handler.save(1)
    assert handler.latest() is handler.restore() is None


def test_as_a_callback_it_resumes_plain_fit_with_its_state(tmp_path):
    x = tokens(96).reshape(24, 4)

    def fit(replicas, epochs, *callbacks):
        model = token_model(strategy_for(replicas), lambda: keras.optimizers.SGD(0.5, momentum=0.9), num_layers=1)
        history = model.fit(
            x, x[:, ::-1], batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)
        )
        return history.epoch, model.get_weights()

    fit(2, 2, CheckpointHandler(tmp_path))
    epochs, weights = fit(0, 3, CheckpointHandler(tmp_path))
    assert epochs == [2]
    assert_close(weights, fit(0, 3)[1])
