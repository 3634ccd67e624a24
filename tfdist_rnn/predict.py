"""Uses a trained model: generates or scores text, forecasts from a table, or predicts for arrays.

It needs no GPU, wherever the model was trained.
"""

import sys
from collections.abc import Sequence

from tfdist_rnn.cli import table_flags
from tfdist_rnn.cli.command import Command
from tfdist_rnn.errors import InputError

_command = Command("predict", __doc__)

_command.section("Model")
_command.text("checkpoint", None, "A model directory, for its latest good checkpoint; a bank's; or one checkpoint.")
_command.switch("best", False, "Take the model directory's checkpoint with the lowest validation loss.")
_command.choice("kernel", "auto", ["auto", "cudnn", "fused", "reference"], "auto is cudnn on a GPU and fused on a CPU.")

_command.section("Input and output")
_command.text("data", None, "Text to score, as JSON; a table to forecast from, as CSV; or an .npz file with x.")
_command.text("encoding", None, "The file's encoding. UTF-8, UTF-16, UTF-32 and Latin-1 are detected.")
_command.integer(
    "batch_size", None, "Text: streams to cut it into (1); each starts without context. Arrays: sequences at once (64)."
)
_command.text("output", None, "Write the result to this file instead of stdout. For arrays, FILE.npy is an array.")

_command.section("Generating text")
_command.text("prompt", None, "The text to continue.")
_command.integer("length", 400, "Tokens to generate.")
_command.number("temperature", 0.8, "Lower is more predictable; 0 always takes the likeliest token.")
_command.integer("top_k", 0, "Draw from only this many of the likeliest tokens; 0 for all.", minimum=0)
_command.integer("seed", 0, "The same seed gives the same text.", minimum=0)

_command.section("Forecasting (the columns and missing values are those of training)")
_command.text(
    "state",
    None,
    "A file to continue from, if it exists, and to update. --data then needs only new rows. For a bank, a directory.",
)
table_flags.define_reading(_command)


def _predict(_: list[str]) -> None:
    flags = _command.flags
    if not flags.checkpoint:
        raise InputError("--checkpoint is required: the --model_dir of a training run, or one checkpoint in it.")
    if flags.data is not None and flags.prompt is not None:
        raise InputError("Give --prompt to generate text or --data to score a file, not both.")
    from tfdist_rnn.tasks import bank_manifest, bank_prediction, prediction

    (bank_prediction if bank_manifest.is_bank(flags.checkpoint) else prediction).predict(
        prediction.Request(**_command.values(prediction.Request._fields)),
        reading=table_flags.table_values(_command, (*table_flags.READING, "encoding")),
        given=[name for name in flags if flags[name].present],
    )


def main(argv: Sequence[str] | None = None) -> int:
    return _command.run(_predict, argv)


if __name__ == "__main__":
    sys.exit(main())
