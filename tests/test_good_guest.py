"""The library leaves the caller's logging, environment, hooks and signal handlers as they were."""

import json
import logging

import pytest

from tests.support.common import ROOT, child_environment, python
from tfdist_rnn.log import logger

SCRIPT = """
import logging, os, signal, sys, threading, warnings
import keras, numpy as np, pandas, tensorflow as tf

def settings():
    loggers = [logging.getLogger(name) for name in ("", "tensorflow", "absl", "tfdist_rnn")]
    return {
        "environment": dict(os.environ),
        "logging": [(each.level, list(each.handlers), list(each.filters), each.propagate) for each in loggers],
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stderr, os.fstat(2).st_ino),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }

logging.basicConfig()  # TensorFlow's own warnings would otherwise do this.
before = settings()
import tfdist_rnn
for name in tfdist_rnn.__all__:
    getattr(tfdist_rnn, name)
with tfdist_rnn.create_strategy("mirrored").scope():
    model = keras.Sequential([keras.Input((None, 1)), tfdist_rnn.CudnnGRU(2), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
x = np.ones((4, 3, 1), "float32")
tfdist_rnn.Trainer(model, "run", tensorboard=False).fit(tfdist_rnn.Streams.from_sequences(x, x[:, 0], batch_size=2))
tfdist_rnn.load_rnn("run"), tfdist_rnn.load_model(sys.argv[1]), tfdist_rnn.export("run", "model.keras", to="keras")
print("changed:", [name for name, value in settings().items() if value != before[name]])
"""


def test_importing_training_loading_and_exporting_change_nothing(tmp_path):
    result = python("-c", SCRIPT, ROOT / "tests/fixtures/format_v1/text", cwd=tmp_path)
    assert result.stdout == "changed: []\n", result.stderr
    assert result.stderr.count("step 2/2  train") == 1
    assert "INFO:tfdist_rnn:step 2/2" in result.stderr


def test_another_keras_backend_is_refused_with_the_way_out():
    pytest.importorskip("torch")
    script = "import os; os.environ['KERAS_BACKEND'] = 'torch'; import tfdist_rnn; tfdist_rnn.CudnnLSTM(2)"
    assert "KERAS_BACKEND=tensorflow" in python("-c", script).stderr.splitlines()[-1]


def test_messages_reach_stderr_and_the_callers_handlers_and_follow_the_named_loggers_level(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tfdist_rnn"), "propagate", True)
    logger.debug("hidden")
    logger.info("shown")
    logging.getLogger("tfdist_rnn").setLevel(logging.WARNING)
    logger.info("silenced")
    logger.warning("careful")
    assert capsys.readouterr().err == "shown\nwarning: careful\n"
    assert caplog.messages == ["shown", "careful"]


@pytest.mark.parametrize(("name", "value"), [("handlers", [logging.NullHandler()]), ("disabled", True)])
def test_the_usual_ways_silence_the_logger(name, value, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tfdist_rnn"), name, value)
    logger.warning("careful")
    assert capsys.readouterr().err == ""


def test_only_the_evaluators_own_strategy_and_the_default_one_have_its_role():
    config = {"cluster": {"worker": ["localhost:1"]}, "task": {"type": "evaluator", "index": 0}}
    script = (
        "import tensorflow as tf, tfdist_rnn; from tfdist_rnn.cluster.role import role_of\n"
        "given = tfdist_rnn.create_strategy(), tf.distribute.get_strategy(), tf.distribute.OneDeviceStrategy('CPU')\n"
        "print([role_of(each).is_evaluator for each in given])"
    )
    result = python("-c", script, env=child_environment(TF_CONFIG=json.dumps(config)))
    assert result.stdout == "[True, True, False]\n", result.stderr
