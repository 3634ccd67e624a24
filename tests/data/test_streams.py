import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdist_rnn import InputError, Streams
from tfdist_rnn.data.streams import source_of


@settings(max_examples=150)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 9))
def test_an_epoch_has_every_step_once_in_order(length, batch_size, window):
    streams = Streams.from_series(np.arange(length), -np.arange(length), batch_size=batch_size, window=window)
    windows = list(streams)
    x, y, counted = (
        np.concatenate([getattr(each, name) for each in windows], 1) for name in ("inputs", "targets", "counted")
    )
    assert x[counted].tolist() == (-y[counted]).tolist() == list(range(length))
    assert windows[-1].mask.any()
    assert [each.reset.all() for each in windows] == [True] + [False] * (len(streams) - 1)
    np.testing.assert_array_equal(streams.window_at(3 * len(streams)).inputs, windows[0].inputs)


def test_a_tokens_target_is_the_next_token():
    window = Streams.from_tokens(np.arange(9, dtype=np.uint8), batch_size=2, window=3).window_at(0)
    assert window.inputs.tolist() == [[0, 1, 2], [4, 5, 6]]
    assert window.targets.tolist() == [[1, 2, 3], [5, 6, 7]]


def test_the_fingerprint_follows_the_values_not_their_type():
    def fingerprint(values, **options):
        return source_of(Streams.from_tokens(values, batch_size=2, window=3, **options)).fingerprint

    assert fingerprint(np.arange(9, dtype=np.uint8)) == fingerprint(np.arange(9))
    assert fingerprint(np.arange(9)[::-1]) != fingerprint(np.arange(9)) != fingerprint(np.arange(9), carry_state=False)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (np.zeros((5, 2)), np.zeros(4), {}, r"\(5, 2\), \(4,\)"),
        (np.zeros(0), np.zeros(0), {}, "at least 1"),
        (["a", "b"], [1, 2], {}, "x must be an array of numbers"),
        ([1, 2], [1, 2], {"batch_size": 0}, "batch_size"),
        ([1, 2], [1, 2], {"window": 2.5}, "window"),
    ],
)
def test_bad_arguments(x, y, options, message):
    with pytest.raises(InputError, match=message):
        Streams.from_series(x, y, **{"batch_size": 1, "window": 1} | options)
