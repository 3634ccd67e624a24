"""Forecasting from the command line: what is learnt from which rows, the errors, and `predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from tests.support.common import assert_close, command, read_metrics, reference_path
from tests.support.tables import saved, shops, weather
from tfdist_rnn.checkpoint.store import open_checkpoint

TINY = ["--units=6", "--num_layers=1", "--learning_rate=0.03", "--noplots"]


def train(frame, directory, *flags):
    directory.mkdir(exist_ok=True)
    result = command("train", f"--data={saved(frame, directory / 'in.csv')}", f"--model_dir={directory}", *flags)
    assert result.returncode == 0, result.stderr
    return result


def predict(model_dir, frame, *flags):
    result = command("predict", f"--checkpoint={model_dir}", f"--data={saved(frame, model_dir / 'new.csv')}", *flags)
    assert result.returncode == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False, dtype={"shop": str})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weather")
    return directory, train(weather(), directory, *TINY, "--plots", "--target=load", "--horizon=3", "--steps=40")


def test_errors_are_in_the_datas_units_beside_the_baselines(trained):
    directory, result = trained
    load = weather()["load"].to_numpy()
    pairs = [(origin, origin + ahead) for origin in range(95, 119) for ahead in (1, 2, 3) if origin + ahead < 120]
    errors = json.loads((directory / "errors.json").read_text())["errors"]["load"]
    for method, misses in {
        "last_value": [load[later] - load[origin] for origin, later in pairs],
        "seasonal": [load[later] - load[later - 4] for _, later in pairs],
    }.items():
        assert errors[method]["mae"] == pytest.approx(np.mean(np.abs(misses)), rel=1e-5)
        assert errors[method]["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(misses))), rel=1e-5)
    assert errors["model"]["mae"] < errors["last_value"]["mae"] / 4
    assert ("seasonal baseline wins" in result.stdout) == (errors["seasonal"]["mae"] <= errors["model"]["mae"])
    for name in ("loss.png", "forecast.png"):
        assert (directory / name).read_bytes().startswith(b"\x89PNG")


def test_a_forecast_has_its_times_and_follows_the_cycle(trained):
    forecast = predict(trained[0], weather())
    assert forecast["time"].tolist() == ["2024-02-09T00:00:00", "2024-02-09T06:00:00", "2024-02-09T12:00:00"]
    assert forecast["load"].tolist() == pytest.approx([1200, 1500, 1200], abs=100)


def test_an_untrained_model_loses_to_a_baseline_and_says_so(tmp_path):
    result = train(weather(), tmp_path, *TINY, "--target=load", "--steps=0")
    assert "The seasonal baseline wins for load" in result.stdout
    assert predict(tmp_path, weather())["load"][0] == pytest.approx(weather()["load"].iloc[-1])


def test_test_rows_have_no_effect_on_training(trained, tmp_path):
    changed = weather()
    changed.loc[96:, ["load", "temp"]] *= -7
    changed.loc[96:, "wind"] = "a new label"
    changed.loc[100, "load"] = np.nan
    train(changed, tmp_path, *TINY, "--target=load", "--horizon=3", "--steps=40")
    ours, theirs = open_checkpoint(tmp_path), open_checkpoint(trained[0])
    np.testing.assert_equal(ours.weights, theirs.weights)
    assert ours.metadata == theirs.metadata
    for split in ("train", "valid", "test"):
        assert (read_metrics(tmp_path, split) == read_metrics(trained[0], split)) == (split != "test")


def test_many_series_continue_from_a_saved_state(tmp_path):
    frame = shops()
    train(frame, tmp_path, *TINY, "--target=sales", "--id_columns=shop", "--horizon=2", "--steps=10", "--window=8")
    whole = predict(tmp_path, frame)
    assert whole["shop"].tolist() == ["007", "007", "'=cmd|x", "'=cmd|x", "NA", "NA"]
    assert whole["month"].tolist() == ["2024-01-01", "2024-02-01"] * 3
    assert whole["sales"].tolist() == pytest.approx([5, 5, 50, 50, 500, 500], rel=0.6)
    state, early = f"--state={tmp_path / 'state'}", frame["month"] < "2023-09"
    assert predict(tmp_path, frame[early], state)["month"][0] == "2023-09-01"
    for new_rows in (frame[~early], frame):  # The second has nothing new.
        continued = predict(tmp_path, new_rows, state)
        assert continued.drop(columns="sales").equals(whole.drop(columns="sales"))
        np.testing.assert_allclose(continued["sales"], whole["sales"], rtol=1e-5)


def test_a_missing_target_adds_no_loss(tmp_path):
    """With a rate of 0 the model repeats the last known value, so the loss can be had by hand."""
    values = np.random.default_rng(0).normal(size=30)
    values[[4, 5, 17]] = np.nan
    flags = ["--learning_rate=0", "--valid_fraction=0", "--test_fraction=0", "--batch_size=2", "--window=4"]
    train(pd.DataFrame({"step": range(30), "y": values}), tmp_path, *TINY, "--target=y", "--epochs=1", *flags)
    misses = np.abs(values[1:] - pd.Series(values).ffill()[:-1]).dropna() / np.nanstd(values)
    assert_close(read_metrics(tmp_path)[0]["loss"], np.mean(np.where(misses < 1, misses**2 / 2, misses - 0.5)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("beijing_pm25.csv", ["--target=pm2.5", "--horizon=24"]),
        ("ETTh1.csv", ["--target=HUFL", "--horizon=24"]),
        ("australia_tourism.csv", ["--target=Trips", "--horizon=4", "--id_columns=Region,Purpose"]),
    ],
)
def test_the_defaults_beat_the_last_value_on_real_tables(tmp_path, name, flags):
    data = reference_path("data", "timeseries", name)
    result = command("train", f"--data={data}", f"--model_dir={tmp_path}", *flags)
    print(result.stdout)
    (errors,) = json.loads((tmp_path / "errors.json").read_text())["errors"].values()
    assert errors["model"]["mae"] < errors["last_value"]["mae"]
    assert errors["model"]["rmse"] < errors["last_value"]["rmse"]
