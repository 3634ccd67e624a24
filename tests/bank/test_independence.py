import keras
import numpy as np
import pytest

from tests.support.banks import losses, plain_model, series
from tests.support.common import assert_close
from tfdist_rnn import CheckpointError, InputError, ModelBank, Streams, Trainer, create_strategy
from tfdist_rnn.bank.layout import GroupWidths


def test_a_nan_in_one_members_data_leaves_the_others_unchanged(tmp_path):
    def trained(nan_at):
        bank = ModelBank(plain_model, 3, tmp_path / str(nan_at), checkpoint_every=2, log_every=1, verbose=False)
        return bank, bank.fit([series(0), series(1, nan_at=nan_at), series(2)], steps=15)

    (clean, expected), (spoilt, results) = trained(None), trained(27)
    assert [(each.status, each.step) for each in results] == [("finished", 15), ("diverged", 4), ("finished", 15)]
    assert "step 5" in results[1].note
    assert all(np.isfinite(weight).all() for weight in spoilt.model(1).get_weights())
    for index in (0, 2):
        assert_close(spoilt.model(index).get_weights(), clean.model(index).get_weights(), 1e-6)
        assert losses(results[index].reports) == pytest.approx(losses(expected[index].reports), rel=1e-6)


def test_each_member_stops_early_and_keeps_its_best():
    x = np.random.default_rng(0).normal(size=(96, 3)).astype(np.float32)
    up, down = (Streams.from_series(x, np.full((96, 2), y, np.float32), batch_size=4, window=6) for y in (2, -2))
    bank = ModelBank(plain_model, ["agrees", "opposes"], patience=2, verbose=False)
    agrees, opposes = bank.fit(up, epochs=6, validation_data=[up, down])
    assert (agrees.status, agrees.step) == ("finished", 24)
    assert (opposes.status, opposes.step, opposes.best["step"]) == ("stopped early", 12, 4)
    best = Trainer(bank.model("opposes", best=True), verbose=False).evaluate(down)["loss"]
    assert best == pytest.approx(opposes.best["loss"], rel=1e-5)
    assert best < opposes.loss("valid")


def test_members_with_the_same_weights_and_sequences_see_them_in_different_orders():
    x = np.random.default_rng(0).normal(size=(12, 5, 3)).astype(np.float32)
    bank = ModelBank(plain_model, 2, seed=[7, 7], learning_rate=0, log_every=1, verbose=False)
    first, second = (
        [report["loss"] for report in result.reports]
        for result in bank.fit(Streams.from_sequences(x, x[..., :2], batch_size=1))
    )
    assert first != pytest.approx(second)
    assert sorted(first) == pytest.approx(sorted(second), rel=1e-5)


def test_a_new_bank_resumes_on_other_devices(tmp_path):
    data = [series(0), series(1, 70)]
    unbroken = ModelBank(plain_model, 2, log_every=4, verbose=False)
    expected = unbroken.fit(data, steps=16)
    ModelBank(plain_model, 2, tmp_path, log_every=4, verbose=False).fit(data, steps=[4, 12])
    resumed = ModelBank(plain_model, 2, tmp_path, strategy=create_strategy(replicas=2), log_every=4, verbose=False)
    for index, result in enumerate(resumed.fit(data, steps=16)):
        assert losses(result.reports) == pytest.approx(losses(expected[index].reports), rel=1e-4)
        assert_close(resumed.model(index).get_weights(), unbroken.model(index).get_weights(), 1e-4)
    with pytest.raises(CheckpointError, match="other data"):
        resumed.fit(data[::-1], steps=20)


@pytest.mark.parametrize(("rows", "mode"), [(4, "stacked"), (1100, "side_by_side")])
def test_the_mode_goes_by_the_size_of_a_time_step(rows, mode):
    bank = ModelBank(plain_model, 2, verbose=False)
    bank.fit(series(0, length=2200, batch_size=rows), steps=0)
    assert bank.modes["0"][0] == mode


def test_members_that_have_stopped_soon_cost_nothing():
    widths = GroupWidths(largest=64, devices=1, flops_per_step=1e7)
    assert widths.choose(64, steps=10) == 64
    assert widths.choose(63, steps=10) == 64  # One empty place is cheaper than a new trace.
    chosen = [widths.choose(5, steps=10) for _ in range(12)]
    assert chosen[-1] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"members": 0}, "members"),
        ({"members": ["a", "a"]}, "2 members are named 'a'"),
        ({"learning_rate": [0.1]}, "1 entries, and the bank has 2"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"mode": "fast"}, "mode"),
        ({"patience": 2}, "needs validation data"),
        ({"build": lambda: keras.Sequential([keras.layers.Dense(2)])}, "model.compile"),
        ({"build": "model"}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ModelBank(**{"build": plain_model, "members": 2, "verbose": False} | arguments).fit(series(0))
