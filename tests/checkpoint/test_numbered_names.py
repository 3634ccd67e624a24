"""A converted layer keeps a name such as "gru_7", whose number changes when a notebook cell is run again."""

import shutil

import hypothesis
import pytest
from hypothesis import strategies

from tests.support.common import ROOT, assert_close, read_metrics
from tests.support.converted import trained
from tfdist_rnn.weights.stable_names import renumbered


@pytest.fixture(scope="module")
def unbroken():
    return trained(0, None, steps=4).get_weights()


@pytest.mark.parametrize("first_number", [0, 4])
def test_a_released_checkpoint_with_numbered_names_resumes_under_other_numbers(first_number, unbroken, tmp_path):
    """It has gru_3 and gru_4, so from 4 on, a name that both runs have means another layer."""
    directory = shutil.copytree(ROOT / "tests/fixtures/numbered_names", tmp_path / "run")
    assert_close(trained(first_number, directory, steps=4).get_weights(), unbroken, 1e-4)
    assert [report["step"] for report in read_metrics(directory)] == [2, 4]


@hypothesis.given(
    stems=strategies.lists(strategies.sampled_from(["gru", "lstm", "model/lstm", "bidirectional"]), min_size=1),
    starts=strategies.tuples(strategies.integers(0, 3), strategies.integers(0, 3)),
)
def test_layers_are_matched_by_their_order(stems, starts):
    saved, wanted = ([f"{stem}_{start + index}" for index, stem in enumerate(stems)] for start in starts)
    weights = [[f"{path}/kernel" for path in paths] for paths in (saved, wanted)]
    slots = {f"{path}/kernel/momentum": index for index, path in enumerate(saved)} | {"iteration": -1}
    expected = {f"{path}/kernel/momentum": index for index, path in enumerate(wanted)} | {"iteration": -1}
    assert renumbered(slots, *weights) == expected


def test_a_name_that_the_user_chose_is_not_matched_with_another():
    assert list(renumbered({"stage_1/kernel": 0}, ["stage_1/kernel"], ["stage_2/kernel"])) == ["stage_1/kernel"]
