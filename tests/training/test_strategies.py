import pytest
import tensorflow as tf

from tests.support.common import python
from tfdist_rnn import InputError, create_strategy


@pytest.mark.parametrize(
    ("name", "replicas", "kind", "count"),
    [
        ("auto", None, tf.distribute.OneDeviceStrategy, 1),
        ("auto", 3, tf.distribute.MirroredStrategy, 3),
        ("one_device", None, tf.distribute.OneDeviceStrategy, 1),
        ("mirrored", None, tf.distribute.MirroredStrategy, 2),
    ],
)
def test_defaults(name, replicas, kind, count):
    strategy = create_strategy(name, replicas=replicas)
    assert isinstance(strategy, kind)
    assert strategy.num_replicas_in_sync == count


@pytest.mark.parametrize(
    ("name", "replicas", "message"),
    [
        ("mirror", None, "one_device, mirrored"),
        ("one_device", 2, "1 replica"),
        ("mirrored", 0, "at least 1"),
        ("mirrored", 9, "already started with 8"),
    ],
)
def test_it_never_gives_fewer_devices_than_asked(name, replicas, message):
    with pytest.raises(InputError, match=message):
        create_strategy(name, replicas=replicas)


def test_a_stock_mirrored_strategy_with_its_default_collectives():
    """In a process of its own, because collectives of two strategies in one process collide."""
    script = """
import tensorflow as tf
from tests.support.common import assert_close
from tests.support.models import strategy_for, token_model, token_streams
from tfdist_rnn import Trainer

strategies = [strategy_for(0), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])]
models = [token_model(strategy, dropout=0.2) for strategy in strategies]
for model in models:
    Trainer(model).fit(token_streams(), steps=15)
assert_close(*(model.get_weights() for model in models))
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
