import numpy as np

import tfdist_rnn
from tests.support.checkpoints import assert_within, fixture
from tests.support.common import command
from tfdist_rnn.checkpoint.store import open_checkpoint


def train(directory, text, *flags):
    """With a rate of 0, the checkpoint holds the weights that the run started from."""
    directory.mkdir(exist_ok=True)
    (directory / "text.txt").write_text(text * 40)
    small = "--steps=1 --batch_size=2 --window=4 --learning_rate=0 --strategy=one_device"
    small += " --kernel=reference --sample_length=0"
    return command(
        "train",
        f"--data={directory / 'text.txt'}",
        f"--model_dir={directory / 'run'}",
        "--valid_fraction=0",
        *small.split(),
        *flags,
    )


def test_known_tokens_keep_their_weights_under_a_new_vocabulary(tmp_path):
    assert train(tmp_path / "old", "aaabbc", "--units=4", "--init_scale=0.5").returncode == 0
    result = train(tmp_path / "new", "ddddcccbba", "--units=4", "--seed=1", f"--init_from={tmp_path / 'old' / 'run'}")
    assert "1 of the 6 tokens are new" in result.stderr
    old, new = (open_checkpoint(tmp_path / name / "run") for name in ("old", "new"))
    before, after = ([each.metadata["vocabulary"].index(token) for token in "abc"] for each in (old, new))
    assert before != after
    assert_within(new.weights["embedding/embeddings"][after], old.weights["embedding/embeddings"][before], 0)
    assert_within(new.weights["logits/kernel"][:, after], old.weights["logits/kernel"][:, before], 0)
    assert_within(new.weights["rnn/kernel_l1"], old.weights["rnn/kernel_l1"], 0)


def test_a_foreign_checkpoint_gives_what_fits_and_names_the_rest(tmp_path):
    path = fixture("tf1_gru_stack").path
    result = train(tmp_path, "abcdef", f"--init_from={path}")
    assert result.returncode == 1
    assert "Use --cell=gru --units=7 --num_layers=2." in result.stderr

    result = train(tmp_path, "abcdef", f"--init_from={path}", "--cell=gru", "--units=7")
    assert "the input kernel of cudnn_gru" in result.stderr
    weights = open_checkpoint(tmp_path / "run").weights
    for variable in tfdist_rnn.load_rnn(path).weights[1:]:
        np.testing.assert_array_equal(weights[f"rnn/{variable.name}"], variable.numpy())
